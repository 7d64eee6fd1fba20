"""A script under `torchrun` gives the bits of the command on as many processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import runner
from tests.script.test_live_objects import fresh, parts
from tests.script.test_loop import loop, noisy
from tests.support.classifier import classifier
from tests.support.processes import TIMEOUT_SECONDS
from tests.support.runs import assert_same_bits, assert_same_result, environment, summary, train_all, wait_for

STAGES = (0, 1, 3)
RANK = os.environ.get("RANK")


def loss_that_reads_the_rank(logits, labels):
    assert RANK in ("0", "1")
    return torch.nn.functional.cross_entropy(logits, labels)


def script(folder):
    """Runs on each of two ranks."""
    rank = int(RANK)
    for key in ("training.stop_at_step=2", "training.stop_at_step=null"):
        loop(classifier(folder / "live_loss", key), **parts(fresh()) | {"loss": loss_that_reads_the_rank})
    for stage in STAGES:
        key = f"training.zero_stage={stage}"
        loop(noisy(folder / f"script_{stage}", key, "training.stop_at_step=4"))
        with runner.start(noisy(folder / f"script_{stage}", key)) as run:
            while not run.finished:
                with torch.no_grad():
                    run.model(torch.ones(2, 4, dtype=torch.float64))
                runner.train_epoch(run, steps=1), runner.val_epoch(run)
        # Each rank has other initial weights, and those of rank 0 count.
        loop(classifier(folder / f"live_{stage}", key), **parts(net := fresh(seed=rank)))
    pipeline = classifier(folder / "live_pipeline", "training.pipeline_parallel=2")
    loop(pipeline, **parts(fresh(seed=rank)))
    with pytest.raises(runner.InputError, match="Build it anew"):
        runner.start(classifier(folder / "again"), model=net)
    with pytest.raises(runner.InputError, match="seed is 0 on rank 0, but 1 on rank 1"):
        runner.start(classifier(folder / "unequal", f"seed={rank}"))

    error = ZeroDivisionError if rank else runner.RunError
    with pytest.raises(error), runner.start(noisy(folder / "failed")) as run:
        runner.train_epoch(run), 1 / (1 - run.rank), runner.train_epoch(run)
    with pytest.raises(runner.RunError, match="same calls"), runner.start(noisy(folder / "apart")) as run:
        runner.val_epoch(run) if run.rank == 0 else runner.train_epoch(run)
    loop(classifier(folder) | {"run_dir": None})

    # This comes last, since the timeout leaves the ranks unable to work together.
    with runner.start(
        noisy(folder / "alone", "training.zero_stage=3", "training.timeout_minutes=0.1")
    ) as run:
        runner.train_epoch(run, steps=1)
        if rank == 0:
            with pytest.raises(RuntimeError) as caught, torch.no_grad():
                run.model(torch.ones(2, 4, dtype=torch.float64))
            (folder / "timeout.txt").write_text(str(caught.value))
        wait_for((folder / "timeout.txt").exists)
        os._exit(0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", __name__]
    env = environment(GLOO_SOCKET_IFNAME="lo")
    subprocess.run(torchrun, cwd=folder, env=env, check=True, timeout=TIMEOUT_SECONDS)
    return folder


pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("script under torchrun")]


def test_a_stopped_and_continued_script_has_the_bits_of_the_command(folder):
    train_all([noisy(folder / f"command_{stage}", f"training.zero_stage={stage}") for stage in STAGES], 2)
    for stage in STAGES:
        assert_same_bits(folder / f"script_{stage}", folder / f"command_{stage}")


def test_a_live_model_on_two_ranks_equals_one(folder):
    loop(classifier(folder / "live"), **parts(fresh()))
    for stage in (*STAGES, "pipeline", "loss"):
        assert_same_result(folder / f"live_{stage}", folder / "live")


def test_a_rank_that_calls_the_sharded_model_alone_does_not_wait_for_ever(folder):
    assert "Timed out" in (folder / "timeout.txt").read_text()


def test_an_error_on_one_rank_saves_the_run(folder):
    assert (summary(folder / "failed")["status"], summary(folder / "failed")["step"]) == ("stopped", 3)
    assert not (folder / "unequal").exists()


def test_the_ranks_agree_on_a_new_folder(folder):
    (run,) = (folder / "outputs").iterdir()
    assert summary(run)["status"] == "finished"


if __name__ == "__main__":
    script(Path.cwd())
