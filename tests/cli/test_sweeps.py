import signal
import subprocess

import pytest

from runner.cli import presets
from runner.experiment import sweeps
from tests.support.parts import snapshot
from tests.support.runs import (
    QUIET,
    TINY_DARCY,
    assert_same_bits,
    assert_same_result,
    cli,
    command,
    environment,
    summary,
    train,
    wait_for,
)

TINY = [*TINY_DARCY, *QUIET, "training.device=cpu", "hydra.sweep.dir=sweep"]


@pytest.mark.slow
def test_a_preset_sweeps_and_compare_shows_what_differs(tmp_path):
    cli("multirun_sweeps=optimizers", *TINY, cwd=tmp_path)
    train(tmp_path / "alone", *TINY_DARCY, "optimizer=hybrid_muon")
    assert_same_bits(tmp_path / "sweep" / "3", tmp_path / "alone")
    assert "Finished at step 6" in (tmp_path / "sweep" / "3" / "run.log").read_text()
    header, *table, curves = cli("compare", "sweep", cwd=tmp_path).stdout.splitlines()
    assert header.split()[0] == "optimizer" and "seed" not in header
    rows = {line.split()[0]: line for line in table if line}
    assert rows.keys() >= {"Adam", "AdamW", "AdaMuon", "HybridMuon"}
    assert f"{summary(tmp_path / 'alone')['val']['rel_l2']:.4g}"[:-1] in rows["HybridMuon"]
    assert curves.endswith("compare.png")
    assert (tmp_path / "sweep" / "compare.png").exists()


@pytest.mark.parametrize("preset", presets.groups()["multirun_sweeps"])
def test_every_preset_composes(preset, printed):
    assert "MULTIRUN" in printed(f"multirun_sweeps={preset}", "--cfg", "hydra")


@pytest.mark.slow
def test_a_failed_job_keeps_its_traceback_and_the_others_go_on(tmp_path):
    faulty = ["~model", "+model={_target_:tests.support.parts.Operator}", "+model.bug=true,false"]
    done = cli(
        *(key for key in TINY if not key.startswith("model")),
        *faulty,
        "-m",
        "training.batch_size=0,5",
        cwd=tmp_path,
        status=1,
    )
    assert "failed jobs" in done.stderr
    statuses = [summary(tmp_path / "sweep" / str(job))["status"] for job in range(4)]
    assert sorted(statuses) == ["failed", "failed", "failed", "finished"]
    logs = "".join(path.read_text() for path in (tmp_path / "sweep").glob("*/run.log"))
    assert all(text in logs for text in ("Traceback", "ZeroDivisionError", "training.batch_size=0"))


@pytest.mark.slow
def test_a_signal_stops_the_sweep_and_resume_finishes_it(tmp_path):
    keys = ["training.steps=150", "validation.every_steps=100"]
    sweep = subprocess.Popen(command("-m", "seed=0,1,2", *TINY, *keys), cwd=tmp_path, env=environment())
    wait_for(lambda: (tmp_path / "sweep" / "1" / "metrics.jsonl").exists(), sweep)
    sweep.terminate()
    assert sweep.wait() == 128 + signal.SIGTERM
    moved = (tmp_path / "sweep").rename(tmp_path / "moved")
    assert (summary(moved / "1")["status"], (moved / "2" / "summary.json").exists()) == ("stopped", False)
    first = snapshot(moved / "0")
    cli("resume", "moved", cwd=tmp_path)
    assert snapshot(moved / "0") == first
    for seed in (1, 2):
        train(tmp_path / f"alone{seed}", *TINY_DARCY, *keys, f"seed={seed}")
        assert_same_bits(moved / str(seed), tmp_path / f"alone{seed}")


@pytest.mark.slow
def test_jobs_may_have_several_processes_and_share_a_cache(tmp_path):
    keys = [
        "training.zero_stage=1,3",
        "training.processes=2",
        "training.precision=fp64",
        "stats.file=shared.h5",
    ]
    assert cli("multirun_sweeps=zero_stages", *TINY, *keys, cwd=tmp_path).stdout.count("Measuring") == 1
    assert_same_result(tmp_path / "sweep" / "0", tmp_path / "sweep" / "1")


@pytest.mark.slow
def test_the_slurm_preset_runs_on_the_local_executor_and_resumes(tmp_path):
    local = ["hydra/launcher=submitit_local", "hydra.launcher.gpus_per_node=0"]
    cli("multirun_sweeps=slurm", *local, "seed=1", *TINY, "training.stop_at_step=2", cwd=tmp_path)
    assert summary(tmp_path / "sweep" / "0")["status"] == "stopped"
    cli("resume", "sweep", cwd=tmp_path)
    train(tmp_path / "alone", *TINY_DARCY, "seed=1")
    assert_same_bits(tmp_path / "sweep" / "0", tmp_path / "alone")


@pytest.mark.slow
def test_resume_extends_the_finished_jobs_of_a_sweep_from_another_folder(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "mine.py").write_text("from tests.support.parts import Operator\n")
    model = ["~model", "+model={_target_:mine.Operator,bug:false}"]
    cli("-m", "seed=0,1", *(key for key in TINY if not key.startswith("model")), *model, cwd=project)
    cli("resume", project / "sweep", "resume.extend_to=8", cwd=tmp_path)
    assert [summary(project / "sweep" / job)["step"] for job in "01"] == [8, 8]


@pytest.mark.slow
def test_a_sweep_that_failed_before_training_takes_the_corrected_command(tmp_path):
    cli("-m", "seed=0,1", *TINY, "training.freeze=[lyft]", cwd=tmp_path, status=1)
    cli("-m", "seed=0,1", *TINY, "training.freeze=[lift]", cwd=tmp_path)
    assert [summary(tmp_path / "sweep" / job)["status"] for job in "01"] == ["finished", "finished"]


def test_a_failed_job_lets_go_of_its_error_and_so_of_its_memory(tmp_path):
    with pytest.raises(sweeps.JobFailed) as caught:
        sweeps.run_job(tmp_path, dict, None, None)
    assert caught.value.__context__ is None
