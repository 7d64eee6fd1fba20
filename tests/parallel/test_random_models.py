"""A model of random parts, in a random layout, equals one process or is refused before it trains.

RUNNER_CASES sets the number of cases, and RUNNER_FIRST_CASE the seed of the first.
"""

import math
import os
import random
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import pytest
import torch

import runner
from tests.support.assembled import MISTAKES, PARTS, STATISTICS, Clouds, assembled
from tests.support.runs import assert_same_bits, assert_same_result, rows, summary
from tests.support.survivors import train_each

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("random models")]

FIRST = int(os.environ.get("RUNNER_FIRST_CASE", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("RUNNER_CASES", 6)))
OPTIMIZERS = [
    {"_target_": "runner.optim.AdamW", "weight_decay": 0.1},
    {"_target_": "runner.optim.HybridMuon"},
    {"_target_": "torch.optim.SGD", "momentum": 0.9},
    {"_target_": "torch.optim.Adafactor"},
]
SPLITS = ["pipeline_parallel"] * 4 + ["tensor_parallel", "context_parallel", "expert_parallel"] * 2


@dataclass
class Case:
    parts: list
    depth: int
    optimizer: dict
    processes: int
    layout: dict
    micro_batch_size: int | None
    stop: int

    def config(self, run_dir, **training):
        common = {"micro_batch_size": self.micro_batch_size, "ema_decay": 0.5, "timeout_minutes": 2}
        keys = ["validation.sanity_batches=0", "validation.every_steps=4"]
        config = assembled(run_dir, self.parts, *keys, depth=self.depth, **common, **training)
        return config | {"optimizer": self.optimizer}

    @property
    def is_exact(self):
        """Batch statistics need one process's passes, and dropout also needs its whole tensors."""
        whole = ["pipeline_parallel"] + ["tensor_parallel"] * ("dropout" not in self.parts)
        has_same_passes = math.prod(self.layout.get(key, 1) for key in whole) == self.processes
        return has_same_passes or not set(self.parts) & {*STATISTICS, "capacity"}

    @property
    def may_be_refused(self):
        # Each rank would take the statistics of its own points.
        if self.layout.get("context_parallel") and set(self.parts) & {
            "inner norm",
            "centre",
            "passed buffer",
        }:
            return True
        return any(MISTAKES[part](self.layout) for part in self.parts if part in MISTAKES)


def draw_layout(rng, processes):
    layout, left = {}, processes
    while left > 1 and rng.random() < (0.6 if layout else 0.8):
        key = rng.choice(SPLITS)
        keys = {*layout, key}
        if key not in layout and not (
            "expert_parallel" in keys and keys & {"tensor_parallel", "context_parallel"}
        ):
            layout[key] = 2 if left % 2 == 0 else 3
            left //= layout[key]
    layout["zero_stage"] = rng.choice([0, 2, 3] if "tensor_parallel" in layout else [0, 1, 2, 3])
    if layout["zero_stage"] > 1 and left % 2 == 0 and "expert_parallel" not in layout and rng.random() < 0.3:
        layout["replicas"] = 2
    if rng.random() < 0.5:
        layout["blocks"] = ["blocks.*"]
    if rng.random() < 0.25:
        layout["activation_checkpointing"] = True
    return layout


def draw(seed):
    rng = random.Random(seed)
    processes, depth = rng.choice([2, 2, 2, 3, 4, 4]), rng.choice([2, 3, 4])
    layout = draw_layout(rng, processes)
    parts = [part for part in PARTS if rng.random() < 0.3]
    if rng.random() < 0.4:
        parts += rng.sample(STATISTICS, rng.choice([1, 2]))
    if rng.random() < 0.15:
        parts.append(rng.choice(list(MISTAKES)))
    if "passed buffer" in parts:  # torch cannot recompute a block that changes its argument.
        layout.pop("activation_checkpointing", None)
    if "expert_parallel" in layout and not {"experts", "stack"} & set(parts):
        parts.append(rng.choice(["experts", "stack"]))
    if stages := layout.get("pipeline_parallel"):
        length = depth + 2 + 2 * ("tied" in parts)
        layout["pipeline_chunks"] = rng.randint(1, length // stages)
        ends = [0, *sorted(rng.sample(range(1, length), stages * layout["pipeline_chunks"] - 1)), length]
        layout["pipeline_split"] = [end - start for start, end in pairwise(ends)]
    optimizer, micro_batch_size = rng.choice(OPTIMIZERS), rng.choice([None, 1, 2])
    stop = rng.choice([1, 2, 3])
    if rng.random() < 0.35:
        parts.append("encoder")
        layout |= {"encoder_parallel": True, "encoder_micro_batch_size": rng.choice([None, 1, 2])}
    return Case(parts, depth, optimizer, processes, layout, micro_batch_size, stop)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder of all runs, and the error of each case that has one."""
    root, errors = tmp_path_factory.mktemp("random"), {}
    for processes in (2, 3, 4):
        cases = {seed: case for seed in SEEDS if (case := draw(seed)).processes == processes}
        starts = {
            seed: [
                case.config(root / f"{seed}-whole", **case.layout),
                case.config(root / f"{seed}-resumed", **case.layout, stop_at_step=case.stop),
                case.config(root / f"{seed}-resumed", **case.layout),
            ]
            for seed, case in cases.items()
        }
        errors |= train_each(starts, processes)
    outcomes = Counter(
        "refused" if seed in errors else "equal" if draw(seed).is_exact else "consistent" for seed in SEEDS
    )
    print(dict(outcomes))
    return root, errors


@pytest.mark.parametrize("seed", SEEDS)
def test_a_case_equals_one_process_or_is_refused(trained, seed):
    (root, errors), case = trained, draw(seed)
    whole, alone = root / f"{seed}-whole", root / f"{seed}-alone"
    print(case)
    if error := errors.get(seed):
        assert case.may_be_refused and error["exit_status"] == 2, error["message"]
        assert "plan" in error["message"] or "through its module" in error["message"]
        assert not Path(whole, "metrics.jsonl").exists()
        return
    assert_same_bits(root / f"{seed}-resumed", whole)
    with torch.no_grad():
        validation = Clouds(4, seed=1)
        torch.set_default_dtype(torch.float64)
        try:
            saved = (runner.load(whole, trust=True)(validation.x) - validation.y).square().mean()
        finally:
            torch.set_default_dtype(torch.float32)
    assert float(saved) == pytest.approx(summary(whole)["val"]["loss"], abs=1e-10)
    if case.is_exact:
        runner.run(case.config(alone, processes=1))
        assert_same_result(whole, alone)
        losses = ([row["loss"] for row in rows(run) if "loss" in row] for run in (whole, alone))
        torch.testing.assert_close(*losses, atol=1e-8, rtol=0)
