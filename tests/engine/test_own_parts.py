"""A user's model, loss or task trains as written, or is refused with the cause. Never anything between."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import runner
from runner.contracts import Task
from runner.engine.gradient_rule import GradientRule
from runner.store.tensors import serialised
from tests.support.parts import Net, Points, own
from tests.support.runs import assert_same_bits, cli, compose, rows, weights


def part(name, **arguments):
    return {"_target_": f"{__name__}.{name}", **arguments}


def config(folder, *keys, **parts):
    return own(compose(folder, "training.steps=4", "logging.every_steps=1", *keys)) | parts


class Published(nn.Sequential):
    """Arrives in half precision."""

    def __init__(self, dtype):
        super().__init__(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.LayerNorm(4), nn.Linear(4, 2))
        self.to(getattr(torch, dtype))


@pytest.mark.parametrize(
    ("dtype", "precision"), [("bfloat16", "bf16"), ("bfloat16", "fp32"), ("half", "fp64")]
)
def test_half_precision_weights_train_save_and_load_in_the_runs_type(tmp_path, dtype, precision):
    def run(name, *more):
        keys = ["schedule=constant", "schedule.start_lr=1e-5", f"training.precision={precision}"]
        runner.run(
            config(
                tmp_path / name, *keys, "training.freeze=['0']", *more, model=part("Published", dtype=dtype)
            )
        )

    run("whole")
    saved, held = weights(tmp_path / "whole"), torch.float64 if precision == "fp64" else torch.float32
    assert saved["2.weight"].dtype == held and (saved["2.weight"] != 1).all()
    assert saved["0.weight"].dtype == (torch.bfloat16 if precision == "bf16" else held)
    loaded = runner.load(tmp_path / "whole", trust=True)
    torch.testing.assert_close(dict(loaded.state_dict()), saved, atol=0, rtol=0, check_dtype=False)
    assert loaded(torch.ones(2, 3, dtype=held)).dtype == held
    run("cut", "training.stop_at_step=2")
    run("cut")
    assert_same_bits(tmp_path / "cut", tmp_path / "whole")


class Odd(Net):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        if kind == "complex128":
            self.phase = nn.Parameter(torch.ones(2, dtype=torch.complex128))
        if kind == "sparse":
            self.register_buffer("adjacency", torch.eye(2).to_sparse())
        if kind == "lazy":
            self[0] = nn.LazyLinear(7)

    def state_dict(self, *arguments, **keywords):
        state = super().state_dict(*arguments, **keywords)
        if self.kind == "trimmed":
            del state["0.weight"]
        return state | ({self.kind: {"width": 7}} if self.kind in ("_metadata", "_extra_state") else {})


@pytest.mark.parametrize("kind", ["_metadata", "trimmed"])
def test_an_unusual_state_dict_is_saved_and_resumed(tmp_path, kind):
    for name, *more in (("whole",), ("cut", "training.stop_at_step=2"), ("cut",)):
        runner.run(config(tmp_path / name, *more, model=part("Odd", kind=kind)))
    assert_same_bits(tmp_path / "cut", tmp_path / "whole")
    assert torch.equal(
        runner.load(tmp_path / "cut", trust=True)[0].weight, weights(tmp_path / "cut")["0.weight"]
    )


class Wordy:
    def after_update(self, model, progress, outcome):
        pass

    def state_dict(self):
        return {"phase": "warm"}


class Remembering(torch.optim.SGD):
    def step(self):
        self.state[self.param_groups[0]["params"][0]]["history"] = iter([])


@pytest.mark.parametrize(
    ("parts", "named"),
    [
        ({"model": part("Odd", kind="complex128")}, "phase, of torch.complex128"),
        ({"model": part("Odd", kind="sparse")}, "adjacency"),
        ({"model": part("Odd", kind="lazy")}, "0.weight"),
        ({"model": part("Odd", kind="_extra_state")}, "_extra_state"),
        ({"training": {"callbacks": [part("Wordy")]}}, "phase"),
        ({"optimizer": part("Remembering")}, "history"),
        ({"loss": part("Regression", fault="recipe")}, "recipe"),
    ],
)
def test_what_cannot_be_saved_is_refused_before_a_step_is_lost(tmp_path, parts, named):
    with pytest.raises(runner.InputError, match=f"{named}.*cannot be saved|{named}: this entry"):
        runner.run(config(tmp_path / "run", **parts))
    assert not (tmp_path / "run/metrics.jsonl").exists() or rows(tmp_path / "run") == []


def test_a_file_written_in_parts_is_the_librarys(tmp_path):
    tensors = {"flag": torch.tensor(True), "é": torch.randn(3, 2).T, "none": torch.ones(0, 2).bfloat16()}
    tensors |= {
        "wave": torch.randn(3, dtype=torch.cfloat),
        "odd": torch.arange(3).char(),
        "step": torch.tensor(3),
    }
    (tmp_path / "file").write_bytes(b"".join(serialised(tensors, {"note": "text"})))
    torch.testing.assert_close(load_file(tmp_path / "file"), tensors, atol=0, rtol=0)


class Regression(Task):
    objective = "mse"

    def __init__(self, fault=None):
        self.fault = fault

    def prepare(self, model, statistics):
        return model | ({"width": np.int64(7)} if self.fault == "recipe" else {})

    def collate(self, samples, draw):
        return {"pair": torch.utils.data.default_collate(samples), "step": draw.step}

    def counts(self, batch):
        return {"miscounted": {"MSE": 1.0}, "uncounted": {}}.get(
            self.fault, {"mse": len(batch["pair"][0]), "step": 1}
        )

    def loss_weights(self, progress):
        return {"mse": 1.0, "step": 0.0}

    def inputs(self, batch):
        return batch["pair"][0].float()

    def loss_from(self, output, batch):
        errors = (output - batch["pair"][1]).square().sum(1)
        sums = {
            "mse": errors if self.fault == "unsummed" else errors.sum(),
            "step": torch.tensor(batch["step"]),
        }
        return {"step": sums["step"]} if self.fault == "omitted" else sums

    def score_sums(self, model, batch):
        errors = (self.call(model, batch) - batch["pair"][1]).square().sum(1)
        return {"mse": errors if self.fault == "unsummed score" else errors.sum(), "count": len(errors)}

    def scores(self, sums, source):
        return {"mse": sums["mse"] / sums["count"]}


def test_a_task_of_inputs_and_loss_is_told_the_step(tmp_path):
    for more in (["training.stop_at_step=2"], []):
        runner.run(config(tmp_path, *more, loss=part("Regression")))
    assert [row["loss/step"] for row in rows(tmp_path) if row["split"] == "train"] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("miscounted", "counts has the terms MSE, but its loss_weights only mse, step"),
        ("omitted", "counts the loss term mse, but gives no scalar"),
        ("unsummed", "counts the loss term mse, but gives no scalar"),
        ("unsummed score", "gives 'mse' in several shapes"),
    ],
)
def test_a_term_that_would_not_train_is_refused(tmp_path, fault, message):
    with pytest.raises(runner.InputError, match=message):
        runner.run(config(tmp_path, loss=part("Regression", fault=fault)))


def test_a_task_that_counts_nothing_is_stopped(tmp_path):
    with pytest.raises(runner.InputError, match="counted no loss term"):
        runner.run(config(tmp_path, loss=part("Regression", fault="uncounted")))


def pack(samples):
    return tuple(torch.stack(side)[None] for side in zip(*samples, strict=True))


def one_label(samples):
    x, y = torch.utils.data.default_collate(samples)
    return x, y[:, 0]


def flat_errors(prediction, target):
    return (prediction - target).square().flatten()


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(
    ("collate", "loss", "message"),
    [
        ("pack", {"_target_": "torch.nn.MSELoss", "reduction": "none"}, "1 values for 4 samples"),
        (None, part("flat_errors", _partial_=True), "8 values for 4 samples"),
        ("one_label", {"_target_": "torch.nn.MSELoss", "reduction": "none"}, r"broadcasts.*\(4, 1\).*\(4,\)"),
    ],
)
def test_a_loss_is_never_broadcast(tmp_path, collate, loss, message):
    job = config(tmp_path, loss=loss)
    job["data"]["collate"] = collate and part(collate, _partial_=True)
    if collate == "one_label":
        job["model"] = {"_target_": "torch.nn.Linear", "in_features": 3, "out_features": 1}
    with pytest.raises(runner.InputError, match=message):
        runner.run(job)


def doubled(samples):
    x, y = torch.utils.data.default_collate(samples)
    return x, 2 * y


class WithPenalty(Net):
    def forward(self, x):
        return 0 * super().forward(x), {"size": torch.ones(len(x))}


def test_each_source_of_a_mix_has_its_own_collate_and_loss_weights(tmp_path):
    job = config(tmp_path, "training.batch_size=11", "training.steps=2", model=part("WithPenalty"))
    second = job["data"] | {"collate": part("doubled", _partial_=True), "auxiliary_losses": {"size": 3.0}}
    runner.run(job | {"data": {"_target_": "runner.data.Mix", "sources": {"a": job["data"], "b": second}}})
    plain = float(Points(11).y.square().mean())
    assert [row["loss"] for row in rows(tmp_path)[:2]] == pytest.approx([plain, 4 * plain + 3])


class Heads(nn.Linear):
    def __init__(self, tasks):
        super().__init__(3, len(tasks))


def test_a_model_may_have_an_argument_called_tasks(tmp_path):
    scores = runner.run(config(tmp_path, model=part("Heads", tasks=["gap", "density"])))["val"]
    assert json.loads(cli("evaluate", tmp_path, cwd=tmp_path).stdout.splitlines()[-1]) == scores


def test_built_in_data_needs_a_loss(tmp_path):
    assert "this data needs one" in cli("loss=null", cwd=tmp_path, status=2).stderr


def test_only_the_command_line_tunes_the_allocator(tmp_path, monkeypatch):
    monkeypatch.setattr("runner.jobs.dispatch.keep_freed_memory", pytest.fail)
    assert runner.run(config(tmp_path))["status"] == "finished"


class Misspelt(Regression):
    objective = "mes"


def test_an_objective_that_is_no_metric_is_refused(tmp_path):
    with pytest.raises(runner.InputError, match=r"objective 'mes' is not among its metrics.*'mse'"):
        runner.run(config(tmp_path, loss=part("Misspelt")))


CHECKED = []


class Checking(Regression):
    """Notes the output width of each model that it checks, and refuses the width `refused`."""

    def __init__(self, refused=None):
        super().__init__()
        self.refused = refused

    def check_at_start(self, model, to_device):
        assert not torch.is_grad_enabled()
        CHECKED.append(model(to_device(torch.ones(1, 3))).shape[1])
        if CHECKED[-1] == self.refused:
            raise runner.InputError("This model is unsuitable.")

    def call(self, model, batch):
        return super().call(model, batch)[:, :2]


def checked_run(folder, widths, *keys, refused=None):
    """Returns a config with one task for each output width, or without `tasks` if there is one width."""
    job = config(folder, *keys, loss=part("Checking", refused=refused))
    models = [{"_target_": "torch.nn.Linear", "in_features": 3, "out_features": width} for width in widths]
    if len(widths) == 1:
        return job | {"model": models[0]}
    data = job.pop("data")
    return job | {"tasks": {f"task{n}": {"data": data, "model": model} for n, model in enumerate(models)}}


@pytest.mark.parametrize("widths", [[2], [2, 5]])
def test_each_task_checks_its_own_model_once_at_each_start(tmp_path, widths):
    for more in (["training.stop_at_step=2"], []):
        CHECKED.clear()
        runner.run(checked_run(tmp_path, widths, *more))
        assert widths == CHECKED


@pytest.mark.parametrize("widths", [[2], [2, 5]])
def test_a_failed_check_at_start_stops_the_run_before_any_update(tmp_path, monkeypatch, widths):
    monkeypatch.setattr(GradientRule, "update", lambda *_: pytest.fail("The run made an update."))
    with pytest.raises(runner.InputError, match="This model is unsuitable"):
        runner.run(checked_run(tmp_path / "run", widths, refused=widths[-1]))
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_a_start_that_crashed_in_the_users_code_gives_way_to_the_corrected_one(tmp_path):
    with pytest.raises(AttributeError):
        runner.run(config(tmp_path, model=part("Published", dtype="bloat16")))
    assert runner.run(config(tmp_path, model=part("Published", dtype="bfloat16")))["step"] == 4
