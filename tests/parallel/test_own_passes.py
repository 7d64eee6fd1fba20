"""Passes that differ between ranks or call the model several times, and what a rank reads to resume."""

import json
import os
from pathlib import Path

import pytest
import torch
from torch import nn

import runner
from runner.store.tensors import SavedTensors
from tests.engine.test_own_parts import Regression
from tests.support.parts import Net, own
from tests.support.runs import assert_same_bits, assert_same_result, compose, train_all

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("own passes")]


class Gate(nn.Linear):
    def forward(self, x, is_open=True):
        return super().forward(x).tanh() if is_open else x


class Towers(nn.Module):
    """With micro-batches of one, the ranks' samples take different ways through it."""

    def __init__(self, way):
        super().__init__()
        self.way, self.stem, self.head = way, nn.Linear(3, 3), nn.Linear(3, 2)
        self.towers = nn.ModuleList(Gate(3, 3) for _ in range(2))

    def forward(self, x):
        side, (first, second) = int(x[0, 0] > 0), self.towers
        if self.way == "either":
            return self.head(self.towers[side](x))
        if self.way == "last skipped":
            return self.head(second(first(x)) if side else first(x))
        if self.way == "unused":
            return self.head([first(x), second(x)][side])
        if self.way == "last unused":
            hidden = first(x)
            return self.head(second(hidden if side else hidden.detach()))
        if self.way == "inner skip":
            return self.head(second(first(self.stem(x), side)))
        return self.head(first(x))


class TwoCalls(Regression):
    """Each call uses parameters that the other does not."""

    def loss_sums(self, model, batch):
        x = batch["pair"][0]
        return self.loss_from(model(x + model(x, tower=0)[:, :1], tower=1), batch)

    def inputs(self, batch):
        return batch["pair"][0], 1


class Chosen(Towers):
    def forward(self, x, tower):
        return self.head(self.towers[tower](x))


class NotesReads(Net):
    """From its construction on, this process notes the shape of all that it reads from a file of tensors."""

    def __init__(self, folder):
        super().__init__(width=8)
        read, path = SavedTensors.read, Path(folder, f"reads_{os.environ['RANK']}.jsonl")

        def noted(saved, name, index):
            tensor = read(saved, name, index)
            with path.open("a") as file:
                print(json.dumps([name, tensor.shape]), file=file)
            return tensor

        SavedTensors.read = noted if read.__name__ == "read" else read


def config(run_dir, model, *keys, **arguments):
    short = [
        "training.steps=3",
        "training.batch_size=4",
        "training.micro_batch_size=1",
        "training.precision=fp64",
        "training.coupling=none",  # A batch's first sample chooses the way for all.
    ]
    job = own(compose(run_dir, *short, "validation.sanity_batches=0", "training.timeout_minutes=1", *keys))
    job["loss"] = {"_target_": f"{__name__}.TwoCalls"} if model == "Chosen" else job["loss"]
    return job | {"model": {"_target_": f"{__name__}.{model}", **arguments}}


BLOCKS = "training.blocks=[towers.*]"
STOPPED = [("either", 3), ("last skipped", 2), ("unused", 3), ("last unused", 2)]
EXACT = [("Towers", "either", 3, "training.blocks=[]")]
EXACT += [("Towers", way, stage, BLOCKS) for way in ("inner skip", "all skip") for stage in (2, 3)]
EXACT += [("Chosen", "twice", stage, BLOCKS) for stage in (0, 2, 3)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("passes")
    cases = [("Towers", way, stage, BLOCKS) for way, stage in STOPPED] + EXACT
    configs = [config(root / str(c), c[0], f"training.zero_stage={c[2]}", c[3], way=c[1]) for c in cases]
    for name, *more in (("whole",), ("cut", "training.stop_at_step=2"), ("cut",)):
        keys = ["training.zero_stage=3", "training.ema_decay=0.5", *more]
        keys.append("checkpoint.verify_model=false")  # Rank 0 would read the final model file whole.
        configs.append(config(root / name, "NotesReads", *keys, folder=str(root)))
    return root, dict(zip(cases, train_all(configs, 2, may_fail=True), strict=False))


@pytest.mark.parametrize(("way", "stage"), STOPPED)
def test_ranks_in_different_blocks_stop_and_name_them(runs, way, stage):
    result = runs[1]["Towers", way, stage, BLOCKS]
    assert result["exit_status"] == 2 and "'towers.1'" in result["message"]


@pytest.mark.parametrize("case", EXACT, ids=str)
def test_other_passes_give_one_process_weights(runs, case, tmp_path):
    runner.run(config(tmp_path, case[0], way=case[1]))
    assert_same_result(runs[0] / str(case), tmp_path)


@pytest.mark.parametrize("rank", range(2))
def test_at_stage_3_a_rank_reads_only_its_rows(runs, rank):
    assert_same_bits(runs[0] / "cut", runs[0] / "whole")
    reads = [json.loads(line) for line in (runs[0] / f"reads_{rank}.jsonl").read_text().splitlines()]
    # The weights, their average and Adam's two moments, of a layer with 8 rows.
    assert [shape for name, shape in reads if name.startswith("0.weight") and shape] == [[4, 3]] * 4
    assert torch.tensor([shape[0] for name, shape in reads if "4.weight" in name and shape]).eq(1).all()
