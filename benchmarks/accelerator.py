"""Runs the `gpu` tests, then times each domain on one device, beside a bare loop and its peer."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import peers
import torch
from measure import HERE, print_header, print_row, runner, script, water

from runner.parallel.devices import device_name, device_type

KIND = device_type("auto")
VARIANTS = {
    "fp32": [],
    "bf16": ["training.precision=bf16"],
    "bf16, graphs": [
        "training.precision=bf16",
        "training.compile=true",
        "training.compile_mode=reduce-overhead",
    ],
}
MISSING = "–"


def cases(folder):
    """By name: the overrides, and the peer's case with the same model and batch, if there is one."""
    table = {
        "darcy": ([], "darcy"),
        "darcy85": (peers.DARCY85, "darcy85"),
        "weather": ([*peers.WEATHER, *peers.ONE_LEVEL], "weather"),
        "weather_small": (["experiment=weather", "model=esfm_small", "data.num_val=4"], None),
        "potential": (["experiment=potential"], None),
    }
    if folder:
        # DeePMD-kit chooses its own device, and knows only CUDA.
        table["water"] = water(folder), "Adam" if KIND == "cuda" else None
        table["water_32"] = [*water(folder), "training.batch_size=32"], None
    return table


def busy_share(trace):
    """The time in kernels and copies, over the span of the traced steps."""
    events = [event for event in json.loads(trace.read_text())["traceEvents"] if "dur" in event]
    span = max(event["ts"] + event["dur"] for event in events) - min(event["ts"] for event in events)
    busy = sum(event["dur"] for event in events if event.get("cat") in ("kernel", "gpu_memcpy"))
    return busy / span if busy else MISSING


def time_case(keys, steps):
    """The bare loop's step, ours, the busy share and the peak memory. Compilation is not in our step."""
    keys = [*keys, f"training.device={KIND}", "training.processes=1", "logging.plots=false"]
    with tempfile.TemporaryDirectory() as scratch:
        timed, traced = Path(scratch) / "timed", Path(scratch) / "traced"
        ours = runner(timed, 2 * steps, *keys, f"logging.every_steps={steps}")
        bare = script(sys.executable, "bare_loop.py", timed, steps)
        last = min(steps, 10)
        runner(traced, 2 * last, *keys, f"diagnostics.profile_steps=[{last},{2 * last}]")
        busy = busy_share(traced / "profile" / "rank_0000.json")
    return bare["step"], ours["late_step"], busy, ours["rank_memory"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="cases to time; all by default")
    parser.add_argument("--water", type=Path, help="DeePMD-kit's water example, with data_0 to data_3")
    parser.add_argument("--environment", type=Path, default=Path(".venv-peers"), help="where the peers go")
    parser.add_argument("--steps", type=int, default=100, help="timed ones, after as many to warm up")
    parser.add_argument("--skip", nargs="*", choices=["tests", "peers", "graphs"], default=[])
    arguments = parser.parse_args()
    if KIND == "cpu":
        parser.error("torch finds no accelerator.")
    table = cases(folder := arguments.water and arguments.water.resolve())
    if unknown := set(arguments.only) - table.keys():
        parser.error(f"no case {min(unknown)}. There are {', '.join(table)}; water needs --water.")
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "gpu"]
    status = 0 if "tests" in arguments.skip else subprocess.run(tests, cwd=HERE.parent).returncode
    python = None if "peers" in arguments.skip else peers.install(arguments.environment.resolve())
    has_graphs = KIND == "cuda" and "graphs" not in arguments.skip
    verdict = "not run" if "tests" in arguments.skip else "FAILED" if status else "passed"
    print(f"\n{device_name(torch.device(KIND, 0))}, torch {torch.__version__}. The `gpu` tests: {verdict}.\n")
    print_header("Case", "Variant", "Peer, s", "Bare loop, s", "Runner, s", "Busy", "Peak MB")
    for name in arguments.only or table:
        keys, other = table[name]
        for variant, more in VARIANTS.items():
            if "graphs" in variant and not has_graphs:
                continue
            peer = MISSING
            if python and other and variant == "fp32":
                peer = script(python, "peer_step.py", other, arguments.steps + 1, folder, KIND)["step"]
            print_row(name, variant, peer, *time_case([*keys, *more], arguments.steps))
    return status


if __name__ == "__main__":
    sys.exit(main())
