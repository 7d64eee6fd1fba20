"""A sweep's jobs are found by their experiments, so that a later command runs only the new ones."""

import json
import shutil

import pytest
import yaml

from runner.store.stored_run import StoredRun
from tests.support.parts import snapshot
from tests.support.presets import DOMAINS
from tests.support.project import MINE, edit
from tests.support.runs import QUIET, TINY_DARCY, assert_same_bits, cli
from tests.support.sweeps import SWEEP, ends, jobs, starts, write_sweep_project

RATE = "schedule.start_lr"


@pytest.fixture
def project(tmp_path):
    return write_sweep_project(tmp_path)


@pytest.mark.slow
def test_only_new_jobs_run_whatever_the_order_and_the_spelling(project):
    sweep = project / "sweep"
    cli(*SWEEP, f"{RATE}=0.01,0.1", "seed=0", cwd=project)
    before = snapshot(sweep / "0") | snapshot(sweep / "1")
    note = "+hydra.callbacks.note._target_=tests.support.parts.NoteObjective"
    done = cli(*SWEEP, "seed=1,0", f"{RATE}=1e-1,1e-2", note, cwd=project)
    assert jobs(sweep, RATE, "seed") == {"0": (0.01, 0), "1": (0.1, 0), "2": (0.1, 1), "3": (0.01, 1)}
    assert snapshot(sweep / "0") | snapshot(sweep / "1") == before
    seen = [line for line in done.stdout.splitlines() if line.startswith("objective ")]
    assert seen == [f"objective {StoredRun(sweep / job).summary['objective']}" for job in "2310"]
    cli(*MINE, "training.threads=1", "seed=1", f"{RATE}=0.01", "run_dir=alone", cwd=project)
    assert_same_bits(sweep / "3", project / "alone")


@pytest.mark.slow
def test_a_smaller_command_leaves_the_other_jobs_to_resume(project):
    cli(*SWEEP, "seed=0,1", "training.stop_at_step=2", cwd=project)
    assert "other jobs (0)" in cli(*SWEEP, "seed=1,2", cwd=project).stdout
    assert ends(project / "sweep") == [("stopped", 2), ("finished", 6), ("finished", 6)]
    cli("resume", "sweep", cwd=project)
    assert (ends(project / "sweep"), starts(project / "sweep")) == ([("finished", 6)] * 3, [2, 2, 1])


@pytest.mark.slow
def test_a_swept_machine_key_tells_jobs_apart_and_another_does_not(project):
    stage = "training.zero_stage"
    cli(*SWEEP, f"{stage}=0,1", "training.stop_at_step=2", cwd=project)
    cli(*SWEEP, f"{stage}=2", cwd=project)
    cli(*SWEEP, f"{stage}=2,1,0", "training.micro_batch_size=2", cwd=project)
    assert jobs(project / "sweep", stage) == {"0": (0,), "1": (1,), "2": (2,)}
    assert starts(project / "sweep") == [2, 2, 1]


@pytest.mark.slow
def test_a_corrected_command_takes_the_folders_of_jobs_that_never_ran(project):
    cli(*SWEEP, "training.batch_size=0,4", cwd=project, status=1)
    assert "training.batch_size=0" in cli("resume", "sweep", cwd=project, status=1).stderr
    cli(*SWEEP, "training.batch_size=4,2,8", cwd=project)
    assert jobs(project / "sweep", "training.batch_size") == {"0": (2,), "1": (4,), "2": (8,)}
    assert ends(project / "sweep") == [("finished", 6)] * 3


@pytest.mark.slow
def test_named_folders_grow_and_are_never_shared(project):
    named = "hydra.sweep.subdir=seed_${seed}"
    cli(*SWEEP, named, "seed=1", cwd=project)
    cli(*SWEEP, named, "seed=0,1", cwd=project)
    assert jobs(project / "sweep", "seed") == {"seed_0": (0,), "seed_1": (1,)}
    before = snapshot(project / "sweep")
    assert (
        "hydra.sweep.subdir=seed_0"
        in cli(*SWEEP, named, "seed=0", f"{RATE}=0.1", cwd=project, status=2).stderr
    )
    assert snapshot(project / "sweep") == before


@pytest.mark.slow
def test_growth_after_an_edit_needs_a_choice(project):
    sweep = project / "sweep"
    cli(*SWEEP, "seed=0", cwd=project)
    before = snapshot(sweep)
    edit(project, "conf/experiment/mine.yaml", "batch_size: 4", "batch_size: 2")
    assert "training.batch_size: 4 in the job, now 2" in cli(*SWEEP, "seed=0,1", cwd=project, status=2).stderr
    edit(project)
    keys = [*SWEEP, "training.batch_size=4"]
    assert "add code=saved or code=current" in cli(*keys, "seed=0,1", cwd=project, status=2).stderr
    assert snapshot(sweep) == before
    cli(*keys, "seed=0,1", "code=saved", cwd=project)
    cli(*keys, "seed=0,1,2", "code=current", cwd=project)
    assert ["relu" in (sweep / job / "code/mine/layers.py").read_text() for job in "012"] == [
        True,
        True,
        False,
    ]
    assert starts(sweep) == [1, 1, 1]


@pytest.mark.slow
def test_resume_completes_a_planning_that_was_cut_short(project):
    sweep = project / "sweep"
    cli(*SWEEP, "seed=0,1", "training.stop_at_step=0", cwd=project)
    shutil.rmtree(sweep / "1")
    record = json.loads((sweep / "sweep.json").read_text())
    (sweep / "sweep.json").write_text(json.dumps(record | {"is_planning": True}))
    cli("resume", "sweep", cwd=project)
    assert (jobs(sweep, "seed"), ends(sweep)) == ({"0": (0,), "1": (1,)}, [("finished", 6)] * 2)


@pytest.mark.slow
def test_a_sweep_that_records_no_axes_grows(project):
    sweep = project / "sweep"
    cli(*SWEEP, "training.zero_stage=0,1", cwd=project)
    record = json.loads((sweep / "sweep.json").read_text())
    first_keys = ("arguments", "working_directory", "is_planned", "seed")
    (sweep / "sweep.json").write_text(json.dumps({"format": 1} | {key: record[key] for key in first_keys}))
    cli(*SWEEP, "training.zero_stage=2", cwd=project)
    assert (jobs(sweep, "training.zero_stage"), starts(sweep)) == (
        {"0": (0,), "1": (1,), "2": (2,)},
        [1, 1, 1],
    )


def as_planned_in_format_1(job, section, option):
    """Leaves only the job's config, without an option that format 1 did not have."""
    config = yaml.safe_load((job / "config.yaml").read_text())
    del config[section][option]
    shutil.rmtree(job)
    job.mkdir()
    (job / "config.yaml").write_text(yaml.safe_dump(config | {"format": 1}))


@pytest.mark.slow
def test_new_jobs_inherit_the_options_whose_defaults_have_changed_since(tmp_path):
    keys = ["-m", *TINY_DARCY, *QUIET, "optimizer=lkf", "training.stop_at_step=0", "training.device=cpu"]
    keys += ["loss=mse", "hydra.sweep.dir=sweep"]
    cli(*keys, "seed=0", "optimizer.rule=deepmd", cwd=tmp_path)
    as_planned_in_format_1(tmp_path / "sweep/0", "optimizer", "rule")
    assert "began with: optimizer.rule=deepmd" in cli(*keys, "seed=0,1", cwd=tmp_path).stdout
    assert jobs(tmp_path / "sweep", "seed", "optimizer.rule") == {"0": (0, "deepmd"), "1": (1, "deepmd")}


@pytest.mark.slow
def test_an_inherited_value_follows_the_swept_key_that_it_depends_on(tmp_path):
    keys = ["-m", *DOMAINS["weather"], *QUIET, "training.stop_at_step=0", "training.device=cpu"]
    keys += ["hydra.sweep.dir=sweep"]
    cli(*keys, "model.num_ensemble=1,2", cwd=tmp_path)
    for job in "01":
        as_planned_in_format_1(tmp_path / "sweep" / job, "model", "ensemble")
    assert "has 2 of these 3 jobs already" in cli(*keys, "model.num_ensemble=1,2,3", cwd=tmp_path).stdout
    found = jobs(tmp_path / "sweep", "model.num_ensemble", "model.ensemble")
    assert found == {"0": (1, "noise"), "1": (2, "fixed"), "2": (3, "fixed")}


@pytest.mark.slow
def test_a_sweep_on_a_cluster_launcher_grows_and_resumes_all_its_jobs(project):
    keys = [*SWEEP, "training.stop_at_step=2"]
    cli(*keys, "seed=0,1", cwd=project)
    cli(*keys, "hydra/launcher=submitit_local", "seed=2,1", cwd=project)
    assert jobs(project / "sweep", "seed") == {"0": (0,), "1": (1,), "2": (2,)}
    cli("resume", "sweep", cwd=project)
    assert ends(project / "sweep") == [("finished", 6)] * 3


@pytest.mark.parametrize(
    ("keys", "told"),
    [
        (["sweep.halving=3"], "only a sweep takes this key"),
        (["-m", "seed=0,1", "sweep.halving=1"], "sweep.halving=1: out of range"),
        (["-m", "seed=0,1", "sweep.parallel=many"], "sweep.parallel=many: expected"),
        (["-m", "sweep.parallel=1,2"], "Give it one value"),
        (["multirun_sweeps=optuna", "sweep.halving=3"], "needs a grid"),
        (["multirun_sweeps=optuna", "sweep.parallel=2"], "needs a grid"),
        (["multirun_sweeps=slurm", "seed=0,1", "sweep.parallel=auto"], "not with a cluster launcher"),
    ],
)
def test_a_key_that_cannot_take_effect_is_refused_before_anything_is_written(tmp_path, printed, keys, told):
    assert told in printed(*keys, status=2)
    assert not any(tmp_path.iterdir())
