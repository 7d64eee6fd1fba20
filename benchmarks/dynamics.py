"""Measures dynamics on 1,536 atoms of water and one core: speed, the tables' error, and energy conservation.

It compares DeePMD-kit's stock se_a model with the same weights in an earlier version of this project, and in
DeePMD-kit's own calculator and pair style after `dp compress`. Rates are atom-steps in a second of CPU time.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import ase
import ase.io
import numpy as np
from ase import units
from ase.md.verlet import VelocityVerlet
from measure import HERE, print_header, print_row, water

INPUT = """
units metal
{before}
read_data water.data
pair_style {style}
pair_coeff * * O H
velocity all create 300 1
timestep 0.0005
fix move all nve
run {warm_up}
run {steps}
"""
THREADS = ("OMP_NUM_THREADS", "DP_INTRA_OP_PARALLELISM_THREADS", "DP_INTER_OP_PARALLELISM_THREADS")
TRAINING = ["training.steps=300", "validation.max_samples=4", "logging.plots=false"]
QUICK_LEARNER = ["optimizer=hybrid_muon", "schedule=wsd", "schedule.start_lr=1e-2"]
"""The stock recipe's nets would hardly change in so few steps, and would be too easy to interpolate."""
OURS, THEIRS = "runner.domains.atomistic.Calculator", "deepmd.calculator.DP"
FAST_STEPS, SLOW_STEPS = 50, 5
WARM_UP = 4
"""Steps that are not timed. TorchScript optimises DeePMD-kit's model during its first calls."""


def output_of(folder, *command, **environment):
    variables = os.environ | dict.fromkeys(THREADS, "1") | {k: str(v) for k, v in environment.items()}
    done = subprocess.run(list(map(str, command)), cwd=folder, env=variables, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stdout[-2000:] + done.stderr[-2000:])
    return done.stdout


def prepare(folder, arguments):
    """Writes the atoms, the earlier code, and each model and export that the folder does not have yet."""
    system = arguments.water / "data_0"
    coord, box = (np.load(system / "set.000" / f"{name}.npy")[0].reshape(-1, 3) for name in ("coord", "box"))
    symbols = np.array(["O", "H"])[np.loadtxt(system / "type.raw", dtype=int)]
    atoms = ase.Atoms(symbols, coord, cell=box, pbc=True)
    ase.io.write(folder / "water.traj", atoms.repeat(2))
    ase.io.write(folder / "water.data", atoms.repeat(2), "lammps-data", specorder=["O", "H"], masses=True)
    output_of(HERE.parent, "git", "archive", "--prefix=before/", "-o", folder / "code.tar", arguments.before)
    output_of(folder, "tar", "xf", "code.tar")
    run = partial(output_of, folder, sys.executable, "-m", "runner")
    old, new = partial(run, PYTHONPATH=folder / "before"), partial(run, PYTHONPATH=HERE.parent)
    if not (folder / "se_a").exists():
        old(*water(arguments.water), *TRAINING, *QUICK_LEARNER, "run_dir=se_a")
    if not (folder / "moments").exists():
        new("experiment=atoms", *water(arguments.water)[1:], *TRAINING, "run_dir=moments")
    old("export", "se_a", "format=lammps", "output=before.pkl")
    for name in ("se_a", "moments"):
        new("export", name, "format=lammps", f"output={name}.pkl")
    if arguments.plugin and not (folder / "compressed.pth").exists():
        new("export", "se_a", "format=deepmd", "output=se_a.dp")
        output_of(folder, arguments.dp, "convert-backend", "se_a.dp", "se_a.pth", PYTHONPATH="")
        output_of(
            folder, arguments.dp, "--pt", "compress", "-i", "se_a.pth", "-o", "compressed.pth", PYTHONPATH=""
        )
    return atoms


def time_calculator(calculator, steps):
    """Runs in a process of its own, which may have the earlier code or DeePMD-kit on its path."""
    atoms = ase.io.read("water.traj")
    atoms.calc = calculator
    dynamics = VelocityVerlet(atoms, 0.5 * units.fs)
    dynamics.run(WARM_UP)
    start = time.process_time()
    dynamics.run(steps)
    print(len(atoms) * steps / (time.process_time() - start))


def in_calculator(folder, python, code, class_name, model, steps):
    module, _, name = class_name.rpartition(".")
    program = (
        f"import dynamics, {module} as module; dynamics.time_calculator(module.{name}({model!r}), {steps})"
    )
    return float(output_of(folder, python, "-c", program, PYTHONPATH=f"{code}{os.pathsep}{HERE}").split()[-1])


def in_lammps(folder, program, style, steps, before="", **environment):
    (folder / "in.lmp").write_text(INPUT.format(before=before, style=style, warm_up=WARM_UP, steps=steps))
    log = output_of(folder, program, "-in", "in.lmp", OMPI_MCA_btl="self", OMPI_MCA_pml="ob1", **environment)
    seconds, atoms = re.findall(r"Loop time of (\S+) .* steps with (\d+)", log)[-1]
    share = float(re.findall(r"(\S+)% CPU use", log)[-1]) / 100
    return int(atoms) * steps / (float(seconds) * share)


def contestants(folder, arguments):
    """Returns, for each row of the table, the functions that time it in the calculator and in LAMMPS."""

    def ours(code, run, export, steps):
        imports = os.pathsep.join([str(code), *(entry for entry in sys.path if "site-packages" in entry)])
        paths = {"PYTHONPATH": imports, "PATH": f"{arguments.lmp.parent}:{os.environ['PATH']}"}
        return [
            partial(in_calculator, folder, sys.executable, code, OURS, run, steps),
            partial(in_lammps, folder, arguments.lmp, f"mliap unified {export}.pkl 0", steps, **paths),
        ]

    rows = {
        f"Stock se_a at {arguments.before}": ours(folder / "before", "se_a", "before", SLOW_STEPS),
        "Stock se_a": ours(HERE.parent, "se_a", "se_a", FAST_STEPS),
        "moments": ours(HERE.parent, "moments", "moments", FAST_STEPS),
    }
    if arguments.plugin:
        theirs = arguments.plugin_lmp, "deepmd compressed.pth", SLOW_STEPS, f"plugin load {arguments.plugin}"
        libraries = {"LD_LIBRARY_PATH": arguments.plugin_libraries, "PYTHONPATH": ""}
        rows["Stock se_a, compressed, in DeePMD-kit"] = [
            partial(in_calculator, folder, arguments.dp_python, HERE, THEIRS, "compressed.pth", SLOW_STEPS),
            partial(in_lammps, folder, *theirs, **libraries),
        ]
    return rows


def energy_errors(atoms, calculator, steps):
    """Returns the spread and the drift of the total energy in NVE from 300 K, in µeV an atom."""
    atoms, energies = atoms.copy(), []
    spread = np.sqrt(atoms.get_masses() * units.kB * 300)[:, None]
    atoms.set_momenta(spread * np.random.default_rng(0).normal(size=(len(atoms), 3)))
    atoms.calc = calculator
    for _ in VelocityVerlet(atoms, 0.25 * units.fs).irun(steps):
        energies.append(1e6 * atoms.get_total_energy() / len(atoms))
    return float(np.std(energies)), float(np.polyfit(np.linspace(0, 1, len(energies)), energies, 1)[0])


def print_accuracy(folder, small, steps):
    from runner.domains.atomistic import Calculator

    large = ase.io.read(folder / "water.traj")
    large.rattle(0.02)
    nve = [f"NVE {what}, {how}" for how in ("tables", "exact") for what in ("spread", "drift")]
    print(f"\nForces in eV/Å. NVE is {steps} steps of 0.25 fs with {len(small)} atoms, in µeV an atom.\n")
    print_header("Model", "Largest force error", *nve)
    for name in ("se_a", "moments"):
        both = [Calculator(folder / name, exact=exact) for exact in (False, True)]
        error = float(np.abs(both[0].get_forces(large) - both[1].get_forces(large)).max())
        print_row(name, error, *(value for each in both for value in energy_errors(small, each, steps)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    path = lambda text: Path(text).absolute()  # noqa: E731
    parser.add_argument("--water", type=path, required=True, help="DeePMD-kit's water example")
    parser.add_argument("--lmp", type=path, required=True, help="a LAMMPS with mliap unified")
    parser.add_argument("--before", default="afef250", help="the commit to compare with")
    parser.add_argument("--plugin", type=path, help="libdeepmd_lmpplugin.so")
    parser.add_argument("--plugin-lmp", type=path, help="the LAMMPS that it was built for")
    parser.add_argument("--plugin-libraries", default="", help="its LD_LIBRARY_PATH")
    parser.add_argument("--dp", default="dp", help="DeePMD-kit's command, with its C++ operators")
    parser.add_argument("--dp-python", default="python", help="a Python with ASE and such a DeePMD-kit")
    parser.add_argument("--folder", type=path, help="keeps the trained models for the next time")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--nve-steps", type=int, default=1000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := arguments.folder or Path(scratch)).mkdir(parents=True, exist_ok=True)
        small = prepare(folder, arguments)
        rows = contestants(folder, arguments)
        # The contestants take turns, so that a busy spell of the machine hits them all.
        rounds = [
            {name: [timer() for timer in timers] for name, timers in rows.items()}
            for _ in range(arguments.rounds)
        ]
        print_header("Model", "Calculator", "LAMMPS")
        for name in rows:
            columns = zip(*(each[name] for each in rounds), strict=True)
            print_row(name, *(median(rates) for rates in columns))
        print_accuracy(folder, small, arguments.nve_steps)


if __name__ == "__main__":
    main()
