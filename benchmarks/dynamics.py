"""Atom-steps a second in LAMMPS: our export of the water model, and the same weights in pair_style deepmd."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import ase
import ase.io
import numpy as np
from measure import HERE, print_header, print_row, runner, water

INPUT = """
units metal
{before}
read_data water.data
replicate {copies}
{pair}
velocity all create 300 1
timestep 0.0005
fix move all nve
run 1
run {steps}
"""
CASES = [("2 2 2", 10, 1), ("2 2 2", 10, 4), ("4 4 5", 2, 4)]
"""Copies of 192 atoms, the steps that are timed, and ranks. One rank cannot hold LAMMPS's largest lists."""


def rate(program, environment, folder, ranks, **parts):
    (folder / "in.lmp").write_text(INPUT.format(**parts))
    launcher = [program.with_name("mpiexec"), "--allow-run-as-root", "--oversubscribe", "-n", str(ranks)]
    local = {"OMPI_MCA_btl": "self,sm", "OMPI_MCA_pml": "ob1"}
    command = [*launcher * (ranks > 1), program, "-in", "in.lmp"]
    done = subprocess.run(command, cwd=folder, env=environment | local, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stdout[-2000:] + done.stderr[-2000:])
    seconds, steps, atoms = re.findall(r"Loop time of (\S+) .* for (\d+) steps with (\d+)", done.stdout)[-1]
    return int(atoms), int(atoms) * int(steps) / float(seconds)


def prepare(folder, arguments):
    system = arguments.water / "data_0"
    coord, box = (np.load(system / "set.000" / f"{name}.npy")[0].reshape(-1, 3) for name in ("coord", "box"))
    symbols = np.array(["O", "H"])[np.loadtxt(system / "type.raw", dtype=int)]
    atoms = ase.Atoms(symbols, coord, cell=box, pbc=True)
    ase.io.write(folder / "water.data", atoms, "lammps-data", specorder=["O", "H"], masses=True)
    runner(folder / "run", 20, *water(arguments.water), f"training.precision={arguments.precision}")
    for kind in ("lammps", "deepmd"):
        command = [sys.executable, "-m", "runner", "export", "run", f"format={kind}"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    if arguments.plugin:
        command = [arguments.dp, "convert-backend", "run/export/model.dp", "model.pth"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    path = lambda text: Path(text).absolute()  # noqa: E731
    parser.add_argument("--water", type=path, required=True, help="DeePMD-kit's water example")
    parser.add_argument("--lmp", type=path, required=True, help="a LAMMPS with mliap unified")
    parser.add_argument("--plugin", type=path, help="libdeepmd_lmpplugin.so")
    parser.add_argument("--plugin-lmp", type=path, help="the LAMMPS that it was built for")
    parser.add_argument("--plugin-libraries", default="", help="its LD_LIBRARY_PATH")
    parser.add_argument("--dp", default="dp", help="DeePMD-kit's command")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    threads = dict.fromkeys(
        ("OMP_NUM_THREADS", "DP_INTRA_OP_PARALLELISM_THREADS", "DP_INTER_OP_PARALLELISM_THREADS"), "1"
    )
    imports = os.pathsep.join([str(HERE.parent), *(entry for entry in sys.path if "site-packages" in entry)])
    ours = {"before": "", "pair": "pair_style mliap unified run/export/model.pkl 0\npair_coeff * * O H"}
    sides = {
        "Runner": (
            arguments.lmp,
            {"PYTHONPATH": imports, "PATH": f"{arguments.lmp.parent}:{os.environ['PATH']}"},
            ours,
        )
    }
    if arguments.plugin:
        theirs = {
            "before": f"plugin load {arguments.plugin}",
            "pair": "pair_style deepmd model.pth\npair_coeff * * O H",
        }
        sides["pair_style deepmd"] = (
            arguments.plugin_lmp,
            {"LD_LIBRARY_PATH": arguments.plugin_libraries},
            theirs,
        )
    with tempfile.TemporaryDirectory() as name:
        prepare(folder := Path(name), arguments)
        print_header("Atoms", "Ranks", *sides)
        for copies, steps, ranks in CASES:
            rounds = [
                [
                    rate(lmp, os.environ | threads | own, folder, ranks, copies=copies, steps=steps, **parts)
                    for lmp, own, parts in list(sides.values())[: None if ranks == 1 else 1]
                ]
                for _ in range(arguments.rounds)
            ]
            print_row(
                rounds[0][0][0],
                ranks,
                *(median(each[1] for each in side) for side in zip(*rounds, strict=True)),
            )


if __name__ == "__main__":
    main()
