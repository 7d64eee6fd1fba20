"""Each domain, optimizer, precision, stage and command on the accelerator, against the CPU."""

import itertools
import json

import pytest
import torch

import runner
from tests.support.devices import KIND, ON_DEVICE, num_ranks
from tests.support.layouts import LAYOUTS, assert_layouts_are_exact
from tests.support.presets import DOMAINS, TINY
from tests.support.runs import (
    assert_same_bits,
    assert_same_result,
    cli,
    compose,
    rows,
    summary,
    train,
    train_all,
)

pytestmark = pytest.mark.gpu

STAGES = range(4)
OPTIMIZERS = ["adam", "adamw", "ada_muon", "hybrid_muon", "lkf"]
PRECISIONS = {"fp32": 1e-3, "bf16": 0.1, "fp16": 0.1}
"""With how far their scores may lie from the CPU's in fp32."""


@pytest.mark.parametrize("model", TINY)
def test_fp64_equals_the_cpu(tmp_path, model):
    def config(name, optimizer, *more):
        keys = [f"optimizer={optimizer}", "training.precision=fp64", "training.micro_batch_size=1"]
        return compose(tmp_path / f"{optimizer}{name}", *TINY[model], *keys, *more)

    # Only the Kalman filter runs code of the domain, so the other optimizers and the stages take turns.
    number = list(TINY).index(model)
    cases = [("lkf", number % 4), (OPTIMIZERS[number % 4], (number + 1) % 4)]
    if model == "transolver":
        cases += itertools.product(("adamw", "hybrid_muon"), STAGES)
    train_all([config(s, o, ON_DEVICE, f"training.zero_stage={s}") for o, s in cases], num_ranks())
    for optimizer in dict(cases):
        runner.run(config("", optimizer))
    for optimizer, stage in cases:
        assert_same_result(tmp_path / f"{optimizer}{stage}", tmp_path / optimizer)


@pytest.mark.parametrize(("first", "optimizer"), list(enumerate(["adamw", "hybrid_muon"])))
def test_pipelines_and_experts_equal_one_process_and_resume(tmp_path, first, optimizer):
    if num_ranks() < 2:
        pytest.skip("needs two devices")
    count = min(torch.accelerator.device_count(), 4)
    keys = [ON_DEVICE, "training.deterministic=true"]
    assert_layouts_are_exact(tmp_path, LAYOUTS[count][first::2], count, *keys, optimizers=[optimizer])


@pytest.mark.parametrize("domain", DOMAINS)
def test_each_precision_follows_the_cpu_and_resumes_at_every_stage(tmp_path, domain):
    def config(precision, stage, name, *more):
        keys = [f"training.precision={precision}", f"training.zero_stage={stage}", ON_DEVICE]
        keys += ["training.deterministic=true", f"optimizer={optimizer(stage)}", *more]
        return compose(tmp_path / f"{precision}{stage}{name}", *DOMAINS[domain], *keys)

    def optimizer(stage):
        return ("adamw", "hybrid_muon")[stage % 2]

    # Each domain has every precision and every stage, and together they have every pair of the two.
    shift = list(DOMAINS).index(domain)
    cases = [(list(PRECISIONS)[(stage + shift) % 3], stage) for stage in STAGES]
    starts = [("unbroken",), ("resumed", "training.stop_at_step=2"), ("resumed",)]
    train_all([config(*case, *start) for case in cases for start in starts], num_ranks())
    on_cpu = [train(tmp_path / str(s), *DOMAINS[domain], f"optimizer={optimizer(s)}") for s in range(2)]
    for precision, stage in cases:
        unbroken = tmp_path / f"{precision}{stage}unbroken"
        assert_same_bits(tmp_path / f"{precision}{stage}resumed", unbroken)
        if not summary(unbroken)["skipped_steps"]:  # fp16 may begin by lowering its loss scale.
            expected = on_cpu[stage % 2]["objective"]
            assert summary(unbroken)["objective"] == pytest.approx(expected, rel=PRECISIONS[precision])


@pytest.mark.parametrize("precision", PRECISIONS)
def test_each_precision_learns(tmp_path, precision):
    keys = [f"training.precision={precision}", "model.dropout=0.1", "training.steps=150"]
    keys += ["training.processes=1", "training.batch_size=5", "validation.every_steps=150"]
    assert train(tmp_path, *DOMAINS["fields"], ON_DEVICE, *keys)["val"]["rel_l2"] < 0.6


@pytest.mark.parametrize("domain", DOMAINS)
def test_weights_gathered_in_half_precision_give_the_loss_of_whole_ones(tmp_path, domain):
    keys = [*DOMAINS[domain], ON_DEVICE, "training.precision=bf16", "training.deterministic=true"]
    keys += ["training.steps=1", "logging.every_steps=1"]
    train_all([compose(tmp_path / str(s), *keys, f"training.zero_stage={s}") for s in (0, 3)], num_ranks())
    assert rows(tmp_path / "3")[0]["loss"] == rows(tmp_path / "0")[0]["loss"]
    assert rows(tmp_path / "3")[0]["grad_norm"] == pytest.approx(
        rows(tmp_path / "0")[0]["grad_norm"], rel=1e-5
    )


@pytest.mark.parametrize("domain", DOMAINS)
def test_each_run_command(tmp_path, domain):
    def run_command(*arguments):
        return cli(*arguments, cwd=tmp_path).stdout.splitlines()[-1]

    keys = [*DOMAINS[domain], "training.deterministic=true", "training.processes=1", "logging.plots=false"]
    run_command(*keys, "training.stop_at_step=2", "run_dir=run")
    run_command("resume", "run")
    assert KIND in json.loads((tmp_path / "run" / "provenance.json").read_text())["device"]
    run_command("reproduce", "run", "run_dir=again")
    assert_same_bits(tmp_path / "again", tmp_path / "run")
    scores = summary(tmp_path / "run")["val"]
    for device in (KIND, "cpu"):
        found = json.loads(run_command("evaluate", "run", f"training.device={device}"))
        assert {name: found[name] for name in scores} == pytest.approx(scores, rel=1e-3, abs=1e-5)
    assert (tmp_path / run_command("predict", "run")).exists()
    assert runner.load(run_command("export", "run")).state_dict().keys()
    if domain == "fields":
        program = torch.export.load(run_command("export", "run", "format=program", ON_DEVICE))
        assert program.state_dict
        assert "training.zero_stage" in run_command("tune", "steps=2", *keys, "training.batch_size=1")
