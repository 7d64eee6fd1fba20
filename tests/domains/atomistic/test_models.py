"""What is special to DeePMD-kit's models, and the ASE calculator."""

import ase
import numpy as np
import pytest
import torch

from runner.base.errors import InputError
from runner.domains import atomistic
from runner.domains.atomistic.model.wall import COULOMB
from tests.domains.atomistic.harness import (
    NAMES,
    SE_A,
    TINY,
    TINY_DPA1,
    TINY_DPA3,
    V2,
    build,
    from_recipe,
    random_frame,
)
from tests.domains.atomistic.test_families import ROTATION, ZBL, Probe, close


@pytest.mark.parametrize("options", [TINY | SE_A, TINY_DPA1 | V2])
def test_neighbours_beyond_sel_are_kept_unless_the_model_drops_them(options):
    def energy(**keys):
        model = from_recipe(options | {"type_map": NAMES, "sel": 1} | keys)
        return model.predict(["O", "H", "H"], [[0, 0, 0], [1, 0, 0], [0, 1.1, 0]])["energy"]

    assert energy() == energy(keep_all_neighbours=True)
    with pytest.warns(UserWarning, match="more neighbours than sel"):
        assert energy() != energy(keep_all_neighbours=False)


@pytest.mark.parametrize(("one", "other"), [(TINY, TINY_DPA1), (TINY_DPA3, TINY_DPA3)])
def test_tensors_rotate_with_the_frame(one, other):
    dipole = Probe(one, atomistic.TensorLoss(), dipole=3)
    close(dipole.rotated()["atom_dipole"], dipole.outputs["atom_dipole"] @ ROTATION.T)
    polar = Probe(
        other | {"fitting": {"neuron": [4], "fit_diag": False}}, atomistic.TensorLoss(), polarizability=9
    )
    expected = ROTATION @ polar.outputs["polarizability"].reshape(3, 3) @ ROTATION.T
    close(polar.rotated()["polarizability"], expected.ravel())


def test_zbl_tends_to_the_repulsion_of_bare_nuclei():
    model = Probe(TINY | ZBL).model
    energy = model.predict(["O", "C"], [[0, 0, 0], [1e-4, 0, 0]])["energy"]
    assert energy * 1e-4 == pytest.approx(COULOMB * 8 * 6, rel=2e-3)


def test_distant_neighbours_do_not_switch_the_pair_energy_on():
    options = {"type_map": NAMES, "sel": 4, "rcut": 6.0, **SE_A}
    dimer = ["O", "C"], [[0, 0, 0], [5.5, 0, 0]]
    with_zbl, without = (from_recipe(TINY | options | extra).predict(*dimer) for extra in (ZBL, {}))
    close(with_zbl["energy"], without["energy"])


def test_a_recipe_and_its_weights_need_no_table_file(tmp_path):
    distances = np.linspace(0.1, 3, 30)
    np.savetxt(tmp_path / "table.txt", np.column_stack([distances, *(k / distances for k in range(1, 7))]))
    short_range = {"table": str(tmp_path / "table.txt"), "sw_rmin": 1.0, "sw_rmax": 2.0}
    built = build([random_frame(1)], model=TINY | {"short_range": short_range})
    (tmp_path / "table.txt").unlink()
    copy = from_recipe(built.recipe)
    copy.load_state_dict(built.model.state_dict())
    energy = copy.predict(["H", "C"], [[0, 0, 0], [0.5, 0, 0]])["energy"]
    close(energy, 5 / 0.5 + built.model.fitting.bias[1:].sum().item())
    with pytest.raises(InputError, match=r"table starts at 0\.1"):
        copy.predict(["H", "C"], [[0, 0, 0], [0.05, 0, 0]])


def test_float32_keeps_the_digits_of_large_energies_and_distant_coordinates():
    frames = [random_frame(seed) for seed in range(2)]
    for frame in frames:
        frame.arrays["energy"] += 3e4
    single, double = (build(frames, dtype=dtype).model for dtype in (torch.float32, torch.float64))
    double.load_state_dict(single.state_dict())
    atoms = np.array(NAMES)[frames[0].types], frames[0].arrays["coord"] + 1e4, frames[0].arrays["box"]
    close(single.predict(*atoms)["energy"], double.predict(*atoms)["energy"], 1e-5)


def test_calculator_agrees_with_finite_differences():
    from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress

    probe = Probe(TINY)
    atoms = ase.Atoms(list(probe.given["symbols"]), probe.given["coord"], cell=probe.given["box"], pbc=True)
    atoms.calc = atomistic.Calculator(probe.model)
    close(atoms.get_stress(), calculate_numerical_stress(atoms, 1e-5), 1e-8)
    close(atoms.get_forces(), calculate_numerical_forces(atoms, 1e-5), 1e-7)
    close(atoms.get_potential_energies().sum(), atoms.get_potential_energy())


def test_calculator_follows_changed_inputs_and_other_type_names():
    frames = [random_frame(seed, fparam=1) for seed in range(2)]
    model = build(frames).model
    atoms = ase.Atoms("SH", [[0, 0, 0], [1, 0, 0]], calculator=atomistic.Calculator(model, names={"S": "O"}))
    with pytest.raises(InputError, match="'fparam' is missing"):
        atoms.get_potential_energy()
    for fparam in (0.1, 0.9):
        atoms.info["fparam"] = fparam
        close(
            atoms.get_potential_energy(), model.predict(["O", "H"], atoms.positions, fparam=fparam)["energy"]
        )
