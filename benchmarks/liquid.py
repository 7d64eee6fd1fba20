"""Runs the manual's liquid with trained potentials, and compares their energy changes with GFN2-xTB's.

It needs the tblite package. Each run is thermostatted at 300 K, and then left alone for as many steps.
"""

import argparse
from pathlib import Path

import ase.io
import numpy as np
from ase import units
from ase.md import Langevin, VelocityVerlet
from measure import print_header, print_row
from tblite.ase import TBLite

from runner.domains.atomistic import Calculator

STEPS, LABELS = 1000, 4
TIME_STEP, KELVIN = 0.5 * units.fs, 300


def observe(atoms):
    """The model's and xTB's potential energy in eV, the temperature, and the shortest H-H distance."""
    reference = TBLite(method="GFN2-xTB", verbosity=0).get_potential_energy(atoms.copy())
    distances = atoms[atoms.numbers == 1].get_all_distances(mic=True)
    return atoms.get_potential_energy(), reference, atoms.get_temperature(), distances[distances > 0].min()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="run directories, trained on the solvent clusters")
    parser.add_argument("--liquid", type=Path, required=True, help="solvent_liquid.xyz")
    options = parser.parse_args()
    print_header("Run", "Steps", "Model, eV", "xTB, eV", "Difference", "Kelvin", "Shortest H-H, Å")
    for run in options.runs:
        atoms, generator = ase.io.read(options.liquid), np.random.default_rng(0)
        atoms.calc = Calculator(run)
        bath = {"temperature_K": KELVIN, "friction": 1 / (50 * units.fs), "rng": generator, "fixcm": False}
        Langevin(atoms, TIME_STEP, **bath).run(STEPS)
        start, dynamics = observe(atoms), VelocityVerlet(atoms, TIME_STEP)
        for _ in range(LABELS):
            dynamics.run(STEPS // LABELS)
            ours, reference, *state = observe(atoms)
            changes = ours - start[0], reference - start[1]
            print_row(run.name, dynamics.nsteps, *changes, changes[0] - changes[1], *state)


if __name__ == "__main__":
    main()
