"""Time and memory as samples, meshes, frames, runs, files and sweeps grow."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import large_data
import numpy as np
from measure import measured, print_header, print_row, runner


def mesh(folder, points):
    positions = np.random.default_rng(0).random((5, points, 3), dtype=np.float32)
    np.savez(folder / "mesh.npz", pos=positions, y=positions.sum(-1))
    return ["data=fields", f"data.train={folder}/mesh.npz", "training.batch_size=1"]


def crystal(folder, length):
    """Rattled cubic lattices of 8 x 8 x `length` atoms, with random labels."""
    sites = 2.5 * np.indices((8, 8, length)).reshape(3, -1).T
    large_data.write_system(folder / "atoms", sites, [20, 20, 2.5 * length], np.random.default_rng(0))
    data = [f"data.{split}={folder}/atoms" for split in ("train", "val")]
    return ["experiment=potential", "data=atoms", *data, "training.batch_size=1"]


def seconds_to_resume(run):
    step = json.loads((run / "summary.json").read_text())["step"] + 2
    measured([sys.executable, "-m", "runner", "resume", run, f"resume.extend_to={step}"])
    return json.loads((run / "summary.json").read_text())["seconds_to_first_step"]


TINY = [
    "data.resolution=4",
    "logging.every_steps=1",
    "data.num_val=4",
    "model.n_layers=1",
    "model.n_hidden=8",
]
CASES = {
    "samples": (1000, lambda folder, size: (50, [f"data.num_train={size}"])),
    "mesh points": (5000, lambda folder, size: (10, mesh(folder, size))),
    "atoms": (512, lambda folder, size: (12, crystal(folder, size // 64))),
    "steps": (400, lambda folder, size: (size, TINY)),
}

LARGE = {
    "netcdf": (large_data.netcdf_files, 5, 2000),
    "systems": (large_data.systems, 2, 5000),
    "xyz": (large_data.xyz_frames, 10, 100_000),
    "table": (large_data.table_rows, 12_000, 1_000_000),
}


def starts(name):
    """A later start is the median of three."""
    write, *sizes = LARGE[name]
    for size in sizes:
        with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as run:
            figures = runner(run, 2, *write(Path(data), size), "logging.plots=false")
            later = statistics.median(seconds_to_resume(Path(run)) for _ in range(3))
            print_row(name, size, figures["first_step"], later, figures["memory"])


def sweep():
    """Until the first job begins, which is after every job's config is saved."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "runner", "-m", "seed=range(200)", f"hydra.sweep.dir={folder}"]
        started, process = time.time(), subprocess.Popen(command, stdout=subprocess.DEVNULL)
        while process.poll() is None and not Path(folder, "0", "run.log").exists():
            time.sleep(0.1)
        seconds = time.time() - started
        process.kill()
        process.wait()
        print_row("sweep", len(list(Path(folder).glob("*/config.yaml"))), seconds, "", "")


def tenfold():
    print_header("What grows", "Size", "s a step", "s to the first step", "Peak MB", "s to resume")
    for name, (small, describe) in CASES.items():
        for size in (small, 10 * small):
            with tempfile.TemporaryDirectory() as scratch:
                steps, overrides = describe(Path(scratch), size)
                run = Path(scratch) / "run"
                figures = runner(run, steps, *overrides, "logging.plots=false")
                resume = seconds_to_resume(run) if name == "steps" else ""
                print_row(name, size, figures["step"], figures["first_step"], figures["memory"], resume)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["tenfold", *LARGE, "sweep"])
    chosen = parser.parse_args().only or ["tenfold", *LARGE, "sweep"]
    if "tenfold" in chosen:
        tenfold()
    print_header("What grows", "Size", "s to the first step", "s at a later start", "Peak MB")
    for name in (name for name in chosen if name in LARGE):
        starts(name)
    if "sweep" in chosen:
        sweep()
