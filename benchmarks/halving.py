"""What successive halving saves and loses, against the full grid of 3 optimizers and 5 learning rates.

It also checks that each survivor has the weights of its run in the full grid. All runs use one thread.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch
from measure import measured, print_header, print_row
from safetensors.torch import load_file

from runner.store.stored_run import runs_in

COMMON = ["optimizer=adamw,ada_muon,hybrid_muon", "training.steps=405", "training.device=cpu"]
QUIET = ["logging.plots=false", "logging.tensorboard=false"]


def grids(data):
    files = [f"data.{key}={data}/darcy/darcy_{name}_16.pt" for key, name in (("train",) * 2, ("val", "test"))]
    darcy = ["experiment=darcy", "schedule.start_lr=3e-4,1e-3,3e-3,1e-2,3e-2"]
    return {
        "darcy": [*darcy, "data=fields", *files],
        "generated_darcy": darcy,
        "potential": ["experiment=potential", "schedule.start_lr=1e-3,3e-3,1e-2,3e-2,1e-1"],
    }


def place(job):
    return job.config["optimizer"]["_target_"], job.config["schedule"]["start_lr"]


def sweep(folder, *keys):
    """Runs what is left of a sweep, and returns its jobs by optimizer and learning rate."""
    measured([sys.executable, "-m", "runner", "-m", *keys, *COMMON, *QUIET, f"hydra.sweep.dir={folder}"])
    return sorted(runs_in(folder), key=place)


def have_same_bits(first, second):
    ours, theirs = load_file(first.model_file), load_file(second.model_file)
    same_weights = ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)
    return same_weights and first.summary["val"] == second.summary["val"]


def compare(full, halved):
    """The figures of one row."""
    errors = sorted(job.summary["objective"] for job in full)
    survivors = [(job, whole) for job, whole in zip(halved, full, strict=True) if job.is_finished]
    found = sorted(job.summary["objective"] for job, _ in survivors)
    steps = sum(job.summary["step"] for job in halved) / sum(job.summary["step"] for job in full)
    places = ", ".join(str(errors.index(whole.summary["objective"]) + 1) for _, whole in survivors)
    same = all(have_same_bits(*pair) for pair in survivors)
    return errors[0], found[0], f"{found[0] / errors[0] - 1:.1%}", f"{steps:.1%}", places, same


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="darcy, generated_darcy or potential; all by default")
    parser.add_argument("--data", type=Path, required=True, help="the folder of public data")
    parser.add_argument("--folder", type=Path, help="keeps the sweeps here, and reuses their finished jobs")
    arguments, os.environ["OMP_NUM_THREADS"] = parser.parse_args(), "1"
    print_header("Grid", "Best error", "With halving", "Excess", "Steps", "Survivors' places", "Same bits")
    with tempfile.TemporaryDirectory() as scratch:
        table = grids(arguments.data.resolve())
        for name in arguments.only or table:
            folder = (arguments.folder or Path(scratch)).resolve() / name
            full = sweep(folder / "full", *table[name])
            print_row(name, *compare(full, sweep(folder / "halved", *table[name], "sweep.halving=3")))


if __name__ == "__main__":
    main()
