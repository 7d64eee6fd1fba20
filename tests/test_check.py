"""`runner.testing.check` finds each kind of broken promise."""

import pytest
import torch

import runner
from tests.engine.test_own_parts import Regression
from tests.support.parts import Net, own
from tests.support.runs import TINY_DARCY, compose


class Careless(Regression):
    def initialise(self, model):
        model.shift = 1.0

    def inputs(self, batch):
        return batch["pair"][0]

    def loss_from(self, output, batch):
        return super().loss_from(output - output.mean(0), batch)


class Drifting(Net):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += self.training
        return super().forward(x + self.shift) * (1 + self.training * self.calls)


@pytest.mark.slow
def test_each_broken_promise_is_named(tmp_path):
    parts = {"model": {"_target_": f"{__name__}.Drifting"}, "loss": {"_target_": f"{__name__}.Careless"}}
    with pytest.raises(AssertionError) as failure:
        runner.testing.check(own(compose(tmp_path)) | parts)
    names = [line.partition(" fails")[0] for line in str(failure.value).splitlines()]
    assert names == ["split batch = whole", "two ranks = one", "resumed = unbroken", "loaded = trained"]


@pytest.mark.slow
def test_fields_pass_and_nothing_is_left_behind(tmp_path):
    runner.testing.check(
        compose(tmp_path / "run", *TINY_DARCY, "schedule.warmup_steps=100", "sharding=zero2")
    )
    assert not list(tmp_path.iterdir()) and torch.get_default_dtype() == torch.float32
