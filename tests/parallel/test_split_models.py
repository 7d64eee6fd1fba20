"""A split model computes what the plain one does, or is refused; and copies of a weight stay equal."""

import json
import os
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import runner
from runner.config.check import check_config
from runner.jobs import split_check
from runner.parallel.activations import watch
from runner.parallel.shards import local
from runner.parallel.streaming import StreamedWeights
from tests.engine.test_own_parts import Regression
from tests.support.assembled import Assembled, Clouds, Reverse, assembled
from tests.support.ranks import run_jobs
from tests.support.runs import assert_same_result, last_checkpoint, summary, weights
from tests.support.survivors import train_each

pytestmark = pytest.mark.xdist_group("split models")

PIPELINE = {"pipeline_parallel": 2, "pipeline_split": [3, 2], "micro_batch_size": 2}
TENSOR, CONTEXT, EXPERT = ({f"{kind}_parallel": 2} for kind in ("tensor", "context", "expert"))
SHARDED = {"zero_stage": 3, "blocks": ["blocks.*"]}


class Rounding(Assembled):
    """Each rank rounds a gradient in its own way, as atomic additions on a GPU do."""

    def __init__(self, **options):
        super().__init__(**options)
        self.join.register_forward_hook(self.watch)

    def watch(self, module, inputs, output):
        if output.requires_grad and os.environ.get("RANK") == "1":
            output.register_hook(lambda gradient: gradient.nextafter(2 * gradient))


class Counting(Assembled):
    """Its output in training depends on how many training passes it has made."""

    passes = 0

    def forward(self, points):
        self.passes += self.training
        return super().forward(points) * (1 + self.passes * self.training)


class Slope(Assembled):
    """Differentiates in its forward pass, as a potential does, though it declares blocks."""

    def forward(self, points):
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            energy = super().forward(points).sum()
            return torch.autograd.grad(energy, points, create_graph=self.training)[0].sum(1)[:, :2]


class Large(Assembled):
    """Stands for a model that no rank can hold."""

    def __init__(self, **options):
        super().__init__(**options)
        if "RANK" in os.environ:
            split_check._MAX_BYTES = 1000


class Denoising(Regression):
    """The model's input and its target share one random draw."""

    def inputs(self, batch):
        return batch["pair"][0].double()

    def loss_sums(self, model, batch):
        x, y = self.inputs(batch), batch["pair"][1]
        noise = torch.randn_like(x)
        return self.loss_from(model(x + noise), batch | {"pair": (x, y + noise.sum(1)[:, :2])})


class Chain(nn.Module):
    """Only the second output is used again. The second stage writes down which outputs it did not get."""

    pipeline_plan = ("layers.*",)

    def __init__(self, file):
        super().__init__()
        self.file = Path(file)
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(5))

    def forward(self, x):
        missing = []
        for index, layer in enumerate(self.layers):
            x = layer(x)
            assert x.shape[-1] == x.size(-1) == 3
            if index == 1:
                skip = x
            if os.environ["RANK"] == "1":
                missing.append(bool(x.isnan().all()))
        if missing and self.training:
            self.file.write_text(json.dumps(missing))
        return (x + skip).mean(1)[:, :2]


class Corrupt:
    """Changes the last bit of one entry of a tensor, on rank 1 in the third step."""

    def __init__(self, name):
        self.name = name

    def after_update(self, model, progress, outcome):
        if progress.step == 2 and os.environ["RANK"] == "1":
            entry = local(model.state_dict(keep_vars=True)[self.name]).view(-1)[:1]
            entry.copy_(entry.nextafter(entry + 1))


EXACT = {
    "activations": (["mask", "skip", "pair", "reversed", "in place"], PIPELINE),
    "hooks": (["captured", "hooked", "shared", "weight norm"], PIPELINE),
    "buffers": (["inner norm", "outer norm", "passed buffer"], PIPELINE),
    "dropout": (["residual", "dropout", "outer dropout"], PIPELINE),
    "recomputed": (["centre", "inner norm"], PIPELINE | {"activation_checkpointing": True}),
    "unregistered": (["unregistered"], SHARDED),
    "between": (["between", "in place"], TENSOR),
    "held still": (["inner norm", "dropout"], SHARDED | {"batch_statistics": False, "dropout": False}),
    "Rounding": ([], TENSOR),
    "Counting": ([], PIPELINE),
    "noise in a pipeline": ([], PIPELINE),
    "noise on split points": ([], CONTEXT),
    "Large": (["tied", "unregistered", "constant", "pool"], SHARDED),
}
REFUSED = {
    "side channel": (["side channel"], PIPELINE, "only by returning them"),
    "borrowed weight": (["borrowed weight"], PIPELINE, "no other code may read its weights"),
    "listed weight": (["listed weight"], SHARDED, "through its module"),
    "unmarked": (["unmarked", "dropout"], TENSOR, "must be marked 'between'"),
    "unsummed": (["unsummed"], CONTEXT, "must 'sum'"),
    "capacity": (["capacity"], EXPERT, "each token by itself"),
    "Slope sharded": ([], SHARDED, "repeated_blocks = None"),
    "Slope split": ([], TENSOR, "repeated_blocks = None"),
    "Slope staged": ([], PIPELINE, "repeated_blocks = None"),
    "Large unmarked": (["unmarked"], TENSOR, "the gradient of blocks.0.act.weight"),
}
CORRUPTED = {
    "head.2.bias": {},
    "head.0.weight": {"zero_stage": 3, "replicas": 2},
    "blocks.0.down.bias": TENSOR,
    "embed.weight": EXPERT,
    "scale": PIPELINE,
}
ROUNDED = [
    layout | {"precision": precision}
    for precision, layout in [("fp32", TENSOR), ("fp32", CONTEXT), ("bf16", TENSOR), ("bf16", SHARDED)]
]


def config(run_dir, name, parts, *keys, **training):
    made = assembled(run_dir, parts, "validation.sanity_batches=0", *keys, **{"steps": 2} | training)
    if name[0].isupper():
        made["model"]["_target_"] = f"{__name__}.{name.split()[0]}"
    if name.startswith("noise"):
        made["loss"] = {"_target_": f"{__name__}.Denoising"}
    return made


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("split")
    chain = config(root / "chain", "chain", [], pipeline_parallel=2, pipeline_split=[4, 1])
    cases = {"chain": [chain | {"model": {"_target_": f"{__name__}.Chain", "file": str(root / "missing")}}]}
    for index, layout in enumerate(ROUNDED):
        cases[index] = [config(root / str(index), "rounded", ["pool", "between", "outer norm"], **layout)]
    for name, (parts, layout, *_) in (EXACT | REFUSED).items():
        cases[name] = [config(root / name, name, parts, **layout)]
    for name, layout in CORRUPTED.items():
        keys = [
            "checkpoint.every_steps=1",
            f"training.callbacks=[{{_target_:{__name__}.Corrupt,name:{name}}}]",
        ]
        cases[name] = [config(root / name, name, ["constant", "experts"], *keys, steps=4, **layout)]
    moved = [{"stop_at_step": 1}, TENSOR]
    cases["moved"] = [config(root / "moved", "moved", ["unmarked"], **layout) for layout in moved]
    return root, train_each(cases, 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXACT)
def test_a_split_model_gives_the_weights_and_buffers_of_one_process(runs, name, tmp_path):
    (root, errors), (parts, layout) = runs, EXACT[name]
    assert name not in errors, errors[name]["message"]
    kept = {key: layout[key] for key in ("micro_batch_size", "batch_statistics", "dropout") if key in layout}
    runner.run(config(tmp_path, name, parts, **kept))
    assert_same_result(root / name, tmp_path)
    assert "not fully checked" not in (root / name / "run.log").read_text()


@pytest.mark.slow
def test_a_stage_sends_only_the_activations_that_are_used_later(runs):
    assert json.loads((runs[0] / "missing").read_text()) == [True, False, True, False, False]


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
@pytest.mark.parametrize("way", ["operator", "list", "autograd function", "vmap", "script"])
def test_any_way_of_reading_an_activation_is_noticed(way):
    read = {
        "operator": lambda x: -x,
        "list": lambda x: -torch.cat([x]),
        "autograd function": Reverse.apply,
        "vmap": torch.vmap(torch.neg),
        "script": torch.jit.CompilationUnit("def negated(x):\n    return -x\n").negated,
    }[way]
    weight = torch.ones(3, requires_grad=True)
    handle, usage = watch(2 * weight)
    read(handle).sum().backward()
    del handle
    assert usage.is_read and weight.grad.tolist() == [-2] * 3


@pytest.mark.slow
@pytest.mark.parametrize("index", range(len(ROUNDED)))
def test_rounding_is_no_reason_to_refuse(runs, index):
    assert index not in runs[1], runs[1][index]["message"]
    assert summary(runs[0] / str(index))["status"] == "finished"
    assert "not fully checked" not in (runs[0] / str(index) / "run.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", REFUSED)
def test_a_model_that_goes_against_its_plan_is_refused_with_the_cure(runs, name):
    root, errors = runs
    assert errors[name]["exit_status"] == 2 and REFUSED[name][2] in errors[name]["message"]
    assert not (root / name / "checkpoints").exists()


@pytest.mark.slow
def test_a_run_that_resumes_in_another_layout_is_checked(runs):
    root, errors = runs
    assert "must be marked 'between'" in errors["moved"]["message"]
    assert last_checkpoint(root / "moved").content["state"]["cursor"]["step"] == 1


def test_a_run_that_is_evaluated_in_another_layout_is_checked(tmp_path):
    scores = runner.run(config(tmp_path, "alone", ["unsummed"]))["val"]
    job = {"name": "evaluate", "started_at": time.time()}
    job["arguments"] = {"source": str(tmp_path), "weights": "last", "split": "val"}
    configs = [config(tmp_path, "alone", ["unsummed"], **layout) for layout in (PIPELINE, CONTEXT)]
    right, wrong = run_jobs([job | {"config": check_config(each).as_dict()} for each in configs], 2)
    assert right["loss"] == pytest.approx(scores["loss"], abs=1e-12)
    assert wrong["exit_status"] == 2 and "must 'sum'" in wrong["message"]


@pytest.mark.slow
@pytest.mark.parametrize("name", CORRUPTED)
def test_unequal_copies_stop_the_run_and_leave_its_checkpoints(runs, name):
    root, errors = runs
    assert errors[name]["exit_status"] == 1 and f"copies of {name} differ" in errors[name]["message"]
    assert last_checkpoint(root / name).content["state"]["cursor"]["step"] == 2
    assert name in weights(root / name) and not (root / name / "model.safetensors").exists()


@pytest.mark.parametrize("is_half", [False, True])
def test_streamed_weights_give_the_same_gradients_in_bounded_memory(is_half):
    torch.manual_seed(0)
    plain, streamed = (Assembled(["tied", "between"], depth=8) for _ in range(2))
    limit, points = 600, Clouds(2, seed=0).x.float()
    stream = StreamedWeights(streamed, plain.state_dict(), torch.device("cpu"), limit)

    def run(model):
        with torch.autocast("cpu", enabled=is_half):
            loss = model(points).sum()
        held = sum(storage.nbytes() for storage in stream._contents)
        loss.backward()
        return held

    with stream.streaming():
        assert 0 < run(streamed) <= limit < sum(p.nbytes for p in plain.parameters()) / 8
    run(plain)
    gradients = ([p.grad for p in model.parameters()] for model in (streamed, plain))
    torch.testing.assert_close(*gradients, atol=0, rtol=0)
