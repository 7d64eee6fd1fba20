"""The classes that `pair_style mliap unified` unpickles. Exported files name them and their arguments.

Nothing here imports torch before the first step, which must prepare for that import.
"""

import ctypes
import importlib.util
import os
import sys
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import numpy as np

from runner.base.errors import InputError
from runner.domains.atomistic.export.deviation import DeviationLog

_LOCAL_RANKS = (
    "OMPI_COMM_WORLD_LOCAL_RANK",  # Open MPI
    "MV2_COMM_WORLD_LOCAL_RANK",  # MVAPICH2
    "MVP_COMM_WORLD_LOCAL_RANK",  # MVAPICH 3 and later
    "MPI_LOCALRANKID",  # MPICH and Intel MPI
    "PALS_LOCAL_RANKID",  # Cray PALS
    "FLUX_TASK_LOCAL_ID",  # Flux
    "SLURM_LOCALID",
)
"""The variables in which launchers give a process its rank on its node.

SLURM's comes last: under `mpirun` in a SLURM job, all ranks inherit the value 0 from their parent.
"""


class _Coupling:
    """What LAMMPS's ML-IAP package calls, with or without Kokkos. A subclass implements `evaluate`."""

    ndescriptors = nparams = 1
    element_types: list[str]
    rcutfac: float
    """Half the distance within which LAMMPS lists pairs, in Å."""
    _arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def evaluate(self, *arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the energies and the gradients for the arrays of a `PairList`."""
        raise NotImplementedError

    def compute_descriptors(self, data: Any) -> None:
        """Does nothing. LAMMPS calls this and `compute_gradients` for models that it differentiates."""

    compute_gradients = compute_descriptors

    def compute_forces(self, data: Any) -> None:
        """Writes the energies and the pair forces of one step into LAMMPS's `data`."""
        none = np.zeros(0, dtype=np.int64)
        # LAMMPS cannot make an empty array.
        atoms = (data.elems, data.iatoms[: data.nlistatoms]) if data.nlistatoms else (none, none)
        has_pairs = data.nlistatoms and data.npairs
        pairs = (data.pair_i, data.pair_j, data.rij) if has_pairs else (none, none, np.zeros((0, 3)))
        energies, gradients = self.evaluate(*map(_on_host, (*atoms, *pairs)))
        if data.eflag:
            data.energy = float(energies.sum())
            if data.nlistatoms:
                _set_atomic_energies(data, energies)
        if has_pairs:
            # A GPU may still read these after this call, so they are kept until the next step.
            self._gradients = _placed_like(pairs[2], gradients)
            data.update_pair_forces(self._gradients)


class Unified(_Coupling):
    """One potential. It builds the model on first use."""

    def __init__(
        self,
        model_file: bytes,
        type_map: list[str],
        rcut: float,
        hops: int,
        inputs: dict[str, list[float]],
        exact: bool = True,
    ) -> None:
        """Keeps the model.

        An energy depends on atoms up to `hops` cut-offs away, so LAMMPS must list those. Files from before
        the tables do not give `exact`, and keep their results.
        """
        self._arguments = model_file, type_map, rcut, hops, inputs, exact
        self.element_types, self.rcutfac = type_map, hops * rcut / 2

    @cached_property
    def _potential(self) -> Any:
        torch = _import_torch()
        import runner
        from runner.domains.atomistic.export.pair_list import OnPairList

        model_file, _, _, hops, inputs, exact = self._arguments
        torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", 1)))  # As LAMMPS itself does.
        with TemporaryDirectory() as folder:
            Path(folder, "model.safetensors").write_bytes(model_file)
            model = runner.load(Path(folder, "model.safetensors"), trust=True)
        if accelerator := torch.accelerator.current_accelerator(check_available=True):
            model.to(torch.device(accelerator.type, device_index(torch.accelerator.device_count())))
        return OnPairList(model, hops, inputs, exact)

    def evaluate(self, *arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._potential(*arrays) if len(arrays[1]) else (np.zeros(0), np.zeros((0, 3)))


class Committee(_Coupling):
    """Several potentials with the same types and reach. `write_deviation` records how far they disagree."""

    pending: ClassVar[list[tuple["Committee", list[np.ndarray], list[Any]]]] = []
    """The committee that LAMMPS called last, with its `PairList` and the results that it has so far."""

    def __init__(self, members: list[Unified], num_driving: int, deviation_file: str) -> None:
        """Keeps the members. The atoms move by the mean of the first `num_driving`."""
        self._arguments = members, num_driving, deviation_file
        self.members, self._num_driving, self.log = members, num_driving, DeviationLog(deviation_file)
        self.element_types, self.rcutfac = members[0].element_types, members[0].rcutfac

    def evaluate(self, *arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        results = [member.evaluate(*arrays) for member in self.members[: self._num_driving]]
        self.pending[:] = [(self, [each.copy() for each in arrays], results)]  # LAMMPS may free its own.
        energies, gradients = (sum(each[1:], each[0]) / len(each) for each in zip(*results, strict=True))
        return energies, gradients


def write_deviation(pointer: Any, virial_flag: int) -> None:
    """Writes a committee's deviation at this step. `fix python/invoke` calls this on each rank.

    ML-IAP does not tell a potential the step, the atoms' IDs or the communicator, but this `pointer` does.
    """
    if not Committee.pending:
        raise InputError("write_deviation needs a committee. Export several runs, or remove this fix.")
    committee, arrays, results = Committee.pending.pop()
    results += [member.evaluate(*arrays) for member in committee.members[len(results) :]]
    program = importlib.import_module("lammps").lammps(ptr=pointer)
    committee.log.write(program, arrays, [gradients for _, gradients in results])


def _on_host(array: Any) -> np.ndarray:
    """Returns an array of LAMMPS as NumPy's. With Kokkos on a GPU it is CuPy's."""
    return array if isinstance(array, np.ndarray) else _import_torch().from_dlpack(array).cpu().numpy()


def _placed_like(array: Any, values: np.ndarray) -> Any:
    """Returns `values` where LAMMPS's `array` lies: as they are, or as a tensor on that GPU."""
    if isinstance(array, np.ndarray):
        return values
    torch = _import_torch()
    return torch.from_numpy(values).to(torch.from_dlpack(array).device)


def _set_atomic_energies(data: Any, energies: np.ndarray) -> None:
    """Plain ML-IAP only lets `eatoms` be assigned, and Kokkos only lets it be filled."""
    try:
        data.eatoms = energies
    except AttributeError:
        torch = _import_torch()
        torch.from_dlpack(data.eatoms).copy_(torch.from_numpy(energies))


def device_index(num_visible: int) -> int:
    """Returns which of the GPUs that it sees this MPI rank uses. The ranks of a node take them in turn.

    A rank that the scheduler has bound to one GPU sees only that GPU, with the index 0.
    """
    return int(next(filter(None, map(os.environ.get, _LOCAL_RANKS)), 0)) % num_visible


def _import_torch() -> Any:
    """Imports torch. Its library is loaded first, or LAMMPS's OpenBLAS would answer its calls, and crash."""
    spec = None if "torch" in sys.modules else importlib.util.find_spec("torch")
    if spec and spec.origin and hasattr(os, "RTLD_DEEPBIND"):
        for library in Path(spec.origin).parent.glob("lib/libtorch_cpu.so"):
            ctypes.CDLL(str(library), os.RTLD_NOW | os.RTLD_DEEPBIND)
    return importlib.import_module("torch")
