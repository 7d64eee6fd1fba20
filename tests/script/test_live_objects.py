"""A script may give its own module, datasets, loss, metrics and callbacks in place of `_target_`s."""

import json
import subprocess
import sys
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn

import runner
from tests.script.test_loop import loop
from tests.support.classifier import Blobs, Classifier, classifier
from tests.support.presets import DOMAINS
from tests.support.processes import TIMEOUT_SECONDS
from tests.support.runs import TINY_DARCY, assert_same_bits, cli, compose, environment, rows, summary, weights

CONVOLUTION = {"_target_": "torch.nn.Conv2d", "in_channels": None, "out_channels": None, "kernel_size": 1}


def fresh(seed=0, **options):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return Classifier(**options)


def parts(model):
    return {"model": model, "loss": nn.CrossEntropyLoss(), "train": Blobs(17), "val": Blobs(10, seed=1)}


def test_live_objects_train_as_those_of_a_config_do(tmp_path):
    runner.run(classifier(tmp_path / "first", "training.steps=0"))
    runner.run(classifier(tmp_path / "command"))
    net = fresh().double()
    net.load_state_dict(weights(tmp_path / "first"))
    loop(classifier(tmp_path / "live"), **parts(net))
    torch.testing.assert_close(dict(net.state_dict()), weights(tmp_path / "command"), atol=0, rtol=0)
    assert rows(tmp_path / "live") == rows(tmp_path / "command")
    assert not json.loads((tmp_path / "live" / "provenance.json").read_text())["reproducible"]


@pytest.mark.parametrize(
    ("is_same_object", "key"),
    [
        (False, "training.dropout=false"),
        (True, "training.dropout=false"),
        (True, "training.activation_checkpointing=true"),
    ],
)
def test_a_live_model_continues_from_its_checkpoint(tmp_path, is_same_object, key):
    options = {"dropout": 0.3, "batch_norm": True}
    loop(classifier(tmp_path / "unbroken", key), **parts(fresh(**options)))
    loop(classifier(tmp_path / "a", key, "training.stop_at_step=4"), **parts(net := fresh(**options)))
    loop(classifier(tmp_path / "a", key), **parts(net if is_same_object else fresh(5, **options)))
    torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "unbroken"), atol=0, rtol=0)
    with runner.start(classifier(tmp_path / "a", key), **parts(other := fresh(7, **options))) as run:
        assert run.model is other
    torch.testing.assert_close(dict(other.state_dict()), weights(tmp_path / "a"), atol=0, rtol=0)


class Steeper(Classifier):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    "change",
    [
        {"model": Classifier(dropout=0.5)},
        {"model": Steeper()},
        {"loss": nn.CrossEntropyLoss(label_smoothing=0.1)},
        {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]))},
    ],
    ids=["attribute", "code", "option", "buffer"],
)
def test_another_object_does_not_continue_a_run_unless_the_user_says_so(tmp_path, change):
    loop(classifier(tmp_path, "training.stop_at_step=2"), **parts(fresh()))
    with pytest.raises(runner.InputError, match=f"started with another {next(iter(change))}.*code='current'"):
        runner.start(classifier(tmp_path), **parts(fresh()) | change)
    with pytest.raises(runner.InputError, match="The data has changed"):
        runner.start(classifier(tmp_path), **parts(fresh()) | {"train": Blobs(17, seed=2)})
    assert summary(tmp_path)["status"] == "stopped"
    assert loop(classifier(tmp_path), code="current", **parts(fresh()) | change)[-1][-1] == 6


NOTEBOOK = """
import argparse, torch
SLOPE, args, options, calls, unused = 1.0, argparse.Namespace(slope=1.0, out="a"), {"slope": 1.0}, 0, 0

def scaled(x):
    return SLOPE * x

def loss(logits, labels):
    global calls
    calls += 1
    return torch.nn.functional.cross_entropy(scaled(logits) * args.slope * options["slope"], labels)
"""


@pytest.mark.parametrize(
    ("change", "is_live"),
    [("SLOPE = 2.0", True), ("args.slope = 2.0", False), ("options['slope'] = 2.0", True)],
)
def test_another_value_of_a_global_constant_does_not_continue_a_run(tmp_path, monkeypatch, change, is_live):
    def run_cell(cell, *keys, **choice):
        monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
        exec(NOTEBOOK + cell, vars(main))
        loss = main.loss if is_live else {"_target_": "__main__.loss", "_partial_": True}
        return loop(classifier(tmp_path, *keys) | {"loss": loss}, **choice)[-1][-1]

    run_cell("", "training.stop_at_step=2")
    assert run_cell("calls, unused, args.out = 5, 1, 'b'", "training.stop_at_step=4") == 4
    with pytest.raises(runner.InputError, match="global variable"):
        run_cell(change)
    assert run_cell(change, code="current") == 6


def test_a_runs_settings_do_not_stay_on_the_model(tmp_path):
    keys = ("training.freeze=[first.*]", "training.dropout=false", "training.activation_checkpointing=true")
    used = fresh(dropout=0.5)
    left_open = runner.start(classifier(tmp_path / "probe", *keys), **parts(used))
    runner.train_epoch(left_open)
    (other := fresh(dropout=0.5).double()).load_state_dict(used.state_dict())
    loop(classifier(tmp_path / "used"), **parts(used))
    loop(classifier(tmp_path / "other"), **parts(other))
    torch.testing.assert_close(weights(tmp_path / "used"), weights(tmp_path / "other"), atol=0, rtol=0)
    assert summary(tmp_path / "probe")["status"] == "stopped"
    assert len(runner.runs(tmp_path / "used", tmp_path / "other")) == 1


@pytest.mark.slow
def test_compare_averages_initial_weights_only_if_they_follow_the_seed(tmp_path):
    for seed in range(2):
        loop(classifier(tmp_path / f"scratch_{seed}", f"seed={seed}"), **parts(fresh(seed)))
    assert [line["n"] for line in runner.runs(tmp_path)] == [2]
    for seed in range(2):
        loop(classifier(tmp_path / f"pretrained_{seed}", f"seed={seed}"), **parts(fresh(9)))
    (frozen := fresh()).first.requires_grad_(False)
    loop(classifier(tmp_path / "frozen"), **parts(frozen))
    for line in runner.runs(tmp_path):
        assert len({name.partition("_")[0] for name in line["runs"]}) == 1 and not line["repeated"]


def test_one_changed_label_among_many_is_other_data(tmp_path):
    def start(flipped):
        points = Blobs(1000)
        points.y[flipped] = (points.y[flipped] + 1) % 3
        return runner.start(classifier(tmp_path), train=torch.utils.data.Subset(points, range(900)))

    start(1).close()
    start(1).close()
    with pytest.raises(runner.InputError, match="The data has changed"):
        start(2)


@pytest.mark.slow
def test_a_dataset_may_change_between_calls_also_with_workers(tmp_path):
    for workers in (0, 1):
        points = Blobs(17)
        with runner.start(
            classifier(tmp_path / str(workers), f"training.workers={workers}"), train=points
        ) as run:
            runner.train_epoch(run, steps=2)
            points.x = 3 * points.x
            runner.train_epoch(run, steps=4)
            points.x = points.x[:5]
            with pytest.raises(runner.InputError, match=r"data\.train has 5 samples now"):
                runner.val_epoch(run)
            points.x = Blobs(17).x
    assert_same_bits(tmp_path / "1", tmp_path / "0")


def test_a_live_model_can_start_from_another_live_run(tmp_path):
    loop(classifier(tmp_path / "first"), **parts(fresh()))
    (net := fresh(1)).first.requires_grad_(False)
    keys = ("init.may_change=[]", "training.steps=0")
    loop(classifier(tmp_path / "second", *keys) | {"init_from": f"{tmp_path}/first"}, **parts(net))
    torch.testing.assert_close(dict(net.state_dict()), weights(tmp_path / "first"), atol=0, rtol=0)


def test_any_part_of_a_config_may_be_live(tmp_path):
    seen = []

    class Watcher:
        def after_validation(self, model, progress, metrics):
            seen.append(metrics["accuracy"])

    config = classifier(tmp_path) | {"run_dir": tmp_path, "seed": np.int64(3)}
    config["metrics"] = {"accuracy": lambda output, target: (output.argmax(1) == target).double()}
    config["training"]["callbacks"] = [Watcher()]
    net = nn.utils.weight_norm(nn.Linear(4, 3))
    results = loop(config, model=net, loss=nn.functional.cross_entropy, val=list(Blobs(10, seed=1)))
    assert seen == [val["accuracy"] for _, val, _ in results]
    held_out = Blobs(10, seed=1)
    assert seen[-1] == pytest.approx(float((net(held_out.x).argmax(1) == held_out.y).double().mean()))


def test_a_live_network_serves_a_built_in_domain(tmp_path):
    keys = [key for key in DOMAINS["weather"] if not key.startswith("model.")]
    runner.run(compose(tmp_path / "first", *keys, "training.steps=0") | {"model": CONVOLUTION})
    runner.run(compose(tmp_path / "command", *keys) | {"model": CONVOLUTION})
    net = next(
        each for each in runner.load(tmp_path / "first", trust=True).modules() if type(each) is nn.Conv2d
    )
    loop(compose(tmp_path / "live", *keys), model=net)
    torch.testing.assert_close(weights(tmp_path / "live"), weights(tmp_path / "command"), atol=0, rtol=0)


def test_the_commands_say_that_only_a_script_can_use_the_run(tmp_path):
    loop(classifier(tmp_path / "a", "training.stop_at_step=2"), model=fresh())
    for command in ("resume", "evaluate"):
        assert "Call runner.start with the same" in cli(command, "a", cwd=tmp_path, status=2).stderr
    assert summary(tmp_path / "a")["status"] == "stopped"
    with pytest.raises(runner.InputError, match=r"Call runner\.start with the same"):
        runner.load(tmp_path / "a", trust=True)


@pytest.mark.parametrize(
    ("given", "cure"),
    [
        ({"model": Classifier}, r"Give an instance, such as Classifier\(\)"),
        ({"model": len}, r"give a torch\.nn\.Module"),
        ({"model": Classifier().double()}, r"training\.precision=fp64"),
        ({"train": torch.utils.data.DataLoader(Blobs(4))}, "Give the loader's dataset"),
    ],
)
def test_an_unfit_object_is_refused(tmp_path, given, cure):
    with pytest.raises(runner.InputError, match=cure):
        runner.start(classifier(tmp_path / "a", "training.precision=fp32"), **given)
    assert not (tmp_path / "a").exists()


def test_an_optimizer_and_a_lone_validation_set_are_refused(tmp_path):
    with pytest.raises(runner.InputError, match="Name the class by _target_"):
        runner.start(classifier(tmp_path) | {"optimizer": torch.optim.SGD(fresh().parameters())})
    with pytest.raises(runner.InputError, match="needs train= too"):
        runner.start(compose(tmp_path, *TINY_DARCY), val=Blobs(3))


CELLS = [
    """
import runner, torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, x):
        return self.layers(x)

def points(seed):
    x = torch.randn(64, 4, generator=torch.Generator().manual_seed(seed))
    return torch.utils.data.TensorDataset(x, x[:, :1] * x[:, 1:2])

def start(name):
    torch.manual_seed(0)
    keys = ["training.steps=400", "training.batch_size=16", "training.device=cpu", "logging.plots=false"]
    config = runner.compose(*keys, f"run_dir={name}")
    return runner.start(config, model=Net(), loss=nn.MSELoss(), train=points(0), val=points(1))

def finish(run):
    with run:
        while not run.finished:
            runner.train_epoch(run), runner.val_epoch(run)
""",
    "finish(start('unbroken'))",
    "run = start('broken')",
    "assert runner.train_epoch(run)['loss'] > 0",
    "run = start('broken'); assert run.step == 4",
    "run.model.register_forward_hook(lambda *_: __import__('time').sleep(0.1)); runner.train_epoch(run, 300)",
    "finish(start('broken'))",
]
DRIVER = """
import json, sys
from jupyter_client import KernelManager

manager = KernelManager(transport="ipc", ip="kernel")
manager.start_kernel()
client = manager.client()
client.start_channels()
client.wait_for_ready(300)

def watch(message):
    if "sleep" in cell and "step 8/" in message["content"].get("text", ""):
        manager.interrupt_kernel()

try:
    for cell in json.loads(sys.argv[1]):
        reply = client.execute_interactive(cell, timeout=300, output_hook=watch)["content"]
        print(reply.get("evalue", reply["status"]))
finally:
    client.stop_channels()
    manager.shutdown_kernel(now=True)
"""


@pytest.mark.slow
def test_a_notebook_trains_across_cells_and_survives_the_stop_button(tmp_path):
    env = environment(JUPYTER_RUNTIME_DIR=str(tmp_path), IPYTHONDIR=str(tmp_path))
    command = [sys.executable, "-c", DRIVER, json.dumps(CELLS)]
    replies = subprocess.check_output(command, cwd=tmp_path, env=env, text=True, timeout=TIMEOUT_SECONDS)
    *earlier, interrupted, last = replies.splitlines()
    assert {*earlier, last} == {"ok"}
    assert interrupted.startswith("Stopped by SIGINT. Saved at step") and "runner.start again" in interrupted
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "unbroken"), atol=0, rtol=0)
    assert rows(tmp_path / "broken") == rows(tmp_path / "unbroken")
