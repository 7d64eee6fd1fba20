"""A user's project in a folder: a package with a model, a dataset with a data file, and an experiment."""

import sys
from pathlib import Path

FILES = {
    "mine/__init__.py": "",
    "mine/net.py": """
import torch

from .layers import activate


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(4, 8), torch.nn.Linear(8, 2)

    def forward(self, x):
        from my_scale import SCALE

        return SCALE * self.last(activate(self.first(x)))
""",
    "mine/layers.py": "def activate(x):\n    return x.relu()\n",
    "my_scale.py": "SCALE = 2.0\n",
    # A package without an __init__.py.
    "my_sets/points.py": """
import importlib
from pathlib import Path

import torch


class Points:
    def __init__(self, late=None):
        count = int((Path(__file__).parent / "count.txt").read_text())
        self.x, self.late = torch.randn(count, 4, generator=torch.Generator().manual_seed(0)), late

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        is_late = self.late and torch.utils.data.get_worker_info()
        shift = importlib.import_module("my_" + self.late).SHIFT if is_late else 0.0
        return self.x[index], self.x[index, :2].sin() + shift
""",
    "my_sets/count.txt": "16",
    "my_shift.py": "SHIFT = 0.0\n",
    "my_unused.py": "",
    "conf/experiment/mine.yaml": """# @package _global_
defaults: [{override /model: null}, {override /loss: null}, {override /data: null}]
model: {_target_: mine.net.Net}
loss: {_target_: torch.nn.MSELoss}
data:
  _target_: runner.data.Datasets
  train: {_target_: my_sets.points.Points}
  val: {_target_: my_sets.points.Points}
schedule: {start_lr: 0.05}
training: {steps: 6, batch_size: 4, device: cpu}
logging: {tensorboard: false, plots: false, every_steps: 1}
""",
}
MINE = ("--config-dir", "conf", "experiment=mine")
KEPT = ["mine/__init__.py", "mine/layers.py", "mine/net.py", "my_scale.py", "my_sets/points.py"]


def write_project(folder):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def edit(folder, name="mine/layers.py", old="relu", new="sigmoid"):
    text = (folder / name).read_text()
    assert old in text
    (folder / name).write_text(text.replace(old, new))


def delete_sources(folder):
    for name in FILES:
        if name.endswith(".py"):
            (folder / name).unlink()


def config(run_dir, **training):
    """The project's experiment for `runner.run`."""
    points = {"_target_": "my_sets.points.Points"}
    return {
        "run_dir": str(run_dir),
        "model": {"_target_": "mine.net.Net"},
        "loss": {"_target_": "torch.nn.MSELoss"},
        "data": {"_target_": "runner.data.Datasets", "train": points, "val": points},
        "optimizer": {"_target_": "runner.optim.Adam"},
        "schedule": {"_target_": "runner.optim.Constant", "start_lr": 0.05},
        "training": {"steps": 6, "batch_size": 4, "device": "cpu", **training},
        "logging": {"tensorboard": False, "plots": False, "every_steps": 1},
    }


def forget_modules():
    for name in list(sys.modules):
        if name.partition(".")[0] in {Path(file).parts[0].removesuffix(".py") for file in FILES} - {"conf"}:
            del sys.modules[name]
