"""Parents and forks of a tiny model, made in this process, and parts whose arguments a fork changes."""

import itertools
import os
import signal
import sys

import torch

import runner
from runner.base.signals import SignalWatch
from runner.cli.commands import run_command
from runner.experiment.launcher import Launcher
from tests.support.parts import Net, own
from tests.support.runs import compose, rows

BASE = [
    *("training.steps=8", "training.batch_size=5", "training.precision=fp64", "schedule.start_lr=0.05"),
    *(
        "logging.every_steps=1",
        "validation.every_steps=2",
        "checkpoint.every_steps=2",
        "checkpoint.keep=null",
    ),
]


def config_of(run_dir, *keys, model=None, **parts):
    """Eleven samples in batches of five make epochs of three steps."""
    config = own(compose(run_dir, *BASE, *keys), model or {"_target_": "Net", "dropout": 0.2}, jitter=0.1)
    return config | parts


def trained(run_dir, *keys, **parts):
    runner.run(config_of(run_dir, *keys, **parts))
    return run_dir


def command(name, *arguments):
    with SignalWatch() as signals:
        return run_command(name, list(map(str, arguments)), Launcher(signals, owns_process=False))


def fork(parent, run_dir, *keys):
    command("fork", parent, f"run_dir='{run_dir}'", *keys)
    return run_dir


def logged(run_dir, name):
    return [row.get(name) for row in rows(run_dir) if row["split"] == "train"]


class Scaled(Net):
    """`gain` acts in each pass, `first_bias` only on the initial weights, and `offset` is a saved buffer."""

    def __init__(self, gain=1.0, first_bias=0.0, offset=0.0):
        super().__init__()
        self.gain = gain
        torch.nn.init.constant_(self[0].bias, first_bias)
        self.register_buffer("offset", torch.tensor(offset))
        self.register_buffer("phases", torch.randn(3), persistent=False)

    def forward(self, x):
        return self.gain * super().forward(x + self.phases) + self.offset


class Counter:
    """A callback whose state holds both its argument and its progress."""

    def __init__(self, stride=1, count=0, name="count"):
        self.stride, self.count, self.name = stride, count, name

    def after_update(self, model, progress, outcome):
        self.count += self.stride
        return {self.name: self.count}

    def state_dict(self):
        return {"stride": self.stride, "count": self.count}

    def load_state_dict(self, state):
        self.stride, self.count = int(state["stride"]), int(state["count"])


class Telling(torch.optim.AdamW):
    """Notes the entries of each parameter group with which it steps."""

    seen = []  # noqa: RUF012

    def step(self):
        self.seen.append(
            [{k: group[k] for k in ("lr", "betas", "weight_decay")} for group in self.param_groups]
        )
        super().step()


class Annealed(torch.optim.SGD):
    """Has an argument that stays, and one that only starts a value off."""

    def __init__(self, params, lr, decay=0.9, boost=1.0):
        super().__init__(params, lr)
        self.decay, self.boost = decay, boost

    def step(self):
        self.boost *= self.decay
        for parameter in self.param_groups[0]["params"]:
            parameter.grad *= self.boost
        super().step()


def fork_until_killed(parent, run_dir, num_operations):
    """Kills this process after so many operations on the fork's files."""
    count = itertools.count()
    names = str(run_dir), f"/proc/{os.getpid()}/fd/"

    def audit(event, arguments):
        is_on_fork = any(name in str(arguments[:1]) for name in names)
        if event.startswith(("open", "os.")) and is_on_fork and next(count) == num_operations:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)
    fork(parent, run_dir, "step=2")
