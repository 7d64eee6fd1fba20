"""The command `check` and `runner.testing.check` find each kind of broken promise."""

import subprocess
import sys

import pytest
import torch
import yaml

import runner
from tests.engine.test_own_parts import Regression
from tests.support.classifier import classifier, part
from tests.support.parts import Net, own
from tests.support.processes import TIMEOUT_SECONDS
from tests.support.runs import TINY_DARCY, cli, compose, environment


class Careless(Regression):
    def initialise(self, model):
        model.shift = 1.0

    def inputs(self, batch):
        return batch["pair"][0]

    def loss_from(self, output, batch):
        return super().loss_from(output - output.mean(0), batch)


class Drifting(Net):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += self.training
        return super().forward(x + self.shift) * (1 + self.training * self.calls)


@pytest.mark.slow
def test_each_broken_promise_is_named(tmp_path):
    parts = {"model": {"_target_": f"{__name__}.Drifting"}, "loss": {"_target_": f"{__name__}.Careless"}}
    with pytest.raises(AssertionError) as failure:
        runner.testing.check(own(compose(tmp_path)) | parts)
    names = [line.partition(" fails")[0] for line in str(failure.value).splitlines()]
    assert names == ["split batch = whole", "two ranks = one", "resumed = unbroken", "loaded = trained"]


@pytest.mark.slow
def test_fields_pass_and_nothing_is_left_behind(tmp_path):
    runner.testing.check(
        compose(tmp_path / "run", *TINY_DARCY, "schedule.warmup_steps=100", "sharding=zero2")
    )
    assert not list(tmp_path.iterdir()) and torch.get_default_dtype() == torch.float32


def verdicts(output):
    return {line[:21].strip(): line[21:30].strip() for line in output.splitlines() if line[:1] != " "}


def saved_as_experiment(folder, config):
    (folder / "config.yaml").write_text(yaml.safe_dump(config | {"run_dir": None}))
    return ["--config-path", folder, "hydra.run.dir=.", "hydra.output_subdir=null", "hydra/job_logging=none"]


@pytest.mark.slow
def test_the_command_passes_a_model_with_dropout_and_batch_norm_on_its_own_layout(tmp_path):
    layout = ["training.processes=3", "training.zero_stage=3", "training.precision=bf16"]
    model, loss = part("Classifier", dropout=0.3, batch_norm=True), part("dice")
    data = {"train": part("Blobs", count=21)}  # Batch norm needs two samples on each rank.
    arguments = saved_as_experiment(
        tmp_path, classifier(tmp_path, *layout, model=model, loss=loss, data=data)
    )
    rows = ["split batch = whole", "3 ranks = one", "resumed = unbroken", "loaded = trained"]
    found = verdicts(cli("check", *arguments, "steps=4", cwd=tmp_path).stdout)
    assert found == dict.fromkeys(rows, "ok") | {"device = CPU": "skipped"}
    assert [path.name for path in tmp_path.iterdir()] == ["config.yaml"]


@pytest.mark.slow
def test_the_command_fails_with_status_1_and_a_mistake_with_status_2(tmp_path):
    config = own(compose(tmp_path)) | {"model": {"_target_": f"{__name__}.Drifting"}}
    arguments = saved_as_experiment(tmp_path, config)
    found = verdicts(cli("check", *arguments, "skip=[ranks,micro]", cwd=tmp_path, status=1).stdout)
    assert list(found.values()) == ["skipped", "skipped", "FAILED", "ok", "skipped"]
    assert (
        "data.train holds no samples"
        in cli("check", *arguments, "data.train.count=0", cwd=tmp_path, status=2).stderr
    )


@pytest.mark.slow
def test_the_command_runs_under_torchrun(tmp_path):
    launch = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    command = [sys.executable, "-m", *launch, "-m", "runner", "check", *TINY_DARCY, "training.device=cpu"]
    loopback = environment(PET_LOCAL_ADDR="127.0.0.1")
    output = subprocess.check_output(command, cwd=tmp_path, env=loopback, text=True, timeout=TIMEOUT_SECONDS)
    assert list(verdicts(output).values()) == [*["ok"] * 4, "skipped"]
