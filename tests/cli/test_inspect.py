"""`inspect`, and the warnings that training shares with it."""

import ase.build
import ase.io
import numpy as np
import pytest

import runner
from tests.support.folders import real_data
from tests.support.presets import TINY_POTENTIAL, TINY_WEATHER
from tests.support.runs import TINY_DARCY, cli, train

ATOMS = [*(key for key in TINY_POTENTIAL if not key.startswith("data.")), "data=atoms", "training.steps=1"]


@pytest.mark.slow
def test_the_stations_wind_of_1048_mph_is_pointed_at(tmp_path, capsys):
    keys = [*(key for key in TINY_WEATHER if not key.startswith("data.")), "data=stations"]
    keys += [
        f"data.path={real_data('weather/nyc_stations_2013.csv')}",
        "data.surf_vars=[temp,wind_speed,pressure]",
    ]
    keys += ["data.train_window=[2013-02-01,2013-03-31]", "training.steps=1"]
    told = cli("inspect", *keys, cwd=tmp_path).stdout
    outlier = "wind_speed is 1048.36 at station EWR on 2013-02-12T08:00"
    assert (told.count("Outlier"), outlier in told) == (1, True)
    assert [path.name for path in tmp_path.iterdir()] == ["inspect.png"]
    train(tmp_path / "run", *keys)
    assert f"Warning: data.train: {outlier}" in capsys.readouterr().out


def crystals(change=lambda number, atoms: None):
    generator, frames = np.random.default_rng(0), []
    for number in range(20):
        atoms = ase.build.bulk("Cu", cubic=True) * 2
        atoms.rattle(0.05, seed=number)
        atoms.info |= {"energy": generator.normal(-110), "stress": np.diag(generator.normal(0, 0.01, 3))}
        atoms.arrays["forces"] = generator.normal(size=(32, 3))
        change(number, atoms)
        frames.append(atoms)
    return frames


def renamed(number, atoms):
    if number % 10:
        atoms.info["DFT_energy"] = atoms.info.pop("energy")


def in_kbar(number, atoms):
    atoms.info["stress"] *= 1602


def without_cell(number, atoms):
    if number == 7:
        atoms.cell, atoms.pbc = None, False


def exploded(number, atoms):
    atoms.arrays["forces"][5, 1] += 9000 * (number == 3)


def unconverged(number, atoms):
    atoms.info["energy"] += 500 * (number == 4)


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (unconverged, "frame 4, far from the rest"),
        (renamed, "90% of the frames have no 'energy', but 'DFT_energy'"),
        (in_kbar, "kbar"),
        (without_cell, "frame 7 has no periodic cell"),
        (lambda number, atoms: without_cell(7, atoms), "its atoms fill a box"),
        (exploded, "frame 3, atom 5, far from the rest"),
        (lambda number, atoms: None, None),
    ],
)
def test_training_warns_of_what_a_glance_would_catch(tmp_path, capsys, change, told):
    ase.io.write(tmp_path / "train.xyz", crystals(change))
    train(tmp_path / "run", *ATOMS, f"data.train={tmp_path}/train.xyz")
    warnings = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Warning: data")]
    assert [told in line for line in warnings] == [True] * bool(told)


@pytest.mark.slow
def test_atoms_are_shown_with_their_origins_types_and_spellings(tmp_path):
    ase.io.write(tmp_path / "3fa9c1", crystals(renamed), format="extxyz")
    (tmp_path / "3fa9c1").write_text((tmp_path / "3fa9c1").read_text().replace("Cu ", "CU ", 64))
    (tmp_path / "train.xyz").symlink_to(tmp_path / "3fa9c1")
    keys = ["data.train=train.xyz", "+data.stored_as.energy=DFT_energy", "output=pictures/a.svg"]
    lines = cli("inspect", *ATOMS, *keys, cwd=tmp_path).stdout.splitlines()
    table = {line.split("  ")[1]: " ".join(line.split()) for line in lines if line.startswith("  ")}
    assert table["energy per atom"].startswith("energy per atom DFT_energy eV 90% 0% -3.")
    assert {"types: CU 64 (10%), Cu 576 (90%)", "cells: periodic 20 (100%)"} <= table.keys()
    assert any("'CU' in" in line and "are different types" in line for line in lines)
    assert (tmp_path / lines[-1]).stat().st_size


def test_coordinates_in_nm_are_refused_before_memory_runs_out(tmp_path):
    ase.io.write(tmp_path / "train.xyz", crystals(lambda _, atoms: atoms.set_cell(atoms.cell / 10, True)))
    with pytest.raises(runner.InputError, match="If the coordinates are in nm"):
        train(tmp_path / "run", *ATOMS, f"data.train={tmp_path}/train.xyz")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["water/data_3", "nopbc", "water_virial", "property", "mixed_type"])
def test_sound_public_data_raises_no_doubt(tmp_path, name):
    told = cli("inspect", *ATOMS, f"data.train={real_data(f'deepmd/{name}')}", cwd=tmp_path).stdout
    assert "Doubt" not in told
    assert "Outlier" not in told


@pytest.mark.slow
def test_fields_and_a_users_dataset_are_shown(tmp_path):
    values = np.random.default_rng(0).random((2, 9, 4, 5))
    values[1, 2, 3, 1] = -9999
    np.savez(tmp_path / "fields.npz", coeff=values[0], sol=values[1])
    told = cli("inspect", "data=fields", "data.train=fields.npz", cwd=tmp_path).stdout
    assert "fields.npz, sample 2, point 3, 1, far" in told
    assert ["solution", "sol"] in [line.split()[:2] for line in told.splitlines()]
    own = [
        "~data",
        "~model",
        "+model={_target_:torch.nn.Identity}",
        "+data={_target_:runner.data.Datasets,train:{_target_:tests.support.parts.Points,count:30}}",
    ]
    told = cli("inspect", *own, "samples=12", cwd=tmp_path).stdout
    assert "train: 30 samples, of which 12 are read" in told
    assert "sample[1]" in told
    assert "Leave out" in cli("inspect", *TINY_DARCY, "multirun_sweeps=seeds", cwd=tmp_path, status=2).stderr
