"""A path names itself, whatever characters it holds, and numbered files sort by their numbers."""

import shutil

import h5py
import numpy as np
import pytest
import yaml

import runner
from runner.base.paths import find_paths, in_order
from runner.config.recipes import build
from runner.data import shards as shards_module
from runner.domains.atomistic import Atoms
from runner.store.stored_run import runs_in
from tests.domains.atomistic.harness import random_frame, write_system
from tests.domains.atomistic.harness import xyz as xyz_text
from tests.store.test_changes import atoms, fields, netcdf, systems, weather, without_data, xyz, zarr
from tests.support.meddling import flip_a_bit, shards
from tests.support.parts import own
from tests.support.runs import TINY_DARCY, assert_same_bits, cli, compose, summary, train

ODD = "exp[1] #2*?@::x"


def test_numbers_sort_by_value():
    names = ["a", "a-1", "a0", "a01", "a1", "a2/z", "a10/b", "aa", "b9.nc", "b10.nc"]
    assert in_order(reversed(names)) == names
    padded = ["a.nc", "a01-b", "a01.nc", "a02", "a10", "a_b", "b"]
    assert in_order(reversed(padded)) == sorted(padded)


def test_a_name_that_exists_is_no_pattern(tmp_path):
    for name in ("e[1]/a[1]_0", "e[1]/a1_0", "e[1]/.hidden", "e[1]/d/b", "e1/a1_0", "*/c"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "e[1]/d/loop").symlink_to(tmp_path / "e[1]")
    expected = {
        "e[1]/*": ["e[1]/a1_0", "e[1]/a[1]_0", "e[1]/d"],
        "e[1]/a[1]_*": ["e[1]/a[1]_0"],
        "e[1]/a[0-3]_*": ["e[1]/a1_0"],
        "e[1]/**/b": ["e[1]/d/b"],
        "e?/*": ["e1/a1_0"],
        "*/*": ["*/c"],
        "e[1]/absent/*": [],
    }
    for pattern, names in expected.items():
        assert sorted(str(path.relative_to(tmp_path)) for path in find_paths(tmp_path / pattern)) == names


def by_pattern(folder):
    netcdf(folder)
    return None, weather(folder / "*.nc")


def xyz_by_pattern(folder):
    return None, [*xyz(folder)[1], f"data.train={folder}/tr*.xyz"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [fields, systems, xyz_by_pattern, by_pattern, zarr])
def test_every_domain_trains_in_a_folder_with_an_odd_name(tmp_path, monkeypatch, kind):
    (folder := tmp_path / "plain").mkdir()
    keys = [key.replace(f"{folder}/", "./").replace(str(folder), ".") for key in kind(folder)[1]]
    keys = [key.replace("./tr*.xyz", "'tr*.xyz'").replace("./*.nc", "'*.nc'") for key in keys]
    shutil.copytree(folder, tmp_path / ODD)
    for decoy in ("exp1 #2ab@::x", "exp[1] "):
        (tmp_path / decoy).mkdir()
    for name in ("plain", ODD):
        monkeypatch.chdir(tmp_path / name)
        train("run", *keys, "training.steps=2")
    assert_same_bits(tmp_path / ODD / "run", folder / "run")
    cli("evaluate", "run", cwd=tmp_path / ODD)


@pytest.mark.slow
def test_a_sweep_in_a_folder_with_an_odd_name(tmp_path):
    (folder := tmp_path / ODD).mkdir()
    keys = [*TINY_DARCY, "logging.plots=false", "training.stop_at_step=1", "hydra.sweep.dir='sweep[0]#1'"]
    cli("-m", *keys, "seed=1,2", cwd=folder)
    cli("resume", "sweep[0]#1", cwd=folder)
    assert [run.is_finished for run in runs_in(folder)] == [True, True]
    cli("compare", "sweep[0]#1", cwd=folder)


def test_a_hash_selects_a_group_only_of_an_hdf5_file(tmp_path):
    (folder := tmp_path / "a#b").mkdir()
    write_system(tmp_path / "a", [random_frame(0)])
    with h5py.File(folder / "all.h5", "w") as file:
        for count in (9, 10):
            write_system(system := tmp_path / f"s{count}", [random_frame(seed) for seed in range(count)])
            file[f"s{count}/type.raw"] = np.loadtxt(system / "type.raw", dtype=int)
            for path in system.glob("set.000/*"):
                file[f"s{count}/set.000/{path.name}"] = np.load(path)
    assert len(Atoms(train=f"{folder}/*.h5#/s10").train) == 10
    assert [len(frames.sizes) for frames in Atoms(train=f"{folder}/all.h5").train.sets] == [9, 10]
    with pytest.raises(runner.InputError, match="no such file"):
        Atoms(train=f"{folder}/absent.xyz")


def numbered_fields(folder):
    for number in (9, 10):
        np.savez(
            folder / f"{number}.npz",
            **dict(zip("xy", np.random.default_rng(number).random((2, 6, 4, 4)), strict=True)),
        )
    return compose("run", *without_data(TINY_DARCY), "data=fields", f"data.train={folder}")


def numbered_frames(folder):
    for name in ("9.xyz", "10.xyz"):
        (folder / name).write_text(xyz_text([random_frame(len(name) + seed) for seed in range(3)]))
    return compose("run", *atoms(folder, folder), "data.val=null", "data.val_fraction=0.3")


def numbered_sets(folder):
    for number in (9, 10):
        write_system(folder / str(number), [random_frame(number + seed) for seed in range(3)])
    (folder / "9/set.000").rename(folder / "9/set.9")
    (folder / "10/set.000").rename(folder / "9/set.10")
    return compose("run", *atoms(folder, folder / "9"), "data.val=null", "data.val_fraction=0.3")


def numbered_shards(folder):
    config = own(compose("run"))
    config["data"]["train"] = shards(folder, [2] * 11)
    return config


@pytest.mark.slow
@pytest.mark.parametrize("kind", [numbered_fields, numbered_frames, numbered_sets, numbered_shards])
def test_a_run_of_format_1_keeps_its_order(tmp_path, kind):
    (folder := tmp_path / "data").mkdir()
    today = kind(folder)
    today["training"]["steps"] = 4
    then = yaml.safe_load(yaml.safe_dump(today))
    old_values = {"numeric_order": False} | ({"check_every_shard": False} if kind is numbered_shards else {})

    def part(config):
        return config["data"]["train"] if kind is numbered_shards else config["data"]

    part(then).update(old_values)
    if kind in (numbered_frames, numbered_sets):
        then["model"]["keep_all_neighbours"] = False  # That is what null meant in format 1.
    runner.run(today | {"run_dir": str(tmp_path / "today")})
    runner.run(then | {"run_dir": str(tmp_path / "whole")})
    then["training"]["stop_at_step"] = 2
    runner.run(then | {"run_dir": str(tmp_path / "run")})
    stored = yaml.safe_load((file := tmp_path / "run/config.yaml").read_text())
    for key in old_values:
        del part(stored)[key]
    file.write_text(yaml.safe_dump(stored | {"format": 1}, sort_keys=False))
    cli("resume", "run", cwd=tmp_path)
    assert_same_bits(tmp_path / "run", tmp_path / "whole")
    assert summary(tmp_path / "today")["val"] != summary(tmp_path / "whole")["val"]
    assert len({runs_in(tmp_path / name)[0].provenance["data"]["train"] for name in ("today", "run")}) == 2


def test_only_the_last_of_twelve_shards_is_short(tmp_path):
    (folder := tmp_path / ODD).mkdir()
    source = build(shards(folder, [4] * 11 + [2], counts=4))
    assert source.files() == [f"{folder}/part-{number}.npy" for number in range(12)]
    assert len(source.read(range(46))) == 46


@pytest.mark.parametrize("budget", [shards_module._FINGERPRINT_BYTES, 1])
def test_each_shard_is_in_the_fingerprint(tmp_path, monkeypatch, budget):
    monkeypatch.setattr(shards_module, "_FINGERPRINT_BYTES", budget)
    source = build(shards(tmp_path, [4] * 8))
    seen = {source.fingerprint()}
    for number in range(8):
        flip_a_bit(tmp_path / f"part-{number}.npy")
        seen.add(source.fingerprint())
    assert len(seen) == 9
