"""Kills runs at random moments until each has finished, and compares them with unbroken ones."""

import argparse
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from measure import print_header, print_row

DOMAINS = {
    "fields": ["data.resolution=6", "model.n_layers=2", "model.n_hidden=8", "model.dropout=0.1"],
    "atoms": [
        "experiment=potential",
        "model.neuron=[4,8]",
        "model.axis_neuron=2",
        "model.fitting.neuron=[8]",
    ],
    "weather": ["experiment=weather", "data.num_latitudes=8", "data.num_longitudes=8", "model.embed_dim=16"],
}
EVENTFUL = [
    *("data.num_train=11", "data.num_val=3", "training.batch_size=4", "training.threads=1"),
    *("checkpoint.every_steps=2", "validation.every_steps=3", "logging.every_steps=1", "best.keep=2"),
    *("training.ema_decay=0.9", "logging.plots=false", "logging.tensorboard=false", "training.device=cpu"),
]
MACHINE = ("speed/", "memory/", "time/", "system/")


def start(keys, run):
    command = [sys.executable, "-m", "runner", *keys, f"run_dir={run}"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def wait_until_open(process, run):
    """Imports take most of a start, and a kill before the run's folder is touched shows nothing."""
    log = run / "run.log"
    size = log.stat().st_size if log.exists() else 0
    while process.poll() is None and not (log.exists() and log.stat().st_size > size):
        time.sleep(0.005)


def finish(process):
    told = process.communicate()[1]
    if process.returncode:
        raise SystemExit(f"{' '.join(process.args)} failed:\n{told}")


def kill(process, generator):
    """All processes at once, as a power cut does, or any one."""
    members = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    for victim in members if generator.random() < 0.5 else [generator.choice(members)]:
        with suppress(ProcessLookupError):
            os.kill(victim.pid, signal.SIGKILL)
    process.communicate(timeout=120)


def results(run):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    models = [*run.glob("*.safetensors"), *run.glob("best*/*.safetensors")]
    return (
        [{name: value for name, value in row.items() if not name.startswith(MACHINE)} for row in rows],
        {path.relative_to(run): path.read_bytes() for path in models},
    )


def soak(keys, folder, num_kills, generator):
    """Returns the kills by the checkpoint before them, and whether every run ended as the unbroken one."""
    wait_until_open(process := start(keys, folder / "unbroken"), folder / "unbroken")
    opened = time.time()
    finish(process)
    span, kills, is_same = time.time() - opened, Counter(), True
    for run in (folder / str(number) for number in itertools.count()):
        while True:
            wait_until_open(process := start(keys, run), run)
            with suppress(subprocess.TimeoutExpired):
                process.wait(generator.uniform(0, 0.8 * span) if kills.total() < num_kills else None)
                break
            kill(process, generator)
            kills[max((path.name for path in run.glob("checkpoints/step_*")), default="")] += 1
        finish(process)
        is_same &= results(run) == results(folder / "unbroken")
        if kills.total() >= num_kills:
            return kills, is_same


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--steps", type=int, default=40)
    options, cases = parser.parse_args(), list(itertools.product(DOMAINS, range(4)))
    print_header("Domain", "Stage", "Kills", "Distinct checkpoints resumed", "Same bits")
    is_sound = True
    for number, (domain, stage) in enumerate(cases):
        layout = [f"training.zero_stage={stage}", f"training.processes={2 if stage else 1}"]
        keys = [*DOMAINS[domain], *EVENTFUL, *layout, f"training.steps={options.steps}"]
        with tempfile.TemporaryDirectory() as scratch:
            share = len(range(number, options.kills, len(cases)))
            kills, is_same = soak(keys, Path(scratch), share, random.Random(number))
        print_row(domain, stage, kills.total(), len(kills), is_same)
        is_sound &= is_same
    sys.exit(not is_sound)
