"""Runs real jobs: in this process, many in one launch of several ranks, or through the command line."""

import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import hydra
import torch

import runner
from runner.cli import overrides, presets
from runner.config.check import check_config
from runner.config.overrides import apply
from runner.store.checkpoints import list_checkpoints, read_checkpoint
from tests.support.folders import ROOT
from tests.support.processes import TIMEOUT_SECONDS, run_module
from tests.support.ranks import run_jobs

QUIET = ["logging.tensorboard=false", "logging.plots=false"]
TINY_DARCY = [
    *("data.resolution=6", "data.num_train=11", "data.num_val=7"),
    *("model.n_layers=2", "model.n_hidden=8", "model.n_head=2", "model.slice_num=3"),
    *("training.batch_size=5", "training.steps=6", "logging.every_steps=2"),
]


@functools.cache
def _compose_groups(choices):
    presets.register()
    with hydra.initialize_config_dir(str(presets.CONF), version_base="1.3"):
        return presets.resolved(hydra.compose("config", list(choices)))


def compose(run_dir, *arguments):
    """The config that `python -m runner ARGUMENTS` would run, on the CPU and without pictures."""
    choices = tuple(
        argument for argument in arguments if "." not in argument.partition("=")[0] or "@" in argument
    )
    keys = overrides.parse(["training.device=cpu", *QUIET, *(a for a in arguments if a not in choices)])
    return apply(_compose_groups(choices), keys) | {"run_dir": str(run_dir)}


def train(run_dir, *arguments):
    """In this process; returns the summary."""
    return runner.run(compose(run_dir, *arguments))


def train_all(configs, processes, may_fail=False):
    """Runs the configs in turn on one launch of ranks. With `may_fail`, an error comes back as a dict too."""
    jobs = [
        {
            "name": "train",
            "config": check_config(config).as_dict(),
            "arguments": {},
            "started_at": time.time(),
        }
        for config in configs
    ]
    results = run_jobs(jobs, processes)
    failures = [result for result in results if "exit_status" in result]
    assert may_fail or not failures, list({str(each): 0 for each in failures})
    return results


def command(*arguments):
    return [sys.executable, "-m", "runner", *map(str, arguments)]


def environment(**more):
    return os.environ | {"PYTHONPATH": str(ROOT)} | more


def cli(*arguments, cwd, status=0, env=None):
    """Runs `python -m runner` and checks its exit status. With `env`, in an interpreter of its own."""
    if env is None:
        done = run_module(command(*arguments)[2:], cwd, environment())
    else:
        done = subprocess.run(
            command(*arguments), cwd=cwd, env=env, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
        )
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def summary(run_dir):
    return json.loads((Path(run_dir) / "summary.json").read_text())


def rows(run_dir):
    """`metrics.jsonl` without what the machine decides."""
    lines = (Path(run_dir) / "metrics.jsonl").read_text().splitlines()
    machine = ("speed/", "memory/", "time/", "system/")
    return [{k: v for k, v in json.loads(line).items() if not k.startswith(machine)} for line in lines]


def last_checkpoint(run_dir):
    return read_checkpoint(list_checkpoints(Path(run_dir) / "checkpoints")[-1])


def weights(run_dir):
    return dict(last_checkpoint(run_dir).tensors.within("model"))


def assert_same_result(run_dir, reference_dir, tolerance=1e-8):
    """The layout promise: weights and validation scores agree to rounding."""
    torch.testing.assert_close(weights(run_dir), weights(reference_dir), atol=tolerance, rtol=0)
    ours, theirs = summary(run_dir)["val"], summary(reference_dir)["val"]
    assert theirs
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


def assert_same_bits(run_dir, reference_dir):
    """The resume promise: weights, all state and every logged value are identical."""
    ours, theirs = last_checkpoint(run_dir), last_checkpoint(reference_dir)
    torch.testing.assert_close(dict(ours.tensors), dict(theirs.tensors), atol=0, rtol=0)
    ignored = {"log_bytes": 0}
    assert ours.content["state"] | ignored == theirs.content["state"] | ignored
    assert rows(run_dir) == rows(reference_dir)
    model = "model.safetensors"
    assert (Path(run_dir) / model).read_bytes() == (Path(reference_dir) / model).read_bytes()


def wait_for(condition, process=None):
    """Polls, while `process` lives."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        assert process is None or process.poll() is None
        time.sleep(0.002)
