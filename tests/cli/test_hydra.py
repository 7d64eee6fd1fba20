"""Hydra's sweepers, completion, flags and callbacks, and the console."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from runner.store.stored_run import StoredRun
from tests.support.presets import DOMAINS
from tests.support.runs import QUIET, TINY_DARCY, assert_same_bits, cli, command, environment, summary, train

TINY = [*TINY_DARCY, *QUIET, "training.device=cpu"]


def rates(folder):
    return [StoredRun(job).config["schedule"]["start_lr"] for job in sorted(folder.glob("[0-9]"))]


@pytest.mark.slow
def test_a_search_resumes_its_own_study_and_outlives_a_diverged_trial(tmp_path):
    search = ["multirun_sweeps=optuna", *TINY, "hydra.sweeper.n_trials=4", "hydra.sweep.dir=search"]
    cli(*search, "training.stop_at_step=4", cwd=tmp_path)
    tried = rates(tmp_path / "search")
    cli("resume", "search", cwd=tmp_path)
    scores = [summary(tmp_path / "search" / str(job)) for job in range(4)]
    assert (rates(tmp_path / "search"), {score["status"] for score in scores}) == (tried, {"finished"})
    best = yaml.safe_load((tmp_path / "search" / "optimization_results.yaml").read_text())
    assert (best["best_value"], best["best_params"]["schedule.start_lr"]) == min(
        (score["objective"], rate) for score, rate in zip(scores, tried, strict=True)
    )
    other = cli(*search, "hydra.sweeper.sampler.seed=1", cwd=tmp_path, status=2)
    assert "the sweeper now asks for" in other.stderr

    wild = [
        *search,
        "hydra.sweep.dir=wild",
        "hydra.sweeper.sampler.seed=0",
        "schedule.start_lr=choice(0.01,1e30)",
    ]
    cli(*wild, cwd=tmp_path)
    cli("resume", "wild", cwd=tmp_path)
    assert {summary(tmp_path / "wild" / str(job))["status"] for job in range(4)} == {"finished", "failed"}


@pytest.mark.slow
def test_a_sweep_of_groups_and_lists_is_planned_into_named_folders(tmp_path):
    axes = ["seed=0,1", "optimizer=adam,adamw", "training.freeze=[],[lift]", "training.stop_at_step=0"]
    shared = ",".join(key.partition("=")[0] for key in TINY)
    folders = ["hydra.sweep.dir=sweep", "hydra.sweep.subdir=${hydra.job.override_dirname}"]
    folders.append(f"hydra.job.config.override_dirname.exclude_keys=[{shared}]")
    note = "+hydra.callbacks.note._target_=tests.support.parts.NoteComposition"
    done = cli("-m", *TINY, *axes, *folders, note, cwd=tmp_path)
    assert done.stdout.splitlines().count("composed") == 8  # To run each job, and not to validate it too.
    jobs = [path for path in (tmp_path / "sweep").iterdir() if path.is_dir()]
    assert [summary(job)["status"] for job in jobs] == ["stopped"] * 8


@pytest.mark.slow
def test_two_resumes_share_a_sweep(tmp_path):
    keys = [*TINY, "training.steps=300", "validation.every_steps=300", "training.stop_at_step=1"]
    cli("-m", "seed=0,1,2", *keys, "hydra.sweep.dir=sweep", cwd=tmp_path)
    both = [subprocess.Popen(command("resume", "sweep"), cwd=tmp_path, env=environment()) for _ in range(2)]
    assert [process.wait() for process in both] == [0, 0]
    assert [summary(tmp_path / "sweep" / job)["status"] for job in "012"] == ["finished"] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("typed", "offered"),
    [("optimizer=hy", "optimizer=hybrid_muon"), ("training.zero", "training.zero_stage=")],
)
def test_the_console_script_completes(typed, offered):
    script = Path(sys.executable).with_name("runner")
    if not script.exists():
        pytest.skip("the package is not installed")
    variables = environment(COMP_LINE=f"runner {typed}")
    assert subprocess.check_output([script, "-sc", "query=bash"], env=variables, text=True).split() == [
        offered
    ]
    assert "-F hydra_bash_completion runner" in subprocess.check_output(
        [script, "-sc", "install=bash"], text=True
    )


@pytest.mark.slow
def test_a_runs_folder_serves_as_config_path(tmp_path):
    train(tmp_path / "a", *TINY_DARCY)
    cli("--config-path", "a", "--config-name", "config", "run_dir=b", cwd=tmp_path)
    assert_same_bits(tmp_path / "b", tmp_path / "a")
    cli("-cp", "a", "-m", "seed=0,1", "hydra.sweep.dir=sweep", cwd=tmp_path)
    assert_same_bits(tmp_path / "sweep" / "0", tmp_path / "a")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "sweep"]


def test_callbacks_see_a_failed_run(tmp_path):
    callback = "+hydra.callbacks.note._target_=tests.support.parts.NoteObjective"
    done = cli(callback, *TINY, "training.freeze=[lyft]", cwd=tmp_path, status=2)
    assert "objective failed" in done.stdout
    assert (done.stderr.startswith("Error: training.freeze"), done.stderr.count("\n")) == (True, 1)


@pytest.mark.parametrize("start", ["---\n", "# Mine.\n--- \n", "%YAML 1.1\n---\n"])
def test_an_experiment_may_open_with_the_document_marker(tmp_path, printed, start):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text(f"{start}# @package _global_\nseed: 77\n")
    assert "\nseed: 77" in "\n" + printed("--config-dir", ".", "experiment=mine", "--cfg", "job")


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["--help"], [*TINY, "run_dir=run"]])
def test_a_reader_that_leaves_causes_no_complaint(tmp_path, arguments):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        command(*arguments), cwd=tmp_path, env=environment(), stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert done.stderr == b""
    assert "--help" in arguments or summary(tmp_path / "run")["status"] == "finished"


def test_a_latin_or_closed_console_ends_no_run(tmp_path, monkeypatch):
    with (tmp_path / "console").open("w", encoding="latin-1") as latin:
        for name, console in (("latin", latin), ("closed", None)):
            monkeypatch.setattr(sys, "stdout", console)
            assert train(tmp_path / name, *TINY_DARCY)["status"] == "finished"
        monkeypatch.undo()
    assert "Finished" in (tmp_path / "console").read_text("latin-1")


@pytest.mark.slow
@pytest.mark.parametrize("domain", DOMAINS)
def test_predicting_onto_a_full_disk_is_told_in_a_line(tmp_path, domain):
    train(tmp_path, *DOMAINS[domain])
    done = subprocess.run(
        command("predict", tmp_path),
        env=environment(PYTHONDONTWRITEBYTECODE="1"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000)),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr.count("\n"), "is full" in done.stderr) == (1, 1, True), done.stderr
    assert not list((tmp_path / "predictions").iterdir())
