"""Measures the errors of weather ensembles on HadGEM2's daily fields, and of a driven region on ERA5."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from measure import measured, median_and_range, print_header, print_row

DAILY = [
    *("data.surf_vars=[tasmax,pr]", "+data.bounds={pr:[0,null]}", "data.lead_hours=24"),
    *("data.train_window=[2095-01-01,2095-10-30]", "data.val_window=[2095-11-01,2095-12-10]"),
    "data.val_rollout_steps=5",
]
MARCH = [
    "data.surf_vars=[t2m]",
    *("data.train_window=[2019-03-01,2019-03-24]", "data.val_window=[2019-03-25,2019-03-31]"),
]
# The cells inside a ring of two, so that the runs with and without a boundary are scored alike.
INNER = ["data.val_rollout_steps=4", "+data.regions={inner:[50.4,57.6,-9.6,1.6]}"]
ENSEMBLES = {
    "One member": [],
    "4 members": ["model.num_ensemble=4"],
    "4 members, `loss.mae_weight=1`": ["model.num_ensemble=4", "loss.mae_weight=1"],
    "4 fixed members": ["model.num_ensemble=4", "model.ensemble=fixed"],
}


def trained(run, path, keys, seed):
    """Trains `experiment=weather`, and returns its validation metrics."""
    command = ["experiment=weather", "data=grid", f"data.path={path}", *keys, f"seed={seed}"]
    measured([sys.executable, "-m", "runner", *command, "training.device=cpu", f"run_dir={run}"])
    return json.loads((run / "summary.json").read_text())["val"]


def evaluated(run, *keys):
    return json.loads(measured([sys.executable, "-m", "runner", "evaluate", run, *keys])[0])


def print_metrics(label, results, names):
    cells = (median_and_range([each[n] for each in results]) if n in results[0] else "" for n in names)
    print_row(label, *cells)


def ensembles(data, scratch, seeds):
    metrics = ("rmse", "crps", "spread_skill")
    names = [f"{metric}/tasmax{lead}" for lead in ("", "/120h") for metric in metrics]
    names += ["crps/pr", "spread_skill/pr", "small_scale_power/tasmax", "small_scale_power/tasmax/120h"]
    print_header("Forecast", *names)
    for number, (label, keys) in enumerate(ENSEMBLES.items()):
        runs = {seed: scratch / f"ensemble_{number}_{seed}" for seed in seeds}
        results = [trained(run, data / "weather/hadgem", DAILY + keys, seed) for seed, run in runs.items()]
        print_metrics(label, results, names)
        if label == "4 members":
            more = [evaluated(run, "model.num_ensemble=16") for run in runs.values()]
            print_metrics("The same model, 16 members", more, names)
    baseline = [f"persistence_{name.replace('crps', 'mae')}" for name in names]
    print_metrics("Persistence", results, baseline)


def boundary(data, scratch, seeds):
    path, names = data / "weather/era5_t2m_uk_2019-03.nc", ["inner/rmse/t2m", "inner/rmse/t2m/24h"]
    print_header("Forecast", *names)
    for label, cells in (("No boundary", 0), ("True boundary", 2)):
        keys = [*MARCH, *INNER, f"data.boundary_cells={cells}"]
        print_metrics(label, [trained(scratch / f"ring_{cells}_{s}", path, keys, s) for s in seeds], names)
    results = [trained(scratch / f"plain_{seed}", path, MARCH, seed) for seed in seeds]
    print_metrics("All cells and starts, 6 h", results, ["rmse/t2m", ""])


def main():
    cases = {"ensembles": ensembles, "boundary": boundary}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--data", type=Path, required=True, help="the folder of public data")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        cases[arguments.case](arguments.data.resolve(), Path(scratch), range(arguments.seeds))


if __name__ == "__main__":
    main()
