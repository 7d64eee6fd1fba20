"""Any process count, ZeRO stage and micro-batch size gives one process's weights and scores."""

import json

import pytest
import torch

import runner
from runner.parallel.transfer import move
from tests.support.parts import own
from tests.support.runs import (
    TINY_DARCY,
    assert_same_bits,
    assert_same_result,
    compose,
    last_checkpoint,
    rows,
    train_all,
    weights,
)

# One worker runs them all, so that the runs are made once.
pytestmark = pytest.mark.xdist_group("layouts")

OPTIMIZERS = ["adam", "adamw", "ada_muon", "hybrid_muon"]
SHORT = ["validation.sanity_batches=0", "training.batch_size=5", "training.steps=6", "logging.every_steps=2"]


def darcy(*overrides):
    return lambda folder, *layout: compose(
        folder, *TINY_DARCY, "training.blocks=[blocks.*]", "training.precision=fp64", *overrides, *layout
    )


def users(model, *overrides, optimizer=None, **dataset):
    def config(folder, *layout):
        composed = compose(folder, *SHORT, "training.precision=fp64", *overrides, *layout)
        return own(composed, {"_target_": model}, **dataset) | ({"optimizer": optimizer} if optimizer else {})

    return config


# Eleven samples in batches of five: no batch divides evenly, and the last leaves ranks without a sample.
CASES = {name: darcy(f"optimizer={name}") for name in OPTIMIZERS} | {
    "lkf": users("Net", "optimizer=lkf", "optimizer.kf_blocksize=9", "optimizer.num_groups=2"),
    "plus": darcy("model.plus=true"),
    "experts": users("Experts", "optimizer.weight_decay=0.5"),
    "experts_in_block": users(
        "ExpertsInBlock", "training.blocks=[block]", "optimizer=hybrid_muon", "optimizer.weight_decay=0.5"
    ),
    "forces": users("Forces", "optimizer.weight_decay=0.5"),
    "tied": users("Tied", "training.blocks=[block]"),
    "augmented": users("Net", jitter=0.1),
    "adafactor": users("Net", optimizer={"_target_": "torch.optim.Adafactor"}),
}
GRID = [(case, 3, stage) for case in CASES for stage in range(4)]
GRID += [(case, 2, stage) for case in OPTIMIZERS for stage in range(4)]

# Noise is drawn by whoever owns a tensor, so only these stages can match one process.
CASES["noisy_optimizer"] = users("Net", optimizer={"_target_": "tests.support.parts.Langevin"})
CASES["noisy_callback"] = users("Net", "training.callbacks=[{_target_:tests.support.parts.Shake}]")
GRID += [("noisy_optimizer", 2, 0), ("noisy_callback", 2, 0), ("noisy_callback", 2, 1)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    for case, config in CASES.items():
        runner.run(config(root / case))
    for processes, micro in ((2, 2), (3, 1)):
        configs = [
            CASES[case](root / f"{case}-{count}-{stage}", f"training.zero_stage={stage}",
                        f"training.micro_batch_size={micro}")
            for case, count, stage in GRID
            if count == processes
        ]  # fmt: skip
        train_all(configs, processes)
    return root


@pytest.mark.parametrize(("case", "processes", "stage"), GRID)
def test_layout_equals_one_process(runs, case, processes, stage):
    folder = runs / f"{case}-{processes}-{stage}"
    assert_same_result(folder, runs / case)
    for ours, theirs in zip(rows(folder), rows(runs / case), strict=True):
        assert ours.pop("split") == theirs.pop("split")
        assert ours == pytest.approx(theirs, rel=1e-7)
    # What is saved is whole, and named alike. A custom optimizer also has a description for each rank.
    saved, reference = (
        {name: tensor for name, tensor in last_checkpoint(run).tensors.items() if "#trees/" not in name}
        for run in (folder, runs / case)
    )
    torch.testing.assert_close(saved, reference, atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize("stage", range(4))
def test_an_idle_expert_neither_decays_nor_drifts(runs, tmp_path, stage):
    runner.run(CASES["experts"](tmp_path, "training.steps=0"))
    initial, final = weights(tmp_path), weights(runs / f"experts-3-{stage}")
    assert torch.equal(final["experts.3.weight"], initial["experts.3.weight"])
    assert not torch.equal(final["experts.2.weight"], initial["experts.2.weight"])


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizer_state_shrinks_from_stage_1(runs, optimizer):
    def largest_share(name):
        last = [line for line in (runs / name / "metrics.jsonl").read_text().splitlines() if "train" in line][
            -1
        ]
        return json.loads(last)["memory/optimizer_mb"]

    whole = largest_share(optimizer)
    assert largest_share(f"{optimizer}-3-0") == whole
    for stage in (1, 2, 3):
        assert largest_share(f"{optimizer}-3-{stage}") < 0.45 * whole
        assert largest_share(f"{optimizer}-2-{stage}") < 0.6 * whole


@pytest.mark.parametrize("layout", ["training.micro_batch_size=2", "training.activation_checkpointing=true"])
def test_saving_memory_in_one_process_changes_nothing(runs, tmp_path, layout):
    runner.run(CASES["adamw"](tmp_path, layout))
    assert_same_result(tmp_path, runs / "adamw", 1e-12)


def test_running_buffers_resume_to_the_same_bits_on_two_ranks(tmp_path):
    config, pause = users("Centred", "validation.every_steps=6"), "training.stop_at_step=2"
    train_all([config(tmp_path / "whole"), config(tmp_path / "cut", pause), config(tmp_path / "cut")], 2)
    assert_same_bits(tmp_path / "cut", tmp_path / "whole")


def test_an_object_in_a_batch_moves_itself_to_the_device():
    moved = move({"graph": torch.nn.Linear(1, 1), "x": [torch.ones(1), "name"]}, torch.device("meta"))
    assert (moved["graph"].weight.is_meta, moved["x"][0].is_meta, moved["x"][1]) == (True, True, "name")
