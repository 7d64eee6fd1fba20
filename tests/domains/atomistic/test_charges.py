"""A frame's total charge and spin multiplicity."""

import ase
import ase.io
import numpy as np
import pytest

from runner.contracts import InputError
from runner.domains.atomistic import Atoms, Calculator
from runner.store.upgrade import upgraded
from tests.domains.atomistic import harness
from tests.domains.atomistic.harness import random_frame, write_system, xyz

CHARGED = harness.TINY_DPA3 | {"add_chg_spin_ebd": True, "default_chg_spin": [0, 1]}


def source_with(folder, *keys, **options):
    (path := folder / "a.xyz").write_text("".join(xyz([random_frame(n)], k) for n, k in enumerate(keys)))
    return Atoms(train=str(path), **options).train


def arrays_of(source):
    return source.sets[0].load(0, ["charge_spin", "spin"]).arrays


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ("charge=-1 spin=2", [-1, 2]),
        ("Charge=+1 Multiplicity=3.0", [1, 3]),
        ("total_charge=2 total_spin=4", [2, 4]),
        ("charge=-1", [-1, 1]),
        ("spin=3", [0, 3]),
        ('charge=1 charge_spin="1 2"', [1, 2]),
    ],
)
def test_the_keys_of_a_frame(tmp_path, keys, wanted):
    arrays = arrays_of(source_with(tmp_path, keys))
    assert arrays["charge_spin"].tolist() == wanted and "spin" not in arrays


@pytest.mark.parametrize("name", ["a.xyz", "a.traj"])
def test_columns_of_those_names_are_something_else(tmp_path, name):
    atoms = ase.Atoms("OH", [[0, 0, 0], [1, 0, 0]], info={"charge": -1, "spin": 2})
    atoms.arrays |= {"spin": np.ones((2, 3)), "charge": np.array([0.3, -0.3])}
    ase.io.write(tmp_path / name, atoms)
    assert arrays_of(Atoms(train=str(tmp_path / name)).train)["charge_spin"].tolist() == [-1, 2]
    (path := tmp_path / "b.xyz").write_text(
        "1\nProperties=species:S:1:pos:R:3:spin:R:1:charge:R:1\nH 0 0 0 2 1"
    )
    assert arrays_of(Atoms(train=str(path)).train).keys() == {"coord", "spin", "charge"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [("spin=triplet", "spin=triplet is not a number"), ('charge=1 charge_spin="0 1"', "'charge' gives 1")],
)
def test_unclear_keys_are_refused(tmp_path, keys, message):
    with pytest.raises(InputError, match=f"frame 0: .*{message}"):
        arrays_of(source_with(tmp_path, keys))


def test_training_and_the_calculator_read_the_same_state(tmp_path):
    source = source_with(tmp_path, "charge=-1 spin=1", "charge=0 spin=2")
    built = harness.build(source, model=CHARGED)
    atoms, energies = ase.io.read(tmp_path / "a.xyz", 0), []
    atoms.calc = Calculator(built.model)
    for charge in (-1, 0):
        atoms.info["charge"] = charge
        energies.append(atoms.get_potential_energy())
    in_training = built.model(built.collate(source.read([0])).graph)["energy"].item()
    assert energies[0] == pytest.approx(in_training, abs=1e-10) and abs(energies[1] - in_training) > 1e-6


def test_each_member_of_a_committee_gets_the_inputs_that_it_takes(tmp_path):
    source = source_with(tmp_path, "charge=-1")
    blind, charged = (harness.build(source, model=model) for model in (harness.TINY, CHARGED))
    atoms = ase.io.read(tmp_path / "a.xyz")
    mean = np.mean([Calculator(each.model).get_potential_energy(atoms) for each in (blind, charged)])
    for first, second in ((blind, charged), (charged, blind)):
        first.task.consult([second.model])
        path = first.task.write_predictions(first.model, lambda graph: graph, "", tmp_path / "out", 1)
        energies = [Calculator([first.model, second.model]).get_potential_energy(atoms)]
        assert [*energies, ase.io.read(path).get_potential_energy()] == pytest.approx([mean] * 2, abs=1e-12)


def test_a_model_that_reads_neither_refuses_frames_that_differ(tmp_path):
    with pytest.raises(InputError, match=r"charges from -1 to 0 and multiplicities from 1 to 1.*model=dpa3"):
        harness.build(source_with(tmp_path, "charge=-1", ""))
    system = write_system(
        tmp_path / "system", [random_frame(0, charge_spin=2), random_frame(1, charge_spin=2)]
    )
    with pytest.raises(InputError, match=r"charge_spin\.npy: the frames have charges"):
        harness.build(Atoms(train=str(system)).train)
    one_state = source_with(tmp_path, "charge=1 spin=2", "charge=1 spin=2")
    assert not harness.build(one_state).model.rules.inputs()
    ignored = source_with(tmp_path, "charge=-1", "charge=0", charge_and_spin=False)
    assert not harness.build(ignored).model.rules.inputs() and "charge_spin" not in arrays_of(ignored)
    as_input = source_with(tmp_path, "charge=-1", "charge=0", stored_as={"fparam": "charge"})
    assert [field.name for field in harness.build(as_input).model.rules.inputs()] == ["fparam"]


def test_a_run_of_format_1_goes_on_with_the_frames_and_inputs_that_it_had():
    data = upgraded("config", {"data": {"_target_": "runner.domains.atomistic.Atoms"}}, "")["data"]
    assert (data["charge_and_spin"], data["skip_unconverged"]) == (False, False)
