"""Coupled losses, custom metrics, early stopping, a script, a fork and `check` on the accelerator."""

import pytest
import torch

import runner
from tests.engine.test_coupled_losses import CASES
from tests.engine.test_metrics import METRICS
from tests.script.test_live_objects import fresh, parts
from tests.script.test_loop import loop
from tests.support.classifier import classifier
from tests.support.devices import ON_DEVICE, num_ranks
from tests.support.forks import fork, trained
from tests.support.runs import TINY_DARCY, assert_same_bits, assert_same_result, cli, summary, train_all
from tests.test_check import verdicts

pytestmark = pytest.mark.gpu


def test_coupled_losses_and_metrics_equal_the_cpus(tmp_path):
    names = ["temperature", "class weights", "plain"]

    def config(name, folder, *keys):
        metrics = {} if name == "temperature" else METRICS
        return classifier(tmp_path / name / folder, "best.patience=9", *keys, metrics=metrics, **CASES[name])

    split = [ON_DEVICE, "training.micro_batch_size=2", "training.zero_stage=3"]
    halves = [config(name, "half", *split, "training.precision=fp16") for name in names]
    train_all([*(config(name, "device", *split) for name in names), *halves], num_ranks())
    for name in names:
        runner.run(config(name, "cpu"))
        expected = runner.run(config(name, "single", "training.precision=fp32"))["objective"]
        assert_same_result(tmp_path / name / "device", tmp_path / name / "cpu", 1e-7)
        if not (half := summary(tmp_path / name / "half"))["skipped_steps"]:
            assert half["objective"] == pytest.approx(expected, rel=0.02)


def test_check_passes(tmp_path):
    keys = [*TINY_DARCY, ON_DEVICE, "training.precision=bf16", "training.zero_stage=3", "steps=2"]
    assert set(verdicts(cli("check", *keys, cwd=tmp_path).stdout).values()) == {"ok"}


def test_a_script_with_a_live_model_equals_the_cpus(tmp_path):
    generator = torch.get_device_module().get_rng_state()
    loop(classifier(tmp_path / "device", ON_DEVICE, "training.stop_at_step=4"), **parts(net := fresh()))
    loop(classifier(tmp_path / "device", ON_DEVICE), steps=1, **parts(net))
    assert torch.equal(torch.get_device_module().get_rng_state(), generator)
    assert not net.last.weight.is_cpu
    loop(classifier(tmp_path / "cpu"), **parts(fresh()))
    assert_same_result(tmp_path / "device", tmp_path / "cpu", 1e-7)


def test_a_fork_has_its_parents_bits_and_cools_down_as_on_the_cpu(tmp_path):
    keys = ("optimizer=hybrid_muon", "training.ema_decay=0.8")
    parent = trained(tmp_path / "parent", ON_DEVICE, "training.deterministic=true", *keys)
    assert_same_bits(fork(parent, tmp_path / "same", "step=2"), parent)
    cooling = ("step=4", "cooldown=3", "model.dropout=0")
    on_cpu = fork(parent, tmp_path / "cpu", *cooling, "training.device=cpu")
    assert_same_result(fork(parent, tmp_path / "device", *cooling), on_cpu, 1e-7)
