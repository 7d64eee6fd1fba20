"""Each precision, stage and optimizer on CUDA. One GPU still runs NCCL, DDP and FSDP2, as a group of one."""

import itertools

import pytest
import torch

import runner
from tests.support.runs import TINY_DARCY, assert_same_bits, assert_same_result, compose, summary, train_all

pytestmark = pytest.mark.gpu

STAGES = range(4)
OPTIMIZERS = ["adam", "adamw", "ada_muon", "hybrid_muon", "lkf"]


def on_gpu(folder, *keys):
    return compose(folder, *TINY_DARCY, "training.device=cuda", "training.blocks=[blocks.*]", *keys)


def ranks():
    return min(torch.cuda.device_count(), 3)


def test_fp64_equals_the_cpu_at_every_stage(tmp_path):
    def keys(optimizer):
        return [f"optimizer={optimizer}", "training.precision=fp64", "training.micro_batch_size=2"]

    cases = list(itertools.product(OPTIMIZERS, STAGES))
    train_all(
        [on_gpu(tmp_path / f"{o}{stage}", *keys(o), f"training.zero_stage={stage}") for o, stage in cases],
        ranks(),
    )
    for optimizer in OPTIMIZERS:
        runner.run(compose(tmp_path / optimizer, *TINY_DARCY, *keys(optimizer)))
    for optimizer, stage in cases:
        assert_same_result(tmp_path / f"{optimizer}{stage}", tmp_path / optimizer)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("optimizer", ["adamw", "hybrid_muon"])
def test_each_precision_learns_and_resumes_at_every_stage(tmp_path, precision, optimizer):
    def config(name, stage, *more):
        keys = [
            f"training.precision={precision}",
            f"training.zero_stage={stage}",
            "training.deterministic=true",
        ]
        keys += [
            f"optimizer={optimizer}",
            "model.dropout=0.1",
            "training.steps=150",
            "validation.every_steps=50",
        ]
        return on_gpu(tmp_path / f"{name}{stage}", *keys, *more)

    starts = [("unbroken",), ("resumed", "training.stop_at_step=70"), ("resumed",)]
    train_all([config(name, stage, *more) for stage in STAGES for name, *more in starts], ranks())
    for stage in STAGES:
        assert_same_bits(tmp_path / f"resumed{stage}", tmp_path / f"unbroken{stage}")
        assert summary(tmp_path / f"unbroken{stage}")["val"]["rel_l2"] < 0.6


def test_a_step_waits_for_the_device_once(tmp_path):
    def waits(steps):
        keys = [
            f"training.steps={steps}",
            "validation.every_steps=1000",
            "logging.every_steps=1000",
            "training.processes=1",
        ]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchroniz") as caught:
                runner.run(on_gpu(tmp_path / str(steps), *keys))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(warning.message) for warning in caught)

    waits(2)
    assert waits(20) - waits(10) == 10
