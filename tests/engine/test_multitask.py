import json
from itertools import pairwise

import pytest
import torch

import runner
from runner.domains.atomistic.training.multitask import MultiTaskSetup
from runner.store.checkpoints import list_checkpoints, read_checkpoint
from tests.domains.atomistic.harness import random_frame, write_system
from tests.domains.atomistic.test_multitask import several
from tests.support.parts import own
from tests.support.runs import (
    assert_same_bits,
    assert_same_result,
    compose,
    rows,
    summary,
    train_all,
    weights,
)


def two_tasks(folder, *keys, chances=(2, 1), names=("sine", "shifted"), chance="probability"):
    keys = (
        "training.steps=8",
        "training.batch_size=5",
        "training.precision=fp64",
        "logging.every_steps=2",
        *keys,
    )
    config = own(compose(folder, *keys))
    data = [config.pop("data"), own(config, shift=1.0, count=6)["data"]]
    tasks = {name: {"data": d, chance: value} for name, d, value in zip(names, data, chances, strict=True)}
    return config | {"tasks": tasks, "shared": ["0"]}


@pytest.mark.slow
def test_every_stage_equals_one_process_and_resumes_with_average_and_ranking(tmp_path):
    def config(name, optimizer, *more):
        kept = ["training.ema_decay=0.7", "best.keep=2", "validation.every_steps=2"]
        return two_tasks(tmp_path / f"{optimizer}-{name}", f"optimizer={optimizer}", *kept, *more)

    cases = list(enumerate(["adamw", "ada_muon", "lkf", "hybrid_muon"]))
    starts = [("unbroken",), ("resumed", "training.stop_at_step=5"), ("resumed",)]
    train_all(
        [config(n, o, f"training.zero_stage={stage}", *more) for stage, o in cases for n, *more in starts], 3
    )
    for _, optimizer in cases:
        runner.run(config("alone", optimizer))
        alone, unbroken, resumed = (
            tmp_path / f"{optimizer}-{name}" for name in ("alone", "unbroken", "resumed")
        )
        assert_same_result(unbroken, alone)
        assert_same_bits(resumed, unbroken)
        for pattern in ("best/*", "best_ema/*", "model_ema.safetensors"):
            files = [
                {path.name: path.read_bytes() for path in folder.glob(pattern)}
                for folder in (resumed, unbroken)
            ]
            assert files[0] == files[1] != {}


def test_shared_weights_are_stored_once_and_each_branch_loads_whole(tmp_path):
    runner.run(two_tasks(tmp_path))
    assert sorted(name for name in weights(tmp_path) if "weight" in name) == [
        "tasks.shifted.4.weight",
        "tasks.sine.0.weight",
        "tasks.sine.4.weight",
    ]
    whole, x = runner.load(tmp_path, trust=True), torch.randn(4, 3, dtype=torch.float64)
    assert torch.equal(runner.load(tmp_path, branch="shifted", trust=True)(x), whole("shifted", x))
    with pytest.raises(runner.InputError, match=r"Did you mean 'shifted'\? Valid: sine, shifted"):
        runner.load(tmp_path, branch="shifed", trust=True)


def test_the_kalman_filter_leaves_an_idle_head_alone(tmp_path):
    keys = ["optimizer=lkf", "diagnostics.samples=true", "checkpoint.every_steps=1", "checkpoint.keep=null"]
    runner.run(two_tasks(tmp_path, *keys, chances=(1, 1)))
    trained = [json.loads(line)["source"] for line in (tmp_path / "samples.jsonl").read_text().splitlines()]
    saved = [read_checkpoint(folder).tensors for folder in list_checkpoints(tmp_path / "checkpoints")]
    moved = [
        not torch.equal(a["model/tasks.sine.4.weight"], b["model/tasks.sine.4.weight"])
        for a, b in pairwise(saved)
    ]
    assert moved == [name == "sine" for name in trained[1:]]


def test_a_rare_task_keeps_its_columns_and_its_idle_head(tmp_path):
    keys = ["optimizer.weight_decay=0.5", "validation.every_steps=2"]
    runner.run(two_tasks(tmp_path / "run", *keys, chances=(0.999, 0.001)))
    runner.run(two_tasks(tmp_path / "start", "training.steps=0"))
    for split in ("train", "val"):
        (columns,) = {tuple(row) for row in rows(tmp_path / "run") if row["split"] == split}
        assert {"sine/loss", "shifted/loss"} <= set(columns)
    assert rows(tmp_path / "run")[0]["shifted/loss"] is None
    head = "tasks.shifted.4.weight"
    assert torch.equal(weights(tmp_path / "run")[head], weights(tmp_path / "start")[head])


def test_epochs_set_the_chances_and_the_length(tmp_path):
    # Six and three batches, for 1.5 and 0.5 epochs.
    config = two_tasks(
        tmp_path, "training.steps=null", "training.batch_size=2", chances=(1.5, 0.5), chance="epochs"
    )
    assert runner.run(config)["step"] == 11


@pytest.mark.slow
def test_a_new_task_starts_from_the_shared_modules_and_an_old_one_from_its_branch(tmp_path):
    runner.run(two_tasks(tmp_path / "before"))
    start = ["training.steps=0", f"init_from={tmp_path}/before"]
    runner.run(two_tasks(tmp_path / "after", *start, names=("new", "shifted")))
    before, after = weights(tmp_path / "before"), weights(tmp_path / "after")
    assert torch.equal(after["tasks.new.0.weight"], before["tasks.sine.0.weight"])
    assert not torch.equal(after["tasks.new.4.weight"], before["tasks.sine.4.weight"])
    assert (
        summary(tmp_path / "after")["val"]["shifted/loss"]
        == summary(tmp_path / "before")["val"]["shifted/loss"]
    )

    single = own(compose(tmp_path / "single", *start, "training.precision=fp64", "training.batch_size=5"))
    with pytest.raises(
        runner.InputError, match=r"init\.branch=null: choose one of the saved tasks.*sine, shifted"
    ):
        runner.run(single)
    single["init"]["branch"] = "shifted"
    assert runner.run(single)["val"]["loss"] == summary(tmp_path / "before")["val"]["shifted/loss"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shared": ["trunk"]}, "has no module 'trunk'"),
        ({"data": {"_target_": "runner.domains.pde.Darcy"}}, "every task has its own"),
        ({"tasks": {"a.b": {}, "c": {}}, "data": {"_target_": "runner.domains.pde.Darcy"}}, "a task's name"),
    ],
)
def test_mistakes(tmp_path, change, message):
    with pytest.raises(runner.InputError, match=message):
        runner.run(two_tasks(tmp_path) | change)


@pytest.mark.slow
def test_the_shipped_experiment_validates_both_tasks(tmp_path):
    small = [f"tasks.{task}.data.{key}=8" for task in ("coarse", "fine") for key in ("num_train", "num_val")]
    scores = runner.run(
        compose(tmp_path, "experiment=darcy_multitask", "training.steps=2", "logging.plots=true", *small)
    )["val"]
    assert {"coarse/rel_l2", "fine/baseline/rel_l2"} <= scores.keys()
    assert (tmp_path / "plots" / "fine_fields.png").exists()


@pytest.mark.slow
def test_two_tasks_never_get_one_case_code(tmp_path, monkeypatch):
    frames = write_system(tmp_path / "frames", [random_frame(seed, 5) for seed in range(2)])

    def job(folder, names, *keys):
        tasks = dict.fromkeys(names, (frames, 1))
        return several(tmp_path / folder, tasks, "model.fitting.dim_case_embd=2", "training.steps=0", *keys)

    runner.run(job("before", "ab"))
    start = f"init_from={tmp_path}/before"
    with pytest.raises(runner.InputError, match="tasks a and c would have the same one"):
        runner.run(job("after", "ac", start))
    from_free_branch = job("after", "ac", start)
    from_free_branch["tasks"]["c"]["branch"] = "b"
    runner.run(from_free_branch)
    assert runner.load(tmp_path / "after", branch="c").fitting.case_code.tolist() == [0, 1]

    with monkeypatch.context() as as_released:
        as_released.setattr(MultiTaskSetup, "_refuse_equal_codes", lambda *_: None)
        runner.run(job("stored", "ac", start))
    assert runner.run(job("stored", "ac", start, "resume.extend_to=1"))["step"] == 1
