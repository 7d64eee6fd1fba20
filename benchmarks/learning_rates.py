"""Repeats the choice of the field presets' learning rates, for each gradient optimizer.

Each preset trains for its own length, at its learning rate and at half and twice that. No trial sees the
samples that the manual reports on: generated data has another `data.seed`, and files are scored on the last
tenth of the training file. Where two learning rates are about level, a preset has the lower one.
"""

import argparse
import logging
import tempfile
from pathlib import Path

from measure import print_header, print_row

import runner

# By preset: the overrides of its data, where DATA stands for the folder of public data.
PRESETS = {
    "darcy": ["data.seed=1"],
    "darcy_multitask": ["tasks.coarse.data.seed=2", "tasks.fine.data.seed=3"],
    "fields": ["data.train='DATA/darcy/darcy_train_16.pt'"],
    "burgers": ["data=trajectories", "data.train='DATA/fields/burgers_train_16.pt'"],
}
OPTIMIZERS = ["adam", "adamw", "hybrid_muon", "ada_muon"]


def final_error(keys):
    """Returns the objective at the end of a run, which is its relative L2 error."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            return runner.run(runner.compose(*keys, "logging.plots=false", f"run_dir={folder}"))["objective"]
        except runner.RunError as error:
            return f"failed: {str(error).splitlines()[0]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"some of {', '.join(PRESETS)}; all by default")
    parser.add_argument("--data", type=Path, required=True, help="the folder of public data")
    parser.add_argument("--optimizers", nargs="+", default=OPTIMIZERS)
    parser.add_argument("--factors", type=float, nargs="+", default=[0.5, 1, 2], help="of the preset's rate")
    arguments = parser.parse_args()
    if unknown := set(arguments.only) - PRESETS.keys():
        parser.error(f"no preset {min(unknown)}. There are {', '.join(PRESETS)}.")
    logging.disable(logging.INFO)
    print_header("Preset", "Optimizer", "Learning rate", *(f"× {factor:g}" for factor in arguments.factors))
    for preset in arguments.only or PRESETS:
        data = [key.replace("DATA", str(arguments.data.resolve())) for key in PRESETS[preset]]
        for optimizer in arguments.optimizers:
            keys = [f"experiment={preset}", f"optimizer={optimizer}", *data, "training.threads=1"]
            rate = runner.compose(*keys)["schedule"]["start_lr"]
            errors = [final_error([*keys, f"schedule.start_lr={rate * each}"]) for each in arguments.factors]
            print_row(preset, optimizer, rate, *errors)


if __name__ == "__main__":
    main()
