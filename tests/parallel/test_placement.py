"""Pipelines and experts give one process's weights, and their checkpoints depend on neither."""

import pytest
import torch

import runner
from tests.parallel.harness import assert_layouts_equal_one_process
from tests.support.layouts import LAYOUTS, MODELS, OPTIMIZERS, assert_layouts_are_exact
from tests.support.marks import slow_except
from tests.support.parts import own
from tests.support.runs import TINY_DARCY, compose, train_all, weights

RESUMED = {2: LAYOUTS[2][1::2], 3: LAYOUTS[3][1::4], 4: LAYOUTS[4][1::4]}
"""These have a tied weight in a pipeline, or experts, both with and without sharding."""


@pytest.mark.parametrize("processes", slow_except(RESUMED, 2))
def test_a_layout_equals_one_process_and_resumes(tmp_path, processes):
    optimizers = ["hybrid_muon"] if processes == 2 else OPTIMIZERS  # It has Adam's state for some weights.
    assert_layouts_are_exact(tmp_path, RESUMED[processes], processes, optimizers=optimizers)


@pytest.mark.slow
@pytest.mark.parametrize("processes", LAYOUTS)
def test_the_other_layouts_equal_one_process(tmp_path, processes):
    others = [layout for layout in LAYOUTS[processes] if layout not in RESUMED[processes]]
    assert_layouts_equal_one_process(tmp_path, others, processes)


@pytest.mark.slow
def test_initial_weights_depend_on_no_layout(tmp_path):
    def config(model, key):
        return MODELS[model](tmp_path / model / key, "training.steps=0", f"training.{key}")

    cases = [("transolver", "zero_stage=3"), ("tied", "zero_stage=2")]
    cases += [(model, "pipeline_parallel=2") for model, _ in cases]
    train_all([config(*case) for case in cases], 2)
    for model, key in cases:
        runner.run(alone := config(model, "processes=1"))
        torch.testing.assert_close(weights(tmp_path / model / key), weights(alone["run_dir"]), atol=0, rtol=0)


def test_what_cannot_be_laid_out_is_refused(tmp_path):
    cases = {
        "no pipeline_plan": own(compose(tmp_path / "a", "training.pipeline_parallel=2")),
        "needs an expert_plan": own(compose(tmp_path / "b", "training.expert_parallel=2")),
        "must add up": MODELS["tied"](
            tmp_path / "c", "training.pipeline_parallel=2", "training.pipeline_split=[1,1]"
        ),
        "optimizer=lkf": compose(
            tmp_path / "d", *TINY_DARCY, "optimizer=lkf", "training.pipeline_parallel=2"
        ),
    }
    with pytest.raises(runner.InputError, match="pipeline_parallel"):
        runner.run(cases.pop("optimizer=lkf"))
    for message, result in zip(cases, train_all(cases.values(), 2, may_fail=True), strict=True):
        assert (result["exit_status"], message in result["message"]) == (2, True), result
