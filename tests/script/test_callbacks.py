"""Callbacks that see the validations, and that end a run."""

import math
import sys

import numpy as np
import pytest
import torch

import runner
from tests.support.classifier import classifier
from tests.support.forks import fork
from tests.support.runs import assert_same_bits, assert_same_result, rows, summary, train_all


class Counter:
    """Shrinks the weights after each validation, and ends the run after `limit` of them."""

    def __init__(self, limit):
        self.limit, self.count = limit, 0

    def after_validation(self, model, progress, metrics):
        self.count += 1
        model.last.weight.mul_(0.5)
        return self.count == self.limit or {"count": self.count, "seen": metrics["loss"], "at": progress.step}

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = int(state["count"])


class LastRankStops:
    def after_update(self, model, progress, outcome):
        is_last = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 1
        return torch.tensor(progress.step == 3 and is_last)


class Confused:
    def after_validation(self, model, progress, metrics):
        return "stop"


def config(run_dir, name, *keys, **arguments):
    result = classifier(run_dir, "training.steps=20", *keys)
    result["training"]["callbacks"] = [{"_target_": f"{__name__}.{name}", **arguments}]
    return result


def test_after_validation_sees_each_validation_and_may_end_the_run(tmp_path):
    result = runner.run(config(tmp_path / "a", "Counter", "validation.max_samples=4", limit=3))
    assert (result["status"], result["step"]) == ("finished", 9)
    *earlier, last = [row for row in rows(tmp_path / "a") if row["split"] == "val"]
    assert [(row["count"], row["at"]) for row in earlier] == [(1, 3), (2, 6)]
    assert all(row["seen"] == row["loss"] and row["subset_samples"] == 4 for row in earlier)
    # The final metrics are those of the model file, on all samples, although the callback has changed it.
    with runner.start(config(tmp_path / "a", "Counter", "validation.max_samples=4", limit=3)) as run:
        assert runner.val_epoch(run)["loss"] == last["loss"] == result["objective"]


def test_such_a_run_resumes_exactly_but_not_with_other_validations(tmp_path):
    runner.run(config(tmp_path / "a", "Counter", limit=3))
    for step in (3, 7):
        runner.run(config(tmp_path / "b", "Counter", f"training.stop_at_step={step}", limit=3))
    with pytest.raises(runner.InputError, match=r"validation\.every_steps=1: the run began with"):
        runner.run(config(tmp_path / "b", "Counter", "validation.every_steps=1", limit=3))
    assert summary(tmp_path / "b")["status"] == "stopped"
    with runner.start(config(tmp_path / "b", "Counter", limit=3)) as run:
        assert not math.isnan(runner.train_epoch(run)["loss"])
        assert math.isnan(runner.train_epoch(run)["loss"])  # The validation that was due has ended the run.
    assert_same_bits(tmp_path / "b", tmp_path / "a")


def test_one_rank_can_end_the_run_after_an_update(tmp_path):
    assert runner.run(config(tmp_path / "one", "LastRankStops"))["step"] == 4
    (result,) = train_all([config(tmp_path / "two", "LastRankStops")], processes=2)
    assert (result["status"], result["step"]) == ("finished", 4)
    assert_same_result(tmp_path / "two", tmp_path / "one")


def test_a_callback_that_cannot_work_is_refused(tmp_path):
    with pytest.raises(runner.InputError, match="or True to end the run"):
        runner.run(config(tmp_path / "a", "Confused"))
    without = config(tmp_path / "b", "Counter", limit=3)
    del without["data"]["val"]
    with pytest.raises(runner.InputError, match="needs validation data"):
        runner.run(without)


class Historian:
    """Keeps plain values, as a callback that is written without a thought of checkpoints does."""

    def __init__(self):
        self.losses, self.best, self.count, self.flag, self.array = [], None, 0, False, np.zeros(2)

    def after_validation(self, model, progress, metrics):
        self.losses.append(metrics["loss"])
        self.best = None if progress.step < 5 else min(self.losses)
        self.count, self.flag, self.array = self.count + 1, not self.flag, self.array + 1
        return {"types": len({type(value) for value in vars(self).values()}), "total": sum(self.losses)}

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.slow
def test_plain_values_in_a_callbacks_state_come_back_as_they_were(tmp_path):
    runner.run(config(tmp_path / "a", "Historian"))
    for step in (0, 4, 7, "null"):
        runner.run(config(tmp_path / "b", "Historian", f"training.stop_at_step={step}"))
    assert_same_bits(tmp_path / "b", tmp_path / "a")


def test_a_fork_with_other_callbacks_goes_on_where_the_parents_have_ended_it(tmp_path):
    runner.run(config(tmp_path / "parent", "Counter", limit=2))
    assert summary(fork(tmp_path / "parent", tmp_path / "a", "training.callbacks=[]"))["step"] == 20
    assert summary(fork(tmp_path / "parent", tmp_path / "b", "training.callbacks.0.limit=4"))["step"] == 12


class Quitter:
    def after_update(self, model, progress, outcome):
        sys.exit(0)


def test_sys_exit_is_a_failure_of_the_run_alone(tmp_path):
    with pytest.raises(runner.RunError, match=r"sys\.exit\(0\).*returning True"):
        runner.run(config(tmp_path, "Quitter"))
    assert summary(tmp_path)["status"] == "failed"
