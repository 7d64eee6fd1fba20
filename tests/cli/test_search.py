"""A search follows the direction of its runs' objective."""

import pytest
import yaml

from runner.store.stored_run import runs_in
from tests.support.project import MINE, write_project
from tests.support.runs import cli

SEARCH = [*MINE, "multirun_sweeps=optuna", "hydra.sweeper.n_trials=3", "hydra.sweep.dir=search"]
SEARCH += ["hydra.sweeper.sampler.seed=1"]
R2 = ["+metrics.r2._target_=torchmetrics.R2Score", "best.score=r2"]


def assert_found(best, folder):
    trials = {run.summary["objective"]: run.config["schedule"]["start_lr"] for run in runs_in(folder)}
    results = yaml.safe_load((folder / "optimization_results.yaml").read_text())
    assert len(trials) == 3
    assert results["best_value"] == best(trials)
    assert results["best_params"] == {"schedule.start_lr": trials[best(trials)]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "best"),
    [([], min), (R2, max), (["best.mode=max", "hydra.sweeper.direction=maximize"], max)],
    ids=["loss", "metric", "given"],
)
def test_the_result_is_the_best_trial_with_its_true_value(tmp_path, keys, best):
    cli(*SEARCH, *keys, cwd=write_project(tmp_path))
    assert_found(best, tmp_path / "search")
    cli("resume", "search", cwd=tmp_path)
    assert_found(best, tmp_path / "search")


@pytest.mark.slow
def test_a_trial_that_keeps_its_best_model_is_valued_by_it(tmp_path):
    keys = ["best.mode=max", "best.keep=1", "validation.every_steps=1"]
    cli(*SEARCH, *keys, cwd=write_project(tmp_path))
    summaries = [run.summary for run in runs_in(tmp_path / "search")]
    value = yaml.safe_load((tmp_path / "search/optimization_results.yaml").read_text())["best_value"]
    assert value == max(each["best"][0]["score"] for each in summaries)
    assert value > max(each["objective"] for each in summaries)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "direction", "trials"), [(["best.mode=max"], "minimize", 0), ([], "maximize", 1)]
)
def test_a_direction_against_the_objective_is_refused(tmp_path, keys, direction, trials):
    done = cli(*SEARCH, *keys, f"hydra.sweeper.direction={direction}", cwd=write_project(tmp_path), status=2)
    assert f"hydra.sweeper.direction={direction}" in done.stderr
    assert len(runs_in(tmp_path)) == trials
