"""The export for `pair_style mliap unified`."""

import os
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import ase
import ase.io
import numpy as np
import pytest
import torch
from ase.neighborlist import neighbor_list
from ase.stress import voigt_6_to_full_3x3_stress

from runner.contracts import InputError
from runner.domains.atomistic import Atoms, Calculator, Potential
from runner.domains.atomistic.config.exports import LammpsOptions
from runner.domains.atomistic.export import for_lammps, pair_list
from runner.domains.atomistic.lammps import Committee, Unified, device_index, write_deviation
from runner.experiment.export import ExportOptions, export_committee
from runner.store.model_file import SavedModel
from tests.domains.atomistic import harness
from tests.domains.atomistic.harness import NAMES, random_frame, xyz
from tests.support.lammps import run_lammps
from tests.support.runs import cli

BAR = 1.6021765e6
"""In an eV/Å³, as LAMMPS has it."""


class Gossip(torch.nn.Module):
    """Gathers at the neighbour's end, and does not say how far it sees."""

    rcut = 3.0

    def __init__(self, layers=2, pools=False):
        super().__init__()
        self.start, self.layers, self.pools = torch.nn.Embedding(3, 1), layers, pools

    def forward(self, graph):
        state, weights = self.start(graph.types)[:, 0], (1 - graph.vectors.norm(dim=1) / self.rcut) ** 3
        for _ in range(self.layers):
            state = state.index_add(0, graph.neighbour, weights * state[graph.centre]).tanh()
        return state + state.mean() if self.pools else state


SMOOTH = {"keep_all_neighbours": True}
MODELS = {
    "se_a": harness.TINY | SMOOTH | {"short_range": {"zbl": True, "sw_rmin": 1.0, "sw_rmax": 1.5}},
    "moments": harness.TINY_MOMENTS,
    "dpa1_v2": harness.TINY_DPA1 | harness.V2 | SMOOTH | {"pair_exclude_types": [["C", "C"]]},
    "dpa3": harness.TINY_DPA3 | harness.POLYNOMIAL | {"nlayers": 2},
    "mace": harness.TINY_MACE,
    "springs": harness.SPRINGS,
    "own": {"_target_": f"{__name__}.Gossip"},
}
"""One model of each family."""


def built(name, folder):
    """With a vacuum energy for one type."""
    lone = "1\nenergy=-3 config_type=IsolatedAtom\nH 0 0 0\n"
    (folder / "a.xyz").write_text(xyz([random_frame(seed) for seed in range(3)]) + lone)
    return harness.build(Atoms(train=str(folder / "a.xyz")).train, model=MODELS[name])


def triclinic():
    generator, cell = np.random.default_rng(0), np.array([[9.0, 0, 0], [1.5, 6.5, 0], [-1.0, 0.8, 6.0]])
    sites = np.indices((4, 3, 3)).reshape(3, -1).T + generator.uniform(0.3, 0.7, (36, 3))
    return ase.Atoms(generator.choice(NAMES, 36), scaled_positions=sites / (4, 3, 3), cell=cell, pbc=True)


def pair_lists(atoms, type_map, reach, splits):
    """Yields each rank's `PairList`, and the atom that each of its nodes copies."""
    first, second, shifts, vectors = neighbor_list("ijSD", atoms, reach)
    types = np.array([type_map.index(symbol) for symbol in atoms.symbols])
    for owned in np.split(np.arange(len(atoms)), splits):
        mine = np.isin(first, owned)
        copies = np.vstack([np.c_[owned, np.zeros((len(owned), 3), int)], np.c_[second, shifts][mine]])
        nodes, places = np.unique(copies, axis=0, return_inverse=True)
        own, ends = np.split(places, [len(owned)])
        centres = own[np.searchsorted(owned, first[mine])]
        yield pair_list.PairList(types[nodes[:, 0]], own, centres, ends, vectors[mine]), nodes[:, 0]


def through_pair_lists(model, hops, atoms):
    """As two ranks would: energies, forces and the virial."""
    potential = pair_list.OnPairList(model, hops, {})
    energies, forces, virial = np.zeros(len(atoms)), np.zeros((len(atoms), 3)), 0
    for listed, atom in pair_lists(atoms, model.type_map, hops * model.rules.rcut, [max(len(atoms) // 3, 1)]):
        energies[atom[listed.owned]], gradients = potential(*listed)
        np.add.at(forces, atom[listed.centre], gradients)
        np.add.at(forces, atom[listed.neighbour], -gradients)
        virial = virial - gradients.T @ listed.vectors
    return {"atom_ener": energies[:, None], "force": forces, "virial": virial}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["se_a", "dpa3"])
def test_lists_of_pairs_on_a_device(name, tmp_path):
    model, atoms = built(name, tmp_path).model, triclinic()
    wanted = model.predict(list(atoms.symbols), atoms.positions, atoms.cell.array)["force"]
    found = through_pair_lists(model.to(torch.accelerator.current_accelerator()), 1 + (name == "dpa3"), atoms)
    np.testing.assert_allclose(found["force"], wanted, atol=1e-10)


def test_the_reach_of_an_own_network_is_measured():
    assert [for_lammps.count_hops(Potential(Gossip(layers), NAMES)) for layers in (1, 2, 5)] == [1, 2, 5]
    with pytest.raises(InputError, match="num_hops"):
        for_lammps.count_hops(Potential(Gossip(pools=True), NAMES))


def test_inputs_are_fixed_or_refused():
    frames = [random_frame(0, fparam=2)]
    with pytest.raises(InputError, match=r"takes 2 value\(s\) of fparam"):
        for_lammps.export(harness.build(frames).model, b"", Path("a"), LammpsOptions())
    with pytest.raises(InputError, match="aparam for each atom"):
        for_lammps.export(harness.build([random_frame(0, aparam=7)]).model, b"", Path("a"), LammpsOptions())
    model = harness.build(frames).model
    wanted = model.predict(["O"], [[0, 0, 0]], fparam=[1, 2])["energy"]
    none, lone = np.zeros(0, int), np.array([model.type_map.index("O")])
    found = pair_list.OnPairList(model, 1, {"fparam": [1, 2]})(
        lone, np.zeros(1, int), none, none, np.zeros((0, 3))
    )
    assert found[0] == pytest.approx(wanted, abs=1e-12)


def model_files(folder, dtype=torch.float32, **last):
    """Writes three models with other weights. `last` changes the options of the last one."""
    paths = [folder / f"{number}.safetensors" for number in range(3)]
    for number, path in enumerate(paths):
        options = harness.TINY | (last if number == 2 else {})
        made = harness.build([random_frame(seed) for seed in range(3)], model=options, dtype=dtype)
        made.model.descriptor.nets[0][0][0].weight.data *= 1 + number
        SavedModel(made.recipe, str(dtype).removeprefix("torch."), made.model.state_dict()).write(path)
    return paths


def exported(paths, **keys):
    """The unpickled committee."""
    options = ExportOptions.parse({"format": "lammps", "output": str(paths[0].with_suffix(".pkl"))})
    return pickle.loads(export_committee(paths, options, keys)[0].read_bytes())


@pytest.fixture
def same_threads(monkeypatch):
    """The export sets torch's threads, as it must inside LAMMPS."""
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))


class PlainData:
    """One step as ML-IAP presents it. `eatoms` can only be assigned."""

    eflag = 1

    def __init__(self, listed, wrap=np.asarray):
        self.nlistatoms, self.npairs = len(listed.owned), len(listed.centre)
        self.elems, self.iatoms, self.pair_i, self.pair_j = (wrap(x.astype(np.int32)) for x in listed[:4])
        self.rij, self.energies, self.wrap = wrap(listed.vectors), np.full(self.nlistatoms, np.nan), wrap

    eatoms = property(None, lambda self, values: np.copyto(self.energies, values))

    def update_pair_forces(self, gradients):
        assert isinstance(gradients, np.ndarray) == (self.wrap is np.asarray)
        self.gradients = np.asarray(gradients)
        assert self.gradients.flags.c_contiguous and self.gradients.dtype == np.float64


class KokkosData(PlainData):
    """With Kokkos, `eatoms` can only be filled."""

    eatoms = property(lambda self: self.wrap(self.energies))


class ForeignArray:
    """Like CuPy's arrays, it can be sliced and shared through DLPack, and is no NumPy array."""

    def __init__(self, array):
        self._array, self.__dlpack__, self.__dlpack_device__ = (
            array,
            array.__dlpack__,
            array.__dlpack_device__,
        )

    def __getitem__(self, index):
        return ForeignArray(self._array[index])


@pytest.mark.usefixtures("same_threads")
def test_lammps_with_and_without_kokkos_gets_the_same_numbers(tmp_path):
    paths, atoms = model_files(tmp_path), triclinic()
    potential = exported(paths).members[0]
    ((listed, atom),) = pair_lists(atoms, potential.element_types, 3.5, [])
    steps = [PlainData(listed), KokkosData(listed), KokkosData(listed, ForeignArray)]
    wanted = Calculator(paths[0]).get_property("energies", atoms)
    for data in steps:
        potential.compute_forces(data)
        np.testing.assert_allclose(data.energies, wanted[atom[listed.owned]], atol=1e-6)
        assert data.energy == pytest.approx(wanted.sum(), abs=1e-5)
        np.testing.assert_array_equal(data.gradients, steps[0].gradients)


@pytest.mark.usefixtures("same_threads")
def test_an_exact_export_and_one_from_before_the_tables_use_none(tmp_path):
    paths = model_files(tmp_path)
    model = Calculator(paths[0]).model
    ((listed, _),) = pair_lists(triclinic(), model.type_map, 3.5, [])
    wanted = pair_list.OnPairList(model, 1, {}, exact=True)(*listed)[1]
    old = Unified(paths[0].read_bytes(), model.type_map, 3.5, 1, {})
    exact, fast = (exported(paths, exact=flag).members[0] for flag in (True, False))
    assert [np.array_equal(each.evaluate(*listed)[1], wanted) for each in (old, exact, fast)] == [1, 1, 0]


def deviations_of(paths, atoms):
    """The columns of `model_devi.out` after the step."""
    virials = [Calculator(path).get_stress(atoms) * atoms.get_volume() / len(atoms) for path in paths]
    by_component = np.std([voigt_6_to_full_3x3_stress(each) for each in virials], axis=0)
    by_atom = Calculator(paths).get_property("force_deviation", atoms)
    of_virial = [by_component.max(), by_component.min(), np.linalg.norm(by_component) / 3]
    return [*of_virial, by_atom.max(), by_atom.min(), by_atom.mean()]


@pytest.mark.usefixtures("same_threads")
@pytest.mark.parametrize("dynamics", ["mean", "first"])
def test_a_committee_sums_its_deviation_over_ghosts_and_ranks(dynamics, tmp_path, monkeypatch):
    paths, atoms, shares = model_files(tmp_path, torch.float64), triclinic(), []
    committee = exported(paths, dynamics=dynamics, deviation_file=str(tmp_path / "out"))
    monkeypatch.setitem(sys.modules, "lammps", SimpleNamespace(lammps=lambda ptr: ptr))
    energy = 0
    # The second rank has no atoms. The last one gathers, when the others have sent their shares.
    for listed, atom in pair_lists(atoms, committee.element_types, 3.5, [12, 12]):
        committee.compute_forces(data := PlainData(listed))
        energy += data.energy
        ranks = SimpleNamespace(
            gather=lambda share: shares.append(share) or (shares if len(shares) == 3 else None),
            bcast=lambda problem: problem,
        )
        program = SimpleNamespace(
            numpy=SimpleNamespace(extract_atom=lambda name, nelem, ids=atom + 1: ids),
            extract_setting=lambda name: 3,
            extract_global=lambda name: 700,
            get_mpi_comm=lambda ranks=ranks: ranks,
        )
        write_deviation(program, 0)
    np.testing.assert_allclose(np.loadtxt(tmp_path / "out"), [700, *deviations_of(paths, atoms)], rtol=1e-6)
    driver = Calculator(paths if dynamics == "mean" else paths[0])
    assert energy == pytest.approx(driver.get_potential_energy(atoms), abs=1e-10)
    assert not Committee.pending
    with pytest.raises(InputError, match="needs a committee"):
        write_deviation(program, 0)


def test_what_cannot_be_a_committee_is_refused(tmp_path):
    paths = model_files(tmp_path, rcut=3.0)
    with pytest.raises(InputError, match=r"number 3 sees .* within 3 Å"):
        exported(paths)
    for name in ("deepmd", "safetensors"):
        with pytest.raises(InputError, match="no committee"):
            export_committee(paths, ExportOptions.parse({"format": name}), {})
    with pytest.raises(InputError, match="is for a committee"):
        for_lammps.export(
            Calculator(paths[0]).model, b"", Path("a"), LammpsOptions.parse({"dynamics": "first"})
        )


@pytest.mark.slow
def test_real_lammps_runs_a_committee_through_tables_on_two_ranks(tmp_path):
    if not os.environ.get("RUNNER_LAMMPS"):
        pytest.skip("needs conda-forge's LAMMPS (set RUNNER_LAMMPS)")
    paths, atoms = model_files(tmp_path), triclinic()
    *lines, _ = cli("export", *map(str, paths), "format=lammps", cwd=tmp_path).stdout.splitlines()
    calculator = Calculator(paths)
    ase.io.write(
        tmp_path / "atoms.data", atoms, "lammps-data", specorder=calculator.model.type_map, masses=True
    )
    start = [*lines[:2], "read_data atoms.data", "reset_timestep 1000", *lines[2:]]
    (tmp_path / "in.lmp").write_text("\n".join([*start, RUN]).replace("invoke 100", "invoke 20"))
    run_lammps(tmp_path, "-in", "in.lmp", ranks=2)
    forces, written = np.loadtxt(tmp_path / "atoms.dump", skiprows=9), np.loadtxt(tmp_path / "model_devi.out")
    np.testing.assert_allclose(forces[:, 1:4], calculator.get_forces(atoms), atol=1e-5)
    np.testing.assert_allclose(written[0, 1:], deviations_of(paths, atoms), rtol=1e-3)
    assert written[:, 0].tolist() == [1000, 1000, 1020]
    potential, total = np.ptp(np.loadtxt(tmp_path / "energies.txt"), axis=0)
    assert total < 2e-3 * potential


RUN = """
compute energy all pe/atom
compute virial all pressure NULL virial
compute atom_stress all stress/atom NULL virial
dump all all custom 1000 atoms.dump id fx fy fz c_energy c_atom_stress[*]
dump_modify all sort id format float %.17g
thermo_style custom step pe etotal c_virial[*]
run 0
print "$(pe:%.17g) $(c_virial[1]:%.17g) $(c_virial[2]:%.17g) $(c_virial[3]:%.17g) &
 $(c_virial[6]:%.17g) $(c_virial[5]:%.17g) $(c_virial[4]:%.17g)" file totals.txt
undump all
velocity all create 300 1
timestep 0.0001
fix move all nve
fix log all print 1 "$(pe:%.17g) $(etotal:%.17g)" file energies.txt screen no
run 30
"""


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", [name for name in MODELS if name != "springs"])
def test_real_lammps_equals_the_calculator_and_conserves_energy(name, ranks, tmp_path):
    if not os.environ.get("RUNNER_LAMMPS"):
        pytest.skip("needs conda-forge's LAMMPS (set RUNNER_LAMMPS)")
    made, atoms = built(name, tmp_path), triclinic()
    SavedModel(made.recipe, "float64", made.model.state_dict()).write(tmp_path / "model.safetensors")
    *lines, _ = cli(
        "export", "model.safetensors", "format=lammps", "trust=true", cwd=tmp_path
    ).stdout.splitlines()
    ase.io.write(tmp_path / "atoms.data", atoms, "lammps-data", specorder=made.model.type_map, masses=True)
    (tmp_path / "in.lmp").write_text("\n".join([*lines[:2], "read_data atoms.data", *lines[2:], RUN]))
    run_lammps(tmp_path, "-in", "in.lmp", ranks=ranks)
    atoms.calc = Calculator(made.model)
    energy, *pressure = np.loadtxt(tmp_path / "totals.txt")
    by_atom = np.loadtxt(tmp_path / "atoms.dump", skiprows=9)
    stresses = by_atom[:, [5, 6, 7, 10, 9, 8]] / BAR / atoms.get_volume()
    pairs = [(energy, atoms.get_potential_energy()), (-np.array(pressure) / BAR, atoms.get_stress())]
    pairs += [(by_atom[:, 1:4], atoms.get_forces()), (by_atom[:, 4], atoms.get_potential_energies())]
    pairs += [(stresses.sum(0), atoms.get_stress())]
    # LAMMPS does not symmetrise an atom's stress, and a message's share of it is a matter of choice.
    pairs += [(stresses[:, :3], atoms.get_stresses()[:, :3])] * (name in ("se_a", "dpa1_v2"))
    for found, wanted in pairs:
        np.testing.assert_allclose(found, wanted, atol=1e-9, rtol=0)
    potential, total = np.ptp(np.loadtxt(tmp_path / "energies.txt"), axis=0)
    assert total < 2e-3 * potential


@pytest.mark.parametrize(
    "variable",
    [
        *(f"{mpi}_COMM_WORLD_LOCAL_RANK" for mpi in ("OMPI", "MV2", "MVP")),
        *("MPI_LOCALRANKID", "PALS_LOCAL_RANKID", "FLUX_TASK_LOCAL_ID", "SLURM_LOCALID"),
    ],
)
def test_the_ranks_of_a_node_take_its_gpus_in_turn(monkeypatch, variable):
    monkeypatch.setenv("SLURM_LOCALID", "0")  # As `mpirun` inherits it from a batch script.
    monkeypatch.setenv(variable, "5")
    assert [device_index(num_visible) for num_visible in (8, 4, 1)] == [5, 1, 0]
