"""Generates rattled and strained fcc alloys, labelled with ASE's effective-medium potential."""

from collections.abc import Collection

import numpy as np

from runner.base.errors import import_extra
from runner.contracts import derive_key
from runner.domains.atomistic.config.data import EmtOptions
from runner.domains.atomistic.data.frames import FrameSet, StoredFrame

LATTICE_CONSTANTS = {"Al": 4.05, "Ni": 3.52, "Cu": 3.61, "Pd": 3.89, "Ag": 4.09, "Pt": 3.92, "Au": 4.08}  # Å
FCC_SITES = np.array([[0, 0, 0], [0, 0.5, 0.5], [0.5, 0, 0.5], [0.5, 0.5, 0]])


class EmtSet(FrameSet):
    """One split's frames.

    Each depends only on the options, the split and its number, and is made on first use.
    """

    def __init__(self, options: EmtOptions, split: str, num_frames: int) -> None:
        self.options, self.split = options, split
        self.path = f"generated {split} data"
        self.names = list(options.elements)
        self.num_types = len(options.elements)
        self.sizes = np.full(num_frames, len(FCC_SITES) * options.cells**3)
        self.first_with = dict.fromkeys(("coord", "box", "energy", "force", "virial", "atom_ener"), 0)
        self._labelled: dict[int, StoredFrame] = {}

    def load(self, index: int, names: Collection[str]) -> StoredFrame:
        if index not in self._labelled:
            self._labelled[index] = self._generate(index)
        return self._labelled[index]

    def _generate(self, index: int) -> StoredFrame:
        options = self.options
        generator = np.random.default_rng(derive_key(options.seed, "emt", self.split, index))
        sites = (np.indices((options.cells,) * 3).reshape(3, -1, 1).transpose(1, 2, 0) + FCC_SITES).reshape(
            -1, 3
        )
        types = generator.choice(self.num_types, len(sites), p=generator.dirichlet(np.ones(self.num_types)))
        symbols = [options.elements[kind] for kind in types]
        strain = generator.uniform(-options.strain, options.strain, (3, 3))
        unit_cell = np.mean([LATTICE_CONSTANTS[s] for s in symbols]) * (np.eye(3) + (strain + strain.T) / 2)
        rattle = options.rattle * generator.uniform(0.2, 1)
        coord = sites @ unit_cell + generator.normal(0, rattle, sites.shape)
        box = unit_cell * options.cells

        atoms = import_extra("ase", "atomistic").Atoms(symbols, coord, cell=box, pbc=True)
        atoms.calc = import_extra("ase.calculators.emt", "atomistic").EMT()
        arrays = {
            "coord": coord,
            "box": box,
            "virial": -atoms.get_volume() * atoms.get_stress(voigt=False),
            "energy": np.array(atoms.get_potential_energy()),
            "force": atoms.get_forces(),
            "atom_ener": atoms.get_potential_energies(),
        }
        return StoredFrame(types, (True,) * 3, arrays)
