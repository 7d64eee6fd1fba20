"""Replicas, split layers and split samples give one process's parameter gradients."""

import numpy as np
import pytest

import runner
from tests.support.marks import slow
from tests.support.parts import Net, own
from tests.support.runs import TINY_DARCY, assert_same_result, compose, rows, train_all

LAYOUTS = {
    2: {
        "tensor": ["tensor_parallel=2"],
        "context": ["context_parallel=2"],
        "context_zero1": ["context_parallel=2", "zero_stage=1"],
    },
    4: {
        "hsdp": ["replicas=2", "zero_stage=3"],
        "tensor_sharded": ["tensor_parallel=2", "zero_stage=3"],
        "tensor_replicated": ["tensor_parallel=2"],
        "context_sharded": ["context_parallel=2", "zero_stage=2", "activation_checkpointing=true"],
        "tensor_context": ["tensor_parallel=2", "context_parallel=2", "zero_stage=2"],
    },
}
# AdamW, Muon and the Kalman filter each read the shards in their own way.
OPTIMIZERS = {
    "tensor": ["adamw", "lkf"],
    "context": [],
    "context_zero1": ["hybrid_muon"],
    "hsdp": ["hybrid_muon", "lkf"],
    "tensor_sharded": ["adamw", "hybrid_muon"],
    "tensor_replicated": ["hybrid_muon"],
    "context_sharded": ["adamw"],
    "tensor_context": ["lkf"],
}


@pytest.fixture(scope="module")
def meshes(tmp_path_factory):
    generator, path = np.random.default_rng(0), tmp_path_factory.mktemp("data") / "meshes.npz"
    pos, x = generator.random((12, 13, 2)), generator.random((12, 13))
    np.savez(path, pos=pos, x=x, y=x + pos.sum(-1), mask=np.arange(13) < generator.integers(3, 14, (12, 1)))
    keys = [key for key in TINY_DARCY if not key.startswith("data.")]
    return [
        *keys,
        "data=fields",
        f"data.train={path}",
        "data.num_val=3",
        "training.blocks=[blocks.1]",
        "training.precision=fp64",
        "validation.sanity_batches=0",
    ]


@pytest.mark.parametrize("processes", [2, slow(4)])
def test_gradients_and_checkpoints_equal_one_process(meshes, tmp_path, processes):
    def one_gradient(name, *layout):
        """A step of plain descent at rate 1 moves the weights by exactly the gradient."""
        keys = ["schedule=constant", "schedule.start_lr=1", "training.steps=1", "training.max_grad_norm=null"]
        config = compose(
            tmp_path / name, *meshes, *keys, "model.plus=true", "diagnostics.norms=true", *layout
        )
        return config | {"optimizer": {"_target_": "torch.optim.SGD"}}

    def training(name, optimizer, *layout):
        return compose(
            tmp_path / f"{name}-{optimizer}",
            *meshes,
            f"optimizer={optimizer}",
            "training.steps=3",
            "training.ema_decay=0.5",
            *layout,
        )

    layouts, configs = LAYOUTS[processes], []
    for name, layout in layouts.items():
        keys = [f"training.{key}" for key in layout]
        configs += [one_gradient(name, *keys)]
        configs += [
            training(name, o, *keys, f"training.stop_at_step={stop}")
            for o in OPTIMIZERS[name]
            for stop in (1, 2)
        ]
    train_all(configs, processes)
    runner.run(one_gradient("alone"))
    for optimizer in ("adamw", "hybrid_muon", "lkf"):
        runner.run(training("alone", optimizer))
    for name in layouts:
        assert_same_result(tmp_path / name, tmp_path / "alone", 1e-10)
        ours, theirs = (rows(tmp_path / each)[0] | {"split": 0} for each in (name, "alone"))
        assert ours == pytest.approx(theirs, rel=1e-10)
        for optimizer in OPTIMIZERS[name]:
            runner.run(training(name, optimizer))
            assert_same_result(tmp_path / f"{name}-{optimizer}", tmp_path / f"alone-{optimizer}")


class Typo(Net):
    def __init__(self):
        super().__init__()
        self.context_plan = {"0": "cut"}


def test_what_would_be_wrong_is_refused(tmp_path):
    configs = [
        compose(tmp_path / "grid", *TINY_DARCY, "training.context_parallel=2"),
        own(compose(tmp_path / "forces", "training.tensor_parallel=2"), {"_target_": "Forces"}),
        compose(
            tmp_path / "odd",
            *TINY_DARCY,
            "model.n_hidden=9",
            "model.n_head=3",
            "model.mlp_ratio=1",
            "training.tensor_parallel=2",
        ),
        own(compose(tmp_path / "typo", "training.context_parallel=2"))
        | {"model": {"_target_": f"{__name__}.Typo"}},
    ]
    messages = ["no context_plan", "no tensor_plan", "must divide", "the context_plan has 'cut'"]
    results = train_all(configs, 2, may_fail=True)
    for result, message in zip(results, messages, strict=True):
        assert (result["exit_status"], message in result["message"]) == (2, True)
