"""Times the runner and its peers in turns, on the same model, batch, precision and threads."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from measure import print_header, print_row, runner, script, water

REQUIREMENTS = [
    ["torch==2.13.0"],
    [
        "numpy",
        "scipy",
        "h5py",
        "einops",
        "hydra-core",
        "xarray",
        "netCDF4",
        "cftime",
        "requests",
        "s3fs",
        "huggingface_hub",
        "pydantic",
        "e3nn",
    ],
    # Its wheel is tied to another torch, so it is built without its optional compiled operators.
    ["--no-binary", "deepmd-kit", "deepmd-kit==3.2.0"],
    # Their full requirements are gigabytes of GPU libraries that the timed models do not use.
    [
        "--no-deps",
        "microsoft-aurora==2.0.1",
        "nvidia-physicsnemo==2.3.0",
        "warp-lang",
        "jaxtyping",
        "wadler_lindig",
        "zipp",
    ],
    [
        "--no-deps",
        "importlib-metadata",
        "tensordict",
        "pyvers",
        "cloudpickle",
        "orjson",
        "termcolor",
        "tqdm",
        "treelib",
        "nvtx",
        "psutil",
    ],
]
DARCY85 = ["experiment=darcy85", "training.batch_size=4", "data.num_train=32", "data.num_val=4"]
# Aurora's network and variables: no climatology, no residual.
WEATHER = [
    *("experiment=weather", "data.num_latitudes=32", "data.num_longitudes=48"),
    *("data.surf_vars=[2t]", "data.atmos_vars=[t]", "data.atmos_levels=[850]"),
    *("data.num_train=128", "data.num_val=4", "training.batch_size=4"),
    *("model.anomalies=false", "model.residual=false", "model.time_encoding=hours"),
]


def install(folder):
    python = folder / "bin" / "python"
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        environment = os.environ | {"DP_ENABLE_PYTORCH": "0", "DP_ENABLE_TENSORFLOW": "0"}
        for packages in REQUIREMENTS:
            subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True, env=environment)
        (folder / "ready").touch()
    return python


def cases(folder):
    """By name: the figures to compare, the other side's case and steps, and our steps and overrides."""
    table = {
        "darcy": (["step"], "darcy", 300, 300, []),
        "darcy85": (["step", "memory"], "darcy85", 4, 4, DARCY85),
        "weather": (["step"], "weather", 100, 200, WEATHER),
        "engine": (["step"], "bare", 500, 500, []),
    }
    if folder:
        stock, timed = water(folder), [*water(folder), "diagnostics.timers=1", "logging.every_steps=20"]
        table |= {
            "water": (["step", "first_step", "memory"], "Adam", 20, 640, stock),
            "water_exact": (["step"], "Adam", 20, 100, [*stock, "model.tabulate=false"]),
            "hybrid_muon": (["update"], "HybridMuon", 4, 40, [*timed, "optimizer=hybrid_muon"]),
            "ada_muon": (["update"], "AdaMuon", 4, 40, [*timed, "optimizer=ada_muon"]),
        }
    return table


def seconds_of(*arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "runner", *arguments], capture_output=True)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="cases to run; all by default")
    parser.add_argument("--water", type=Path, help="DeePMD-kit's water example, with data_0 to data_3")
    parser.add_argument("--environment", type=Path, default=Path(".venv-peers"), help="where the peers go")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    python, folder = install(arguments.environment.resolve()), arguments.water and arguments.water.resolve()
    os.environ.setdefault("OMP_NUM_THREADS", str(os.cpu_count()))
    print_header("Case", "Figure (s, MB)", "Other", "Runner", "Other / runner")
    table = cases(folder)
    for name in arguments.only or table:
        figures, other, other_steps, steps, overrides = table[name]
        ours, theirs = [], []
        for _ in range(arguments.rounds):
            with tempfile.TemporaryDirectory() as run:
                ours.append(runner(run, steps, *overrides, "training.device=cpu"))
                if other == "bare":
                    theirs.append(script(sys.executable, "bare_loop.py", run, other_steps))
                else:
                    theirs.append(script(python, "peer_step.py", other, other_steps, folder))
        for figure in figures:
            peer, own = (median(result[figure] for result in side) for side in (theirs, ours))
            print_row(name, figure, peer, own, peer / own)
    for argument in () if arguments.only else ("--help", "training.zero_stage=7"):
        print_row(f"`{argument}`", "seconds", "", median(seconds_of(argument) for _ in range(5)), "")


if __name__ == "__main__":
    main()
