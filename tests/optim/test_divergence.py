"""A Kalman filter that diverges stops, and a healthy one does not."""

import random

import pytest
import torch

import runner
from runner.engine.divergence import ResidualTrend
from tests.support.parts import own
from tests.support.runs import assert_same_bits, compose, last_checkpoint, summary, train_all


def first_stop(residuals):
    trend, last = ResidualTrend(), len(residuals) - 1
    return next((step for step, size in enumerate(residuals) if trend.add(size, 4, step == last)), None)


@pytest.mark.parametrize(
    ("residuals", "step"),
    [
        ([1] * 30 + [5] * 30, 49),
        ([1] * 30 + [5] * 10, 39),
        ([1] * 30 + [5, 5, 5, 1] * 30, 100),
        ([1] * 30 + [1000] * 30, 32),
        ([1] + [100] * 30, 20),
        ([1] * 100 + [1.005**step for step in range(400)], 397),
        ([1] * 30 + [5] * 19 + [1] * 30, None),
        ([1] * 30 + [1e6, 1e6] + [1] * 30, None),
        ([1] + [1e-14] * 200 + [1e-9] * 50, None),
    ],
    ids=[
        "jump",
        "at the end",
        "wavering",
        "explosion",
        "at once",
        "drift",
        "recovers",
        "outlier",
        "exact fit",
    ],
)
def test_when_residuals_stop_a_run(residuals, step):
    assert first_stop(residuals) == step


@pytest.mark.parametrize("hard", [0.05, 0.2, 0.4, 0.6])
def test_a_mix_of_easy_and_hard_batches_is_no_divergence(hard):
    draw = random.Random(0)
    residuals = [(100 if draw.random() < hard else 1) * draw.lognormvariate(0, 0.3) for _ in range(20_000)]
    assert first_stop(residuals) is None


class Derail:
    """From step 25 on, pushes the output further off than the filter can correct."""

    def after_update(self, model, progress, outcome):
        if progress.step >= 24:
            model[4].bias.add_(10)


def derailed(folder, rule, *keys):
    keys = [f"optimizer.rule={rule}", f"training.callbacks=[{{_target_:{__name__}.Derail}}]", *keys]
    keys += ["training.steps=48", "checkpoint.every_steps=6", "checkpoint.keep=1", "training.precision=fp64"]
    return own(compose(folder, "optimizer=lkf", "validation.every_steps=48", *keys))


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["scaled", "deepmd"])
def test_it_stops_and_keeps_the_last_good_checkpoint(tmp_path, rule):
    with pytest.raises(runner.RunError, match="Kalman filter diverges") as unbroken:
        runner.run(derailed(tmp_path / "run", rule))
    assert summary(tmp_path / "run")["status"] == "failed"
    assert last_checkpoint(tmp_path / "run").folder.name == "step_00000024"
    assert last_checkpoint(tmp_path / "run").tensors["model/4.bias"].abs().max() < 5
    assert not (tmp_path / "run/model.safetensors").exists()
    with pytest.raises(runner.RunError) as resumed:
        runner.run(derailed(tmp_path / "run", rule))
    assert str(resumed.value) == str(unbroken.value)

    for name in ("run", "unwatched"):
        runner.run(derailed(tmp_path / name, rule, "optimizer.divergence_factor=null"))
    assert_same_bits(tmp_path / "run", tmp_path / "unwatched")


@pytest.mark.slow
def test_all_ranks_stop(tmp_path):
    (result,) = train_all([derailed(tmp_path, "scaled")], 2, may_fail=True)
    assert result["exit_status"] == 1 and "Kalman filter diverges" in result["message"]
    assert all(
        map(torch.all, map(torch.isfinite, last_checkpoint(tmp_path).tensors.within("model").values()))
    )
