"""Time and memory at ten times the samples, mesh points, atoms and steps."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from measure import measured, print_header, print_row, runner


def mesh(folder, points):
    positions = np.random.default_rng(0).random((5, points, 3), dtype=np.float32)
    np.savez(folder / "mesh.npz", pos=positions, y=positions.sum(-1))
    return ["data=fields", f"data.train={folder}/mesh.npz", "training.batch_size=1"]


def crystal(folder, length):
    """Rattled cubic lattices of 8 x 8 x `length` atoms, with random labels."""
    generator, sites = np.random.default_rng(0), 2.5 * np.indices((8, 8, length)).reshape(3, -1).T
    (folder / "atoms" / "set.000").mkdir(parents=True)
    (folder / "atoms" / "type.raw").write_text("0 " * len(sites))
    (folder / "atoms" / "type_map.raw").write_text("Cu")
    arrays = {
        "coord": sites + generator.normal(0, 0.1, (4, *sites.shape)),
        "box": np.tile(2.5 * np.diag([8, 8, length]), (4, 1, 1)),
        "energy": generator.normal(size=4),
        "force": generator.normal(size=(4, *sites.shape)),
    }
    for name, values in arrays.items():
        np.save(folder / "atoms" / "set.000" / name, values.reshape(4, -1))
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

if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_header("What grows", "Size", "s a step", "s to the first step", "Peak MB", "s to resume")
    for name, (small, describe) in CASES.items():
        for size in (small, 10 * small):
            with tempfile.TemporaryDirectory() as scratch:
                steps, overrides = describe(Path(scratch), size)
                run = Path(scratch) / "run"
                figures = runner(run, steps, *overrides, "logging.plots=false")
                resume = seconds_to_resume(run) if name == "steps" else ""
                print_row(name, size, figures["step"], figures["first_step"], figures["memory"], resume)
