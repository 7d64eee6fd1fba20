"""Runs one contestant in a process of its own, and reads its figures."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent


def measured(command):
    """The process's last line of output, and its peak memory in MB."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        errors.seek(0)
        if status:
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{errors.read()[-2000:]}")
        return output.read().splitlines()[-1], usage.ru_maxrss / 1e3


def script(python, name, *arguments):
    line, megabytes = measured([python, HERE / name, *arguments])
    return json.loads(line) | {"memory": megabytes}


def runner(folder, steps, *overrides):
    """The real command, with loading, logging, guards and a cold statistics cache."""
    length = [f"training.steps={steps}", f"validation.every_steps={steps}", f"run_dir={folder}"]
    _, megabytes = measured([sys.executable, "-m", "runner", *overrides, *length])
    summary = json.loads((Path(folder) / "summary.json").read_text())
    *_, before, last = [{"step": 0, "samples": 0}, *training_rows(folder)]
    seconds = (last["samples"] - before["samples"]) / last["speed/samples_per_second"]
    return {
        "step": summary["seconds_per_step"],
        "late_step": seconds / (last["step"] - before["step"]),
        "first_step": summary["seconds_to_first_step"],
        "update": last.get("time/optimizer_ms", 0) / 1e3,
        "memory": megabytes,
        "rank_memory": last["memory/peak_mb"],
    }


def training_rows(folder):
    rows = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["split"] == "train"]


def water(folder):
    systems = ",".join(f"'{folder}/data_{number}'" for number in range(3))
    return ["experiment=water", f"data.train=[{systems}]", f"data.val='{folder}/data_3'"]


def median_and_range(values):
    return f"{median(values):.3g} ({min(values):.3g}–{max(values):.3g})"


def print_row(*cells):
    texts = [f"{float(f'{cell:.3g}'):g}" if isinstance(cell, float) else str(cell) for cell in cells]
    print(f"| {' | '.join(texts)} |", flush=True)


def print_header(*cells):
    print_row(*cells)
    print("|---" * len(cells) + "|")
