"""`clean` removes only what finished runs can do without."""

import shutil
from pathlib import Path

import pytest
import torch

import runner
from runner.store.run_directory import RunDirectory
from tests.support.forks import command, fork, trained
from tests.support.parts import snapshot
from tests.support.runs import TINY_DARCY, assert_same_bits, cli, summary, train

KEYS = ["training.ema_decay=0.8", "best.keep=1", "training.freeze=[0.bias]", "checkpoint.keep_every_steps=4"]
STEPS = [f"step_{step:08d}" for step in (2, 4, 6, 8)]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = trained(tmp_path_factory.mktemp("clean") / "run", *KEYS)
    (folder / "index.json").write_text("{}")
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "runs" / "run")


def checkpoints(run):
    return sorted(path.name for path in run.glob("checkpoints/*"))


def test_it_lists_first_and_then_removes_just_that(run, tmp_path):
    before = snapshot(run)
    listed = cli("clean", "runs", "runs/run", cwd=tmp_path).stdout
    assert snapshot(run) == before
    gone = {path for path in before if path.parent.name in (STEPS[0], STEPS[2]) or path.name == "index.json"}
    assert f"{sum(len(before[path][0]) for path in gone) / 1000:.1f} kB in all" in listed
    assert [name for name in STEPS if name in listed] == [STEPS[0], STEPS[2]]
    command("clean", run.parent, "yes=true")
    assert snapshot(run) == {path: content for path, content in before.items() if path not in gone}


@pytest.mark.slow
def test_by_default_the_run_can_still_be_extended_and_forked(run, finished, tmp_path):
    whole = shutil.copytree(finished, tmp_path / "whole")
    command("clean", run, "yes=true")
    assert_same_bits(fork(run, tmp_path / "fork", "step=4"), finished)
    with pytest.raises(runner.InputError, match=r"steps 4, 8.*`clean`"):
        fork(run, tmp_path / "none", "step=6")
    for each in (run, whole):
        command("resume", each, "resume.extend_to=10")
    assert_same_bits(run, whole)


@pytest.mark.slow
def test_after_all_the_model_still_serves_and_the_rest_says_why_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = tmp_path / "run"
    train(run, *TINY_DARCY, "training.ema_decay=0.8", "best.keep=1", "training.freeze=[*bias]")
    command("clean", run, "all=true", "yes=true")
    assert not (run / "checkpoints").exists()
    assert not (run / "stats.h5").exists()
    for name in ("evaluate", "predict", "export", "compare", "resume"):
        assert command(name, run) == 0
    assert command("reproduce", run, f"run_dir={tmp_path / 'again'}") == 0
    for weights in ("last", "ema", "best", "best_ema"):
        ours, theirs = (runner.load(each, weights=weights).state_dict() for each in (run, tmp_path / "again"))
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    assert train(tmp_path / "tuned", *TINY_DARCY, f"init_from={run}")["status"] == "finished"
    for arguments in (("resume", run, "resume.extend_to=9"), ("fork", run, f"run_dir={tmp_path / 'fork'}")):
        with pytest.raises(runner.InputError, match=r"`clean all=true`.*init_from"):
            command(*arguments)
    assert summary(run)["status"] == "finished"


def test_a_cleaned_fork_is_not_trained_again_from_its_origin(run, tmp_path):
    child = fork(run, tmp_path / "fork", "step=4")
    origin = snapshot(child / "origin")
    command("clean", child, "all=true", "yes=true")
    assert snapshot(child / "origin") == origin
    with pytest.raises(runner.InputError, match="no checkpoint to continue from"):
        command("resume", child, "resume.extend_to=10")


def test_live_and_unfinished_runs_are_left_alone(run, tmp_path, capsys):
    trained(tmp_path / "runs" / "sweep" / "0", "training.stop_at_step=6")
    (tmp_path / "runs" / "conf").mkdir()
    (tmp_path / "runs" / "conf" / "config.yaml").write_text("another: program")
    before = snapshot(tmp_path)
    with RunDirectory(run).locked():
        command("clean", tmp_path / "runs", "all=true", "yes=true")
    assert snapshot(tmp_path) == before
    assert "It is in use" in capsys.readouterr().out
    with pytest.raises(runner.InputError, match="holds no run"):
        command("clean", tmp_path / "runs" / "conf")


@pytest.mark.parametrize(
    ("pattern", "keys"),
    [
        ("model.safetensors", ["all=true"]),
        ("model_ema.safetensors", ["all=true"]),
        ("best/*", ["all=true"]),
        (f"checkpoints/{STEPS[3]}/rank*", []),
    ],
)
def test_checkpoints_stay_if_what_should_stand_in_for_them_is_damaged(run, pattern, keys):
    next(run.glob(pattern)).write_bytes(b"cut")
    command("clean", run, "yes=true", *keys)
    assert checkpoints(run) == ["frozen", *STEPS]


def test_links_and_the_users_own_files_stay(run, finished, tmp_path):
    outside = shutil.copytree(finished, tmp_path / "elsewhere" / "deep" / "run")
    (run.parent / "link").symlink_to(outside)
    linked = shutil.copytree(
        finished, run.parent / "linked", ignore=shutil.ignore_patterns("checkpoints", "index*")
    )
    for name in ("checkpoints", "index.json"):
        (linked / name).symlink_to(outside / name)
    shutil.rmtree(run / "checkpoints" / STEPS[0])
    (run / "checkpoints" / STEPS[0]).symlink_to(outside / "checkpoints" / STEPS[0])
    mine = [run / "checkpoints" / STEPS[1] / "notes.txt", run / "checkpoints" / "mine.pt", run / "notes.txt"]
    for path in mine:
        path.write_text("mine")
    before = snapshot(outside)
    command("clean", run.parent, "all=true", "yes=true")
    assert snapshot(outside) == before
    assert all(path.read_text() == "mine" for path in mine)
    assert checkpoints(run) == ["frozen", "mine.pt", STEPS[0], STEPS[1], STEPS[3]]
    assert (linked / "index.json").is_symlink()


@pytest.mark.slow
def test_what_other_runs_name_stays(tmp_path):
    first, shared = tmp_path / "first", tmp_path / "shared.h5"
    train(first, *TINY_DARCY, "checkpoint.every_steps=2")
    source = first / "checkpoints" / STEPS[0]
    train(tmp_path / "sweep" / "0", *TINY_DARCY, f"stats.file={first / 'stats.h5'}", f"init_from={source}")
    train(tmp_path / "third", *TINY_DARCY, f"stats.file={shared}")
    command("clean", first, tmp_path / "third", "all=true", "yes=true")
    assert checkpoints(first) == [STEPS[0], STEPS[2]]
    assert (first / "stats.h5").exists()
    assert shared.exists()
    assert not checkpoints(tmp_path / "third")


def test_a_run_of_format_1(tmp_path):
    run = shutil.copytree(Path(__file__).parent / "runs" / "1" / "darcy", tmp_path / "run")
    command("resume", run)
    command("clean", run, "yes=true")
    assert checkpoints(run) == ["step_00000010"]
