"""A key that a fork changes takes effect rightly, or is refused before anything is written."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import runner
from runner.store.checkpoints import read_checkpoint
from runner.store.stored_run import StoredRun
from tests.support.forks import Telling, command, config_of, fork, logged, trained
from tests.support.parts import own
from tests.support.pinned import data_keys
from tests.support.runs import TINY_DARCY, assert_same_bits, last_checkpoint, rows, summary, train, weights

PARTS = "tests.support.forks"
STORED = Path(__file__).parent / "runs" / "1"
TELLING = {"_target_": f"{PARTS}.Telling", "weight_decay": 0.1}
SCALED = {"_target_": f"{PARTS}.Scaled"}


@pytest.fixture(scope="module")
def trunk(tmp_path_factory):
    keys = ["schedule=constant", "schedule.warmup_steps=2", "best.keep=2", "training.freeze=[0.bias]"]
    return trained(tmp_path_factory.mktemp("changes") / "trunk", *keys)


def checkpoint_at(run, step):
    return read_checkpoint(run / "checkpoints" / f"step_{step:08d}")


def tensors_at(run, step):
    return checkpoint_at(run, step).tensors


def assert_refused(parent, tmp_path, message, *keys):
    with pytest.raises(runner.InputError, match=message):
        fork(parent, tmp_path / "refused", *keys)
    assert not (tmp_path / "refused").exists()


SCHEDULES = ["constant", "exp", "cosine", "wsd", "one_cycle", "linear", "inverse_sqrt"]
CLOCKS = ["steps", "samples", "tokens"]
OPTIMIZERS = ["adam", "adamw", "ada_muon", "hybrid_muon"]


@pytest.mark.parametrize(
    "index",
    [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, len(SCHEDULES)))],
    ids=SCHEDULES,
)
def test_a_cooldown_is_a_line_from_the_parents_learning_rate_to_zero(index, tmp_path):
    clock = CLOCKS[index % 3]
    keys = [f"schedule={SCHEDULES[index]}", f"optimizer={OPTIMIZERS[index % 4]}", f"training.clock={clock}"]
    parent = trained(tmp_path / "parent", *keys, "schedule.warmup_ratio=0.6")
    child = fork(parent, tmp_path / "fork", "step=4", "cooldown=5")
    # The five batches have 5, 1, 5, 5 and 1 samples.
    left = [5, 4, 3, 2, 1] if clock == "steps" else [17, 12, 11, 6, 1]
    rates = logged(parent, "lr")
    assert logged(child, "lr") == pytest.approx(rates[:4] + [rates[4] * n / left[0] for n in left], rel=1e-12)
    assert logged(child, "loss")[:6] == logged(parent, "loss")[:6]
    assert logged(child, "loss")[6] != logged(parent, "loss")[6]
    assert command("reproduce", child, f"run_dir={tmp_path / 'again'}") == 0
    assert_same_bits(tmp_path / "again", child)


@pytest.mark.slow
@pytest.mark.parametrize("scheduler", ["OneCycleLR", "CosineAnnealingLR", None])
def test_each_group_cools_from_its_own_rate_and_keeps_its_momentum_and_decay(scheduler, tmp_path):
    own = "{_target_:torch.optim.lr_scheduler.ExponentialLR,gamma:0.5,start_lr:0.01}"
    keys = [
        f"training.parameter_groups=[{{match:0.bias,lr_scale:2,schedule:{own}}}]",
        "training.final_weight_decay=0.5",
    ]
    parts = (
        {"schedule": {"_target_": f"torch.optim.lr_scheduler.{scheduler}", "start_lr": 0.05}}
        if scheduler
        else {}
    )
    parent = trained(tmp_path / "parent", *keys, optimizer=TELLING, **parts)
    there = Telling.seen[-4]
    fork(parent, tmp_path / "fork", "step=4", "cooldown=4")
    assert there[0]["lr"] == pytest.approx(2 * 0.01 * 0.5**4)
    for groups, factor in zip(Telling.seen[-4:], (1, 0.75, 0.5, 0.25), strict=True):
        assert groups == [group | {"lr": pytest.approx(group["lr"] * factor, rel=1e-12)} for group in there]


def test_loss_weights_follow_the_cooldown(tmp_path):
    data = [f"{key}={path}" for key, path in data_keys(STORED / "potential").items()]
    child = fork(STORED / "potential", tmp_path / "fork", *data, "cooldown=4")
    loss = StoredRun(child).config["loss"]
    own = [row for row in rows(child) if row["split"] == "train"][5:]
    assert [row["lr_ratio"] / own[0]["lr_ratio"] for row in own] == pytest.approx([1, 0.75, 0.5, 0.25])
    for row in own:
        terms = {"e": row["loss/e"], "f": row["loss/f"]}
        ends = {key: (loss[f"start_pref_{key}"], loss[f"limit_pref_{key}"]) for key in terms}
        weight = {key: limit + (start - limit) * row["lr_ratio"] for key, (start, limit) in ends.items()}
        assert row["loss"] == pytest.approx(sum(weight[key] * terms[key] for key in terms), rel=1e-9)


@pytest.mark.parametrize(
    ("optimizer", "keys"),
    [
        ("runner.optim.AdamW", ["optimizer.adam_beta1=0.5", "optimizer.weight_decay=0.3"]),
        ("torch.optim.AdamW", ["optimizer.betas=[0.5,0.999]", "optimizer.weight_decay=0.3"]),
    ],
)
def test_new_hyperparameters_act_on_the_saved_moments_as_in_plain_pytorch(optimizer, keys, tmp_path):
    parent = trained(tmp_path / "parent", optimizer={"_target_": optimizer})
    keys = [*keys, "schedule=constant", "schedule.start_lr=0.2", "training.steps=5"]
    old, new = (
        tensors_at(parent, 4),
        last_checkpoint(fork(parent, tmp_path / "fork", "step=4", *keys)).tensors,
    )
    name = "4.weight"
    first, second = (new[f"optimizer/{name}/{slot}"] for slot in ("exp_avg", "exp_avg_sq"))
    gradient = 2 * first - old[f"optimizer/{name}/exp_avg"]
    torch.testing.assert_close(second, 0.999 * old[f"optimizer/{name}/exp_avg_sq"] + 0.001 * gradient**2)
    step = first / (1 - 0.5**5) / ((second / (1 - 0.999**5)).sqrt() + 1e-8)
    torch.testing.assert_close(new[f"model/{name}"], old[f"model/{name}"] * (1 - 0.2 * 0.3) - 0.2 * step)


def test_what_the_parents_schedule_has_set_gives_way_to_the_config(tmp_path):
    parent = trained(tmp_path / "parent", "training.final_weight_decay=0.5", optimizer=TELLING)
    keys = ["schedule=constant", "schedule.start_lr=0.01", "training.final_weight_decay=null"]
    child = fork(
        parent, tmp_path / "fork", "step=4", *keys, "training.parameter_groups=[{match:0.*,lr_scale:2}]"
    )
    assert Telling.seen[-1] == [{"lr": lr, "betas": (0.9, 0.999), "weight_decay": 0.1} for lr in (0.02, 0.01)]
    assert last_checkpoint(child).tensors["optimizer/0.weight/step"] == 8


@pytest.mark.slow
def test_a_custom_optimizer_keeps_its_progress_and_takes_its_new_arguments(tmp_path):
    parent = trained(tmp_path / "parent", "schedule=constant", optimizer={"_target_": f"{PARTS}.Annealed"})
    child = fork(parent, tmp_path / "fork", "step=4", "optimizer.decay=1.0")
    plain = fork(
        parent,
        tmp_path / "plain",
        *("step=4", "optimizer._target_=torch.optim.SGD", "resume.reset_optimizer=true"),
        f"schedule.start_lr={0.05 * 0.9**4}",
    )
    torch.testing.assert_close(weights(child), weights(plain), atol=1e-12, rtol=0)
    assert_refused(parent, tmp_path, "how boost begins.*reset_optimizer", "step=4", "optimizer.boost=2.0")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "key", "message"),
    [
        ({"_target_": "torch.optim.Adam"}, "optimizer.amsgrad=true", "trial step failed"),
        ({"_target_": "torch.optim.Adam"}, "training.freeze=[0.bias]", "depends on training.freeze"),
        ({"_target_": "torch.optim.Adagrad"}, "optimizer.initial_accumulator_value=1.0", "sum begins"),
        ({"_target_": "runner.optim.HybridMuon"}, "optimizer.routes={0*weight:adam}", "another route"),
        ({"_target_": "runner.optim.AdamW"}, "optimizer=hybrid_muon", "that of runner.optim.AdamW"),
        (
            {"_target_": "runner.optim.LKF"},
            "optimizer.kalman_lambda=0.5",
            "depends on optimizer.kalman_lambda",
        ),
    ],
)
def test_a_state_that_does_not_fit_needs_a_reset(optimizer, key, message, tmp_path):
    parent = trained(tmp_path / "parent", "training.max_grad_norm=null", optimizer=optimizer)
    assert_refused(parent, tmp_path, f"{message}.*resume.reset_optimizer=true", "step=4", key)
    child = fork(parent, tmp_path / "fork", "step=4", key, "resume.reset_optimizer=true")
    assert logged(child, "loss")[:4] == logged(parent, "loss")[:4]
    assert logged(child, "loss")[5] != logged(parent, "loss")[5]


def test_the_kalman_filter_has_no_learning_rate(tmp_path):
    parent = trained(tmp_path / "parent", "optimizer=lkf")
    for key in ("cooldown=2", "schedule.start_lr=0.01"):
        assert_refused(parent, tmp_path, "the Kalman filter has no learning rate", "step=4", key)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["schedule.start_lr=0.01"], "nothing is left to train"),
        (["step=4", "training.steps=3"], "nothing is left to train"),
        (["step=4", "cooldown=2", "training.epochs=9"], "cooldown sets the length"),
        (["step=4", "cooldown=0"], "smallest valid value is 1"),
        (["step=4", "cooldown=2", "training.clock=samples"], "keeps the clock"),
        (
            ["step=4", "schedule.start_lr=0.01", "schedule.warmup_steps=3"],
            "warmup_steps would have no effect",
        ),
        (["step=4", "training.rampup={start:1,samples:10}"], "changes no batch"),
        (["step=4", "model.width=9"], r"has shape \(7, 3\), not \(9, 3\).*init_from"),
        (["step=4", "model.batch_norm=true"], "is missing.*init_from"),
        (["step=4", "init_from=elsewhere"], "init_from cannot change"),
        (["step=4", "fork.step=2"], "the command sets this"),
        (["step=4", "training.stepz=9"], "unknown key"),
    ],
)
def test_refusals(trunk, keys, message, tmp_path):
    assert_refused(trunk, tmp_path, message, *keys)


def test_a_refused_fork_leaves_a_folder_of_the_users_as_it_was(trunk, tmp_path):
    (tmp_path / "job.sh").write_text("mine")
    with pytest.raises(runner.InputError, match="keeps every shape"):
        fork(trunk, tmp_path, "step=4", "model.width=9")
    assert [path.name for path in tmp_path.iterdir()] == ["job.sh"]


def test_there_is_no_cooldown_from_zero(trunk, tmp_path):
    cooled = fork(trunk, tmp_path / "cooled", "cooldown=2")
    assert logged(cooled, "lr")[8:] == pytest.approx([0.05, 0.025])
    assert_refused(cooled, tmp_path, "the learning rate is 0 at step 10", "cooldown=2")


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        ["training.batch_size=3", "training.epochs=2"],
        ["training.clock=samples", "training.samples=30", "schedule.warmup_steps=7"],
        ["training.ema_decay=0.5", "training.freeze=[4.bias]", "best.keep=1", "training.max_grad_norm=0.1"],
        ["training.precision=fp16"],
        ["training.dropout=false", "training.callbacks=[{_target_:tests.support.parts.Clamp}]"],
    ],
    ids=lambda keys: keys[0],
)
def test_a_fork_at_step_0_is_a_new_run_with_its_keys(keys, tmp_path):
    base = ["training.precision=fp32", "training.freeze=[0.bias]"]
    parent = trained(tmp_path / "parent", *base, "training.stop_at_step=0")
    has_length = any(key.startswith(("training.epochs", "training.samples")) for key in keys)
    new = trained(tmp_path / "new", *base, *keys, *["training.steps=null"] * has_length)
    assert_same_bits(fork(parent, tmp_path / "fork", *keys), new)


def test_another_batch_size_goes_on_in_the_data_and_keeps_the_length_in_epochs(tmp_path):
    keys = ["training.steps=null", "training.epochs=3", "training.clock=samples", "diagnostics.samples=true"]
    parent = trained(tmp_path / "parent", *keys, "schedule=linear", "schedule.stop_lr=0")
    child = fork(parent, tmp_path / "fork", "step=4", "training.batch_size=2")
    assert logged(child, "samples") == [5, 10, 11, 16, 18, 20, 22, 24, 26, 28, 30, 32, 33]
    assert logged(child, "lr")[1:] == pytest.approx(
        [0.05 * (1 - n / 33) for n in logged(child, "samples")[:-1]]
    )
    ours, theirs = (
        [i for line in (run / "samples.jsonl").read_text().splitlines() for i in json.loads(line)["ids"]]
        for run in (child, parent)
    )
    assert ours == theirs


def test_a_model_option_takes_effect_unless_the_checkpoint_would_overwrite_it(tmp_path):
    parent = tmp_path / "parent"
    runner.run(config_of(parent) | {"model": SCALED})
    child = fork(parent, tmp_path / "fork", "step=4", "model.gain=0.0", "seed=5")
    x = torch.ones(1, 3, dtype=torch.float64)
    assert not runner.load(child, trust=True)(x).any()
    assert_refused(
        parent, tmp_path, r"model.first_bias.*0\.bias.*init_from", "step=4", "model.first_bias=1.0"
    )
    assert_refused(parent, tmp_path, r"model.offset.*value of offset", "step=4", "model.offset=1.0")


def test_another_seed_changes_the_draws_and_not_the_model(tmp_path):
    parent = tmp_path / "parent"
    runner.run(config_of(parent) | {"model": SCALED})
    child = fork(parent, tmp_path / "fork", "step=4", "seed=5", "training.stop_at_step=6")
    assert logged(child, "loss")[4] != logged(parent, "loss")[4]
    grandchild = fork(child, tmp_path / "second", "seed=6")
    assert torch.equal(runner.load(grandchild, trust=True).phases, runner.load(parent, trust=True).phases)


@pytest.mark.slow
def test_built_in_models_and_tasks(tmp_path):
    train(tmp_path / "parent", *TINY_DARCY, "checkpoint.every_steps=2", "logging.every_steps=1")
    parent = tmp_path / "parent"
    child = fork(parent, tmp_path / "fork", "step=4", "model.dropout=0.5")
    assert logged(child, "loss")[4] != logged(parent, "loss")[4]
    assert 0.5 in {layer.p for layer in runner.load(child).modules() if isinstance(layer, torch.nn.Dropout)}
    more = fork(parent, tmp_path / "more", "step=4", "data.num_train=15")
    assert logged(more, "samples")[4:] == [21, 26]
    for name, buffer in runner.load(parent).named_buffers():
        assert torch.equal(runner.load(more).get_buffer(name), buffer)
    assert command("evaluate", more) == 0

    tasks = StoredRun(STORED / "darcy_multitask").config["tasks"]
    keys = [f"tasks.{name}.probability={index}" for index, name in enumerate(tasks)]
    only = fork(STORED / "darcy_multitask", tmp_path / "only", *keys, "cooldown=3")
    assert logged(only, f"{next(iter(tasks))}/loss")[5:] == [None] * 3
    assert_refused(STORED / "darcy_multitask", tmp_path, "shared cannot change", "shared=[]")


def test_a_data_key_takes_effect_unless_it_changes_what_the_weights_mean(tmp_path):
    parent = STORED / "burgers"
    losses = json.loads(parent.with_suffix(".json").read_text())["losses"]
    assert logged(fork(parent, tmp_path / "fork", "data.rollout_steps=3"), "loss")[5] != pytest.approx(
        losses[5]
    )
    assert_refused(parent, tmp_path, "predict_change is False.*init_from", "data.predict_change=false")


@pytest.mark.slow
def test_data_files_may_be_replaced_only_by_name(tmp_path):
    files = {split: shutil.copy(STORED / f"alloy_{split}.xyz", tmp_path) for split in ("train", "val")}
    parent = fork(STORED / "potential", tmp_path / "parent", *(f"data.{s}={f}" for s, f in files.items()))
    assert_refused(parent, tmp_path, "model.rcut would not take effect", "cooldown=1", "model.rcut=3.7")
    swapped = fork(parent, tmp_path / "swapped", "cooldown=1", f"data.val={files['train']}")
    assert summary(swapped)["val"]["rmse_f"] != summary(parent)["val"]["rmse_f"]
    assert_refused(
        parent, tmp_path, "may have trained on", "cooldown=1", "data.val=null", "data.val_fraction=0.3"
    )
    shutil.copy(files["train"], files["val"])
    assert_refused(parent, tmp_path, "The data has changed since", "cooldown=1")


def test_held_out_copies_of_the_parents_training_samples_are_counted(tmp_path):
    parent = trained(tmp_path / "parent", data=own({})["data"])
    onto_new_data = ["cooldown=1", "data.train.seed=2"]
    assert summary(fork(parent, tmp_path / "new", *onto_new_data))["overlap"]["val"]["copies"] == 0
    leaking = fork(parent, tmp_path / "leaking", *onto_new_data, "data.val.seed=0", "data.val.count=11")
    assert summary(leaking)["overlap"]["val"] == {"copies": 11, "samples": 11, "complete": True}
    assert "also trained on" in (leaking / "run.log").read_text()


@pytest.mark.slow
def test_the_first_logged_loss_is_the_forks_own(tmp_path):
    parent = trained(tmp_path / "parent", "logging.every_steps=5")
    keys = ["step=4", "loss._target_=torch.nn.L1Loss"]
    each_step = fork(parent, tmp_path / "each", *keys, "logging.every_steps=1")
    assert logged(fork(parent, tmp_path / "fork", *keys), "loss")[0] == logged(each_step, "loss")[0]


@pytest.mark.slow
def test_an_average_may_begin_change_or_end(trunk, tmp_path):
    first = fork(trunk, tmp_path / "first", "step=4", "training.ema_decay=0.75", "checkpoint.every_steps=1")
    start, after = tensors_at(trunk, 4)["model/0.weight"], tensors_at(first, 5)
    torch.testing.assert_close(after["ema/0.weight"], 0.75 * start + 0.25 * after["model/0.weight"])
    second = tensors_at(fork(first, tmp_path / "second", "step=5", "training.ema_decay=0.5"), 6)
    torch.testing.assert_close(second["ema/0.weight"], (after["ema/0.weight"] + second["model/0.weight"]) / 2)
    without = fork(first, tmp_path / "without", "step=6", "training.ema_decay=null")
    ours, theirs = (dict(last_checkpoint(run).tensors) for run in (without, trunk))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    assert summary(without).keys() == summary(trunk).keys()


def test_weights_may_be_frozen_and_thawed(trunk, tmp_path):
    child = fork(trunk, tmp_path / "fork", "step=4", "training.freeze=[4.weight]")
    start, end = tensors_at(trunk, 4).within("model"), weights(child)
    assert [name for name in end if torch.equal(start[name], end[name])] == ["4.weight"]
    assert last_checkpoint(child).tensors["optimizer/0.bias/step"] == 4


def test_a_callback_keeps_its_state_wherever_it_moves_and_takes_new_arguments(tmp_path):
    def callbacks(*arguments):
        return (
            f"training.callbacks=[{','.join(f'{{_target_:{PARTS}.Counter,{each}}}' for each in arguments)}]"
        )

    parent = trained(tmp_path / "parent", callbacks("name:a", "name:b,stride:10"))
    child = fork(
        parent, tmp_path / "fork", "step=4", callbacks("name:b,stride:10", "name:a,stride:2", "name:c")
    )
    assert [logged(child, name)[-1] for name in "abc"] == [12, 80, 4]
    assert_refused(parent, tmp_path, "how its 'count' begins", "step=4", callbacks("name:a,count:7"))


@pytest.mark.slow
def test_best_models_are_ranked_on_only_as_far_as_they_compare(trunk, tmp_path):
    def ranked(*keys):
        child = fork(trunk, tmp_path / str(len(list(tmp_path.iterdir()))), "step=6", *keys)
        steps = [entry["step"] for entry in summary(child)["best"]]
        assert sorted(steps) == sorted(int(path.stem[5:]) for path in child.glob("best/*"))
        return steps

    before = [entry["step"] for entry in checkpoint_at(trunk, 6).content["state"]["rankings"]["best"]]
    assert ranked("schedule.start_lr=50") == before
    assert ranked("schedule.start_lr=50", "best.keep=1") == before[:1]
    assert (
        ranked("best.mode=max")
        == ranked("data.val.count=5")
        == ranked("loss._target_=torch.nn.L1Loss")
        == [8]
    )


@pytest.mark.slow
def test_more_patience_trains_on_as_if_it_had_been_given_at_first(tmp_path):
    keys = ["training.steps=60", "schedule.start_lr=0.5", "schedule=cosine"]
    parent = trained(tmp_path / "parent", *keys, "best.patience=1")
    patient = trained(tmp_path / "patient", *keys, "best.patience=3")
    assert summary(parent)["step"] < summary(patient)["step"]
    assert_same_bits(fork(parent, tmp_path / "fork", "best.patience=3"), patient)
