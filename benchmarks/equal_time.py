"""The error that we and a peer reach on real files in the same time, on one thread.

The peer gets a bare loop over tensors in memory for as long as our updates took, with their loading.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from measure import measured, print_header, print_row, script
from peers import install

MARCH = ["data.train_window=[2019-03-01,2019-03-24]", "data.val_window=[2019-03-25,2019-03-31]"]


def cases(data, scratch):
    """By name: our score and overrides, and the files that both sides read."""
    import xarray

    burgers, darcy = (
        [f"{data}/{stem}_{split}_16.pt" for split in ("train", "test")]
        for stem in ("fields/burgers", "darcy/darcy")
    )
    with xarray.open_dataset(data / "weather/era5_t2m_uk_2019-03.nc") as month:
        # Aurora needs sides that are multiples of its patches.
        month.isel(latitude=slice(32), longitude=slice(48)).drop_encoding().to_netcdf(
            era5 := scratch / "era5.nc"
        )

    def split(files):
        return [f"data.train={files[0]}", f"data.val={files[1]}"]

    return {
        "burgers": ("rollout/rel_l2", ["experiment=burgers", "data=trajectories", *split(burgers)], burgers),
        "darcy": ("rel_l2", ["experiment=darcy", "data=fields", *split(darcy)], darcy),
        "era5": (
            "rmse/t2m",
            ["experiment=weather", "data=grid", f"data.path={era5}", "data.surf_vars=[t2m]", *MARCH],
            [era5],
        ),
    }


def ours(score, keys):
    """The error, the seconds of all updates, and those of the whole command."""
    with tempfile.TemporaryDirectory() as run:
        start = time.perf_counter()
        measured([sys.executable, "-m", "runner", *keys, "training.device=cpu", f"run_dir={run}"])
        summary = json.loads(Path(run, "summary.json").read_text())
    return summary["val"][score], summary["seconds_per_step"] * summary["step"], time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="burgers, darcy or era5; all by default")
    parser.add_argument("--data", type=Path, required=True, help="the folder of public data")
    parser.add_argument("--environment", type=Path, default=Path(".venv-peers"), help="where the peers go")
    parser.add_argument("--seeds", type=int, default=3)
    arguments, os.environ["OMP_NUM_THREADS"] = parser.parse_args(), "1"
    python = install(arguments.environment.resolve())
    print_header("Case", "Seed", "Runner", "Peer", "Updates (s)", "Our command (s)")
    with tempfile.TemporaryDirectory() as scratch:
        table = cases(arguments.data.resolve(), Path(scratch))
        for name in arguments.only or table:
            (score, keys, files), rows = table[name], []
            for seed in range(arguments.seeds):
                error, updates, whole = ours(score, [*keys, f"seed={seed}"])
                theirs = script(python, "peer_error.py", name, updates, seed, *files)["error"]
                rows.append((error, theirs, updates, whole))
                print_row(name, seed, *rows[-1])
            print_row(name, "median", *map(median, zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
