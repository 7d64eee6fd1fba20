"""Times a training step of today's code beside that of an earlier commit, with the same commands.

The two versions take turns on one core, step by step. A step's time is the mean of the run's second half.
"""

import argparse
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean, median

from measure import HERE, print_header, print_row, water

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


def start(code, folder, link, steps, overrides):
    """Starts a run of the package in the folder `code`, whose steps take turns through the socket `link`."""
    keys = [f"training.steps={steps}", f"run_dir={folder}", "training.device=cpu", "logging.plots=false"]
    keys += [f"++{section}.every_steps={steps}" for section in ("logging", "validation", "checkpoint")]
    keys += [f"training.callbacks=[{{_target_:turns.Turns,link:{link.fileno()},file:'{folder}.txt'}}]"]
    with link:
        return subprocess.Popen(
            [sys.executable, "-m", "runner", *overrides, *keys],
            cwd=code / "docs/examples/own_model",
            env=os.environ | {"PYTHONPATH": f"{code}{os.pathsep}{HERE}", "OMP_NUM_THREADS": "1"},
            stdout=subprocess.DEVNULL,
            pass_fds=[link.fileno()],
        )


def seconds_per_step(codes, steps, overrides):
    """Trains with the packages in the two folders `codes`, and returns the mean seconds of a step of each."""
    with tempfile.TemporaryDirectory() as name:
        folders, links = [Path(name, "before"), Path(name, "now")], socket.socketpair()
        links[0].send(b".")  # The first turn.
        runs = [start(*each, steps, overrides) for each in zip(codes, folders, links, strict=True)]
        if [run.wait() for run in runs] != [0, 0]:
            raise SystemExit("A run has failed.")
        lines = [Path(f"{folder}.txt").read_text().split() for folder in folders]
    return [mean(map(float, each[steps // 2 :])) for each in lines]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="cases to run; all by default")
    parser.add_argument("--data", type=Path, required=True, help="the folder of public data")
    parser.add_argument("--before", default="afef250", help="the commit to compare with")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with tempfile.TemporaryDirectory() as name:
        before, texts, words = Path(name), Path(name, "texts.jsonl"), __doc__.split()
        archive = subprocess.check_output(["git", "archive", arguments.before], cwd=HERE.parent)
        subprocess.run(["tar", "x", "-C", before], input=archive, check=True)
        lines = [{"text": " ".join(random.Random(n).choices(words, k=40))} for n in range(32)]
        texts.write_text("".join(json.dumps(line) + "\n" for line in lines))
        table = cases(arguments.data.resolve(), texts)
        print_header("Case", "Before (s)", "Now (s)", "Now / before", "In each round")
        for case in arguments.only or table:
            rounds = [seconds_per_step((before, HERE.parent), *table[case]) for _ in range(arguments.rounds)]
            ratios = [now / earlier for earlier, now in rounds]
            each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
            print_row(case, *map(median, zip(*rounds, strict=True)), median(ratios), each)


if __name__ == "__main__":
    main()
