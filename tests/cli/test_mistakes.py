"""A mistake in the config stops before any work, with status 2 and a few helpful lines."""

import subprocess
import sys

import pytest

from runner.cli import presets
from runner.config.check import check_config
from tests.support.runs import compose, environment

MISTAKES = {
    "training.stpes=3": "training.stpes=3: unknown key. Did you mean 'steps'?",
    "+training.stpes=3": "training.stpes=3: unknown key. Did you mean 'steps'?",
    "+model.n_layer=3": "model.n_layer=3: unknown key. Did you mean 'n_layers'?",
    "optimizer.lr=0.01": "Did you mean 'schedule.start_lr'?",
    "--epochs 3": "such as training.epochs=VALUE",
    "data.train=frames.xyz": "add an experiment such as",
    "evaluate run data.val=a data.test=b": "Add split=val or split=test",
    "predict run data.test=b": "Give data.val instead",
    "optimiser=adam": "Did you mean 'optimizer'?",
    "+trainig.steps=3": "Did you mean 'training'?",
    "optimizer=hybird_muon": "Did you mean 'hybrid_muon'?",
    "multirun_sweeps=seed": "no such option. Did you mean 'seeds'?",
    "experiment=potential model.type_map=[O,false]": "Put it in quotes",
    "training.steps=two": "training.steps=two: expected an integer or null",
    "training.steps='2'": "This is text: remove its quotes",
    "training.steps=2.5": "training.steps=2.5: expected an integer or null",
    "training.batch_size=true": "expected an integer",
    "training.batch_size=0": "training.batch_size=0: out of range. The smallest valid value is 1",
    "training.zero_stage=7": "training.zero_stage=7: not a valid choice. Valid: 0, 1, 2, 3",
    "training.precision=fp23": "training.precision=fp23: not a valid choice. Did you mean",
    "training.device=gpu": "training.device=gpu: this machine has no such device",
    "schedule.start_lr=nan": "must be finite",
    "schedule.stop_lr=1": "schedule.stop_lr=1.0: must not exceed start_lr",
    "schedule.warmup_steps=5000": "must be below the run's length, 1500",
    "model.n_head=5": "model.n_head=5: must divide n_hidden=32. The nearest valid value is 4",
    "model.out_dim=3": "model.out_dim=3: the data has",
    "model._target_=nowhere.Net": "_target_ nowhere.Net cannot be imported",
    "model=se_a": "is for atoms data, but data=runner.domains.pde.Darcy gives field data",
    "loss=forecast": "is for weather data",
    "optimizer=lkf training.precision=fp16": "training.precision=fp16: the Kalman filter",
    "optimizer=lkf training.max_grad_norm=1": "no learning rate, weight decay or clipping",
    "optimizer.adam_beta1=0.5": "schedule.cycle_momentum=false",
    "training.processes=3 training.tensor_parallel=2": "training.processes=3: must be a multiple",
    "data=fields": "data.train=???: a value is required",
    "data=fields data.train=absent.pt": "absent.pt does not exist",
    "seed=${nothing}": "seed: Interpolation key 'nothing' not found",
    "seed=1,2": "--multirun",
    "run_dir=a=b": "Quote a value",
    "resume.extend_to=9": "no run to continue",
    "tune trails=3": "Did you mean 'trials'?",
    "inspect sampels=3": "Did you mean 'samples'?",
    "resum": "Did you mean 'resume'?",
    "resume": "resume needs a path. Usage: python -m runner resume RUN",
    "resume a b": "resume takes one path, but got a, b",
    "resume nowhere": "is not a run directory",
    "resume nowhere ~seed": "cannot delete a key",
    "check -m seed=1,2": "takes one config, not a sweep",
    "tune -m seed=1,2": "takes one config, not a sweep",
    "-m seed=1,2 training.batch_size=0": "training.batch_size=0: out of range",
    "-m seed=1,2 run_dir=x": "hydra.sweep.dir",
}


@pytest.mark.parametrize("arguments", MISTAKES)
def test_a_mistake_is_told_briefly_and_leaves_nothing(arguments, tmp_path, printed):
    told = printed(*arguments.split(), status=2)
    assert MISTAKES[arguments] in told
    assert "Traceback" not in told
    assert len(told.splitlines()) <= 8
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("arguments", "status"),
    [("--help", 0), ("export --help", 0), ("training.zero_stage=7", 2), ("model.n_layer=1", 2)],
)
def test_help_and_mistakes_do_not_load_torch(arguments, status, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "runner", *arguments.split()]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert done.returncode == status
    assert " torch\n" not in done.stderr


@pytest.mark.parametrize("group", ["optimizer", "schedule", "sharding", "debug"])
def test_every_option_composes(group):
    configs = [check_config(compose("run", f"{group}={option}")) for option in presets.groups()[group]]
    assert len({str(config) for config in configs}) == len(configs)


@pytest.mark.parametrize("text", ["defaults:\n  - override /optimizer: adam\n", "training:\n  steps: 3\n"])
def test_an_experiment_without_its_header_is_told_so(text, tmp_path, printed):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text(text)
    assert "# @package _global_" in printed("--config-dir", ".", "experiment=mine", status=2)


def test_a_misspelt_key_beside_an_own_experiment_gets_the_nearest_one(tmp_path, printed):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text("# @package _global_\nseed: 1\n")
    told = printed("--config-dir", ".", "experiment=mine", "training.stpes=3", status=2)
    assert "Did you mean 'steps'?" in told
