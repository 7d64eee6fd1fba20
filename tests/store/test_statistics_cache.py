import multiprocessing

import h5py
import numpy as np
import pytest

import runner
from runner.domains.pde.darcy import DarcySource
from runner.store.statistics_cache import Entry, StatisticsFile
from tests.support.runs import TINY_DARCY, assert_same_bits, compose, train


def stamp(path):
    return path.read_bytes(), path.stat().st_mtime_ns


@pytest.fixture
def cache(tmp_path):
    train(tmp_path / "cold", *TINY_DARCY, f"stats.file={tmp_path}/caches/stats.h5")
    return tmp_path / "caches" / "stats.h5"


@pytest.mark.parametrize("mode", ["update", "read"])
def test_a_warm_cache_gives_the_same_bits_and_is_not_touched(cache, tmp_path, mode):
    before = stamp(cache)
    train(tmp_path / "warm", *TINY_DARCY, f"stats.file={cache}", f"stats.mode={mode}")
    assert_same_bits(tmp_path / "warm", tmp_path / "cold")
    assert stamp(cache) == before


def test_a_hit_reads_no_training_data_whatever_the_seed_and_batch(cache, tmp_path, monkeypatch):
    read, sizes_read = DarcySource.read, set()
    monkeypatch.setattr(
        DarcySource, "read", lambda source, ids: sizes_read.add(len(source)) or read(source, ids)
    )
    # The look at a few samples before a first step is no statistic.
    monkeypatch.setattr(DarcySource, "quantities", lambda source, ids: [])
    train(
        tmp_path / "warm",
        *TINY_DARCY,
        f"stats.file={cache}",
        "training.steps=0",
        "seed=5",
        "training.batch_size=2",
    )
    assert sizes_read == {7}


def test_changed_data_is_a_miss(cache, tmp_path):
    before, keys = stamp(cache), [*TINY_DARCY, "data.seed=1"]
    with pytest.raises(runner.InputError, match=r"stats\.h5 has no sound entry.*Missing: fields"):
        train(tmp_path / "refused", *keys, f"stats.file={cache}", "stats.mode=read")
    assert stamp(cache) == before
    train(tmp_path / "shared", *keys, f"stats.file={cache}")
    train(tmp_path / "own", *keys)
    assert_same_bits(tmp_path / "shared", tmp_path / "own")
    with h5py.File(cache) as file:
        assert len(file["fields"]) == 2


def test_read_mode_names_an_absent_cache(tmp_path):
    with pytest.raises(runner.InputError, match=r"none\.h5 is absent"):
        train(tmp_path / "run", *TINY_DARCY, f"stats.file={tmp_path}/none.h5", "stats.mode=read")


def cut_short(path):
    path.write_bytes(path.read_bytes()[:900])


def poison(path):
    with h5py.File(path, "r+") as file:
        next(iter(file["fields"].values()))["0"][1] = np.nan


def remove_a_member(path):
    with h5py.File(path, "r+") as file:
        del next(iter(file["fields"].values()))["1"]


@pytest.mark.slow
@pytest.mark.parametrize("damage", [cut_short, poison, remove_a_member])
def test_a_damaged_cache_is_refused_or_rebuilt(cache, tmp_path, damage):
    damage(cache)
    with pytest.raises(runner.InputError, match="Missing: fields"):
        train(tmp_path / "refused", *TINY_DARCY, f"stats.file={cache}", "stats.mode=read")
    train(tmp_path / "rebuilt", *TINY_DARCY, f"stats.file={cache}")
    assert_same_bits(tmp_path / "rebuilt", tmp_path / "cold")
    train(tmp_path / "again", *TINY_DARCY, f"stats.file={cache}", "stats.mode=read", "training.steps=0")


def test_another_programs_file_is_never_overwritten(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["precious"] = [1]
    before = stamp(tmp_path / "data.h5")
    with pytest.raises(runner.InputError, match="another program's file"):
        train(tmp_path / "run", *TINY_DARCY, f"stats.file={tmp_path}/data.h5")
    assert stamp(tmp_path / "data.h5") == before


def test_an_output_without_labels_is_recorded_as_such(tmp_path):
    entries = [Entry("virial", {"data": "a"}), Entry("virial", {"data": "b"})]
    StatisticsFile(tmp_path / "s.h5").add(entries[:1], [{}])
    assert StatisticsFile(tmp_path / "s.h5").read(entries) == [{}, None]


@pytest.mark.slow
def test_runs_share_one_cold_cache_at_once(tmp_path):
    train(tmp_path / "alone", *TINY_DARCY)
    seeds = [0, 0, 0, 1]
    configs = [
        compose(tmp_path / str(n), *TINY_DARCY, f"stats.file={tmp_path}/s.h5", f"data.seed={s}")
        for n, s in enumerate(seeds)
    ]
    processes = [multiprocessing.get_context("fork").Process(target=runner.run, args=(c,)) for c in configs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    for number in range(3):
        assert_same_bits(tmp_path / str(number), tmp_path / "alone")
    with h5py.File(tmp_path / "s.h5") as file:
        assert len(file["fields"]) == 2


def test_a_failure_while_measuring_ends_every_rank(tmp_path):
    values = np.ones((12, 4, 4))
    values[5, 0, 0] = np.inf
    np.savez(tmp_path / "a.npz", x=values, y=values)
    config = compose(tmp_path / "run", "data=fields", f"data.train={tmp_path}/a.npz", "training.processes=2")
    with pytest.raises(runner.InputError, match=r"a\.npz, sample 5"):
        runner.run(config)
    assert not (tmp_path / "run").exists()
