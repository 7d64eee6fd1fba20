"""Properties of bcc molybdenum from trained potentials: the lattice, its elasticity, and any holes."""

import argparse
from pathlib import Path

import numpy as np
from ase import Atoms, units
from ase.build import bulk
from measure import print_header, print_row
from scipy.optimize import minimize_scalar

from runner.domains.atomistic import Calculator

STRAIN = 0.005


def properties(calculator):
    """a0 in Å, C11, C12 and C44 in GPa, and two margins in eV that are negative if there is a hole."""

    def energy(lattice):
        return calculator.get_potential_energy(bulk("Mo", "bcc", a=lattice))

    def stiffness(row, column):
        stresses = []
        for sign in (1, -1):
            atoms, strain = bulk("Mo", "bcc", a=lattice), np.zeros((3, 3))
            strain[row, column] = sign * STRAIN
            atoms.set_cell(atoms.cell @ (np.eye(3) + strain), scale_atoms=True)
            stresses.append(calculator.get_stress(atoms))
        return (stresses[0] - stresses[1]) / (2 * STRAIN) / units.GPa

    lattice = minimize_scalar(energy, bounds=(3.0, 3.3), options={"xatol": 1e-4}).x
    volumes = np.geomspace(0.2, 2, 200)
    others = volumes[np.abs(volumes - 1) > 0.02]
    above_minimum = min(energy(lattice * volume ** (1 / 3)) for volume in others) - energy(lattice)
    # The shortest distance in the training data is 1.88 Å.
    dimer = [
        calculator.get_potential_energy(Atoms("Mo2", [[0, 0, 0], [distance, 0, 0]]))
        for distance in np.arange(1.88, 0.1, -0.01)
    ]
    return lattice, *stiffness(0, 0)[:2], stiffness(1, 2)[3], above_minimum, np.diff(dimer).min()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="run directories, trained on mo_train.xyz")
    print_header("Run", "a0, Å", "C11", "C12", "C44", "Lowest other volume, eV", "Dimer's least rise, eV")
    for run in parser.parse_args().runs:
        lattice, *others = properties(Calculator(run, exact=True))
        print_row(run.name, f"{lattice:.3f}", *map(float, others))
