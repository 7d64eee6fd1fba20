"""Errors on held-out frames, on one core: the presets for potentials, over three seeds."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

from measure import measured, print_header, print_row, water

SMALL_WATER = ["model.neuron=[8,16,32]", "model.axis_neuron=4", "model.fitting.neuron=[32,32]"]


def cases(data):
    on_water = ["experiment=atoms", "data=atoms", *water(data / "deepmd/water")[1:]]

    def files(train, val):
        return ["experiment=atoms", f"data.train={data}/atoms/{train}", f"data.val={data}/atoms/{val}"]

    labels = "data.stored_as={energy:energy_xtb,force:forces_xtb}"
    return {
        "water": on_water,
        "mo": files("mo_train.xyz", "mo_test.xyz"),
        "solvent": [*files("solvent_xtb_train_200.xyz", "solvent_xtb_test.xyz"), labels],
        "nopbc": ["experiment=atoms", f"data.train={data}/deepmd/nopbc", "data.val_fraction=0.1"],
        "potential": ["experiment=potential"],
        "adam_100": ["experiment=potential", "optimizer=adam", "training.steps=100"],
        "lkf_100": ["experiment=potential", "optimizer=lkf", "training.steps=100"],
        "lkf_400": ["experiment=potential", "optimizer=lkf", "training.steps=400"],
        "lkf_water": [*on_water, "model=se_a", *SMALL_WATER, "optimizer=lkf", "training.steps=1450"],
        "lkf_darcy": ["experiment=darcy", "optimizer=lkf", "training.steps=300"],
    }


def trained(*overrides, folder=None):
    """The last metrics, the seconds of all steps, and the CPU seconds of the whole command."""
    with tempfile.TemporaryDirectory() as scratch:
        run, before = folder or Path(scratch), sum(os.times()[2:4])
        measured([sys.executable, "-m", "runner", *overrides, "training.device=cpu", f"run_dir={run}"])
        summary = json.loads((run / "summary.json").read_text())
    seconds = summary["seconds_per_step"] * summary["step"]
    return summary["val"] | {"seconds": seconds, "cpu_seconds": sum(os.times()[2:4]) - before}


def presets(table, names, keep):
    print_header("Case", "Figure", "Median", "Lowest", "Highest", "Baseline")
    for name in names:
        runs = [trained(*table[name], f"seed={n}", folder=keep and keep / f"{name}_{n}") for n in range(3)]
        for figure in (
            each for each in ("rmse_f", "rmse_e", "rmse_v", "rel_l2", "cpu_seconds") if each in runs[0]
        ):
            values = [run[figure] for run in runs]
            print_row(
                name, figure, median(values), min(values), max(values), runs[0].get(f"baseline/{figure}", "")
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="cases to run; all by default")
    parser.add_argument("--data", type=Path, required=True, help="the folder of public data")
    parser.add_argument("--keep", type=Path, help="a new folder for the presets' runs, such as KEEP/mo_0")
    options, os.environ["OMP_NUM_THREADS"] = parser.parse_args(), "1"
    table = cases(options.data.resolve())
    presets(table, options.only or table, options.keep)
