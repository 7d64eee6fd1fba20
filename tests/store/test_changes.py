"""Changed data and damaged files never pass unseen, and damaged logs never block a run."""

import json
import shutil

import numpy as np
import pytest

import runner
from runner.base import stamps
from runner.domains.atomistic.data import deepmd, extxyz
from runner.domains.weather.data import contents
from runner.store.checkpoints import list_checkpoints
from runner.store.stored_run import StoredRun
from tests.domains.atomistic.harness import random_frame, write_system
from tests.domains.weather.harness import VARIABLES, WINDOWS, globe
from tests.support.folders import ROOT
from tests.support.presets import TINY_POTENTIAL, TINY_WEATHER
from tests.support.runs import TINY_DARCY, assert_same_bits, cli, compose, rows, summary, train, train_all


def without_data(keys):
    return [key for key in keys if not key.startswith("data.")]


def fields(folder):
    np.savez(
        path := folder / "fields.npz", **{name: np.random.default_rng(0).random((9, 4, 4)) for name in "xy"}
    )
    return path, [*without_data(TINY_DARCY), "data=fields", f"data.train={path}"]


def atoms(folder, path):
    return [*without_data(TINY_POTENTIAL), "data=atoms", f"data.train={path}", f"data.val={folder}/val"]


def systems(folder):
    for split in ("train", "val"):
        write_system(folder / split, [random_frame(seed) for seed in range(6)])
    return folder / "train" / "set.000" / "force.npy", atoms(folder, folder / "train")


def xyz(folder):
    for name in ("train", "val"):
        shutil.copy(ROOT / f"tests/store/runs/1/alloy_{name}.xyz", folder / f"{name}.xyz")
    return folder / "train.xyz", [*atoms(folder, folder / "train.xyz"), f"data.val={folder}/val.xyz"]


def weather(path):
    options = [f"data.{key}={json.dumps(value)}" for key, value in (WINDOWS | VARIABLES).items()]
    return [*without_data(TINY_WEATHER), "data=grid", f"data.path={path}", *options]


def netcdf(folder):
    for day in range(5):
        globe().isel(time=slice(4 * day, 4 * day + 4)).to_netcdf(folder / f"{day}.nc")
    return folder / "1.nc", weather(folder)


def zarr(folder):
    globe().to_zarr(folder / "store.zarr", zarr_format=2)
    return folder / "store.zarr" / "msl" / "0.0.0", weather(folder / "store.zarr")


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        *((fields, "rewrite"), (netcdf, "replace"), (systems, "remove")),
        *(pytest.param(kind, "rewrite", marks=pytest.mark.slow) for kind in (systems, xyz, netcdf, zarr)),
        pytest.param(zarr, "remove", marks=pytest.mark.slow),
    ],
)
def test_a_change_stops_the_run_and_reaches_no_checkpoint(tmp_path, monkeypatch, kind, how):
    path, keys = kind(tmp_path)
    keys += [f"training.callbacks=[{{_target_:tests.support.parts.Tamper,file:'{path}',how:{how}}}]"]
    keys += ["training.steps=4", "checkpoint.every_steps=1"]
    content = path.read_bytes()
    monkeypatch.setenv("TAMPER", "yes")
    with pytest.raises(runner.InputError, match=f"{path} was {'removed' if how == 'remove' else 'changed'}"):
        train(tmp_path / "run", *keys)
    assert list_checkpoints(tmp_path / "run" / "checkpoints")[-1].name == "step_00000002"
    if how == "rewrite":
        monkeypatch.delenv("TAMPER")
        path.write_bytes(content)
        for name in ("run", "unbroken"):
            train(tmp_path / name, *keys)
        assert_same_bits(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.slow
def test_a_finished_run_and_its_commands_report_changed_data(tmp_path):
    path, keys = systems(tmp_path)
    train(tmp_path / "run", *keys)
    assert "changed" not in cli("evaluate", "run", f"data.val={tmp_path}/train", cwd=tmp_path).stdout
    for split in ("train", "val"):
        np.save(file := tmp_path / split / "set.000" / path.name, 2 * np.load(file))
    with pytest.raises(runner.InputError, match="The data has changed"):
        train(tmp_path / "run", *keys)
    for name in ("evaluate", "predict"):
        told = cli(name, "run", cwd=tmp_path).stdout
        assert all(f"Warning: data.{split} has changed" in told for split in ("train", "val"))


@pytest.mark.parametrize(
    ("kind", "owner", "reader"),
    [
        (xyz, extxyz.XyzSet, "_index"),
        pytest.param(systems, deepmd, "_index", marks=pytest.mark.slow),
        pytest.param(netcdf, contents.Contents, "_index", marks=pytest.mark.slow),
    ],
)
def test_a_second_start_indexes_only_changed_files(tmp_path, monkeypatch, kind, owner, reader):
    monkeypatch.setattr(stamps, "_SETTLED_NS", 0)
    (path, keys), calls, index = kind(tmp_path), [], getattr(owner, reader)
    train(tmp_path / "unbroken", *keys)
    train(tmp_path / "run", *keys, "training.stop_at_step=1")
    monkeypatch.setattr(owner, reader, lambda *given: calls.append(given) or index(*given))
    train(tmp_path / "run", *keys, "training.stop_at_step=2")
    assert not calls
    path.touch()
    train(tmp_path / "run", *keys, "training.stop_at_step=3")
    assert len(calls) == 1
    stored = tmp_path / "run" / "index.json"
    stored.write_text(stored.read_text().replace("[0, ", "[1, "))
    train(tmp_path / "run", *keys)
    assert_same_bits(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.slow
def test_any_number_of_ranks_measures_the_same_bits(tmp_path):
    cases = {"fields": TINY_DARCY, "atoms": [*TINY_POTENTIAL, "data.cells=1"], "weather": TINY_WEATHER}
    more = ["data.num_train=270", "training.steps=0"]
    train_all([compose(tmp_path / f"{name}3", *keys, *more) for name, keys in cases.items()], 3)
    for name, keys in cases.items():
        train(tmp_path / name, *keys, *more)
        assert (tmp_path / name / "stats.h5").read_bytes() == (
            tmp_path / f"{name}3" / "stats.h5"
        ).read_bytes()


def test_every_flipped_bit_of_a_model_file_is_harmless_or_refused(tmp_path):
    train(tmp_path, *TINY_DARCY, "model.n_layers=1")
    content, good = (tmp_path / "model.safetensors").read_bytes(), runner.load(tmp_path).state_dict()
    for place in np.random.default_rng(0).integers(len(content), size=200):
        flipped = bytearray(content)
        flipped[place] ^= 1
        (tmp_path / "flipped.safetensors").write_bytes(flipped)
        try:
            loaded = runner.load(tmp_path / "flipped.safetensors").state_dict()
        except runner.InputError:
            continue
        assert b'"sha256"' not in flipped
        assert all(loaded[name].equal(good[name]) for name in good)


DAMAGE = {
    "empty": lambda _: b"",
    "cut": lambda c: c[: len(c) // 2],
    "holed": lambda c: c[:20] + bytes(8) + c[28:],
}


@pytest.mark.parametrize(
    "damage", ["cut", *(pytest.param(name, marks=pytest.mark.slow) for name in ("empty", "holed"))]
)
def test_damaged_logs_block_no_resume(tmp_path, damage):
    path, keys = fields(tmp_path)
    for name in ("run", "unbroken"):
        train(tmp_path / name, *keys, "training.stop_at_step=2")
        train(tmp_path / name, *keys, "training.stop_at_step=4", "resume.extend_to=8")
    for name in ("summary.json", "provenance.json", "metrics.jsonl"):
        (file := tmp_path / "run" / name).write_bytes(DAMAGE[damage](file.read_bytes()))
    np.savez(other := path.with_name("other.npz"), x=np.ones((9, 4, 4)), y=np.ones((9, 4, 4)))
    assert "has changed" in cli("resume", "run", f"data.train={other}", cwd=tmp_path, status=2).stderr
    for name in ("run", "unbroken"):
        train(tmp_path / name, *keys)
    ours, theirs = (tmp_path / name / "model.safetensors" for name in ("run", "unbroken"))
    assert ours.read_bytes() == theirs.read_bytes()
    assert summary(tmp_path / "run")["val"] == summary(tmp_path / "unbroken")["val"]
    later = [[row["step"] for row in StoredRun(m.parent).rows if row["step"] > 4] for m in (ours, theirs)]
    assert later[0] == later[1]
    cli("compare", "run", "unbroken", cwd=tmp_path)


@pytest.mark.slow
def test_a_best_files_final_bias_is_fitted_once(tmp_path):
    keys = [*TINY_POTENTIAL, "training.final_bias=change", "best.keep=2"]
    train(tmp_path, *keys)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.safetensors")}
    (tmp_path / "summary.json").unlink()
    train(tmp_path, *keys)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.safetensors")} == before


@pytest.mark.slow
def test_a_subset_serves_during_the_run_and_all_samples_at_its_end(tmp_path):
    keys = [
        *TINY_POTENTIAL,
        "data.num_val=7",
        "validation.every_steps=1",
        "training.precision=fp64",
        "best.keep=4",
    ]
    whole = train(tmp_path / "whole", *keys)
    keys.append("validation.max_samples=3")
    train(tmp_path / "part", *keys)
    *early, last = (row for row in rows(tmp_path / "part") if row["split"] == "val")
    assert [row["subset_samples"] for row in early] == [3, 3, 3]
    assert "subset_samples" not in last
    assert summary(tmp_path / "part")["val"] == whole["val"]
    ranked = {entry["step"]: entry["score"] for entry in summary(tmp_path / "part")["best"]}
    assert ranked[4] != whole["objective"]
    starts = [["training.stop_at_step=2"], []]
    train_all([compose(tmp_path / "two", *keys, *start) for start in starts], 2)
    assert summary(tmp_path / "two")["best"] == [pytest.approx(e) for e in summary(tmp_path / "part")["best"]]
    curves = [(tmp_path / name / "lcurve.out").read_text() for name in ("two", "part")]
    assert curves[0] == curves[1]
    assert len(curves[0].splitlines()) == 2 + 4


def test_a_run_that_loses_patience_ends_on_all_samples(tmp_path):
    keys = [
        *TINY_DARCY,
        "validation.every_steps=1",
        "validation.max_samples=2",
        "best.patience=2",
        "best.mode=max",
    ]
    found = train(tmp_path, *keys)
    assert found["step"] < 6
    assert "subset_samples" not in found["val"]
    assert [row.get("subset_samples") for row in rows(tmp_path) if row["split"] == "val"][-2:] == [2, None]
