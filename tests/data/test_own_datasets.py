"""A custom dataset gives the same samples in any order of reading, and its files count as its data."""

import random
import time

import numpy as np
import pytest
import torch

import runner
from runner.base.seeds import derive_key, derive_keys
from runner.data import DatasetSource
from runner.data.seeding import generators_in, read_seeded
from runner.parallel.host_generators import seed_host_generators
from tests.support.classifier import Blobs, classifier, part
from tests.support.runs import assert_same_bits, assert_same_result, train_all

MODULES_GENERATOR = np.random.default_rng()


def local(name, **arguments):
    return part(name, **arguments) | {"_target_": f"{__name__}.{name}"}


class Jitter:
    def __init__(self):
        self.generators = [torch.Generator(), random.Random(), np.random.RandomState()]
        self.generators[0].seed()

    def __call__(self, x):
        first, second, third = self.generators
        return x + torch.rand(4, generator=first) + second.random() + third.rand()


class Noisy(Blobs):
    """Holds unseeded generators of every kind: in a transform, in its module, and made at the first read."""

    def __init__(self, count):
        super().__init__(count)
        self.transform, self.lazy = Jitter(), None

    def __getitem__(self, index):
        self.lazy = self.lazy or np.random.default_rng()
        return self.transform(self.x[index]) + self.lazy.normal() + MODULES_GENERATOR.normal(), self.y[index]


@pytest.mark.slow
def test_a_dataset_with_its_own_generators_resumes_and_splits_exactly(tmp_path):
    data = {"train": local("Noisy", count=17)}
    for name, *keys in (("whole",), ("cut", "training.stop_at_step=3"), ("cut", "training.workers=2")):
        runner.run(classifier(tmp_path / name, *keys, data=data))
    assert_same_bits(tmp_path / "cut", tmp_path / "whole")
    train_all([classifier(tmp_path / "two", data=data)], 2)
    assert_same_result(tmp_path / "two", tmp_path / "whole")
    first, second = (read_seeded(DatasetSource(Noisy(3)), [0], [seed])[0][0] for seed in (1, 2))
    assert (first != second).all()


def test_only_the_datasets_generators_are_found():
    assert generators_in(torch.utils.data.Subset(torch.utils.data.TensorDataset(torch.ones(3)), [0])) == []
    assert generators_in(Blobs(3)) == []
    assert len(generators_in(torch.utils.data.ConcatDataset([Noisy(3)]))) == 4


class RarelyRandom(Blobs):
    def __getitem__(self, index):
        return self.x[index] + (np.random.rand() if index == 5 else 0), self.y[index]


def test_leaving_out_the_seeding_changes_no_sample():
    source, dataset = DatasetSource(RarelyRandom(8)), RarelyRandom(8)
    for ids in ([0, 1, 2], [4, 5, 6], [5, 0]):
        seeds = [100 + index for index in ids]
        found = read_seeded(source, ids, seeds), np.random.rand()
        expected = [seed_host_generators(seed) or dataset[i] for i, seed in zip(ids, seeds, strict=True)]
        torch.testing.assert_close(found, (expected, np.random.rand()), atol=0, rtol=0)


def test_an_array_of_objects_is_identified_by_its_values():
    def fingerprint(value):
        return DatasetSource([np.array([float(value), f"text {value}"], dtype=object)]).fingerprint()

    assert fingerprint("1.5") == fingerprint("1.5") != fingerprint("2.5")


class ByTheClock(Blobs):
    def __getitem__(self, index):
        return self.x[index] + np.random.default_rng(time.time_ns()).normal(), self.y[index]


def test_a_dataset_that_cannot_repeat_is_refused_at_the_first_start(tmp_path):
    data = {"train": local("ByTheClock", count=17), "val": local("ByTheClock", count=5)}
    with pytest.raises(runner.InputError, match=r"data\.train: sample \d+ differs between two reads"):
        runner.run(classifier(tmp_path / "run", data=data))
    assert runner.run(classifier(tmp_path / "run", data=data | {"seed_generators": False}))["step"] == 6


class Table(torch.utils.data.TensorDataset):
    def __init__(self, parts):
        rows = torch.from_numpy(np.concatenate([np.load(path) for path in parts["paths"]]))
        super().__init__(rows[:, :4], rows[:, 4].long())


class Correct:
    def __init__(self, path):
        self.path = path

    def after_update(self, model, progress, outcome):
        if progress.step == 1:
            correct_one_label(self.path)


def correct_one_label(path):
    rows = np.load(path)
    rows[1, 4] = (rows[1, 4] + 1) % 3
    np.save(path, rows)


def test_a_file_that_the_config_names_is_fingerprinted_and_watched(tmp_path):
    paths, blobs = [str(tmp_path / f"{name}.npy") for name in "ab"], Blobs(1000)
    for path in paths:
        np.save(path, np.c_[blobs.x, blobs.y])
    data = {"train": local("Table", parts={"paths": paths})}
    runner.run(classifier(tmp_path / "run", "training.stop_at_step=2", data=data))
    correct_one_label(paths[1])
    with pytest.raises(runner.InputError, match="The data has changed"):
        runner.run(classifier(tmp_path / "run", data=data))
    job = classifier(tmp_path / "live", data=data)
    job["training"] = job["training"] | {"callbacks": [local("Correct", path=paths[0])]}
    with pytest.raises(runner.InputError, match=r"a\.npy was changed"):
        runner.run(job)


def test_the_quick_way_to_derive_seeds_gives_the_usual_ones():
    pairs = [(0, 0), (np.int64(7), 3), (2**40, 1)]
    assert derive_keys(5, "100% é/a", pairs) == [derive_key(5, "100% é/a", *pair) for pair in pairs]
