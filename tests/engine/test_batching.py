"""Ramp-up, token budgets and balancing keep the promises, on the image-and-text example of the docs."""

import shutil

import pytest
import yaml

import runner
from tests.support.folders import ROOT
from tests.support.runs import assert_same_bits, assert_same_result, cli, compose, rows, summary, train_all

EXAMPLE = ROOT / "docs" / "examples" / "image_text"
RAMP = {
    "batch_tokens": None,
    "batch_size": 7,
    "rampup": {"start": 1, "increment": 2, "samples": 9},
    "clock": "samples",
}
PLANS = {
    "budget": {"batch_tokens": 25},
    "ramp": RAMP,
    "ramp_in_order": RAMP | {"balance": False, "weighting": "sample"},
}


@pytest.mark.slow
def test_each_plan_keeps_the_layout_and_resume_promises(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    example = yaml.safe_load((EXAMPLE / "conf" / "experiment" / "captions.yaml").read_text())

    def config(plan, name, **layout):
        base = compose(
            tmp_path / plan / name,
            "training.precision=fp64",
            "logging.every_steps=2",
            "optimizer.weight_decay=0.3",
        )
        training = base["training"] | example["training"] | {"tokens": 150} | PLANS[plan] | layout
        return base | {part: example[part] for part in ("model", "loss", "data")} | {"training": training}

    starts = [("unbroken", None), ("resumed", 3), ("resumed", None)]
    layouts = {
        plan: {"zero_stage": stage, "micro_batch_tokens": 14}
        for plan, stage in zip(PLANS, (3, 0, 2), strict=True)
    }
    train_all(
        [config(plan, name, stop_at_step=stop, **layouts[plan]) for plan in PLANS for name, stop in starts], 3
    )
    for plan in PLANS:
        runner.run(config(plan, "alone"))
        assert_same_result(tmp_path / plan / "unbroken", tmp_path / plan / "alone")
        assert_same_bits(tmp_path / plan / "resumed", tmp_path / plan / "unbroken")
        last = rows(tmp_path / plan / "alone")[-2]
        assert 150 <= last["tokens"] < 230
        assert last["loss"] == pytest.approx(
            last["loss/main"] + 0.01 * last["loss/balance"] + 0.1 * last["loss/look_ahead"]
        )


@pytest.mark.slow
def test_the_example_learns_as_a_users_project(tmp_path):
    project = shutil.copytree(EXAMPLE, tmp_path / "project")
    cli("--config-dir", "conf", "experiment=captions", "run_dir=run", cwd=project)
    scores = summary(project / "run")["val"]
    assert scores["loss"] < scores["baseline/loss"] / 4
