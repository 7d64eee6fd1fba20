"""Times the runner and its peers in turns, on the same model, batch, precision and threads."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median
from unittest.mock import patch

from measure import HERE, print_header, print_row, runner, script, training_rows, water

REQUIREMENTS = [
    "torch==2.13.0",
    "numpy scipy h5py einops hydra-core xarray netCDF4 cftime requests s3fs huggingface_hub pydantic e3nn",
    # Their full requirements are gigabytes of GPU libraries that the timed models do not use.
    "--no-deps microsoft-aurora==2.0.1 nvidia-physicsnemo==2.3.0 warp-lang jaxtyping wadler_lindig zipp",
    "--no-deps importlib-metadata tensordict pyvers cloudpickle orjson termcolor tqdm treelib nvtx psutil",
    "--no-deps neuraloperator==2.0.0 tensorly tensorly-torch opt-einsum ruamel.yaml zencfg",
    "--no-deps nvalchemi-toolkit-ops",  # DeePMD-kit's DPA-4 takes its neighbour list from this.
]
# Its wheel is tied to another torch, so it is built without its optional compiled operators.
DEEPMD = ["--no-binary deepmd-kit deepmd-kit==3.2.0"]
DARCY85 = ["experiment=darcy85", "training.batch_size=4", "data.num_train=32", "data.num_val=4"]
# What the runner tells glibc by itself, here for both sides. It halves the peer's DPA-3 step.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
PAIRED = "training.callbacks=[{_target_:paired_loop.PairedLoop}]"
# Aurora's network: no climatology, no residual.
WEATHER = [
    *("experiment=weather", "data.num_latitudes=32", "data.num_longitudes=48"),
    *("data.surf_vars=[2t]", "data.num_train=128", "data.num_val=4", "training.batch_size=4"),
    *("model.anomalies=false", "model.residual=false", "model.time_encoding=hours"),
]
# Aurora cannot run without a variable in the air, and so without those tokens.
ONE_LEVEL = ["data.atmos_vars=[t]", "data.atmos_levels=[850]"]


def install(folder, deepmd=True):
    """Returns the Python of the peers' environment. DeePMD-kit is slow to build, and can be left out."""
    python = folder / "bin" / "python"
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    environment = os.environ | {"DP_ENABLE_PYTORCH": "0", "DP_ENABLE_TENSORFLOW": "0"}
    for marker, requirements in [("ready", REQUIREMENTS), *[("deepmd_ready", DEEPMD)] * deepmd]:
        if not (folder / marker).exists():
            for packages in requirements:
                subprocess.run(
                    [python, "-m", "pip", "install", "-q", *packages.split()], check=True, env=environment
                )
            (folder / marker).touch()
    return python


def cases(folder):
    """By name: the figures to compare, the other side's case and steps, and our steps and overrides."""
    table = {
        "darcy": (["step"], "darcy", 300, 300, []),
        "darcy85": (["step", "memory"], "darcy85", 4, 4, DARCY85),
        "darcy85_micro": (["step", "memory"], "darcy85", 4, 4, [*DARCY85, "training.micro_batch_size=1"]),
        "weather": (["step"], "weather", 60, 150, [*WEATHER, "data.atmos_vars=[]"]),
        "weather_levels": (["step"], "weather", 60, 100, [*WEATHER, *ONE_LEVEL]),
        "engine": (["step"], "bare", None, 400, [PAIRED]),
    }
    if folder:
        stock, timed = water(folder), [*water(folder), "diagnostics.timers=1", "logging.every_steps=20"]
        dpa3 = [*stock, "model=dpa3", "data.val=null"]
        table |= {
            "water": (["step", "first_step", "memory"], "Adam", 20, 320, stock),
            "water_exact": (["step"], "Adam", 20, 60, [*stock, "model.tabulate=false"]),
            "dpa3": (["step", "memory"], "dpa3", 4, 16, dpa3),
            "dpa3_recomputed": (
                ["step", "memory"],
                "dpa3",
                4,
                4,
                [*dpa3, "training.activation_checkpointing=true"],
            ),
            "hybrid_muon": (["update"], "HybridMuon", 4, 40, [*timed, "optimizer=hybrid_muon"]),
            "ada_muon": (["update"], "AdaMuon", 4, 40, [*timed, "optimizer=ada_muon"]),
        }
    return table


def one_round(chosen, python, folder):
    """By case, the other side's figures and ours. Neighbouring cases share a peer's run."""
    results, peers = {}, {}
    for name, (_, other, other_steps, steps, overrides) in chosen.items():
        print(f"Timing {name}", file=sys.stderr)
        allocator = KEEP_FREED_MEMORY if other == "dpa3" else {}
        with tempfile.TemporaryDirectory() as run, patch.dict(os.environ, allocator):
            ours = runner(run, steps, *overrides, "training.device=cpu", "logging.plots=false")
            if other == "bare":
                rows = training_rows(run)
                peers[other], ours = (
                    {"step": mean(row[side] for row in rows)} for side in ("bare", "engine")
                )
            elif other not in peers:
                peers[other] = script(python, "peer_step.py", other, other_steps, folder, "cpu")
        results[name] = peers[other], ours
    return results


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
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    os.environ.setdefault("OMP_NUM_THREADS", str(os.cpu_count()))
    table = cases(folder)
    if unknown := set(arguments.only) - table.keys():
        parser.error(f"no case {min(unknown)}. There are {', '.join(table)}; DeePMD-kit's need --water.")
    chosen = {name: table[name] for name in arguments.only or table}
    rounds = [one_round(chosen, python, folder) for _ in range(arguments.rounds)]
    print_header("Case", "Figure (s, MB)", "Other", "Runner", "Other / runner", "In each round")
    for name, (figures, *_) in chosen.items():
        for figure in figures:
            theirs, ours = ([results[name][side][figure] for results in rounds] for side in range(2))
            ratios = ", ".join(f"{peer / own:.3g}" for peer, own in zip(theirs, ours, strict=True))
            print_row(name, figure, median(theirs), median(ours), median(theirs) / median(ours), ratios)
    for argument in () if arguments.only else ("--help", "training.zero_stage=7"):
        print_row(f"`{argument}`", "seconds", "", median(seconds_of(argument) for _ in range(5)), "", "")


if __name__ == "__main__":
    main()
