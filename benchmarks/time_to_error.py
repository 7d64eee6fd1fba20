"""Compares the time in which we reach the error that a peer has after a minute, on real files and one thread.

The peer trains in a bare loop over tensors in memory, and its minute is the CPU time of its updates. We run
the real command. `Updates` is the time by the clock of all its steps, with their loading and logging, and
`Command` that of the whole process, with imports, statistics, validation, checkpoints and plots. Other work
on the machine therefore slows only our side; `Command, CPU` tells by how much.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from measure import measured, median_and_range, print_header, print_row, script, water
from peers import KEEP_FREED_MEMORY, install

MARCH = ["data.train_window=[2019-03-01,2019-03-24]", "data.val_window=[2019-03-25,2019-03-31]"]
TRANSOLVER = "experiment=darcy optimizer=hybrid_muon"
# By case: the peer, the metric, and our commands without their data.
CASES = {
    "burgers": ("neuraloperator's FNO", "rollout/rel_l2", ["experiment=burgers"]),
    "darcy": (
        "PhysicsNeMo's Transolver",
        "rel_l2",
        [
            f"{TRANSOLVER} training.steps=400",
            f"{TRANSOLVER} training.steps=750",
            "experiment=fields training.steps=400",
        ],
    ),
    "era5": ("Aurora", "rmse/t2m", ["experiment=weather"]),
    "water": (
        "DeePMD-kit's se_a",
        "rmse_f",
        ["experiment=water schedule.stop_lr=5e-4 training.steps=250", "experiment=atoms training.steps=150"],
    ),
}


def data_of(case, data, scratch):
    """Returns the files that both sides read, and the overrides that give them to our command."""
    if case == "water":
        return [data / "deepmd/water"], water(data / "deepmd/water")[1:]
    if case == "era5":
        import xarray

        with xarray.open_dataset(data / "weather/era5_t2m_uk_2019-03.nc") as month:
            # Aurora needs sides that are multiples of its patches.
            cropped = month.isel(latitude=slice(32), longitude=slice(48)).drop_encoding()
            cropped.to_netcdf(era5 := scratch / "era5.nc")
        return [era5], ["data=grid", f"data.path={era5}", "data.surf_vars=[t2m]", *MARCH]
    kind, stem = ("trajectories", "fields/burgers") if case == "burgers" else ("fields", "darcy/darcy")
    train, test = (f"{data}/{stem}_{split}_16.pt" for split in ("train", "test"))
    return [train, test], [f"data={kind}", f"data.train={train}", f"data.val={test}"]


def ours(metric, keys):
    """Returns the final error, the seconds of all updates, and the seconds and CPU seconds of the command."""
    with tempfile.TemporaryDirectory() as run:
        start, before = time.perf_counter(), os.times()
        measured([sys.executable, "-m", "runner", *keys, "training.device=cpu", f"run_dir={run}"])
        seconds, after = time.perf_counter() - start, os.times()
        summary = json.loads(Path(run, "summary.json").read_text())
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return summary["val"][metric], summary["seconds_per_step"] * summary["step"], seconds, cpu


def peer_error(case, python, files, seconds, seed):
    """Returns the error that the peer has after it has trained for `seconds`."""
    if case != "water":
        return script(python, "peer_error.py", case, *files, "--seconds", seconds, "--seed", seed)["errors"][
            0
        ]
    # DeePMD-kit's trainer needs its number of steps beforehand. It draws a new seed for each run.
    steps = round(seconds / script(python, "peer_step.py", "Adam", 12, *files, "cpu")["step"])
    return script(python, "peer_step.py", "scored", steps, *files, "cpu")["rmse_f"]


def compare(case, python, files, keys, seconds, num_seeds):
    """Runs the peer and our commands in turns for each seed, and prints a row for each of them."""
    peer, metric, commands = CASES[case]
    theirs, results = [], {command: [] for command in commands}
    for seed in range(num_seeds):
        theirs.append(peer_error(case, python, files, seconds, seed))
        print(f"Seed {seed}, {peer}: {theirs[-1]}", file=sys.stderr)
        for command, rows in results.items():
            rows.append(ours(metric, [*command.split(), *keys, f"seed={seed}"]))
            print(f"Seed {seed}, {command}: {rows[-1]}", file=sys.stderr)
    print_row(case, peer, median_and_range(theirs), seconds, "", "", "")
    for command, rows in results.items():
        columns = list(zip(*rows, strict=True))
        reached = "yes" if median(columns[0]) <= median(theirs) else "no"
        print_row(case, f"`{command}`", *map(median_and_range, columns), reached)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"some of {', '.join(CASES)}; all by default")
    parser.add_argument("--data", type=Path, required=True, help="the folder of public data")
    parser.add_argument("--environment", type=Path, default=Path(".venv-peers"), help="where the peers go")
    parser.add_argument("--seconds", type=float, default=60, help="how long each peer trains")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.only) - CASES.keys():
        parser.error(f"no case {min(unknown)}. There are {', '.join(CASES)}.")
    os.environ.update(KEEP_FREED_MEMORY, OMP_NUM_THREADS="1")
    python = install(arguments.environment.resolve(), deepmd="water" in (arguments.only or CASES))
    print_header("Case", "Trainer", "Error", "Updates (s)", "Command (s)", "Command, CPU (s)", "Reached")
    with tempfile.TemporaryDirectory() as scratch:
        for case in arguments.only or CASES:
            files, keys = data_of(case, arguments.data.resolve(), Path(scratch))
            compare(case, python, files, keys, arguments.seconds, arguments.seeds)


if __name__ == "__main__":
    main()
