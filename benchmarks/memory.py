"""Peak memory of a rank at each ZeRO stage, and with context parallel, on models large enough to show it."""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
from measure import print_header, print_row, runner

BRIEF = [
    "checkpoint.every_steps=null",
    "logging.plots=false",
    "logging.tensorboard=false",
    "training.processes=4",
]
WIDE = ["model.n_hidden=512", "model.n_layers=8", "data.resolution=4", "data.num_train=8", "data.num_val=4"]

if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    # So that the resident size follows the live tensors, and not what the allocator keeps.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    print_header("Model", "Layout", "Peak MB a rank")
    with tempfile.TemporaryDirectory() as scratch:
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
