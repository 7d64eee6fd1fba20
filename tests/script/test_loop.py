"""A script with `train_epoch` and `val_epoch` gives the bits of the command, and leaves its program alone."""

import json
import logging
import math
import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import runner
from tests.support.classifier import classifier, part
from tests.support.presets import DOMAINS
from tests.support.processes import TIMEOUT_SECONDS
from tests.support.runs import assert_same_bits, compose, environment, last_checkpoint, rows, summary

BUSY = ("training.steps=8", "training.ema_decay=0.5", "best.keep=1", "checkpoint.every_steps=2")


def noisy(run_dir, *keys):
    """Eight steps, in epochs of three, of a model with dropout and batch statistics."""
    model = part("Classifier", dropout=0.3, batch_norm=True)
    return classifier(run_dir, *BUSY, *keys, model=model, data={"train": part("Blobs", count=18)})


def loop(config, steps=None, **parts):
    results = []
    with runner.start(config, **parts) as run:
        while not run.finished:
            results.append((runner.train_epoch(run, steps), runner.val_epoch(run), run.step))
    return results


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    runner.run(noisy(folder := tmp_path_factory.mktemp("command")))
    return folder


def test_an_epoch_is_a_pass_and_returns_what_the_log_has(tmp_path, command):
    results = loop(noisy(tmp_path))
    assert_same_bits(tmp_path, command)
    assert summary(tmp_path)["status"] == "finished"
    assert [step for *_, step in results] == [3, 6, 8]
    first = 0
    for train, val, step in results:
        log = [row for row in rows(command) if first < row["step"] <= step]
        assert train["loss"] == pytest.approx(
            np.mean([row["loss"] for row in log if row["split"] == "train"])
        )
        assert {"step": step, "split": "val", **val} == log[-1]
        assert {type(value) for value in (train | val).values()} == {float}
        first = step
    json.dumps(results)


@pytest.mark.parametrize("steps", [1, 5, 100])
def test_other_spans_and_further_validations_change_nothing(tmp_path, command, steps):
    results = loop(noisy(tmp_path), steps)
    assert [step for *_, step in results] == [*range(steps, 8, steps), 8]
    assert_same_bits(tmp_path, command)


def test_a_loop_without_val_epoch_still_makes_the_scheduled_validations(tmp_path, command):
    with runner.start(noisy(tmp_path)) as run:
        while not run.finished:
            runner.train_epoch(run)
    assert_same_bits(tmp_path, command)


@pytest.mark.parametrize("domain", DOMAINS)
def test_a_domain_has_the_bits_of_the_command(tmp_path, domain):
    runner.run(compose(tmp_path / "command", *DOMAINS[domain]))
    loop(compose(tmp_path / "script", *DOMAINS[domain]), steps=4)
    assert_same_bits(tmp_path / "script", tmp_path / "command")


@pytest.mark.slow
def test_what_the_script_does_between_the_calls_does_not_reach_the_run(tmp_path, command):
    with runner.start(noisy(tmp_path, "training.workers=1")) as run:
        while not run.finished:
            torch.manual_seed(run.step)
            run.model(torch.randn(5, 4, dtype=torch.float64)).sum().backward()
            run.model.eval()
            with torch.inference_mode(), torch.autocast("cpu"):
                runner.train_epoch(run, steps=2)
            run.save()
    assert_same_bits(tmp_path, command)


def global_state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    switches = (
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
    )
    logger = logging.getLogger("runner")
    return handlers, generators, switches, list(logger.handlers), logger.level, logger.propagate


def test_the_programs_generators_handlers_and_switches_stay_its_own(tmp_path):
    before = global_state()
    with runner.start(noisy(tmp_path, "training.deterministic=true", "training.threads=2")) as run:
        assert global_state() == before
        while not run.finished:
            torch.rand(3), random.random(), np.random.rand()
            before = global_state()
            runner.train_epoch(run), runner.val_epoch(run)
            assert global_state() == before
    assert global_state() == before


def test_two_runs_can_be_open_at_once(tmp_path, command):
    with runner.start(noisy(tmp_path / "a")) as a, runner.start(noisy(tmp_path / "b", "seed=1")) as b:
        while not a.finished:
            runner.train_epoch(a), runner.train_epoch(b), runner.val_epoch(b), runner.val_epoch(a)
    assert_same_bits(tmp_path / "a", command)
    assert str(tmp_path / "b") not in (tmp_path / "a" / "run.log").read_text()


class Interrupter:
    armed = False

    def after_update(self, model, progress, outcome):
        if progress.step == 3 and Interrupter.armed:
            os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize(
    ("how", "by_command"), [("limit", False), ("break", True), ("error", False), ("signal", False)]
)
def test_a_stopped_script_continues_to_the_same_bits(tmp_path, command, monkeypatch, how, by_command):
    config = noisy(tmp_path)
    config["training"]["callbacks"] = [{"_target_": f"{__name__}.Interrupter"}]
    if how == "limit":
        assert loop(config | {"training": config["training"] | {"stop_at_step": 4}})[-1][-1] == 4
    elif how == "break":
        with runner.start(config) as run:
            runner.train_epoch(run, steps=4)
    elif how == "error":
        with pytest.raises(ZeroDivisionError), runner.start(config) as run:
            runner.train_epoch(run, steps=4)["loss"] / 0
    else:
        with (
            monkeypatch.context() as patch,
            pytest.raises(runner.RunError, match=r"SIGINT\. Saved at step 4"),
        ):
            patch.setattr(Interrupter, "armed", True)
            loop(config)
    assert (summary(tmp_path)["status"], last_checkpoint(tmp_path).content["state"]["cursor"]["step"]) == (
        "stopped",
        4,
    )
    if by_command:
        runner.run(config)
    else:
        assert [step for *_, step in loop(config)] == [6, 8]
    assert_same_bits(tmp_path, command)


@pytest.mark.parametrize("entry", [runner.start, runner.run])
def test_a_program_that_requeues_must_name_its_run(tmp_path, monkeypatch, entry):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with pytest.raises(runner.InputError, match="give a run_dir"):
        entry(noisy(tmp_path, "training.requeue=true") | {"run_dir": None})
    assert not any(tmp_path.iterdir())


def test_a_finished_run_opens_with_its_model_and_stays_as_it_is(tmp_path):
    (*_, (_, last, _)) = loop(noisy(tmp_path))
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with runner.start(noisy(tmp_path)) as run:
        assert (run.finished, run.step, run.summary["status"]) == (True, 8, "finished")
        assert runner.val_epoch(run).items() <= last.items()
        torch.testing.assert_close(run.model.state_dict(), runner.load(tmp_path, trust=True).state_dict())
        with pytest.raises(runner.InputError, match=r"resume\.extend_to"):
            runner.train_epoch(run)
    assert files == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert [step for *_, step in loop(noisy(tmp_path, "resume.extend_to=10"))] == [9, 10]


def test_weights_that_the_script_changes_are_those_that_are_saved_and_validated(tmp_path):
    with runner.start(noisy(tmp_path)) as run:
        runner.train_epoch(run, steps=2)
        run.model.last.bias.data.fill_(7)
    assert last_checkpoint(tmp_path).tensors["model/last.bias"].tolist() == [7, 7, 7]
    with runner.start(noisy(tmp_path)) as run:
        runner.train_epoch(run, steps=100)
        assert runner.val_epoch(run)["loss"] != pytest.approx(math.log(3))
        for parameter in run.model.last.parameters():
            parameter.data.zero_()
    assert summary(tmp_path)["val"]["loss"] == pytest.approx(math.log(3))
    assert not runner.load(tmp_path, trust=True).last.weight.any()
    assert not last_checkpoint(tmp_path).tensors["model/last.weight"].any()


def test_an_error_within_an_update_closes_the_run_without_saving_it(tmp_path):
    with runner.start(noisy(tmp_path)) as run:
        runner.train_epoch(run, steps=3)
        run.model.last.bias.data.fill_(math.nan)
        with pytest.raises(runner.RunError):
            runner.train_epoch(run)
        assert run.finished
        with pytest.raises(runner.InputError, match="is closed"):
            runner.val_epoch(run)
    assert summary(tmp_path)["status"] == "failed"
    assert last_checkpoint(tmp_path).content["state"]["cursor"]["step"] == 2


def test_mistakes_name_the_cure_and_leave_the_run_usable(tmp_path, command):
    with pytest.raises(runner.InputError, match=r"runner\.compose"):
        runner.start("experiment=darcy")
    with pytest.raises(runner.InputError, match="torchrun --nproc-per-node=2"):
        runner.start(noisy(tmp_path / "a", "training.processes=2"))
    assert not (tmp_path / "a").exists()
    with runner.start(noisy(tmp_path / "a")) as run:
        for steps in (0, 1.5, True):
            with pytest.raises(runner.InputError, match="whole number"):
                runner.train_epoch(run, steps)
        with pytest.raises(runner.InputError, match=r"runner\.start"):
            runner.train_epoch(run.model)
        head, run.model.last = run.model.last, torch.nn.Linear(6, 3)
        with pytest.raises(runner.InputError, match=r"last\.weight is new"):
            runner.train_epoch(run)
        run.model.last = head
        runner.train_epoch(run, steps=8)
    assert_same_bits(tmp_path / "a", command)
    with pytest.raises(runner.InputError, match="holds another experiment"):
        runner.start(noisy(tmp_path / "a", "seed=3"))


@pytest.mark.slow
def test_a_script_that_forgets_to_close_its_run_ends_with_a_warning(tmp_path, command):
    config = noisy(tmp_path, "training.workers=1")
    script = f"import runner; runner.train_epoch(runner.start({config!r}), steps=5)"
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=environment(),
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert (done.returncode, summary(tmp_path)["status"]) == (0, "running")
    assert "was left open" in done.stderr and "Traceback" not in done.stderr
    runner.run(config)
    assert_same_bits(tmp_path, command)
