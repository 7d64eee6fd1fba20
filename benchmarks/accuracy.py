"""Errors on held-out frames, on one core: the presets over three seeds, and error against time on water."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

from measure import measured, print_header, print_row, script, water
from peers import install

SMALL_WATER = ["model.neuron=[8,16,32]", "model.axis_neuron=4", "model.fitting.neuron=[32,32]"]
CURVES = {
    "moments": (150, 600, 2400),
    "se_a": (250, 1000, 3600),
    **dict.fromkeys(("dpa3", "mace", "DeePMD-kit"), (150, 600)),
}
"""The steps of each run, which has its whole schedule."""


def cases(data):
    on_water = ["experiment=atoms", "data=atoms", *water(data / "deepmd/water")[1:]]

    def files(train, val):
        return ["experiment=atoms", f"data.train={data}/atoms/{train}", f"data.val={data}/atoms/{val}"]

    labels = "data.stored_as={energy:energy_xtb,force:forces_xtb}"
    return {
        "water": on_water,
        "mo": files("mo_train.xyz", "mo_test.xyz"),
        "solvent": [*files("solvent_xtb_train_200.xyz", "solvent_xtb_test.xyz"), labels],
        "nopbc": ["experiment=atoms", f"data.train={data}/deepmd/nopbc", "data.val_fraction=0.1"],
        "potential": ["experiment=potential"],
        "adam_100": ["experiment=potential", "optimizer=adam", "training.steps=100"],
        "lkf_100": ["experiment=potential", "optimizer=lkf", "training.steps=100"],
        "lkf_400": ["experiment=potential", "optimizer=lkf", "training.steps=400"],
        "lkf_water": [*on_water, "model=se_a", *SMALL_WATER, "optimizer=lkf", "training.steps=1450"],
        "lkf_darcy": ["experiment=darcy", "optimizer=lkf", "training.steps=300"],
    }


def trained(*overrides, folder=None):
    """The last metrics, the seconds of all steps, and the CPU seconds of the whole command."""
    with tempfile.TemporaryDirectory() as scratch:
        run, before = folder or Path(scratch), sum(os.times()[2:4])
        measured([sys.executable, "-m", "runner", *overrides, "training.device=cpu", f"run_dir={run}"])
        summary = json.loads((run / "summary.json").read_text())
    seconds = summary["seconds_per_step"] * summary["step"]
    return summary["val"] | {"seconds": seconds, "cpu_seconds": sum(os.times()[2:4]) - before}


def presets(table, names, keep):
    print_header("Case", "Figure", "Median", "Lowest", "Highest", "Baseline")
    for name in names:
        runs = [trained(*table[name], f"seed={n}", folder=keep and keep / f"{name}_{n}") for n in range(3)]
        for figure in (
            each for each in ("rmse_f", "rmse_e", "rmse_v", "rel_l2", "cpu_seconds") if each in runs[0]
        ):
            values = [run[figure] for run in runs]
            print_row(
                name, figure, median(values), min(values), max(values), runs[0].get(f"baseline/{figure}", "")
            )


def curves(on_water, folder, python, picture):
    from matplotlib.figure import Figure

    figure = Figure((9, 3.6), layout="constrained")
    panels = dict(zip(("rmse_f", "rmse_e"), figure.subplots(1, 2), strict=True))
    print_header("Model", "Steps", "Seconds", *panels)
    for model, lengths in CURVES.items():
        points = []
        for steps in lengths:
            if model == "DeePMD-kit":
                point = script(python, "peer_step.py", "scored", steps, folder, "cpu")
                points.append(point | {"seconds": point["step"] * steps})
            else:
                points.append(trained(*on_water, f"model={model}", f"training.steps={steps}"))
            print_row(model, steps, *(points[-1][key] for key in ("seconds", *panels)))
        for key, panel in panels.items():
            panel.loglog(
                [each["seconds"] for each in points], [each[key] for each in points], "o-", label=model
            )
    for panel, label in zip(
        panels.values(), ("Forces, RMSE in eV/Å", "Energy, RMSE in eV/atom"), strict=True
    ):
        panel.set(xlabel="Seconds of training on one core", ylabel=label)
    panels["rmse_f"].legend()
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="cases, or `curves`; all by default")
    parser.add_argument("--data", type=Path, required=True, help="the folder of public data")
    parser.add_argument("--environment", type=Path, default=Path(".venv-peers"), help="where the peers go")
    parser.add_argument("--picture", default="docs/error_against_time.png")
    parser.add_argument("--keep", type=Path, help="a new folder for the presets' runs, such as KEEP/mo_0")
    options, os.environ["OMP_NUM_THREADS"] = parser.parse_args(), "1"
    table = cases(data := options.data.resolve())
    chosen = options.only or [*table, "curves"]
    presets(table, [name for name in chosen if name != "curves"], options.keep)
    if "curves" in chosen:
        curves(table["water"], data / "deepmd/water", install(options.environment.resolve()), options.picture)
