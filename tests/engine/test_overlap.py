"""Held-out samples that are copies of training samples are counted in the summary."""

import pytest
import torch

import runner
from runner.data.datasets import DatasetSource
from runner.data.task_data import Split, TaskData
from runner.jobs.overlap import find_overlap
from tests.domains.atomistic.harness import random_frame, write_system
from tests.support.parts import Points, own
from tests.support.runs import TINY_DARCY, compose, summary, train, train_all


class Leaky(Points):
    """Its first `copies` samples are the last of the training set."""

    def __init__(self, count, seed, copies):
        super().__init__(count, seed)
        trained = Points(11)
        self.x[:copies], self.y[:copies] = trained.x[11 - copies :], trained.y[11 - copies :]


class Named(Points):
    def __getitem__(self, index):
        return {"input": self.x[index], "labels": self.y[index], "id": index}


class Drawn:
    """Each read is a new random sample."""

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.randn(3), torch.zeros(2)


def config(folder, *keys, **splits):
    job = own(compose(folder, "training.steps=2", *keys))
    job["data"] |= {name: {"_target_": f"{__name__}.{kind}", **more} for name, (kind, more) in splits.items()}
    return job


LEAKS = {
    "val": ("Leaky", {"count": 7, "seed": 1, "copies": 3}),
    "test": ("Leaky", {"count": 5, "seed": 2, "copies": 1}),
}
EXPECTED = {
    "val": {"copies": 3, "samples": 7, "complete": True},
    "test": {"copies": 1, "samples": 5, "complete": True},
}


@pytest.mark.slow
def test_copies_are_counted_through_a_resume_and_on_two_ranks(tmp_path):
    runner.run(config(tmp_path / "one", "training.stop_at_step=1", **LEAKS))
    assert runner.run(config(tmp_path / "one", **LEAKS))["overlap"] == EXPECTED
    assert "3 of the 7 samples of data.val are also trained on" in (tmp_path / "one/run.log").read_text()
    train_all([config(tmp_path / "two", **LEAKS)], 2)
    assert summary(tmp_path / "two")["overlap"] == EXPECTED


def test_random_samples_are_no_copies(tmp_path):
    result = runner.run(config(tmp_path, train=("Drawn", {}), val=("Drawn", {})))
    assert result["overlap"] == {"val": {"copies": 0, "samples": 20, "complete": True}}


def test_beyond_the_limit_the_count_is_a_lower_bound(tmp_path, monkeypatch):
    monkeypatch.setattr("runner.jobs.overlap._MIN_SAMPLES", 8)
    found = runner.run(config(tmp_path, val=("Leaky", {"count": 7, "seed": 1, "copies": 7})))["overlap"][
        "val"
    ]
    assert not found["complete"] and 4 <= found["copies"] <= 7


def test_a_samples_id_is_not_its_content():
    trained, held_out = Named(10), Named(10)
    held_out.x, held_out.y = trained.x[6:], trained.y[6:]
    splits = {"train": Split(DatasetSource(trained)), "val": Split(DatasetSource(held_out))}
    assert (
        find_overlap([TaskData(name="a", source_name="", task=None, splits=splits)])["a/val"]["copies"] == 4
    )


def test_generated_fields_have_none(tmp_path):
    overlap = train(tmp_path, *TINY_DARCY, "training.steps=0")["overlap"]
    assert overlap == {"val": {"copies": 0, "samples": 7, "complete": True}}


@pytest.mark.parametrize("copies", [0, 2])
def test_frames_in_another_file_are_found(tmp_path, copies):
    trained = write_system(tmp_path / "train", [random_frame(seed, 6) for seed in range(4)])
    seeds = [*range(copies), 7, 8, 9][:3]
    held_out = write_system(tmp_path / "val", [random_frame(seed, 6) for seed in seeds])
    keys = ["experiment=potential", "data=atoms", f"data.train={trained}", f"data.val={held_out}"]
    overlap = train(tmp_path / "run", *keys, "training.steps=0")["overlap"]
    assert overlap == {"val": {"copies": copies, "samples": 3, "complete": True}}
