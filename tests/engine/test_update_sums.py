"""A custom task's loss gets a sum over the whole update, and logs such sums, at any layout."""

import pytest
import torch

import runner
from runner.contracts import Task, sum_over_update
from tests.support.parts import own
from tests.support.runs import assert_same_result, compose, rows, train_all


class Weighted(Task):
    """Weighs each sample's error by the share of the update's samples whose first output is positive."""

    objective = "mse"
    logged_sums = ("positive",)

    def __init__(self, is_declared=True, calls=1, in_validation=False):
        self.uses_update_sum, self.calls, self.in_validation = is_declared, calls, in_validation

    def collate(self, samples, draw):
        return torch.utils.data.default_collate(samples)

    def counts(self, batch):
        return {"weighted": len(batch[0]), "plain": len(batch[0])}

    def loss_weights(self, progress):
        return {"weighted": 1.0, "plain": 0.0}

    def inputs(self, batch):
        return batch[0]

    def loss_from(self, output, batch):
        is_positive, error = output[:, 0] > 0, (output - batch[1]).square().sum()
        totals = torch.stack([is_positive.sum(), torch.ones_like(is_positive).sum()])
        for _ in range(self.calls):
            totals = sum_over_update(totals)
        return {"weighted": error * totals[0] / totals[1], "plain": error, "positive": is_positive.sum()}

    def score_sums(self, model, batch):
        error = (self.call(model, batch) - batch[1]).square().sum()
        return {"mse": sum_over_update(error) if self.in_validation else error}

    def scores(self, sums, source):
        return {"mse": float(sums["mse"])}


def config(folder, *keys, **arguments):
    keys = ["training.steps=2", "training.batch_size=5", "training.precision=fp64", *keys]
    task = {"_target_": f"{__name__}.Weighted", **arguments}
    return own(compose(folder, "logging.every_steps=1", *keys)) | {"loss": task}


@pytest.mark.slow
def test_the_sum_covers_all_ranks_and_micro_batches(tmp_path):
    layouts = {"ranks": [], "dummy": ["training.micro_batch_size=1", "training.zero_stage=3"]}
    train_all([config(tmp_path / name, *keys) for name, keys in layouts.items()], 2)
    runner.run(config(tmp_path / "alone"))
    for name in layouts:
        assert_same_result(tmp_path / name, tmp_path / "alone")
        updates = [row for row in rows(tmp_path / name) if row["split"] == "train"]
        assert any(0 < row["positive"] < 5 for row in updates)
        for row in updates:
            assert row["loss"] == pytest.approx(row["loss/plain"] * row["positive"] / 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"is_declared": False}, "must set uses_update_sum"),
        ({"calls": 0}, "exactly once"),
        ({"calls": 2}, "exactly once"),
        ({"in_validation": True}, "validation has no update"),
    ],
)
def test_a_call_that_would_depend_on_the_layout_is_refused(tmp_path, arguments, message):
    with pytest.raises(runner.InputError, match=message):
        runner.run(config(tmp_path, **arguments))
