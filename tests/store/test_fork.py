"""A fork with no change ends with its parent's bits, and needs nothing but its own folder."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import runner
from runner.store.checkpoints import list_checkpoints, step_of
from runner.store.origin import Origin, opened_checkpoint
from runner.store.stored_run import StoredRun, runs_in
from tests.support import processes, project
from tests.support.forks import command, config_of, fork, fork_until_killed, logged, trained
from tests.support.parts import snapshot
from tests.support.pinned import data_keys
from tests.support.runs import (
    assert_same_bits,
    assert_same_result,
    cli,
    rows,
    summary,
    train_all,
    wait_for,
    weights,
)

RICH = [
    *("training.ema_decay=0.8", "best.keep=2", "training.freeze=[0.bias]", "diagnostics.samples=true"),
    "training.callbacks=[{_target_:tests.support.parts.Clamp},{_target_:tests.support.parts.Teacher}]",
]
STORED = sorted(path.parent for path in Path(__file__).parent.glob("runs/1/*/config.yaml"))


@pytest.fixture(scope="module")
def trunk(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("forks") / "trunk", *RICH)


def steps_of(run):
    return [step_of(folder) for folder in list_checkpoints(run / "checkpoints")]


def files_of(run, *patterns):
    return {path.relative_to(run): path.read_bytes() for pattern in patterns for path in run.glob(pattern)}


@pytest.mark.parametrize("step", [2, 8])
def test_an_unchanged_fork_has_its_parents_bits(trunk, step, tmp_path):
    before = snapshot(trunk)
    child = fork(trunk, tmp_path / "fork", f"step={step}")
    assert_same_bits(child, trunk)
    others = ("model_ema.safetensors", "best*/*", "samples.jsonl")
    assert files_of(child, *others) == files_of(trunk, *others)
    assert snapshot(trunk) == before
    assert [run.path for run in runs_in(tmp_path)] == [child]


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        ["optimizer=lkf"],
        ["optimizer=hybrid_muon", "schedule=wsd", "training.clock=samples"],
        ["optimizer=ada_muon", "training.precision=fp16", "training.rampup={start:2,samples:20}"],
        ["training.steps=40", "best.patience=2", "schedule.start_lr=0.5", "schedule=constant"],
    ],
    ids=lambda keys: keys[0],
)
def test_so_has_that_of_any_optimizer_and_of_a_run_that_stops_early(keys, tmp_path):
    parent = trained(tmp_path / "parent", *keys)
    assert summary(parent)["step"] < 40
    for step in (2, summary(parent)["step"]):
        assert_same_bits(fork(parent, tmp_path / str(step), f"step={step}"), parent)


def test_a_fork_resumes_and_is_reproduced_elsewhere_without_its_parent(trunk, tmp_path):
    parent = shutil.copytree(trunk, tmp_path / "parent")
    fork(parent, tmp_path / "fork", "step=2", "training.stop_at_step=5", "checkpoint.keep=1")
    shutil.rmtree(parent)
    moved = (tmp_path / "fork").rename(tmp_path / "moved")
    command("resume", moved)
    assert_same_bits(moved, trunk)
    command("clean", moved, "all=true", "yes=true")
    assert command("reproduce", moved, f"run_dir={tmp_path / 'again'}") == 0
    assert_same_bits(tmp_path / "again", trunk)


@pytest.mark.slow
def test_the_same_command_continues_the_fork_whatever_became_of_its_parent(tmp_path):
    parent = trained(tmp_path / "parent", *RICH, "training.stop_at_step=4")
    keys = ["cooldown=5", "resume.reset_optimizer=true", "optimizer.adam_beta2=0.9"]
    unbroken = fork(parent, tmp_path / "unbroken", *keys)
    fork(parent, tmp_path / "fork", *keys, "training.stop_at_step=5")
    command("resume", parent)
    fork(parent, tmp_path / "fork", *keys, "training.stop_at_step=7")
    shutil.rmtree(parent)
    assert_same_bits(fork(parent, tmp_path / "fork", *keys), unbroken)
    assert command("reproduce", tmp_path / "fork", f"run_dir={tmp_path / 'again'}") == 0
    assert_same_bits(tmp_path / "again", unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("operations", [12, 70, 110, 160])
def test_a_killed_fork_goes_on_with_the_same_command(trunk, operations, tmp_path):
    process = processes.start(fork_until_killed, trunk, tmp_path / "fork", operations)
    assert processes.exit_codes([process]) == [-signal.SIGKILL]
    assert_same_bits(fork(trunk, tmp_path / "fork", "step=2"), trunk)


@pytest.mark.slow
def test_another_run_in_run_dir_is_left_as_it_is(trunk, tmp_path):
    other = trained(tmp_path / "other", "seed=1")
    child = fork(trunk, tmp_path / "fork", "step=4", "schedule.start_lr=0.01")
    (tmp_path / "mine" / "origin").mkdir(parents=True)
    (tmp_path / "mine" / "origin" / "notes.txt").write_text("mine")
    before = snapshot(tmp_path) | snapshot(trunk)
    for parent, run_dir, keys, message in [
        (trunk, trunk, [], "holds a run already"),
        (trunk, other, [], "holds a run already"),
        (trunk, tmp_path / "mine", [], "origin would be overwritten"),
        (other, child, ["step=4", "schedule.start_lr=0.01"], "a fork of another run"),
        (child, child, [], "a fork of another run"),
        (trunk, child, ["step=4"], "schedule.start_lr: 0.01 in the run, now 0.05"),
        (trunk, child, ["step=2", "schedule.start_lr=0.01"], "fork.step: 4 in the run, now 2"),
    ]:
        with pytest.raises(runner.InputError, match=message):
            fork(parent, run_dir, *keys)
    assert snapshot(tmp_path) | snapshot(trunk) == before


def test_a_step_without_a_sound_checkpoint_lists_the_others(trunk, tmp_path):
    done = cli("fork", trunk, "step=3", "run_dir=deep/fork", cwd=tmp_path, status=2)
    assert "steps 2, 4, 6, 8" in done.stderr
    assert "Traceback" not in done.stderr
    parent = shutil.copytree(trunk, tmp_path / "parent")
    (parent / "checkpoints" / "step_00000008" / "rank_0000.safetensors").write_bytes(b"cut")
    with pytest.raises(runner.InputError, match=r"does not match its checksum.*steps 2, 4, 6, 8"):
        fork(parent, tmp_path / "deep" / "fork")
    assert not (tmp_path / "deep").exists()


def test_a_forks_config_alone_does_not_train_from_scratch(trunk, tmp_path):
    config = StoredRun(fork(trunk, tmp_path / "fork", "step=6")).config
    with pytest.raises(runner.InputError, match="reproduce FORK"):
        runner.run(config | {"run_dir": str(tmp_path / "new")})


@pytest.mark.slow
def test_amendments_before_at_and_after_the_step_are_repeated(tmp_path):
    parent = trained(tmp_path / "parent", "training.stop_at_step=3")
    command("resume", parent, "resume.restart_data=true", "training.stop_at_step=6")
    command("resume", parent, "resume.reset_optimizer=true")
    command("resume", parent, "resume.extend_to=12")
    for step in (2, 3, 4, 8, 10):
        assert_same_bits(fork(parent, tmp_path / str(step), f"step={step}"), parent)
    # A length of the fork's own replaces the extension, even if it is the one in the parent's config.
    assert summary(fork(parent, tmp_path / "short", "step=4", "training.steps=8"))["step"] == 8
    cooled = fork(parent, tmp_path / "cooled", "step=8", "cooldown=2")
    rate = logged(parent, "lr")[8]
    assert logged(cooled, "lr")[8:] == pytest.approx([rate, rate / 2], rel=1e-12)
    assert command("reproduce", tmp_path / "short", f"run_dir={tmp_path / 'again'}") == 0


@pytest.mark.slow
def test_forks_of_forks(trunk, tmp_path):
    first = fork(trunk, tmp_path / "first", "step=2", "cooldown=8", "seed=3")
    assert_same_bits(fork(first, tmp_path / "same", "step=6"), first)
    second = fork(first, tmp_path / "second", "step=6", "cooldown=2")
    rate = logged(trunk, "lr")[2] / 2
    assert logged(second, "lr") == pytest.approx([*logged(first, "lr")[:6], rate, rate / 2], rel=1e-12)
    shutil.rmtree(first)
    assert command("reproduce", second, f"run_dir={tmp_path / 'again'}") == 0


@pytest.mark.slow
def test_on_two_processes_and_across_layouts(tmp_path):
    parent = tmp_path / "parent"
    keys = ["training.processes=2", "training.zero_stage=3", "training.ema_decay=0.8", "best.keep=1"]
    keys += ["training.freeze=[0.bias]"]
    optimizer = {"_target_": "torch.optim.AdamW", "weight_decay": 0.1}
    train_all([config_of(parent, *keys, model={"_target_": "Net"}, optimizer=optimizer)], 2)
    assert_same_bits(fork(parent, tmp_path / "same", "step=4"), parent)
    changes = ["step=4", "cooldown=3", "optimizer.weight_decay=0.5"]
    two = fork(parent, tmp_path / "two", *changes, "training.zero_stage=1")
    assert_same_result(fork(parent, tmp_path / "one", *changes, "training.processes=1"), two)
    with pytest.raises(runner.RunError, match="A fork keeps every shape"):
        fork(parent, tmp_path / "wide", "step=4", "model.width=9")
    assert not (tmp_path / "wide").exists()


@pytest.mark.slow
def test_a_live_parent_that_rotates_its_checkpoints(tmp_path):
    gate = f"training.callbacks=[{{_target_:tests.support.parts.Gate,file:'{tmp_path / 'gate'}'}}]"
    keys = [gate, "training.steps=100", "checkpoint.every_steps=1", "checkpoint.keep=1", "best.keep=1"]
    parent = tmp_path / "parent"
    process = processes.start(runner.run, config_of(parent, *keys))
    try:
        wait_for(lambda: steps_of(parent) or not process.is_alive())
        child = fork(parent, tmp_path / "fork", "training.stop_at_step=0", "checkpoint.every_steps=null")
        assert process.is_alive()
    finally:
        (tmp_path / "gate").touch()
        assert processes.exit_codes([process]) == [0]
    command("resume", child)
    assert_same_bits(child, parent)


def test_a_checkpoint_that_is_open_can_be_copied_after_its_rotation(trunk, tmp_path):
    parent = StoredRun(shutil.copytree(trunk, tmp_path / "parent"))
    with opened_checkpoint(parent, 4) as checkpoint:
        shutil.rmtree(parent.checkpoints)
        checkpoint.write_origin(Origin(tmp_path / "origin"), parent.config, with_code=False)
    patterns = ("checkpoints/step_00000004/*", "checkpoints/frozen/*")
    assert files_of(tmp_path / "origin", *patterns) == files_of(trunk, *patterns)


@pytest.mark.slow
def test_the_saved_code_runs_in_each_version_unless_todays_is_asked_for(tmp_path):
    folder = project.write_project(tmp_path)
    keys = ["checkpoint.every_steps=2", "training.stop_at_step=4"]
    cli(*project.MINE, "run_dir=parent", *keys, cwd=folder)
    project.edit(folder)
    cli("resume", "parent", "code=current", cwd=folder)
    project.edit(folder, old="sigmoid", new="tanh")
    cli("fork", "parent", "step=2", "run_dir=saved", "training.stop_at_step=3", cwd=folder)
    assert (
        "Today's are used"
        in cli("fork", "parent", "step=2", "run_dir=new", "code=current", cwd=folder).stdout
    )
    assert "tanh" in (folder / "new/code/mine/layers.py").read_text()
    assert logged(folder / "new", "loss")[2] != logged(folder / "parent", "loss")[2]
    project.delete_sources(folder)
    (folder / "parent").rename(folder / "gone")
    shutil.copytree(folder / "saved", folder / "resumed")
    cli("fork", "parent", "step=2", "run_dir=saved", cwd=folder)
    assert_same_bits(folder / "saved", folder / "gone")
    cli("resume", "resumed", cwd=folder)
    assert_same_bits(folder / "resumed", folder / "gone")
    cli("reproduce", "saved", "run_dir=again", cwd=folder)


def test_assets_are_taken_along(trunk, tmp_path):
    parent = shutil.copytree(trunk, tmp_path / "parent")
    (parent / "assets" / "0123").mkdir(parents=True)
    (parent / "assets" / "0123" / "tokens").write_text("a b")
    assert (fork(parent, tmp_path / "fork") / "assets" / "0123" / "tokens").read_text() == "a b"


@pytest.mark.slow
@pytest.mark.parametrize("sample", STORED, ids=lambda sample: sample.name)
def test_a_fork_of_a_run_of_format_1_ends_as_that_did(sample, tmp_path):
    keys = ["stats.mode=read", *(f"{key}={path}" for key, path in data_keys(sample).items())]
    before = snapshot(sample)
    child = fork(sample, tmp_path / "fork", *keys)
    expected = json.loads(sample.with_suffix(".json").read_text())
    assert logged(child, "loss") == pytest.approx(expected["losses"], rel=1e-10, abs=0)
    ours, theirs = load_file(child / "model.safetensors"), load_file(sample.with_suffix(".safetensors"))
    torch.testing.assert_close(ours, theirs, atol=1e-10, rtol=0)
    assert snapshot(sample) == before


@pytest.mark.slow
def test_keep_every_steps_saves_and_spares_for_good(tmp_path):
    run = trained(tmp_path / "run", "checkpoint.keep=1", "training.steps=12", "training.stop_at_step=1")
    command("resume", run, "checkpoint.keep_every_steps=3", "training.stop_at_step=8")
    assert steps_of(run) == [3, 6, 8]
    command("resume", run)
    assert steps_of(run) == [3, 6, 12]
    plain = trained(tmp_path / "plain", "training.steps=12")
    torch.testing.assert_close(weights(run), weights(plain), atol=0, rtol=0)
    assert rows(run) == rows(plain)
