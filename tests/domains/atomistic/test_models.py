"""Symmetries and derivatives, which hold for any weights."""

import ase
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from runner.base.errors import InputError
from runner.domains import atomistic
from runner.domains.atomistic.model.short_range import COULOMB
from runner.parallel.transfer import move
from tests.domains.atomistic.harness import (
    NAMES,
    POLYNOMIAL,
    TINY,
    TINY_DPA1,
    TINY_DPA3,
    TINY_MACE,
    V2,
    build,
    from_recipe,
    random_frame,
)
from tests.support.devices import KIND, never_waiting

ROOMY = {"sel": "auto:2"}
ZBL = {"short_range": {"zbl": True, "sw_rmin": 0.9, "sw_rmax": 1.7}}
POTENTIALS = {
    "se_a": TINY,
    "dpa1": TINY_DPA1,
    "dpa1_v2": TINY_DPA1 | V2,
    "dpa1_centred": TINY_DPA1 | {"set_davg_zero": False, "exclude_types": [["O", "C"]]},
    "dpa3": TINY_DPA3,
    "dpa3_sequential": TINY_DPA3
    | POLYNOMIAL
    | {"sequential_update": True, "a_compress_use_split": False}
    | ZBL,
    "dpa3_averaged": TINY_DPA3 | {"update_style": "res_avg", "spin": {"use_spin": [True, False, True]}},
    "dpa3_plain": TINY_DPA3
    | {"update_style": "res_incr", "update_angle": False, "atom_exclude_types": ["C"]},
    "mace": TINY_MACE,
    "zbl": TINY | ZBL,
    "spin": TINY | {"spin": {"use_spin": [True, False, True]}},
}
ROTATION = Rotation.from_rotvec([0.3, -1.1, 0.8]).as_matrix()


class Probe:
    """A model and one frame, which can be evaluated with changes."""

    def __init__(self, options, loss=None, **labels):
        frame = random_frame(1, spin=(7, 3), **labels)
        options = options if options is TINY_MACE else options | ROOMY
        self.model = build([frame, random_frame(2, spin=(7, 3), **labels)], loss, options).model
        self.given = {
            "symbols": np.array(NAMES)[frame.types],
            "coord": frame.arrays["coord"],
            "box": frame.arrays["box"],
        }
        if "spin" in options:
            self.given["spin"] = frame.arrays["spin"]
        self.outputs = self()

    def __call__(self, **changes):
        return self.model.predict(**self.given | changes)

    def per_atom(self, change):
        return {key: change(values) for key, values in self.given.items() if key != "box"}

    def rotated(self):
        return self(**{key: values @ ROTATION.T for key, values in self.given.items() if key != "symbols"})

    def slope(self, change, output="energy", step=1e-5):
        return (self(**change(step))[output] - self(**change(-step))[output]) / (2 * step)


def close(actual, expected, tolerance=1e-10):
    assert np.abs(expected).max() > 100 * tolerance
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


@pytest.fixture(scope="module", params=POTENTIALS)
def probe(request):
    return Probe(POTENTIALS[request.param])


def test_rotation(probe):
    turned = probe.rotated()
    close(turned["energy"], probe.outputs["energy"])
    close(turned["force"], probe.outputs["force"] @ ROTATION.T)
    close(turned["virial"], ROTATION @ probe.outputs["virial"] @ ROTATION.T)


def test_translation_and_wrapping(probe):
    cells = np.random.default_rng(0).integers(-300, 300, (7, 3))
    moved = probe(coord=probe.given["coord"] + [0.3, -7.0, 2.2] + cells @ probe.given["box"])
    for name in ("energy", "force", "virial"):
        close(moved[name], probe.outputs[name], 1e-9)


def test_permutation(probe):
    order = np.random.default_rng(0).permutation(7)
    shuffled = probe(**probe.per_atom(lambda values: values[order]))
    close(shuffled["energy"], probe.outputs["energy"])
    close(shuffled["force"], probe.outputs["force"][order])


def test_supercell(probe):
    box, coord = probe.given["box"], probe.given["coord"]
    twice = probe.per_atom(lambda values: np.concatenate([values, values]))
    doubled = probe(
        **twice | {"coord": np.concatenate([coord, coord + box[1]]), "box": box * [[1], [2], [1]]}
    )
    close(doubled["energy"], 2 * probe.outputs["energy"])
    close(doubled["virial"], 2 * probe.outputs["virial"])
    close(doubled["force"], np.tile(probe.outputs["force"], (2, 1)))


def test_forces_are_slopes(probe):
    direction = np.random.default_rng(0).normal(size=(7, 3))
    for key, force in (("coord", "force"), ("spin", "force_mag")):
        if key in probe.given:
            slope = probe.slope(lambda step, key=key: {key: probe.given[key] + step * direction})
            close(-slope, np.sum(probe.outputs[force] * direction), 1e-6)


def test_virial_is_the_slope_under_strain(probe):
    strain = np.random.default_rng(0).normal(size=(3, 3))
    slope = probe.slope(
        lambda step: {k: probe.given[k] @ (np.eye(3) + step * strain).T for k in ("coord", "box")}
    )
    close(-slope, np.sum(probe.outputs["virial"] * strain), 1e-6)


def test_hessian_is_the_slope_of_the_forces(probe):
    direction = np.random.default_rng(0).normal(size=(7, 3))
    slope = probe.slope(lambda step: {"coord": probe.given["coord"] + step * direction}, "force", 1e-6)
    close(-slope.ravel(), probe(hessian=True)["hessian"] @ direction.ravel(), 1e-6)


def test_an_open_axis_equals_a_wide_gap(probe):
    wide = probe(box=probe.given["box"] * [[1], [9], [1]])
    slab = probe(box=probe.given["box"] * [[1], [0], [1]], pbc=[True, False, True])
    close(slab["force"], wide["force"])


@pytest.mark.parametrize("name", ["se_a", "dpa1_v2", "zbl", "dpa3_sequential", "mace"])
def test_energy_is_continuous_at_the_cut_off(name):
    model = Probe(POTENTIALS[name]).model

    def energy(distance):
        return model.predict(["O", "H", "C"], [[0, 0, 0], [-1.2, 0, 0], [distance, 0, 0]])["energy"]

    close(energy(TINY["rcut"] - 1e-7), energy(TINY["rcut"] + 1e-7), 1e-9)


def test_a_prediction_beyond_sel_warns():
    model = from_recipe(TINY | {"type_map": NAMES, "sel": 1, "_target_": "SeA"})
    with pytest.warns(UserWarning, match="more neighbours than sel"):
        model.predict(["O", "H", "H"], [[0, 0, 0], [1, 0, 0], [0, 1.1, 0]])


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
    options = {"type_map": NAMES, "sel": 4, "rcut": 6.0, "_target_": "SeA"}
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


@pytest.mark.parametrize("name", POTENTIALS)
def test_autocast_keeps_forces_in_full_precision(name):
    frames = [random_frame(seed, spin=(7, 3)) for seed in range(2)]
    built = build(frames, model=POTENTIALS[name], dtype=torch.float32)
    graph = built.batch(frames).graph
    exact = built.model(graph)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = built.model(graph, tabulate=True)
    assert (rounded["energy"].dtype, rounded["force"].dtype) == (torch.float64, torch.float32)
    assert (rounded["force"] - exact["force"]).norm() < 0.1 * exact["force"].norm()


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


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in POTENTIALS if name != "mace"])
def test_the_accelerator_agrees_and_never_waits(name):
    frames = [random_frame(seed, spin=(7, 3)) for seed in range(2)]
    built = build(
        frames, model=POTENTIALS[name] | ({} if "dpa" in name else {"tabulate": True}), dtype=torch.float32
    )
    graph = built.batch(frames).graph
    expected = built.model(graph, tabulate=True)["force"]
    model, graph = built.model.to(KIND), move(graph, torch.device(KIND))
    model(graph, tabulate=True)  # Uploads the constants.
    with never_waiting():
        forces = model(graph, tabulate=True)["force"]
        forces.square().sum().backward()
    torch.testing.assert_close(forces.cpu(), expected, rtol=1e-3, atol=1e-4)
