"""Times a small custom classifier: the checks of its run, and its step beside a plain PyTorch loop's.

The two loops take turns in one process, since two processes differ by more than the engine's cost. The last
line is JSON, with the medians over the rounds, in seconds.
"""

import argparse
import contextlib
import cProfile
import io
import json
import pstats
import statistics
import tempfile
import time
from itertools import cycle

import torch
from torch import nn

import runner

CHECKS = (
    "code_for_first_command",
    "refuse_unrepeatable_data",
    "settle_couplings",
    "check_split_model",
    "refuse_unloadable",
    "record_overlap",
    "refuse_unequal_copies",
    "verify_model_file",
)
TURN_STEPS = 20


class Digits(torch.utils.data.TensorDataset):
    def __init__(self, count):
        x = torch.randn(count, 64, generator=torch.Generator().manual_seed(count))
        super().__init__(x, x[:, :10].argmax(1))


class Classifier(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))


class PlainLoop:
    """A callback that runs the loop of PyTorch's tutorials between the run's steps, and logs both times."""

    def __init__(self, batch_size):
        self.model, self.loss = Classifier(), nn.CrossEntropyLoss()
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.loader = torch.utils.data.DataLoader(Digits(8192), batch_size, shuffle=True)
        self.batches = (batch for loader in cycle([self.loader]) for batch in loader)
        self.handed_back = None

    @torch.enable_grad()
    def after_update(self, model, progress, outcome):
        if (progress.step + 1) % TURN_STEPS:
            return None
        start = time.perf_counter()
        for _ in range(TURN_STEPS):
            x, y = next(self.batches)
            self.optimizer.zero_grad()
            self.loss(self.model(x), y).backward()
            self.optimizer.step()
        previous, self.handed_back = self.handed_back, time.perf_counter()
        if previous is None:
            return None
        return {"engine": (start - previous) / TURN_STEPS, "plain": (self.handed_back - start) / TURN_STEPS}


def train(batch_size, steps, callbacks=()):
    """Trains the classifier in a temporary folder, and returns its log entries."""
    splits = {"train": 8192, "val": 1024}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        runner.run(
            {
                "run_dir": folder,
                "model": {"_target_": "checks.Classifier"},
                "loss": {"_target_": "torch.nn.CrossEntropyLoss"},
                "data": {"_target_": "runner.data.Datasets"}
                | {name: {"_target_": "checks.Digits", "count": count} for name, count in splits.items()},
                "optimizer": {"_target_": "runner.optim.AdamW"},
                "schedule": {"_target_": "runner.optim.Constant", "start_lr": 1e-3},
                "training": {
                    "steps": steps,
                    "batch_size": batch_size,
                    "threads": 1,
                    "callbacks": list(callbacks),
                },
                "validation": {"every_steps": steps},
                "logging": {"every_steps": TURN_STEPS, "tensorboard": False, "plots": False},
            }
        )
        with open(f"{folder}/metrics.jsonl") as file:  # noqa: PTH123
            return list(map(json.loads, file))


def seconds_of_checks(batch_size):
    """Returns the time in each check during a short run, with the profiler's own cost included."""
    with cProfile.Profile() as profile:
        train(batch_size, 10)
    functions = pstats.Stats(profile).get_stats_profile().func_profiles
    return {name: functions[name].cumtime for name in CHECKS}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=15)
    given = parser.parse_args()
    checks = seconds_of_checks(given.batch_size)
    loop = {"_target_": "checks.PlainLoop", "batch_size": given.batch_size}
    entries = [e for e in train(given.batch_size, (given.rounds + 1) * TURN_STEPS, [loop]) if "engine" in e]
    steps = {name: statistics.median(entry[name] for entry in entries) for name in ("engine", "plain")}
    ratio = statistics.median(entry["engine"] / entry["plain"] for entry in entries)
    print(json.dumps({"checks": sum(checks.values()), **checks, **steps, "ratio": ratio}))
