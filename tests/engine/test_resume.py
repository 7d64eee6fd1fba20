"""A stopped run continues to the bits of an unbroken one."""

import json
import shutil

import pytest
import torch

import runner
from tests.support.parts import own, snapshot
from tests.support.runs import (
    TINY_DARCY,
    assert_same_bits,
    assert_same_result,
    compose,
    last_checkpoint,
    rows,
    summary,
    train,
    train_all,
    weights,
)

# Optimizer, schedule, ZeRO stage and stops. Eleven samples in batches of five make epochs of three steps.
EACH_ONCE = [
    ("adam", "constant", 0, (3,)),
    ("adamw", "exp", 1, (4,)),
    ("ada_muon", "cosine", 2, (4, 5)),
    ("hybrid_muon", "wsd", 3, (3,)),
    ("lkf", "constant", 1, (4,)),
    ("adamw", "one_cycle", 3, (4, 5)),
    ("hybrid_muon", "linear", 1, (4,)),
    ("adam", "inverse_sqrt", 2, (3,)),
]
# With these, an elementwise optimizer and a Muon are each tried at every stage.
OTHER_STAGES = [("ada_muon", "one_cycle", 0, (4,)), ("lkf", "exp", 3, (4, 5))]


def case(folder, optimizer, schedule, stage, stop=None):
    keys = ["training.batch_size=5", "training.steps=8", "logging.every_steps=3", "validation.every_steps=4"]
    keys += [f"training.zero_stage={stage}", f"training.stop_at_step={stop or 'null'}"]
    keys += ["schedule.warmup_ratio=0.25", f"training.workers={int(optimizer == 'adamw')}"]
    keys += ["optimizer.num_groups=2" if optimizer == "lkf" else "training.precision=fp16"]
    config = compose(folder, f"optimizer={optimizer}", f"schedule={schedule}", *keys)
    # The targets are far enough for the first scales to overflow.
    return own(config, {"_target_": "Net", "dropout": 0.3}, jitter=0.1, shift=5.0)


def configs(root, cases):
    for optimizer, schedule, stage, stops in cases:
        yield case(root / f"{optimizer}-{schedule}" / "unbroken", optimizer, schedule, stage)
        for stop in (*stops, None):
            yield case(root / f"{optimizer}-{schedule}" / "resumed", optimizer, schedule, stage, stop)


@pytest.mark.parametrize(
    ("processes", "cases"),
    [
        pytest.param(1, EACH_ONCE, id="one process"),
        pytest.param(2, EACH_ONCE[3:4], id="two ranks"),
        pytest.param(3, EACH_ONCE + OTHER_STAGES, id="three ranks", marks=pytest.mark.slow),
    ],
)
def test_stopping_changes_no_bit(tmp_path, processes, cases):
    if processes == 1:
        for config in configs(tmp_path, cases):
            runner.run(config)
    else:
        train_all(configs(tmp_path, cases), processes)
    for optimizer, schedule, _, stops in cases:
        folder = tmp_path / f"{optimizer}-{schedule}"
        assert_same_bits(folder / "resumed", folder / "unbroken")
        events = json.loads((folder / "resumed" / "provenance.json").read_text())["events"]
        assert [event["step"] for event in events if event["event"] == "stop"] == [*stops, 8]
        assert optimizer == "lkf" or 0 < summary(folder / "resumed")["skipped_steps"] < 6


@pytest.mark.slow
def test_a_run_continues_at_another_layout(tmp_path):
    def config(optimizer, name, *keys):
        return compose(
            tmp_path / optimizer / name,
            *TINY_DARCY,
            f"optimizer={optimizer}",
            "training.precision=fp64",
            *keys,
        )

    optimizers = ["adamw", "hybrid_muon", "lkf"]
    stop = "training.stop_at_step=4"
    sharded = "training.zero_stage=3"
    for optimizer in optimizers:
        runner.run(config(optimizer, "unbroken"))
        runner.run(config(optimizer, "grown", stop))
    train_all(
        [c for o in optimizers for c in (config(o, "grown", sharded), config(o, "shrunk", sharded, stop))], 2
    )
    for optimizer in optimizers:
        runner.run(config(optimizer, "shrunk"))
        for name in ("grown", "shrunk"):
            assert_same_result(tmp_path / optimizer / name, tmp_path / optimizer / "unbroken")


@pytest.mark.slow
def test_batch_statistics_and_a_users_optimizer_resume_too(tmp_path):
    def config(name, *keys):
        composed = compose(tmp_path / name, "training.batch_size=6", "training.steps=6", *keys)
        parts = own(composed, {"_target_": "Net", "batch_norm": True}, count=12)
        return parts | {"optimizer": {"_target_": "torch.optim.SGD", "momentum": 0.9}}

    train_all([config("unbroken"), config("resumed", "training.stop_at_step=3"), config("resumed")], 3)
    assert_same_bits(tmp_path / "resumed", tmp_path / "unbroken")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(folder, *TINY_DARCY, "model.dropout=0.2")
    return folder


@pytest.fixture(scope="module")
def stopped_once(tmp_path_factory):
    resume(
        folder := tmp_path_factory.mktemp("stopped"), "training.stop_at_step=4", "checkpoint.every_steps=2"
    )
    return folder


@pytest.fixture
def stopped(stopped_once, tmp_path):
    return shutil.copytree(stopped_once, tmp_path / "run")


def resume(folder, *keys):
    return train(folder, *TINY_DARCY, "model.dropout=0.2", *keys)


@pytest.mark.parametrize(
    "keys",
    [
        [
            "logging.every_steps=1",
            "validation.every_steps=1",
            "checkpoint.every_steps=1",
            "training.workers=2",
        ],
        [
            "validation.every_steps=100",
            "validation.sanity_batches=0",
            "logging.plots=true",
            "logging.tensorboard=true",
        ],
    ],
)
def test_frequencies_change_no_bit(tmp_path, unbroken, keys):
    assert resume(tmp_path, *keys)["val"] == summary(unbroken)["val"]
    assert (tmp_path / "model.safetensors").read_bytes() == (unbroken / "model.safetensors").read_bytes()


def test_a_moved_run_continues(stopped, unbroken):
    moved = stopped.rename(stopped.with_name("moved, elsewhere é"))
    resume(moved)
    assert_same_bits(moved, unbroken)
    assert not stopped.exists()


def test_a_changed_experiment_is_refused_and_no_byte_changes(stopped):
    before = snapshot(stopped)
    with pytest.raises(
        runner.InputError, match=r"(?s)seed: 0 in the run, now 1.*model\.n_layers: 2 in the run, now 3"
    ):
        resume(stopped, "model.n_layers=3", "seed=1")
    assert snapshot(stopped) == before


def test_a_folder_with_other_results_is_not_overwritten(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(runner.InputError, match="would be overwritten"):
        resume(tmp_path)
    assert snapshot(tmp_path) == before


def test_a_finished_run_is_left_alone(unbroken):
    before = snapshot(unbroken)
    assert resume(unbroken)["status"] == "finished"
    assert snapshot(unbroken) == before


def test_changed_data_is_refused_and_moved_data_is_not(tmp_path):
    keys = [key for key in TINY_DARCY if not key.startswith("data.")] + ["data=fields"]
    fields = {"x": torch.rand(12, 4, 4), "y": torch.rand(12, 4, 4)}
    torch.save(fields, tmp_path / "a.pt")
    train(tmp_path / "run", *keys, f"data.train={tmp_path}/a.pt", "training.stop_at_step=2")
    shutil.copy(tmp_path / "a.pt", tmp_path / "b.pt")
    torch.save(fields | {"y": fields["y"] + 1}, tmp_path / "a.pt")
    with pytest.raises(runner.InputError, match="The data has changed"):
        train(tmp_path / "run", *keys, f"data.train={tmp_path}/a.pt")
    assert summary(tmp_path / "run")["status"] == "stopped"
    assert train(tmp_path / "run", *keys, f"data.train={tmp_path}/b.pt")["status"] == "finished"
    torch.save(fields | {"y": fields["y"] + 2}, tmp_path / "c.pt")
    with pytest.raises(runner.InputError, match="The data has changed"):
        train(tmp_path / "run", *keys, f"data.train={tmp_path}/c.pt")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-20] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "flipped bit": lambda folder: flip_a_bit(folder / "rank_0000.safetensors"),
    "cut short": lambda folder: (folder / "rank_0000.safetensors").write_bytes(b"12"),
    "missing file": lambda folder: (folder / "rank_0000.safetensors").unlink(),
    "empty manifest": lambda folder: (folder / "manifest.json").write_bytes(b""),
    "edited manifest": lambda folder: flip_a_bit(folder / "manifest.json"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(stopped, unbroken, damage):
    DAMAGE[damage](stopped / "checkpoints" / "step_00000004")
    resume(stopped)
    log = (stopped / "run.log").read_text()
    assert "step_00000004 is damaged" in log
    assert "Resuming at step 2" in log
    assert_same_bits(stopped, unbroken)


def test_a_run_with_no_sound_checkpoint_is_not_silently_restarted(stopped):
    for folder in (stopped / "checkpoints").iterdir():
        DAMAGE["cut short"](folder)
    with pytest.raises(runner.InputError, match="Every checkpoint"):
        resume(stopped)


def test_a_newer_format_is_refused(stopped):
    manifest = stopped / "checkpoints" / "step_00000004" / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(runner.InputError, match="format 99"):
        resume(stopped)


def test_only_the_newest_checkpoints_are_kept(tmp_path):
    resume(tmp_path, "checkpoint.every_steps=1", "checkpoint.keep=2")
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [
        "step_00000005",
        "step_00000006",
    ]


def test_resetting_the_optimizer_restarts_its_step_count(stopped):
    resume(stopped, "resume.reset_optimizer=true")
    assert last_checkpoint(stopped).tensors["optimizer/network.head.out.bias/step"] == 2
    (amendment,) = json.loads((stopped / "provenance.json").read_text())["amendments"]
    assert (amendment["step"], amendment["reset_optimizer"]) == (4, True)


@pytest.mark.parametrize(("restarts", "steps_since_reset"), [("0", 1), ("1", 2)])
def test_a_requeued_job_does_not_reset_again(stopped, monkeypatch, restarts, steps_since_reset):
    resume(stopped, "resume.reset_optimizer=true", "training.stop_at_step=5")
    monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
    resume(stopped, "resume.reset_optimizer=true")
    assert last_checkpoint(stopped).tensors["optimizer/network.head.out.bias/step"] == steps_since_reset


def test_restarting_the_data_order_holds_across_a_further_stop(stopped, tmp_path):
    twice = shutil.copytree(stopped, tmp_path / "twice")
    resume(stopped, "resume.restart_data=true")
    assert last_checkpoint(stopped).content["state"]["cursor"]["positions"] == {"": 10}
    resume(twice, "resume.restart_data=true", "training.stop_at_step=4")
    resume(twice)
    assert_same_bits(twice, stopped)


def test_extending_equals_the_longer_run_at_a_constant_rate(tmp_path):
    keys = ["schedule=constant"]
    resume(tmp_path / "long", *keys, "training.steps=12")
    resume(tmp_path / "extended", *keys)
    resume(tmp_path / "extended", *keys, "resume.extend_to=12", "training.stop_at_step=8")
    assert resume(tmp_path / "extended", *keys)["step"] == 12
    torch.testing.assert_close(weights(tmp_path / "extended"), weights(tmp_path / "long"), atol=0, rtol=0)
    assert rows(tmp_path / "extended") == rows(tmp_path / "long")
    with pytest.raises(runner.InputError, match="12 steps long already"):
        resume(tmp_path / "extended", *keys, "resume.extend_to=9")


def test_the_time_limit_saves_and_stops(tmp_path, unbroken):
    assert resume(tmp_path, "training.max_minutes=1e-9")["status"] == "stopped"
    resume(tmp_path)
    assert_same_bits(tmp_path, unbroken)


@pytest.mark.parametrize("is_complex", [False, True])
def test_unusual_parameters_resume(tmp_path, is_complex):
    for name, stop in (("unbroken", "null"), ("resumed", 3), ("resumed", "null")):
        config = compose(tmp_path / name, "training.steps=6", f"training.stop_at_step={stop}")
        runner.run(own(config, {"_target_": "Unusual", "is_complex": is_complex}))
    assert_same_bits(tmp_path / "resumed", tmp_path / "unbroken")


def test_a_finished_run_without_checkpoints_is_not_started_over(tmp_path):
    resume(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    model = (tmp_path / "model.safetensors").read_bytes()
    with pytest.raises(runner.InputError, match="init_from="):
        resume(tmp_path, "resume.extend_to=9")
    assert ((tmp_path / "model.safetensors").read_bytes(), rows(tmp_path)[-1]["step"]) == (model, 6)


def test_an_amendment_before_a_later_one_is_applied_in_its_turn(stopped):
    resume(stopped, "resume.extend_to=8", "training.stop_at_step=4")
    shutil.rmtree(stopped / "checkpoints" / "step_00000004")
    assert resume(stopped, "resume.reset_optimizer=true")["step"] == 8
    assert last_checkpoint(stopped).tensors["optimizer/network.head.out.bias/step"] == 6
