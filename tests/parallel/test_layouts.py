"""Any process count, ZeRO stage and micro-batch size gives one process's weights and scores."""

import json
from functools import cache

import pytest
import torch

import runner
from runner.parallel.transfer import move
from tests.support.marks import slow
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
    "noisy_optimizer": users("Net", optimizer={"_target_": "tests.support.parts.Langevin"}),
    "noisy_callback": users("Net", "training.callbacks=[{_target_:tests.support.parts.Shake}]"),
}
# Every optimizer runs at every ZeRO stage. The other cases run at the stages that treat them apart.
STAGES = {
    2: {
        "adamw": (0, 1, 2, 3),
        "hybrid_muon": (1, 3),
        "lkf": (3,),
        "experts": (0, 3),
        "forces": (3,),
        "tied": (3,),
        # Noise is drawn by whoever owns a tensor, so only these stages can match one process.
        "noisy_optimizer": (0,),
        "noisy_callback": (0, 1),
    },
    3: {
        "adam": (0, 1, 2, 3),
        "ada_muon": (0, 1, 2, 3),
        "hybrid_muon": (0, 2),
        "lkf": (0, 1, 2),
        "adafactor": (1, 3),
        "experts": (1, 2),
        "experts_in_block": (2, 3),
        "forces": (0, 2),
        "tied": (2,),
        "plus": (3,),
        "augmented": (1,),
    },
}


def layouts_of(*cases):
    """Parametrizes a test with the layouts of these cases. Those of three ranks are slow."""
    grid = [
        (case, count, stage) for count in STAGES for case in cases for stage in STAGES[count].get(case, ())
    ]
    marked = [each if each[1] == 2 else slow(*each) for each in grid]
    return pytest.mark.parametrize(("case", "processes", "stage"), marked)


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    """Returns a function that gives a run's folder. All runs with equally many ranks share one launch."""
    root = tmp_path_factory.mktemp("layouts")

    @cache
    def launch(processes):
        micro = f"training.micro_batch_size={2 if processes == 2 else 1}"
        configs = [
            CASES[case](root / f"{case}-{processes}-{stage}", f"training.zero_stage={stage}", micro)
            for case, stages in STAGES[processes].items()
            for stage in stages
        ]
        train_all(configs, processes)

    @cache
    def folder(case, processes=1, stage=0):
        path = root / f"{case}-{processes}-{stage}"
        runner.run(CASES[case](path)) if processes == 1 else launch(processes)
        return path

    return folder


@layouts_of(*CASES)
def test_layout_equals_one_process(run_of, case, processes, stage):
    folder, alone = run_of(case, processes, stage), run_of(case)
    assert_same_result(folder, alone)
    for ours, theirs in zip(rows(folder), rows(alone), strict=True):
        assert ours.pop("split") == theirs.pop("split")
        assert ours == pytest.approx(theirs, rel=1e-7)
    # What is saved is whole, and named alike. A custom optimizer also has a description for each rank.
    saved, reference = (
        {name: tensor for name, tensor in last_checkpoint(run).tensors.items() if "#trees/" not in name}
        for run in (folder, alone)
    )
    torch.testing.assert_close(saved, reference, atol=1e-7, rtol=1e-6)


@layouts_of("experts")
def test_an_idle_expert_neither_decays_nor_drifts(run_of, tmp_path, case, processes, stage):
    runner.run(CASES[case](tmp_path, "training.steps=0"))
    initial, final = weights(tmp_path), weights(run_of(case, processes, stage))
    assert torch.equal(final["experts.3.weight"], initial["experts.3.weight"])
    assert not torch.equal(final["experts.2.weight"], initial["experts.2.weight"])


@layouts_of(*OPTIMIZERS)
def test_optimizer_state_shrinks_from_stage_1(run_of, case, processes, stage):
    def largest_share(run):
        lines = [line for line in (run / "metrics.jsonl").read_text().splitlines() if "train" in line]
        return json.loads(lines[-1])["memory/optimizer_mb"]

    share, whole = largest_share(run_of(case, processes, stage)), largest_share(run_of(case))
    assert share < {2: 0.6, 3: 0.45}[processes] * whole if stage else share == whole


@pytest.mark.parametrize("layout", ["training.micro_batch_size=2", "training.activation_checkpointing=true"])
def test_saving_memory_in_one_process_changes_nothing(run_of, tmp_path, layout):
    runner.run(CASES["adamw"](tmp_path, layout))
    assert_same_result(tmp_path, run_of("adamw"), 1e-12)


def test_running_buffers_resume_to_the_same_bits_on_two_ranks(tmp_path):
    config, pause = users("Centred", "validation.every_steps=6"), "training.stop_at_step=2"
    train_all([config(tmp_path / "whole"), config(tmp_path / "cut", pause), config(tmp_path / "cut")], 2)
    assert_same_bits(tmp_path / "cut", tmp_path / "whole")


def test_an_object_in_a_batch_moves_itself_to_the_device():
    moved = move({"graph": torch.nn.Linear(1, 1), "x": [torch.ones(1), "name"]}, torch.device("meta"))
    assert (moved["graph"].weight.is_meta, moved["x"][0].is_meta, moved["x"][1]) == (True, True, "name")
