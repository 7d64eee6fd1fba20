"""A custom optimizer is saved whole and resumes in any layout, or it is refused before training."""

import pytest
import torch

import runner
from tests.engine.test_updates import bare_loop
from tests.support import optimizers
from tests.support.parts import own
from tests.support.runs import assert_same_bits, assert_same_result, compose, train_all, weights

KEYS = ["training.steps=6", "training.batch_size=5", "training.precision=fp64", "training.max_grad_norm=null"]
GROUPS = "training.parameter_groups=[{match:'4.bias',lr_scale:3}]"
PORTABLE = ["Corrected", "Elementwise", "Lookahead", "Late", "torch.optim.NAdam"]


def config(folder, name, *keys):
    target = name if "." in name else f"{optimizers.__name__}.{name}"
    return own(compose(folder, "schedule=cosine", *KEYS, *keys)) | {"optimizer": {"_target_": target}}


@pytest.mark.parametrize("name", [*PORTABLE, "Noisy", "Normalised", "ByPosition"])
def test_stopping_changes_no_bit(tmp_path, name):
    keys = [] if name == "ByPosition" else [GROUPS]
    runner.run(config(tmp_path / "whole", name, *keys))
    for step in (2, 5, "null") if name == "Late" else (3, "null"):
        runner.run(config(tmp_path / "parts", name, *keys, f"training.stop_at_step={step}"))
    assert_same_bits(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.parametrize("name", ["Lookahead", "Noisy"])
def test_the_trial_leaves_a_bare_loops_weights(tmp_path, name):
    job = config(tmp_path / "run", name, "schedule.stop_lr_ratio=1")
    runner.run(job)

    def make(model):
        optimizer = getattr(optimizers, name)(model.parameters(), job["schedule"]["start_lr"])
        optimizer.step = torch.no_grad()(optimizer.step)
        return optimizer

    expected, _ = bare_loop(tmp_path / "start", job, make, lambda *_: None)
    torch.testing.assert_close(weights(tmp_path / "run"), expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    "names",
    [PORTABLE[:1], pytest.param([*PORTABLE[1:], "Noisy"], marks=pytest.mark.slow)],
    ids=["one", "others"],
)
def test_the_state_moves_between_layouts(tmp_path, names):
    def stretch(name, stage, stop):
        keys = [GROUPS, f"training.zero_stage={stage}", f"training.stop_at_step={stop}"]
        return config(tmp_path / name, name, *keys)

    stretches = [(3, 1), (1, 2), (0, 3), (2, 5)]
    train_all([stretch(name, *each) for name in names for each in stretches], 2)
    for name in names:
        assert runner.run(stretch(name, 0, "null"))["status"] == "finished"
    for name in set(names) - {"Noisy"}:
        runner.run(config(tmp_path / f"{name} alone", name, GROUPS))
        assert_same_result(tmp_path / name, tmp_path / f"{name} alone")


@pytest.mark.slow
def test_each_rank_gets_its_own_state_back(tmp_path):
    cases = [("Noisy", 1), ("Noisy", 3), ("ByPosition", 2), ("Elementwise", 3), ("Normalised", 0)]
    runs = [("whole", "null"), ("parts", 3), ("parts", "null")]
    configs = [
        config(tmp_path / f"{name}{stage}{run}", name, f"training.zero_stage={stage}", stop)
        for name, stage in cases
        for run, stop in ((run, f"training.stop_at_step={step}") for run, step in runs)
    ]
    train_all(configs, 2)
    for name, stage in cases:
        assert_same_bits(tmp_path / f"{name}{stage}parts", tmp_path / f"{name}{stage}whole")


@pytest.mark.slow
def test_what_cannot_be_sharded_or_moved_is_refused(tmp_path):
    for name in ("Normalised", "ByPosition"):
        runner.run(config(tmp_path / name, name, "training.stop_at_step=2"))
    cases = [
        ("new", "Normalised", 1, "depended on the others"),
        ("Normalised", "Normalised", 3, "depended on the others"),
        ("ByPosition", "ByPosition", 1, "cannot move to another layout"),
        ("other", "NotElementwise", 2, "elementwise = True"),
    ]
    configs = [config(tmp_path / run, name, f"training.zero_stage={stage}") for run, name, stage, _ in cases]
    for (*_, message), result in zip(cases, train_all(configs, 2, may_fail=True), strict=True):
        assert result["exit_status"] == 2 and message in result["message"]
    assert not (tmp_path / "new").exists()
    assert runner.run(config(tmp_path / "ByPosition", "ByPosition"))["status"] == "finished"


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("InClosure", [], "other weights after it was saved and restored"),
        ("WithIterator", [], "its counter is an iterator"),
        ("OwnRate", [], "changes the 'lr'"),
        ("torch.optim.LBFGS", [], "needs a closure"),
        ("Corrected", ["training.final_weight_decay=0.1"], "have no weight_decay"),
    ],
)
def test_what_cannot_work_is_refused_before_training(tmp_path, name, keys, message):
    with pytest.raises(runner.InputError, match=message):
        runner.run(config(tmp_path / "run", name, *keys))
    assert not (tmp_path / "run").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Lookahead", "Late", "torch.optim.NAdam"])
def test_the_state_moves_to_an_accelerator_and_back(tmp_path, name):
    for device, stop in (("cpu", 2), ("auto", 4), ("auto", 5), ("cpu", "null")):
        keys = [f"training.device={device}", "training.processes=1", f"training.stop_at_step={stop}"]
        runner.run(config(tmp_path / "moved", name, *keys))
    runner.run(config(tmp_path / "alone", name))
    assert_same_result(tmp_path / "moved", tmp_path / "alone")
