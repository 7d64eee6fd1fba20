"""Dynamics through tables, in the calculator and on lists of pairs."""

import copy
import logging
import math
import pickle
import threading

import ase
import numba
import numpy as np
import pytest
import torch
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress

from runner.contracts import InputError
from runner.domains import atomistic
from runner.domains.atomistic import Atoms, Calculator
from runner.domains.atomistic.fused import potential, simd, tables
from tests.domains.atomistic import harness
from tests.domains.atomistic.harness import TINY, random_frame, xyz
from tests.domains.atomistic.test_lammps import through_pair_lists, triclinic
from tests.support.marks import slow_except

MOMENTS = {"_target_": "runner.domains.atomistic.Moments", "rcut": 3.5}
CASES = {"neuron": [7, 14, 14], "activation_function": "silu", "resnet_dt": True, "dim_case_embd": 2}
SERVED = {
    "se_a": TINY,
    "one_side": TINY | {"type_one_side": True, "resnet_dt": True, "set_davg_zero": True, "neuron": [9, 18]},
    "sharp_switch": TINY | {"rcut_smth": 3.3, "env_protection": 0.1, "activation_function": "gelu"},
    "exclusions": TINY | {"exclude_types": [["O", "H"]], "pair_exclude_types": [["C", "C"]]},
    "no_output": TINY | {"atom_exclude_types": ["C"]},
    "beyond_sel": TINY | {"sel": [2, 2, 2], "keep_all_neighbours": True},
    "within_sel": TINY | {"sel": [30, 30, 30], "keep_all_neighbours": False},
    "idle_blend": TINY | {"short_range": {"zbl": True, "sw_rmin": 0.5, "sw_rmax": 0.7}},
    "moments": MOMENTS,
    "degree_1": MOMENTS
    | {
        "max_degree": 1,
        "radial_width": 5,
        "channels": 1,
        "fitting": {"neuron": [], "activation_function": "silu"},
    },
    "degree_3": MOMENTS | {"max_degree": 3, "channels": 5, "atom_exclude_types": ["C"], "fitting": CASES},
    "tanh_head": MOMENTS | {"radial_width": 12, "fitting": {"neuron": [8], "activation_function": "tanh"}},
    "degree_8": MOMENTS | {"max_degree": 8, "radial_width": 40, "channels": 3},
}
PROPERTIES = ["energies", "forces", "stress", "stresses", "extrapolation"]


def build(options, frames=None, loss=None):
    """A float32 model. Its weights are shaken, so that none is 0."""
    frames = frames or [random_frame(seed) for seed in range(3)]
    model = harness.build(frames, loss, options, dtype=torch.float32).model
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn(weight.shape, generator=generator)
    return model


def results(calculator, atoms):
    calculator.calculate(atoms, PROPERTIES)
    return calculator.results


def through_tables(model):
    """A calculator that fails if it has to evaluate the model itself."""
    calculator = Calculator(copy.deepcopy(model))
    calculator.model.predict = None
    return calculator


def assert_close(found, model, atoms):
    wanted = results(Calculator(copy.deepcopy(model).double()), atoms)
    assert found.keys() == wanted.keys() and np.abs(wanted["forces"]).max() > 1e-3
    for name, values in wanted.items():
        np.testing.assert_allclose(found[name], values, atol=1e-4 * np.abs(values).max(), err_msg=name)


def assert_equal(found, wanted):
    assert found.keys() == wanted.keys()
    for name, values in wanted.items():
        np.testing.assert_array_equal(found[name], values, err_msg=name)


@pytest.mark.parametrize("name", slow_except(SERVED, "se_a", "moments", "exclusions", "beyond_sel"))
def test_tables_give_the_models_results(name):
    model, atoms = build(SERVED[name]), triclinic()
    found = results(through_tables(model), atoms)
    assert_close(found, model, atoms)
    assert not np.array_equal(found["forces"], Calculator(model, exact=True).get_forces(atoms))
    listed = through_pair_lists(model, 1, atoms)
    np.testing.assert_allclose(listed["force"], found["forces"], atol=1e-5 * np.abs(found["forces"]).max())
    np.testing.assert_allclose(listed["atom_ener"][:, 0], found["energies"], atol=1e-5)


@pytest.mark.parametrize("options", [TINY, MOMENTS], ids=["se_a", "moments"])
def test_inputs_vacuum_energies_and_open_axes(options, tmp_path):
    atoms = triclinic()
    atoms.pbc = [True, False, False]
    atoms.info["fparam"], atoms.arrays["aparam"] = [0.3, -1], np.linspace(-1, 1, len(atoms))
    model = build(options, [random_frame(seed, fparam=2, aparam=7) for seed in range(3)])
    assert_close(results(through_tables(model), atoms), model, atoms)
    lone = "1\nenergy=-3 config_type=IsolatedAtom\nH 0 0 0\n"
    (tmp_path / "a.xyz").write_text(xyz([random_frame(seed) for seed in range(3)]) + lone)
    model = build(options, Atoms(train=str(tmp_path / "a.xyz")).train)
    assert_close(results(through_tables(model), atoms), model, atoms)
    assert through_tables(model).get_potential_energy(ase.Atoms("H")) == pytest.approx(-3, abs=1e-6)


@pytest.mark.parametrize("options", [TINY, MOMENTS], ids=["se_a", "moments"])
def test_even_a_coarse_table_gives_a_smooth_energy_and_its_exact_gradient(options, monkeypatch):
    monkeypatch.setattr(tables, "INTERVAL_COUNTS", (3,))
    monkeypatch.setattr(tables, "LIMIT", math.inf)
    model, atoms = build(options), triclinic()[:6]
    exact = Calculator(model, exact=True)
    atoms.calc = through_tables(model)
    for get, differentiate, step in (
        ("get_forces", calculate_numerical_forces, 4e-3),
        ("get_stress", calculate_numerical_stress, 2e-3),
    ):
        found = getattr(atoms, get)()
        error_of_table = np.abs(found - getattr(exact, get)(atoms)).max()
        assert np.abs(differentiate(atoms, step) - found).max() < 0.05 * error_of_table
    inside, outside = (
        results(atoms.calc, ase.Atoms("OH", [[0, 0, 0], [distance, 0, 0]])) for distance in (3.49999, 3.50001)
    )
    assert inside["energy"] == pytest.approx(outside["energy"], abs=1e-6)
    assert np.abs(inside["forces"]).max() < 1e-4


@pytest.mark.parametrize("options", [TINY, MOMENTS], ids=["se_a", "moments"])
def test_the_wall_and_the_range_act_at_any_distance(options, caplog):
    model = build(options)
    calculator = Calculator(model)
    for distance in (0.7, tables.SHORTEST + 1e-6, tables.SHORTEST - 1e-6, 0.05):
        atoms = triclinic()
        atoms.positions[1] = atoms.positions[0] + [distance, 0, 0]
        found = results(calculator, atoms)
        assert_close(found, model, atoms)
        assert found["forces"][1, 0] > 3 and found["extrapolation"][:2].all()
        listed = through_pair_lists(model, 1, atoms)["force"]
        np.testing.assert_allclose(listed, found["forces"], atol=1e-5 * np.abs(listed).max())
    atoms.positions[1] = atoms.positions[0]
    with pytest.raises(InputError, match="atoms 0 and 1 coincide"):
        calculator.get_forces(atoms)
    for evaluate in (Calculator.get_forces, lambda each, atoms: through_pair_lists(each.model, 1, atoms)):
        calculator = Calculator(build(options))
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            for distance in (0.5, 0.6):
                evaluate(calculator, ase.Atoms("OH", [[0, 0, 0], [distance, 0, 0]]))
        assert caplog.text.count("outside the training data") == 1


def test_a_saturated_head_gives_the_models_results():
    model, atoms = build(MOMENTS), triclinic()
    model.fitting.nets["all"][0].bias.data[:8] = torch.tensor([-1e4, -300, -30, -8, 8, 30, 50, 300])
    assert_close(results(through_tables(model), atoms), model, atoms)


class Doubled(atomistic.SeA):
    def atomic_outputs(self, *arguments):
        return 2 * super().atomic_outputs(*arguments)


def test_what_no_table_serves_is_evaluated_exactly():
    def assert_exact(model):
        assert_equal(results(Calculator(model), atoms), results(Calculator(model, exact=True), atoms))

    atoms = triclinic()
    assert_exact(build(TINY).double())
    subclassed = build(TINY)
    subclassed.__class__ = Doubled
    assert_exact(subclassed)
    assert_exact(build(TINY | {"short_range": {"zbl": True, "sw_rmin": 1.0, "sw_rmax": 2.0}}))
    with pytest.warns(UserWarning, match="farthest are dropped"):
        sparse = [random_frame(0, num_atoms=3, periodic=(False,) * 3)]
        assert_exact(build(TINY | {"sel": [2, 2, 2], "keep_all_neighbours": False}, sparse))
    with pytest.warns(UserWarning, match="No table follows"):
        assert_exact(build(TINY | {"activation_function": "relu"}))
    atoms.arrays["spin"] = np.ones((len(atoms), 3))
    magnetic = [random_frame(0, spin=(7, 3), force_mag=(7, 3))]
    assert_exact(build(TINY, magnetic, atomistic.EnerSpinLoss()))


def test_threads_share_the_work_and_change_no_bit(monkeypatch):
    monkeypatch.setattr(potential, "CHUNK_COST", 2000)
    calculator, atoms, found = through_tables(build(MOMENTS)), triclinic().repeat(2), {}
    before, sum_moments = torch.get_num_threads(), potential.sum_moments

    def meet(*arguments):
        """A thread's first chunk waits until all other threads have one."""
        if threading.get_ident() not in seen:
            seen.add(threading.get_ident())
            barrier.wait(60)
        return sum_moments(*arguments)

    monkeypatch.setattr(potential, "sum_moments", meet)
    try:
        for threads in (1, 3):
            seen, barrier = set(), threading.Barrier(threads)
            torch.set_num_threads(threads)
            found[threads] = results(calculator, atoms)
            assert len(seen) == torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert_equal(found[3], found[1])


def test_results_follow_the_weights_and_nothing_else():
    model, atoms = build(TINY), triclinic()
    calculator = Calculator(model)
    calculator.get_forces(ase.Atoms("CC", [[0, 0, 0], [1.5, 0, 0]]))
    for change in (
        lambda: None,
        lambda: model.descriptor.nets[0][0][0].weight.data.mul_(2),
        lambda: model.fitting.bias.add_(1),
        lambda: model.wall.radii.fill_(2),
        model.double,
    ):
        change()
        calculator.get_forces(atoms)
        fresh = Calculator(model)
        fresh.get_forces(atoms)
        assert_equal(calculator.results, fresh.results)
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())


def test_a_calculator_can_be_pickled_and_used_without_gradients():
    calculator, atoms = Calculator(build(TINY)), triclinic()
    wanted, copied = results(calculator, atoms), pickle.loads(pickle.dumps(calculator))
    with torch.inference_mode():
        assert_equal(results(copied, atoms), wanted)


@pytest.mark.parametrize(
    ("method", "error"),
    [("__init__", RuntimeError("no locator available")), ("save_overload", OSError("No space left"))],
)
def test_loops_run_where_no_cache_can_be_written(method, error, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr(numba.core.caching.FunctionCache, method, fail)
    assert simd.compiled(lambda number: number + 1)(1) == 2
