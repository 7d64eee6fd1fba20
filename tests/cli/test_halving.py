"""`sweep.halving` drops the worst jobs early, and leaves no trace in those that go on."""

import math
import signal

import pytest

from runner.config.overrides import apply
from runner.experiment import halving
from runner.store.files import write_json
from runner.store.run_directory import RunDirectory
from runner.store.stored_run import StoredRun, runs_in
from tests.support.parts import snapshot
from tests.support.runs import assert_same_bits, cli
from tests.support.sweeps import SWEEP, WITH_MISHAPS, ends, order_mishap, starts, write_sweep_project

# The length comes from the epochs: 18 steps, with rungs at 2 and 6. Validations come every 4 steps.
LONG = [*SWEEP, WITH_MISHAPS, "training.steps=null", "training.epochs=4.5", "best.keep=2", "best.patience=9"]
RATES = "schedule.start_lr=0.0001,0.01,0.001,0.003"
HALVED = [("stopped", 2), ("finished", 18), ("stopped", 2), ("stopped", 6)]


@pytest.fixture
def project(tmp_path):
    return write_sweep_project(tmp_path)


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    """The grid without halving."""
    project = write_sweep_project(tmp_path_factory.mktemp("full"))
    cli(*LONG, RATES, "checkpoint.every_steps=2", "checkpoint.keep=null", cwd=project)
    return project / "sweep"


def dropped(sweep):
    return [job.summary.get("dropped_at_step") for job in runs_in(sweep)]


@pytest.mark.slow
def test_survivors_have_the_bits_of_whole_runs_and_dropped_jobs_can_be_finished(project, full):
    sweep = project / "sweep"
    note = "+hydra.callbacks.note._target_=tests.support.parts.NoteObjective"
    assert cli(*LONG, RATES, "sweep.halving=3", note, cwd=project).stdout.count("\nobjective ") == 4
    assert (ends(sweep), dropped(sweep)) == (HALVED, [2, None, 2, 6])
    assert_same_bits(sweep / "1", full / "1")
    told = cli("evaluate", full / "3", f"weights={full / '3/checkpoints/step_00000006'}", cwd=project).stdout
    assert f'"loss": {StoredRun(sweep / "3").summary["rungs"]["6"]}' in told

    before = [snapshot(job.path) for job in runs_in(sweep)]
    cli("resume", "sweep", cwd=project)
    assert [snapshot(job.path) for job in runs_in(sweep)] == before
    assert "only a sweep" in cli("resume", "sweep/0", "sweep.halving=3", cwd=project, status=2).stderr
    cli("resume", "sweep", "tags=[first]", cwd=project)
    assert (ends(sweep), [job.config["tags"] for job in runs_in(sweep)]) == (HALVED, [["first"]] * 4)
    cli("resume", "sweep/0", cwd=project)
    cli("resume", "sweep", "sweep.halving=null", cwd=project)
    for job in "023":
        assert_same_bits(sweep / job, full / job)


@pytest.mark.slow
def test_a_sweep_that_is_stopped_or_killed_makes_the_same_decisions(project, full):
    sweep = project / "sweep"
    assert (
        "waits for stopped jobs"
        in cli(*LONG, RATES, "sweep.halving=3", "training.stop_at_step=1", cwd=project).stdout
    )
    assert (ends(sweep), dropped(sweep)) == ([("stopped", 1)] * 4, [None] * 4)
    assert (
        "has yet to rank"
        in cli("resume", "sweep", "resume.reset_optimizer=true", cwd=project, status=2).stderr
    )
    for rate, step in ((0.001, 2), (0.003, 5), (0.01, 11)):
        order_mishap(project, rate, step, "os.kill(os.getpid(), 9)")
        cli("resume", "sweep", cwd=project, status=-signal.SIGKILL)
    cli("resume", "sweep", cwd=project)
    assert ends(sweep) == HALVED
    assert_same_bits(sweep / "1", full / "1")


@pytest.mark.slow
def test_a_sweep_grows_and_halves_in_parallel_and_a_killed_job_keeps_its_chance(project, full):
    sweep = project / "sweep"
    cli(*LONG, "schedule.start_lr=0.0001", "sweep.halving=3", cwd=project)
    order_mishap(project, 0.01, 2, "os.kill(os.getpid(), 9)")
    cli(*LONG, RATES, "sweep.halving=3", "sweep.parallel=2", cwd=project)
    assert ends(sweep) == [("finished", 18), *HALVED[1:]]
    assert_same_bits(sweep / "1", full / "1")
    before = starts(sweep)
    cli(*LONG, "schedule.start_lr=0.001", "sweep.halving=3", cwd=project)
    assert starts(sweep) == before


@pytest.mark.slow
def test_the_preset_follows_the_objective_and_ranks_a_diverged_job_last(project):
    keys = [
        "multirun_sweeps=halving",
        "schedule.start_lr=1e30,0.01,0.0001",
        "training.steps=18",
        "best.mode=max",
    ]
    cli(*SWEEP, *keys, cwd=project, status=1)
    assert [status for status, _ in ends(project / "sweep")] == ["failed", "stopped", "finished"]


def test_jobs_without_validation_data_are_refused(project):
    done = cli(*SWEEP, "data.val=null", "seed=0,1", "sweep.halving=3", cwd=project, status=2)
    assert "ranks the jobs on their validation data" in done.stderr
    assert starts(project / "sweep") == [1, 0]


def promoted(tmp_path, *jobs, failed=()):
    """Ranks made-up jobs at a ninth. Each is its config's values, and the entries of its summary."""
    paths = [tmp_path / str(number) for number in range(len(jobs))]
    for path, (keys, entries) in zip(paths, jobs, strict=True):
        config = {"training.steps": 90, "loss._target_": "Loss", "model._target_": path.name} | keys
        RunDirectory(path).write_config(apply({}, config))
        summary = {"status": "stopped", "step": 10, "objective_scores": ["error"], "objective_mode": "min"}
        write_json(path / "summary.json", summary | entries)
        write_json(
            path / "provenance.json", {"amendments": [], "events": [], "data": {"val": keys.get("note", "")}}
        )
    ranking = halving.rank(paths, [paths[number] for number in failed], 9, 3)
    return sorted(int(path.name) for path in ranking.promoted)


def at_rung(value, **config):
    return config, {"rungs": {"10": value}}


def test_seeds_go_on_or_stop_together_by_their_mean(tmp_path):
    values = {"lucky": (0.1, 0.9), "steady": (0.4, 0.4), "diverged": (0.0, math.nan)}
    jobs = [
        at_rung(value, model={"_target_": name}, seed=seed)
        for name in values
        for seed, value in enumerate(values[name])
    ]
    assert promoted(tmp_path, *jobs) == [2, 3]


def test_failed_jobs_count_but_never_go_on(tmp_path):
    assert promoted(tmp_path, at_rung(None), ({}, {"step": 3}), at_rung(2.0), at_rung(1.0), failed=[1]) == [
        2,
        3,
    ]


def test_each_job_is_ranked_at_a_ninth_of_its_own_length_or_at_its_early_end(tmp_path):
    longer = {"training.steps": 900}, {"step": 100, "rungs": {"100": 0.3}}
    early = {}, {"status": "finished", "step": 4, "total_steps": 4, "objective": 0.2}
    assert promoted(tmp_path, at_rung(0.5), longer, early, at_rung(0.4)) == [1, 2]


def test_a_job_that_passed_the_rung_unranked_takes_no_place(tmp_path):
    assert promoted(tmp_path, ({}, {"step": 50, "objective": 0.0}), at_rung(0.5), at_rung(0.4)) == [0, 2]


def test_only_jobs_with_the_same_objective_compete(tmp_path):
    def job(value, score, **config):
        return config, {"rungs": {"10": value}, "objective_scores": [score]}

    others = [job(0.1, "error"), job(0.2, "error"), job(9.0, "loss"), job(8.0, "loss")]
    others += [job(70.0, "loss", **{"loss.weight": 10}), job(0.9, "error", note="other data")]
    assert promoted(tmp_path, *others) == [0, 3, 4, 5]
