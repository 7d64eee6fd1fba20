"""Times a training step of today's code beside that of an earlier commit, with the same commands.

The two versions take turns on one thread. A step's time is that of the second half of the run.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from measure import HERE, print_header, print_row, training_rows, water

SMALL = ["data.num_train=64", "data.num_val=4"]


def cases(data, texts):
    """Returns the steps and the overrides of each case."""
    on_water = [*water(data / "deepmd/water"), "data.val=null"]
    return {
        "darcy": (200, SMALL),
        "hybrid_muon": (160, [*SMALL, "optimizer=hybrid_muon"]),
        "burgers": (400, ["experiment=burgers", *SMALL]),
        "potential": (240, ["experiment=potential", *SMALL]),
        "lkf": (80, ["experiment=potential", "optimizer=lkf", *SMALL]),
        "dpa3": (60, ["experiment=potential", "model=dpa3", *SMALL]),
        "water": (80, on_water),
        "weather": (100, ["experiment=weather", *SMALL]),
        "language": (6, ["experiment=language", "model.name=distilbert/distilgpt2", f"data.train={texts}",
                         "data.max_length=64", "training.batch_size=2"]),
        "custom": (4000, ["--config-dir", "conf", "experiment=spirals"]),
    }  # fmt: skip


def seconds_per_step(code, steps, overrides):
    """Trains with the package in the folder `code`, and returns the seconds of a step."""
    with tempfile.TemporaryDirectory() as run:
        keys = [f"training.steps={steps}", f"logging.every_steps={steps // 2}", f"run_dir={run}"]
        keys += [f"++{section}.every_steps={steps}" for section in ("validation", "checkpoint")]
        subprocess.run(
            [sys.executable, "-m", "runner", *overrides, *keys, "training.device=cpu", "logging.plots=false"],
            cwd=code / "docs/examples/own_model",
            env=os.environ | {"PYTHONPATH": str(code), "OMP_NUM_THREADS": "1"},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        first, last = training_rows(run)
    return (last["samples"] - first["samples"]) / last["speed/samples_per_second"] / (steps // 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="cases to run; all by default")
    parser.add_argument("--data", type=Path, required=True, help="the folder of public data")
    parser.add_argument("--before", default="afef250", help="the commit to compare with")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        before, texts, words = Path(name), Path(name, "texts.jsonl"), __doc__.split()
        archive = subprocess.check_output(["git", "archive", arguments.before], cwd=HERE.parent)
        subprocess.run(["tar", "x", "-C", before], input=archive, check=True)
        lines = [{"text": " ".join(random.Random(n).choices(words, k=40))} for n in range(32)]
        texts.write_text("".join(json.dumps(line) + "\n" for line in lines))
        table = cases(arguments.data.resolve(), texts)
        print_header("Case", "Before (s)", "Now (s)", "Now / before", "In each round")
        for case in arguments.only or table:
            rounds = [
                [seconds_per_step(code, *table[case]) for code in (before, HERE.parent)]
                for _ in range(arguments.rounds)
            ]
            ratios = [now / earlier for earlier, now in rounds]
            each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
            print_row(case, *map(median, zip(*rounds, strict=True)), median(ratios), each)


if __name__ == "__main__":
    main()
