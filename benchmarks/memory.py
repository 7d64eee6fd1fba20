"""Peak memory of a rank: at each ZeRO stage, with context parallel, and in each phase of a large run."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from measure import HERE, measured, print_header, print_row, runner

BRIEF = [
    "checkpoint.every_steps=null",
    "logging.plots=false",
    "logging.tensorboard=false",
    "training.processes=4",
]
WIDE = ["model.n_hidden=512", "model.n_layers=8", "data.resolution=4", "data.num_train=8", "data.num_val=4"]

LARGE = ["model.n_hidden=640", "model.n_layers=12", "data.resolution=4", "data.num_train=8", "data.num_val=4"]
LARGE += ["training.batch_size=8", "training.zero_stage=3", "training.steps=3", "checkpoint.every_steps=1"]


def layouts(scratch):
    print_header("Model", "Layout", "Peak MB a rank")
    for stage in range(4):
        figures = runner(f"{scratch}/{stage}", 2, *BRIEF, *WIDE, f"training.zero_stage={stage}")
        print_row("width 512, 8 blocks", f"stage {stage}", figures["rank_memory"])
    positions = np.random.default_rng(0).random((3, 200_000, 3), dtype=np.float32)
    np.savez(Path(scratch) / "mesh.npz", pos=positions, y=positions.sum(-1))
    mesh = ["data=fields", f"data.train={scratch}/mesh.npz", "training.batch_size=1"]
    for ranks in (1, 2):
        layout = [f"training.processes={ranks}", f"training.context_parallel={ranks}"]
        figures = runner(f"{scratch}/mesh{ranks}", 2, *BRIEF, *mesh, *layout)
        print_row("200,000 points", f"context parallel {ranks}", figures["rank_memory"])


def peaks(folder, ranks, *keys):
    """By phase, the highest of any rank, in MB."""
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        ranks,
        "--local-addr",
        "127.0.0.1",
    ]
    found, folder = {}, Path(folder)
    for stop in ("training.stop_at_step=2", "training.stop_at_step=null"):
        run = [*BRIEF[:3], *LARGE, *keys, stop, f"run_dir={folder}/run"]
        folder.mkdir(exist_ok=True)
        measured([*launch, HERE / "phases.py", folder, *run])
        for phase, peak in (each for path in folder.glob("*.json") for each in json.loads(path.read_text())):
            found[phase] = max(found.get(phase, 0), peak)
    return found, (folder / "run/model.safetensors").stat().st_size / 1e6


def phases(scratch, *keys):
    """The interpreter is a rank of the same run with a tiny model, at its smallest peak."""
    interpreter = min(peaks(f"{scratch}/tiny", 4, "model.n_hidden=8", "model.n_layers=1")[0].values())
    for ranks in (4, 8):
        found, weights = peaks(f"{scratch}/on{ranks}", ranks, *keys)
        if ranks == 4:
            print(
                f"Weights {weights:.0f} MB; above the interpreter's {interpreter:.0f} MB, in units of them:"
            )
            print_header("Ranks", *found)
        print_row(ranks, *((peak - interpreter) / weights for peak in found.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["layouts", "phases"])
    parser.add_argument("overrides", nargs="*", help="For the phases, such as training.ema_decay=0.9")
    options = parser.parse_args()
    # So that the resident size follows the live tensors, and not what the allocator keeps.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with tempfile.TemporaryDirectory() as scratch:
        if options.only != "phases":
            layouts(scratch)
        if options.only != "layouts":
            phases(scratch, *options.overrides)
