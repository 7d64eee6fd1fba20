"""Times the whole command `compare`, with its picture, on a sweep of many runs.

One real run of the default experiment gives the files. Each job is a copy of them with other keys, and with a
log as long as that of 100,000 steps. The target is at most 5 seconds for 500 runs.
"""

import argparse
import itertools
import json
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml
from measure import print_header, print_row

STEPS, LOG_EVERY, VALIDATE_EVERY = 100_000, 100, 1000
RUNNER = [sys.executable, "-m", "runner"]


def write_job(folder, template, seed, start_lr, weight_decay):
    shutil.copytree(template, folder)
    config = yaml.load((template / "config.yaml").read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    config |= {"seed": seed, "run_dir": str(folder)}
    config["schedule"]["start_lr"], config["optimizer"]["weight_decay"] = start_lr, weight_decay
    config["training"]["steps"] = STEPS
    (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    rows = {
        row["split"]: row for row in map(json.loads, (template / "metrics.jsonl").read_text().splitlines())
    }
    noise, lines = random.Random(folder.name), []
    floor = (0.02 + weight_decay + 10 * abs(start_lr - 0.004)) * noise.uniform(0.95, 1.05)
    for step in range(LOG_EVERY, STEPS + 1, LOG_EVERY):
        error = (floor + 1000 / (step + 1000)) * noise.uniform(0.98, 1.02)
        lines.append(rows["train"] | {"step": step, "samples": 4 * step, "loss": error})
        if step % VALIDATE_EVERY == 0:
            lines.append(rows["val"] | {"step": step, "rel_l2": error})
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    summary = json.loads((template / "summary.json").read_text())
    summary |= {"step": STEPS, "objective": error, "val": summary["val"] | {"rel_l2": error}}
    (folder / "summary.json").write_text(json.dumps(summary))


def timed(*arguments):
    """The wall time and the CPU time of a command, in seconds."""
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run([*RUNNER, *map(str, arguments)], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter() - started, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        template, sweep = Path(scratch, "template"), Path(scratch, "sweep")
        timed(f"run_dir={template}", "training.steps=2", "data.num_train=8", "data.num_val=4")
        sweep.mkdir()
        (sweep / "sweep.json").write_text("{}")
        grid = (
            (s, 1e-3 * r, 1e-3 * d)
            for d in itertools.count()
            for r in range(1, 11)
            for s in range(options.seeds)
        )
        for number, keys in enumerate(itertools.islice(grid, options.runs)):
            write_job(sweep / str(number), template, *keys)
        print_header(f"compare on {options.runs} runs", "wall time, s", "CPU time, s")
        for keys in ([], ["x=seconds"], ["group=false"], ["format=json", "plot=false"]):
            print_row(" ".join(keys) or "table and picture", *timed("compare", sweep, *keys))


if __name__ == "__main__":
    main()
