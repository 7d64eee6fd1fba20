"""A run keeps its code, and every later command imports that copy."""

import hashlib
import json
import shutil
import subprocess

import pytest
import torch

from runner.store.stored_run import StoredRun
from tests.support.project import FILES, KEPT, MINE, delete_sources, edit, write_project
from tests.support.runs import assert_same_bits, cli, command, environment, rows, summary


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    home = write_project(tmp_path_factory.mktemp("project"))
    cli(*MINE, "run_dir=whole", cwd=home)
    cli(*MINE, "run_dir=half", "training.stop_at_step=3", cwd=home)
    return home


@pytest.fixture
def project(trained, tmp_path):
    """The project with its two runs, put back as it was after the test."""
    shutil.copytree(trained, tmp_path / "before")
    yield trained
    shutil.rmtree(trained)
    shutil.copytree(tmp_path / "before", trained)


def last_json(done):
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.slow
def test_the_imported_sources_are_copied_with_their_checksums(trained):
    code, provenance = trained / "whole" / "code", StoredRun(trained / "whole").provenance
    found = {str(path.relative_to(code)): path.read_bytes() for path in code.rglob("*") if path.is_file()}
    assert {name: found[name].decode() for name in found if not name.startswith("tests/")} == {
        name: FILES[name] for name in KEPT
    }
    assert provenance["code"]["files"] == {name: hashlib.sha256(found[name]).hexdigest() for name in found}
    assert provenance["reproducible"]
    assert provenance["versions"]["torch"] == torch.__version__
    assert "safetensors" in provenance["versions"]


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_without_the_source_files_a_run_resumes_and_reproduces_to_the_same_bits(tmp_path, processes):
    home = write_project(tmp_path / "project")
    keys = [*MINE, f"training.processes={processes}", "training.workers=1", "+data.train.late=shift"]
    cli(*keys, "run_dir=whole", cwd=home)
    cli(*keys, "run_dir=half", "training.stop_at_step=3", cwd=home)
    assert StoredRun(home / "half").provenance["command"][-len(keys) - 2 : -2] == keys
    # Only a loader worker has imported this one, by a name that it computed.
    assert "my_shift.py" in StoredRun(home / "half").provenance["code"]["files"]
    delete_sources(home)
    # The kept code hides the package `tests`, which forks the ranks, so this needs a new interpreter.
    resume = command("resume", home / "half")
    assert "mine/net.py (gone)" in subprocess.check_output(resume, cwd=tmp_path, env=environment(), text=True)
    assert_same_bits(home / "half", home / "whole")
    if processes == 1:
        assert "match, bit for bit" in cli("reproduce", home / "half", "run_dir=again", cwd=tmp_path).stdout
        assert_same_bits(tmp_path / "again", home / "whole")


@pytest.mark.slow
def test_evaluate_predict_and_export_use_the_copy_and_name_what_differs(project):
    def outputs(*keys):
        done = cli("evaluate", "whole", *keys, cwd=project)
        path = cli("predict", "whole", *keys, cwd=project).stdout.splitlines()[-1]
        return done, (project / path).read_bytes()

    _, predicted = outputs()
    edit(project)
    done, again = outputs()
    assert "mine/layers.py" in done.stdout
    assert "net.py" not in done.stdout
    assert (last_json(done), again) == (summary(project / "whole")["val"], predicted)
    assert last_json(cli("evaluate", "whole", "code=current", cwd=project)) != last_json(done)
    cli("export", "whole", "format=program", "output=net.pt2", cwd=project)
    program = torch.export.load(project / "net.pt2")
    assert "relu" in str(program.graph)
    assert "sigmoid" not in str(program.graph)


@pytest.mark.slow
def test_the_first_command_is_refused_after_an_edit_unless_slurm_repeats_it(project, monkeypatch):
    edit(project, "my_scale.py", "2.0", "3.25")
    told = cli(*MINE, "run_dir=half", cwd=project, status=2).stderr
    assert "my_scale.py" in told
    assert f"resume {project / 'half'}\n" in told
    assert f"resume {project / 'half'} code=current\n" in told
    assert summary(project / "half")["step"] == 3
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    cli(*MINE, "run_dir=half", cwd=project)
    assert_same_bits(project / "half", project / "whole")


@pytest.mark.slow
def test_a_resume_with_current_code_keeps_both_versions_and_reproduce_replays_them(project):
    edit(project)
    cli("resume", "half", "code=current", cwd=project)
    ours, theirs = (rows(project / name) for name in ("half", "whole"))
    assert ours[:3] == theirs[:3]
    assert ours[3] != theirs[3]
    assert "relu" in (project / "half/code/mine/layers.py").read_text()
    assert "sigmoid" in (project / "half/code/version-2/mine/layers.py").read_text()
    provenance = StoredRun(project / "half").provenance
    assert [event["code_version"] for event in provenance["events"] if event["event"] == "start"] == [1, 2]
    delete_sources(project)
    assert last_json(cli("evaluate", "half", cwd=project)) == summary(project / "half")["val"]
    assert "match, bit for bit" in cli("reproduce", "half", "run_dir=again", cwd=project).stdout
    assert StoredRun(project / "again").provenance["code"] == provenance["code"]
    told = cli("evaluate", "whole", "weights=half/model.safetensors", cwd=project, status=2).stderr
    assert "mine.layers" in told


@pytest.mark.slow
def test_a_damaged_copy_is_repaired_from_an_equal_file_and_else_refused(project):
    edit(project / "half/code")
    (project / "half/code/my_scale.py").unlink()
    (project / "half/code.json").write_text("{")
    cli("resume", "half", cwd=project)
    assert_same_bits(project / "half", project / "whole")
    assert [(project / "half/code" / name).read_text() for name in KEPT] == [FILES[name] for name in KEPT]
    edit(project / "half/code")
    edit(project)
    told = cli("evaluate", "half", cwd=project, status=2).stderr
    assert "half/code/mine/layers.py is missing or was altered" in told


def test_a_run_without_a_copy_takes_todays_files_and_keeps_them(project):
    shutil.rmtree(project / "half/code")
    (project / "half/code.json").unlink()
    provenance = json.loads((project / "half/provenance.json").read_text())
    del provenance["code"]
    (project / "half/provenance.json").write_text(json.dumps(provenance))
    assert "has no copy of its code" in cli("resume", project / "half", cwd=project.parent).stdout
    assert_same_bits(project / "half", project / "whole")
    assert (project / "half/code/mine/net.py").exists()


@pytest.mark.slow
def test_a_run_that_failed_before_saving_takes_the_corrected_code(project):
    edit(project, old="x.relu()", new="x.relu() if x.grad_fn is None else 1 / 0")
    cli(*MINE, "run_dir=fixed", cwd=project, status=1)
    write_project(project)
    cli(*MINE, "run_dir=fixed", cwd=project)
    assert_same_bits(project / "fixed", project / "whole")


def test_init_from_trains_todays_class_and_names_the_edit(project):
    edit(project)
    assert "mine/layers.py" in cli(*MINE, "run_dir=tuned", "init_from=whole", cwd=project).stdout
    assert "sigmoid" in (project / "tuned/code/mine/layers.py").read_text()
    assert StoredRun(project / "tuned").provenance["init_from_edits"] == ["mine/layers.py"]


@pytest.mark.slow
def test_a_moved_runs_config_names_its_new_folder(project):
    (project / "half").rename(project / "moved")
    assert "seed" in cli("--config-path", "moved", "seed=3", cwd=project, status=2).stderr
    cli("--config-path", "moved", "training.stop_at_step=null", cwd=project)
    assert_same_bits(project / "moved", project / "whole")
    assert not (project / "half").exists()


EDITOR = """
from pathlib import Path

from hydra.experimental.callback import Callback


class Edit(Callback):
    def on_job_start(self, config, **_):
        Path("my_scale.py").write_text("SCALE = 3.25\\n")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        ["-m", "seed=1,0"],
        ["multirun_sweeps=optuna", "hydra.sweeper.n_trials=2", "schedule.start_lr=0.05", "seed=choice(0)"],
        ["-m", "seed=1,0", "hydra/launcher=submitit_local"],
    ],
    ids=["grid", "search", "submitit"],
)
def test_an_edit_does_not_reach_the_later_jobs_of_a_sweep(project, keys):
    (project / "editor.py").write_text(EDITOR)
    keys = [*MINE, *keys, "hydra.sweep.dir=sweep", "+hydra.callbacks.edit._target_=editor.Edit"]
    cli(*keys, "training.stop_at_step=4", cwd=project)
    assert "3.25" in (project / "my_scale.py").read_text()
    told = cli(*keys, cwd=project, status=2).stderr
    assert "my_scale.py" in told
    assert f"resume {project / 'sweep'} code=current" in told
    delete_sources(project)
    cli("resume", "sweep", cwd=project)
    assert_same_bits(project / "sweep" / "1", project / "whole")


@pytest.mark.slow
def test_a_planned_job_has_the_sweeps_code_until_the_sweep_takes_the_current(project):
    cli(
        *MINE, "-m", "training.workers=0,0,0", "training.stop_at_step=3", "hydra.sweep.dir=sweep", cwd=project
    )
    for job in "12":
        config = (project / "sweep" / job / "config.yaml").read_text()
        shutil.rmtree(project / "sweep" / job)
        (project / "sweep" / job).mkdir()
        (project / "sweep" / job / "config.yaml").write_text(config)
    edit(project)
    cli("resume", "sweep/1", cwd=project)
    assert_same_bits(project / "sweep/1", project / "whole")
    cli("resume", "sweep", "code=current", cwd=project)
    steps = [StoredRun(project / "sweep" / job).provenance["code"]["steps"] for job in "012"]
    assert steps == [[None, 3], [None], [None]]
    assert "sigmoid" in (project / "sweep/2/code/mine/layers.py").read_text()
