"""Pipelines and experts give one process's weights, and their checkpoints depend on neither."""

import pytest
import torch

import runner
from tests.support.layouts import LAYOUTS, MODELS, assert_layouts_are_exact
from tests.support.parts import own
from tests.support.runs import TINY_DARCY, compose, train_all, weights


@pytest.mark.parametrize("processes", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (3, 4))])
def test_a_layout_equals_one_process_and_resumes(tmp_path, processes):
    assert_layouts_are_exact(tmp_path, LAYOUTS[processes], processes)


@pytest.mark.parametrize("model", ["transolver", "tied"])
def test_initial_weights_depend_on_no_layout(tmp_path, model):
    layouts = [["zero_stage=3"], ["zero_stage=2"], ["pipeline_parallel=2"]]
    configs = [
        MODELS[model](tmp_path / str(number), "training.steps=0", *(f"training.{key}" for key in layout))
        for number, layout in enumerate(layouts)
    ]
    train_all(configs, 2)
    runner.run(MODELS[model](tmp_path / "alone", "training.steps=0"))
    for config in configs:
        torch.testing.assert_close(weights(config["run_dir"]), weights(tmp_path / "alone"), atol=0, rtol=0)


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
