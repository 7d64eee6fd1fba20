"""Writes how far a committee's members disagree during a LAMMPS run, in the columns of `model_devi.out`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runner.base.errors import InputError

COLUMNS = ("step", "max_devi_v", "min_devi_v", "avg_devi_v", "max_devi_f", "min_devi_f", "avg_devi_f")


class RankShare(NamedTuple):
    """What the pairs of one MPI rank contribute, for each member of the committee."""

    owned: np.ndarray
    """The IDs of the atoms that the rank owns."""
    ids: np.ndarray
    """(atoms,): the IDs of its owned and ghost atoms. A ghost has the ID of the atom that it copies."""
    forces: np.ndarray
    """(members, 3, atoms) in eV/Å."""
    virials: np.ndarray
    """(members, 3, 3) in eV."""


class DeviationLog:
    """The file of one committee. The first rank writes it, for all atoms."""

    def __init__(self, path: str) -> None:
        self._path, self._has_header = Path(path), False

    def write(self, program: Any, arrays: Sequence[np.ndarray], gradients: Sequence[np.ndarray]) -> None:
        """Adds a line, given the `lammps` object, this rank's `PairList`, and each member's gradients."""
        types, owned, centre, neighbour, vectors = arrays
        count = len(types)
        ids = program.numpy.extract_atom("id", nelem=count)[:count] if count else types
        forces = [
            [np.bincount(centre, each, count) - np.bincount(neighbour, each, count) for each in member.T]
            for member in gradients
        ]
        virials = [-np.einsum("pa,pb->ab", member, vectors) for member in gradients]
        share = RankShare(ids[owned], np.array(ids), np.array(forces), np.array(virials))
        ranks = _communicator(program)
        shares = ranks.gather(share) if ranks else [share]
        problem = shares and self._append(program, shares)
        # An error on one rank alone would leave the others waiting.
        if problem := ranks.bcast(problem) if ranks else problem:
            raise InputError(problem)

    def _append(self, program: Any, shares: Sequence[RankShare]) -> str | None:
        """Writes the line, or returns why it cannot."""
        if not all(share.owned.all() for share in shares):
            return "The committee's deviation needs atom IDs. Remove `atom_modify id no`."
        path = self._path
        if program.extract_setting("universe_size") > len(shares):  # Each partition is a run of its own.
            path = path.with_name(f"{path.name}.{program.extract_setting('universe_rank')}")
        lines = [] if self._has_header else ["#" + "".join(f"{name:>15}" for name in COLUMNS)[1:]]
        values = "".join(f"{value:15.6e}" for value in deviations(shares))
        lines.append(f"{program.extract_global('ntimestep'):15d}{values}")
        try:
            with path.open("a" if self._has_header else "w", encoding="utf-8") as file:
                print(*lines, sep="\n", file=file)
        except OSError as error:
            return f"{path}: cannot write the committee's deviation ({error.strerror})."
        self._has_header = True
        return None


def deviations(shares: Sequence[RankShare]) -> list[float]:
    """Returns the values of `COLUMNS` after the step, in eV/atom and eV/Å.

    For the virial they are the largest, the smallest and the root mean square of its nine components'
    deviations. For the forces they are the largest, the smallest and the mean of the atoms' deviations.
    """
    owned, ids, forces = (np.concatenate(parts, -1) for parts in list(zip(*shares, strict=True))[:3])
    if not len(owned):
        return [0.0] * (len(COLUMNS) - 1)
    # Summing by ID brings the forces on ghosts to their owners.
    known, atom = np.unique(ids, return_inverse=True)
    totals = np.array([[np.bincount(atom, each) for each in member] for member in forces])
    by_atom = np.sqrt(totals.var(0).sum(0))[np.searchsorted(known, owned)]
    by_component = np.sum([share.virials for share in shares], axis=0).std(0) / len(owned)
    of_virial = by_component.max(), by_component.min(), np.sqrt(np.square(by_component).mean())
    return [*of_virial, by_atom.max(), by_atom.min(), by_atom.mean()]


def _communicator(program: Any) -> Any:
    """Returns LAMMPS's communicator, or None if it has one rank."""
    if program.extract_setting("world_size") == 1:
        return None
    if (ranks := program.get_mpi_comm()) is None:
        raise InputError("On several ranks, the committee's deviation needs mpi4py in LAMMPS's Python.")
    return ranks
