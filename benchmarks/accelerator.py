"""Step time, busy share and peak memory on a GPU: fp32 and bf16, eager and compiled, and a plain loop."""

import argparse
import itertools
import json
import sys
import tempfile
from pathlib import Path

from measure import print_header, print_row, runner, script, water


def busy_share(trace):
    """The time in kernels and copies, over the span of the traced steps."""
    events = [event for event in json.loads(trace.read_text())["traceEvents"] if "dur" in event]
    span = max(event["ts"] + event["dur"] for event in events) - min(event["ts"] for event in events)
    return sum(event["dur"] for event in events if event.get("cat") in ("kernel", "gpu_memcpy")) / span


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="added to every case")
    parser.add_argument("--water", type=Path, help="DeePMD-kit's water example, with data_0 to data_3")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    cases = {
        "darcy85": ["experiment=darcy85", "data.num_train=64", "data.num_val=8"],
        "weather, small": ["experiment=weather", "model=esfm_small"],
    } | ({"water": water(arguments.water.resolve())} if arguments.water else {})
    print_header("Case", "Precision", "Compiled", "Plain loop, s", "Runner, s", "Busy", "Peak MB")
    for name, precision, compiled in itertools.product(cases, ("fp32", "bf16"), (False, True)):
        keys = [*cases[name], f"training.precision={precision}", f"training.compile={compiled}"]
        keys += ["training.device=cuda", "training.processes=1", *arguments.overrides]
        with tempfile.TemporaryDirectory() as scratch:
            figures = runner(f"{scratch}/timed", arguments.steps, *keys)
            plain = script(sys.executable, "bare_loop.py", f"{scratch}/timed", arguments.steps)
            runner(f"{scratch}/traced", 20, *keys, "diagnostics.profile_steps=[10,20]")
            busy = busy_share(Path(scratch) / "traced" / "profile" / "rank_0000.json")
        print_row(name, precision, compiled, plain["step"], figures["step"], busy, figures["rank_memory"])


if __name__ == "__main__":
    main()
