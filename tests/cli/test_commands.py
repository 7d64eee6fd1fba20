"""Training and the other commands, as a user types them."""

import json
import shutil

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import runner
from runner.store.upgrade import FORMAT
from tests.support.folders import ROOT
from tests.support.parts import snapshot
from tests.support.runs import QUIET, TINY_DARCY, assert_same_bits, cli, compose, environment, summary, train


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    done = cli("optimizer=hybrid_muon", "training.zero_stage=2", "training.device=cpu", *TINY_DARCY, cwd=home)
    (folder,) = (home / "outputs").iterdir()
    return folder, done


def test_the_run_directory_is_as_documented(finished):
    folder, done = finished
    names = {str(path.relative_to(folder)) for path in folder.rglob("*")}
    assert names >= {
        *("config.yaml", "provenance.json", "summary.json", "metrics.jsonl", "model.safetensors", "stats.h5"),
        *("checkpoints/step_00000006/manifest.json", "plots/fields.png", "plots/learning_curve.png"),
    }
    marker, config = (folder / "config.yaml").read_text().split("\n", 1)
    assert marker == f"format: {FORMAT}"
    assert "${" not in config
    assert yaml.safe_load(config)["model"]["_target_"] == "runner.domains.pde.Transolver"
    log = (folder / "run.log").read_text()
    assert log.split("\n", 1)[1].startswith(config)
    assert "network.lift.fc1.weight: muon, 1 x (16, 3)" in log
    assert summary(folder).keys() >= {
        "format",
        "status",
        "step",
        "val",
        "seconds_per_step",
        "seconds_to_first_step",
    }
    assert all(
        text in done.stdout for text in ("a world of one", "Total params", "11 samples", "step 6/6 val")
    )
    assert done.stderr == ""
    assert "\r" not in done.stdout


def test_tensorboard_has_the_rows_and_pictures(finished):
    events = EventAccumulator(str(finished[0] / "tensorboard")).Reload()
    assert events.Scalars("val/rel_l2")[-1].value == pytest.approx(summary(finished[0])["val"]["rel_l2"])
    wanted = {
        "train/loss",
        "train/lr",
        "train/memory/peak_mb",
        "train/speed/samples_per_second",
        "val/speed/samples_per_second",
    }
    assert wanted <= set(events.Tags()["scalars"])
    assert set(events.Tags()["images"]) == {"plots/fields", "plots/learning_curve"}


def test_evaluate_repeats_the_last_scores_and_takes_other_data(finished, tmp_path):
    folder, before = finished[0], snapshot(finished[0])
    assert json.loads(cli("evaluate", folder, cwd=tmp_path).stdout.splitlines()[-1]) == summary(folder)["val"]
    finer = json.loads(cli("evaluate", folder, "data.resolution=9", cwd=tmp_path).stdout.splitlines()[-1])
    assert finer["rel_l2"] != summary(folder)["val"]["rel_l2"]
    assert snapshot(folder) == before


@pytest.mark.slow
def test_reproduce_needs_only_the_saved_config(finished, tmp_path):
    for name in ("runner", "conf", "multirun_sweeps"):
        shutil.copytree(ROOT / name, tmp_path / "edited" / name)
    for name, old, new in (
        ("conf/experiment/darcy.yaml", "5e-3", "1e-4"),
        ("runner/optim/options.py", "0.95", "0.5"),
    ):
        path = tmp_path / "edited" / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
    env = environment(PYTHONPATH=str(tmp_path / "edited"))
    done = cli("reproduce", finished[0], "run_dir=again", cwd=tmp_path, env=env)
    assert done.stdout.splitlines()[-1] == "The results match, bit for bit."
    assert_same_bits(tmp_path / "again", finished[0])


@pytest.mark.slow
def test_reproduce_replays_amendments_and_reports_changed_data(tmp_path):
    keys = [key for key in TINY_DARCY if not key.startswith("data.")] + [
        "data=fields",
        f"data.train={tmp_path}/a.pt",
    ]
    fields = {"x": torch.rand(12, 4, 4), "y": torch.rand(12, 4, 4)}
    torch.save(fields, tmp_path / "a.pt")
    train(tmp_path / "run", *keys)
    cli(
        "resume",
        "run",
        "resume.extend_to=9",
        "resume.reset_optimizer=true",
        "training.stop_at_step=8",
        cwd=tmp_path,
    )
    assert "match, bit for bit" in cli("reproduce", "run", cwd=tmp_path).stdout
    torch.save(fields | {"y": fields["y"] + 1}, tmp_path / "a.pt")
    told = cli("reproduce", "run", cwd=tmp_path, status=1).stdout
    assert "The data fingerprint of train has changed" in told
    assert told.endswith("The results differ.\n")


def test_resume_forgets_the_stop_limits_and_takes_machine_keys(tmp_path):
    train(tmp_path / "unbroken", *TINY_DARCY)
    train(tmp_path / "run", *TINY_DARCY, "training.stop_at_step=2")
    config = (tmp_path / "run" / "config.yaml").read_bytes()
    assert "optimizer._target_" in cli("resume", "run", "optimizer=adam", cwd=tmp_path, status=2).stderr
    cli("resume", "run", "sharding=zero1", "training.workers=1", cwd=tmp_path)
    assert_same_bits(tmp_path / "run", tmp_path / "unbroken")
    assert (tmp_path / "run" / "config.yaml").read_bytes() == config


@pytest.mark.slow
def test_a_requeued_slurm_job_continues_its_run(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    for _ in range(2):
        cli(*TINY_DARCY, *QUIET, "training.max_minutes=1e-9", cwd=tmp_path)
    (folder,) = (tmp_path / "outputs").iterdir()
    events = json.loads((folder / "provenance.json").read_text())["events"]
    assert [event["reason"] for event in events if event["event"] == "start"] == ["new", "resume"]


@pytest.mark.slow
def test_a_requeued_fork_continues_and_a_reproduction_is_never_requeued(tmp_path, monkeypatch):
    train(tmp_path / "parent", *TINY_DARCY, "training.requeue=true")
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    for _ in range(2):
        cli("fork", "parent", "cooldown=2", "training.stop_at_step=7", cwd=tmp_path)
    assert len(list((tmp_path / "outputs").iterdir())) == 1
    cli("reproduce", "parent", "run_dir=again", cwd=tmp_path)
    assert "requeue: false" in (tmp_path / "again" / "config.yaml").read_text()
    assert "`resume`" in cli("reproduce", "parent", "training.requeue=true", cwd=tmp_path, status=2).stderr


def test_two_launches_at_once_get_two_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.strftime", lambda *_: "noon")
    for _ in range(2):
        runner.run(compose("", *TINY_DARCY, "training.steps=0") | {"run_dir": None})
    assert len(list((tmp_path / "outputs").iterdir())) == 2


@pytest.mark.slow
def test_a_users_own_project_trains_on_two_processes(tmp_path):
    project = shutil.copytree(ROOT / "docs" / "examples" / "own_model", tmp_path / "project")
    arguments = ["--config-dir", "conf", "experiment=spirals", "run_dir=run", "training.device=cpu"]
    assert "Did you mean 'width'" in cli(*arguments, "+model.widht=3", cwd=project, status=2).stderr
    done = cli(*arguments, "training.processes=2", "training.zero_stage=1", cwd=project)
    assert done.stderr == ""
    scores = summary(project / "run")["val"]
    assert scores["loss"] < scores["baseline/loss"] / 2
    elsewhere = json.loads(cli("evaluate", project / "run", cwd=tmp_path).stdout.splitlines()[-1])
    assert elsewhere == pytest.approx(scores, rel=1e-5)
    with pytest.raises(runner.InputError, match="trust=True"):
        runner.load(project / "run")
