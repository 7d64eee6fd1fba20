"""Runs each page's commands and Python examples in turn, as typed, on stand-ins of the files they name.

A training command only gets keys added that make it short. Setting up and testing are left to `.ci/run`,
and job scripts to `tests/cluster`. LAMMPS is run only with RUNNER_LAMMPS.
"""

import json
import os
import re
import runpy
import shlex
import shutil
import string
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import ase.io
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

from runner.cli.commands import COMMANDS
from tests.domains.atomistic.harness import random_frame, write_system, xyz
from tests.domains.atomistic.test_lammps import triclinic
from tests.domains.atomistic.test_published import their_mace
from tests.domains.language.harness import skip_without_the_hub
from tests.domains.pde.test_layouts import write_meshes
from tests.domains.pde.vtk_files import mesh, write_steps
from tests.support.folders import ROOT
from tests.support.lammps import run_lammps
from tests.support.processes import TIMEOUT_SECONDS
from tests.support.runs import cli, environment

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(bash|python)\n(.*?)^```", re.DOTALL | re.MULTILINE)
LEFT_TO_CI = ("python3 -m venv", "pytest", ".ci/run", "sbatch")
ONE_NODE = {"NODES": "1", "GPUS": "2", "ENDPOINT": "127.0.0.1:0"}
BRIEF = ["++training.steps=2", "++training.device=cpu", "++logging.plots=false"]
NEEDS_THE_HUB = {
    "language.md": [
        "distilbert/distilgpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "HuggingFaceTB/SmolVLM-256M-Instruct",
    ],
}
FEW_SAMPLES = ["++data.num_train=8", "++data.num_val=4"]
SMALLER = {
    "darcy85": [*FEW_SAMPLES, "data.resolution=6"],
    "darcy_multitask": [f"++tasks.{task}.{key[2:]}" for task in ("coarse", "fine") for key in FEW_SAMPLES],
    "potential_multitask": [
        f"++tasks.{task}.{key[2:]}" for task in ("noble", "light") for key in FEW_SAMPLES
    ],
    **dict.fromkeys(
        ("darcy", "potential", "weather", "alloys", "convolution", "burgers", "residual"), FEW_SAMPLES
    ),
}


def shortened(words):
    if words and words[0] in COMMANDS and words[0] not in ("tune", "inspect", "check"):
        return words
    if "--config-path" in words:
        return words
    chosen = dict(word.partition("=")[::2] for word in words)
    is_own = "data" in chosen or chosen.get("multirun_sweeps") == "demo"
    smaller = [] if is_own else SMALLER.get(chosen.get("experiment", "darcy"), [])
    if chosen.get("multirun_sweeps") == "slurm":
        smaller = [*smaller, "hydra/launcher=submitit_local", "hydra.launcher.gpus_per_node=0"]
    # Later commands name the steps of the checkpoints that such a run keeps.
    return [*words, *smaller, *(BRIEF[1:] if "checkpoint.keep_every_steps" in chosen else BRIEF)]


def write_stand_ins(folder):
    shutil.copytree(ROOT / "docs" / "examples", folder / "docs" / "examples")
    for split in ("train", "test"):
        torch.save({"x": torch.rand(8, 16, 16), "y": torch.rand(8, 16, 16)}, folder / f"darcy_{split}_16.pt")
        torch.save({"x": torch.rand(4, 16), "y": torch.rand(4, 3, 16)}, folder / f"burgers_{split}_16.pt")
    write_meshes(folder / "meshes")
    write_steps(
        folder / "mug.e",
        {
            time: mesh(np.eye(4, 3), 10, [range(4)], point_data={"convected": time + np.arange(4.0)})
            for time in (1.0, 2.0, 3.0)
        },
    )
    write_atoms(folder)
    write_weather(folder)


def write_atoms(folder):
    frames = [random_frame(seed, fparam=2, aparam=(7, 1)) for seed in range(2)]
    for split in ("train", "val"):
        write_system(folder / "my" / split, frames)
    liquid = triclinic()
    liquid.info["energy_xtb"], liquid.arrays["forces_xtb"] = -1.0, np.zeros((len(liquid), 3))
    for name, count in (("xtb_train_200", 10), ("xtb_test", 1), ("liquid", 1)):
        ase.io.write(folder / f"solvent_{name}.xyz", [liquid] * count)
    box = "0 6\n" * 3
    atoms = "1 O 1 1 1\n2 C 2.2 1 1\n3 H 2.8 1.9 1\n4 H 2.8 0.1 1\n"
    (folder / "liquid.dump").write_text(
        f"ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n4\nITEM: BOX BOUNDS pp pp pp\n{box}"
        f"ITEM: ATOMS id element x y z\n{atoms}"
    )
    for name in ("broad", "new", "frames"):
        (folder / f"{name}.xyz").write_text(xyz([random_frame(seed) for seed in range(10)]))
    water = random_frame(0)
    water = water._replace(types=water.types % 2, arrays=water.arrays | {"box": 20 * np.eye(3)})
    for number in range(4):
        write_system(folder / "water" / f"data_{number}", [water], ["O", "H"])
    shutil.copy(ROOT / "tests/domains/atomistic/checkpoints/se_e2_a.pt", folder / "model.ckpt.pt")
    deepmd = {
        "model": {"descriptor": {"type": "se_e2_a", "rcut": 3.0}},
        "training": {"training_data": {"systems": "my/train"}, "numb_steps": 9},
    }
    (folder / "input.json").write_text(json.dumps(deepmd))


def write_weather(folder):
    generator = np.random.default_rng(0)
    axes = {"valid_time": pd.date_range("2019-03-22", "2019-03-26T06", freq="6h")}
    axes |= {"latitude": np.linspace(58, 50, 8), "longitude": np.linspace(-10, 2, 8)}
    field = xr.DataArray(280 + generator.normal(size=(18, 8, 8)), axes)
    field.to_dataset(name="t2m").to_netcdf(folder / "era5.nc")
    field[-2:].to_dataset(name="t2m").to_netcdf(folder / "latest.nc")
    field.assign_coords(valid_time=field.valid_time + pd.Timedelta(days=4)).rename("t2m").to_netcdf(
        folder / "global.nc"
    )
    days = xr.date_range("2095-10-25", periods=14, calendar="360_day")
    daily = field[:14].assign_coords(valid_time=days)
    (folder / "hadgem").mkdir()
    xr.Dataset({"tasmax": daily, "pr": (daily - 280).clip(0)}).to_netcdf(folder / "hadgem/2095.nc")
    rows = [
        (name, time, 40 + number, -74, generator.normal())
        for number, name in enumerate("ABC")
        for time in pd.date_range("2013-10-30", "2013-11-03", freq="6h")
    ]
    table = pd.DataFrame(rows, columns=["station", "time", "lat", "lon", "temp"])
    table.to_csv(folder / "stations.csv", index=False)


def run_line(words, cwd):
    if "model=sevennet" in words and not find_spec("sevenn"):
        return  # It cannot be installed beside MACE.
    if "init_from=foundation.model" in words:
        torch.save(their_mace(atomic_numbers=[1, 6, 8]), cwd / "foundation.model")
    if words[:3] == ["python", "-m", "runner"]:
        cli(*shortened(words[3:]), cwd=cwd)
    elif words[0] == "torchrun":
        place = words.index("runner") + 1
        command = [sys.executable, "-m", "torch.distributed.run", *words[1:place], *shortened(words[place:])]
        loopback = environment(PET_LOCAL_ADDR="127.0.0.1")
        subprocess.run(command, cwd=cwd, env=loopback, check=True, timeout=TIMEOUT_SECONDS)
    elif words[0] == "lmp":
        if os.environ.get("RUNNER_LAMMPS"):
            run_lammps(cwd, *words[1:], "-var", "steps", "2")
    elif words[0] == "mv":
        (cwd / words[1]).rename(cwd / words[2])
    elif words[0] == "python" and not words[1].startswith("benchmarks/"):
        subprocess.run(
            [sys.executable, *words[1:]], cwd=cwd, env=environment(), check=True, timeout=TIMEOUT_SECONDS
        )
    else:
        # A benchmark takes many minutes, so this shows only that it knows its arguments' names.
        assert words[0] == "python" and words[1].startswith("benchmarks/"), words
        usage = subprocess.check_output([sys.executable, ROOT / words[1], "--help"], text=True)
        assert all(word in usage for word in words if word.startswith("--"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=lambda p: p.name
)
def test_the_page_runs(page, tmp_path, monkeypatch):
    if page.name in NEEDS_THE_HUB:
        skip_without_the_hub(*NEEDS_THE_HUB[page.name])
    write_stand_ins(tmp_path)
    monkeypatch.chdir(tmp_path)
    for language, block in BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            Path("example.py").write_text(block, encoding="utf-8")
            runpy.run_path("example.py")
            continue
        for line in block.replace("\\\n", " ").splitlines():
            words = shlex.split(string.Template(line).substitute(ONE_NODE), comments=True)
            if words[:1] == ["cd"]:
                # An example's folder is named from the top of the clone.
                monkeypatch.chdir(tmp_path / words[1] if words[1].startswith("docs/") else words[1])
            elif words and not line.startswith(LEFT_TO_CI):
                run_line(words, Path.cwd())
