"""The engine against a bare PyTorch loop, and its guards."""

import multiprocessing
from functools import partial

import pytest
import torch
from torch.nn.functional import cross_entropy

import runner
from runner.config.training import Training
from runner.contracts import sample_losses
from runner.data.options import DatasetsOptions
from runner.data.plan import BatchPlan, Cursor, SourceInfo
from runner.data.supervised import Supervised
from tests.support.parts import Net, Points, own
from tests.support.runs import (
    TINY_DARCY,
    assert_same_result,
    compose,
    last_checkpoint,
    rows,
    summary,
    train,
    train_all,
    weights,
)


def bare_loop(folder, config, make_optimizer, before_step):
    """Six steps from the run's own initial weights, on its batches. Returns the weights and losses."""
    runner.run(config | {"run_dir": str(folder), "training": config["training"] | {"steps": 0}})
    model, data, losses = Net().double(), Points(11), []
    model.load_state_dict(weights(folder))
    optimizer = make_optimizer(model)
    plan = BatchPlan({"": SourceInfo(sizes=torch.ones(11).numpy())}, Training(batch_size=5), seed=0)
    for step, (_, ids, _) in enumerate(plan.batches(Cursor(), 6)):
        losses.append(torch.nn.functional.mse_loss(model(data.x[ids]), data.y[ids]))
        optimizer.zero_grad()
        losses[-1].backward()
        before_step(model, optimizer, step)
        optimizer.step()
    return model.state_dict(), [loss.item() for loss in losses]


KEYS = ["training.steps=6", "training.batch_size=5", "training.micro_batch_size=2", "training.precision=fp64"]


def test_equals_a_bare_loop_with_clipping_and_one_cycle(tmp_path):
    config = own(compose(tmp_path / "run", *KEYS, "training.max_grad_norm=0.5", "logging.every_steps=3"))
    runner.run(config)
    schedules = []

    def make(model):
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=1e-3)
        schedules.append(torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=6))
        return optimizer

    def before_step(model, optimizer, step):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        if step:
            schedules[0].step()

    expected, losses = bare_loop(tmp_path / "start", config, make, before_step)
    torch.testing.assert_close(weights(tmp_path / "run"), expected, atol=1e-12, rtol=0)
    logged = [row["loss"] for row in rows(tmp_path / "run") if row["split"] == "train"]
    assert logged == pytest.approx([sum(losses[:3]) / 3, sum(losses[3:]) / 3], rel=1e-12)


def test_parameter_groups_and_freezing_equal_a_bare_loop(tmp_path):
    linear = "{_target_:runner.optim.Linear,start_lr:0.06,stop_lr:0}"
    groups = "[{match:'4.bias',weight_decay:0,lr_scale:3},{match:'4',schedule:" + linear + "}]"
    keys = [
        f"training.parameter_groups={groups}",
        "training.freeze=['0.bias']",
        "training.final_weight_decay=0.7",
    ]
    keys += ["schedule=constant", "optimizer.weight_decay=0.1", "training.max_grad_norm=null"]
    config = own(compose(tmp_path / "run", *KEYS, *keys))
    runner.run(config)

    def make(model):
        return torch.optim.AdamW([{"params": [p]} for p in (model[4].bias, model[4].weight, model[0].weight)])

    def before_step(model, optimizer, step):
        decay = 0.1 + 0.1 * step
        settings = [(0.015, 0), (0.06 - 0.01 * step, decay), (0.005, decay)]
        for group, (rate, weight_decay) in zip(optimizer.param_groups, settings, strict=True):
            group.update(lr=rate, weight_decay=weight_decay)

    expected, _ = bare_loop(tmp_path / "start", config, make, before_step)
    torch.testing.assert_close(weights(tmp_path / "run"), expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize("key", ["training.freeze=[nothing]", "training.parameter_groups=[{match:nothing}]"])
def test_a_pattern_that_matches_nothing_is_refused_and_leaves_no_folder(tmp_path, key):
    with pytest.raises(runner.InputError, match="'nothing' matches nothing"):
        train(tmp_path / "run", *TINY_DARCY, key)
    assert not (tmp_path / "run").exists()


def test_a_summed_loss_is_still_a_mean_over_samples(tmp_path):
    loss = {"_target_": "torch.nn.functional.l1_loss", "_partial_": True, "reduction": "sum"}
    score = runner.run(own(compose(tmp_path, *KEYS), loss=loss))["val"]["loss"]
    val = Points(7, seed=1)
    assert score == pytest.approx(
        (runner.load(tmp_path, trust=True)(val.x) - val.y).abs().sum(1).mean().item()
    )


@pytest.mark.parametrize("model", ["transolver", "fno"])
def test_each_precision_follows_fp32(tmp_path, model):
    keys = [key for key in TINY_DARCY if model == "transolver" or not key.startswith("model.")]
    keys += [f"model={model}", "training.steps=1", "schedule.start_lr=1e-9"] + ["model.modes=2"] * (
        model == "fno"
    )
    exact = train(tmp_path / "exact", *keys)["val"]["rel_l2"]
    for precision in ("fp32", "bf16", "fp16"):
        ours = train(tmp_path / precision, *keys, f"training.precision={precision}")["val"]["rel_l2"]
        assert ours == pytest.approx(exact, rel=0.03)
        assert (ours == exact) == (precision == "fp32")


FAULTS = {
    "loss": "Non-finite loss, loss/main",
    "gradient": "gradient of 0.weight, 0.bias",
    "weight": "weights in 0.bias",
}


def faulty(folder, fault, *keys):
    config = compose(folder, "training.steps=8", "training.batch_size=3", "checkpoint.every_steps=2", *keys)
    return own(config, {"_target_": "Faulty", "fault": fault, "at": 5}, count=12)


def assert_left_a_good_checkpoint(folder):
    assert summary(folder)["status"] == "failed"
    assert last_checkpoint(folder).folder.name == "step_00000004"
    assert all(tensor.isfinite().all() for tensor in last_checkpoint(folder).tensors.values())


@pytest.mark.parametrize("fault", FAULTS)
def test_a_non_finite_value_is_named(tmp_path, fault):
    with pytest.raises(runner.RunError, match=FAULTS[fault]):
        runner.run(faulty(tmp_path, fault))
    assert_left_a_good_checkpoint(tmp_path)


@pytest.mark.slow
def test_a_non_finite_value_on_one_rank_stops_all(tmp_path):
    cases = [("loss", 0), ("gradient", 1), ("weight", 0), ("loss", 2), ("gradient", 3)]
    configs = [
        faulty(tmp_path / f"{fault}{stage}", fault, f"training.zero_stage={stage}") for fault, stage in cases
    ]
    for (fault, stage), result in zip(cases, train_all(configs, 2, may_fail=True), strict=True):
        assert result["exit_status"] == 1
        assert FAULTS[fault] in result["message"]
        assert_left_a_good_checkpoint(tmp_path / f"{fault}{stage}")


def test_the_scaler_skips_an_overflow_but_not_a_non_finite_loss(tmp_path):
    result = runner.run(faulty(tmp_path / "overflow", "gradient", "training.precision=fp16"))
    assert (result["step"], result["skipped_steps"] > 0) == (8, True)
    assert (
        last_checkpoint(tmp_path / "overflow").tensors["optimizer/0.bias/step"] == 8 - result["skipped_steps"]
    )
    with pytest.raises(runner.RunError, match="Non-finite loss"):
        runner.run(faulty(tmp_path / "loss", "loss", "training.precision=fp16"))


def test_a_loss_with_parameters_is_refused(tmp_path):
    loss = {"_target_": "torch.nn.Bilinear", "_args_": [2, 2, 1]}
    with pytest.raises(runner.InputError, match="neither trained nor saved"):
        runner.run(own(compose(tmp_path, *KEYS)) | {"loss": loss})


def test_an_error_in_a_loader_worker_leaves_no_worker(tmp_path):
    config = own(compose(tmp_path, *KEYS, "training.workers=2"), _target_="tests.support.parts.Unreadable")
    with pytest.raises(runner.RunError, match="the share is gone"):
        runner.run(config)
    assert not multiprocessing.active_children()


def test_a_model_built_in_evaluation_mode_trains_in_training_mode(tmp_path):
    keys = ["training.steps=3", "training.batch_size=4"]
    runner.run(own(compose(tmp_path / "eval", *keys), {"_target_": "Pretrained"}))
    runner.run(
        own(compose(tmp_path / "train", *keys), {"_target_": "Net", "dropout": 0.5, "batch_norm": True})
    )
    torch.testing.assert_close(weights(tmp_path / "eval"), weights(tmp_path / "train"), atol=0, rtol=0)


@pytest.mark.parametrize("ignored", [-100, 0])
@pytest.mark.parametrize("kind", [torch.nn.CrossEntropyLoss, partial(partial, cross_entropy)])
def test_padding_does_not_dilute_a_sequences_loss(kind, ignored):
    logits = torch.randn(2, 4, 3, generator=torch.Generator().manual_seed(0))
    labels = torch.tensor([[1, 2, 3], [2, ignored, ignored]])
    expected = [cross_entropy(logits[:1], labels[:1]), cross_entropy(logits[1:, :, :1], labels[1:, :1])]
    for reduction in ("none", "mean"):
        loss = kind(reduction=reduction, ignore_index=ignored)
        torch.testing.assert_close(sample_losses(loss, logits, labels), torch.stack(expected))


def test_a_skipped_update_leaves_no_trace_in_batch_statistics(tmp_path):
    config = compose(tmp_path, "training.steps=6", "training.batch_size=4", "training.nan_skips=2")
    runner.run(own(config, {"_target_": "Net", "batch_norm": True}, count=12, poisoned=3))
    assert weights(tmp_path)["1.num_batches_tracked"] == 4


def test_a_group_matches_a_shared_parameter_by_any_name(tmp_path):
    for name in ("again", "block.0"):
        group = f"training.parameter_groups=[{{match:'{name}',lr_scale:3}}]"
        runner.run(own(compose(tmp_path / name, *KEYS, group), {"_target_": "Tied"}))
    torch.testing.assert_close(weights(tmp_path / "again"), weights(tmp_path / "block.0"), atol=0, rtol=0)


LATE = "{_target_:runner.optim.Constant,warmup_steps:9}"


@pytest.mark.parametrize(
    ("optimizer", "key", "message"),
    [
        ("lkf", "training.weighting=token", "weighs all samples alike"),
        ("lkf", "optimizer.kf_limit_pref_f=2", "kf_limit_pref_f=2.0: this run makes no such measurement"),
        ("hybrid_muon", "training.parameter_groups=[{match:bias,weight_decay:0.1}]", "has no decay"),
        ("adamw", f"training.parameter_groups=[{{match:bias,schedule:{LATE}}}]", "0.schedule.warmup_steps=9"),
    ],
)
def test_an_option_that_the_optimizer_would_ignore_is_refused(tmp_path, optimizer, key, message):
    with pytest.raises(runner.InputError, match=message):
        runner.run(own(compose(tmp_path, f"optimizer={optimizer}", *KEYS, key)))


def test_the_kalman_filter_refuses_auxiliary_losses():
    with pytest.raises(runner.InputError, match="auxiliary_losses"):
        Supervised(
            torch.nn.MSELoss(), {"": DatasetsOptions(train=[], auxiliary_losses={"balance": 0.1})}
        ).residuals(Net(), {})


def test_an_extended_run_drops_the_test_scores_of_its_earlier_end(tmp_path):
    config = own(compose(tmp_path, *KEYS))
    config["data"]["test"] = config["data"]["val"] | {"seed": 2}
    assert "test" in runner.run(config)
    paused = {"training": config["training"] | {"stop_at_step": 7}, "resume": {"extend_to": 9}}
    assert "test" not in runner.run(config | paused)


@pytest.mark.slow
def test_a_callback_sees_and_changes_the_gradient_before_the_step(tmp_path):
    def config(name, *more):
        keys = ["training.callbacks=[{_target_: tests.support.parts.GradientMask}]", "logging.every_steps=1"]
        keys += ["training.steps=2", "optimizer.weight_decay=0", "training.max_grad_norm=0.1"]
        return own(compose(tmp_path / name, *keys, "training.precision=fp64", *more))

    runner.run(config("start", "training.steps=0"))
    runner.run(config("alone", "training.micro_batch_size=1"))
    train_all([config(str(stage), f"training.zero_stage={stage}") for stage in (1, 3)], 2)
    for name in ("alone", "1", "3"):
        assert rows(tmp_path / name)[0]["seen_norm"] == pytest.approx(0.1, rel=1e-4)
        assert torch.equal(weights(tmp_path / name)["0.weight"], weights(tmp_path / "start")["0.weight"])
        assert_same_result(tmp_path / name, tmp_path / "alone")
