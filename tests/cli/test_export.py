import json
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import runner
from tests.support.parts import own
from tests.support.runs import TINY_DARCY, cli, compose, environment, summary, train


@pytest.fixture
def run(tmp_path):
    train(tmp_path / "run", *TINY_DARCY, "training.ema_decay=0.5", "best.keep=1", "data.num_test=2")
    return tmp_path / "run"


@pytest.mark.slow
def test_exports_predict_alike_in_a_new_process_once_the_run_is_gone(run, tmp_path):
    inputs = [7 + torch.randn(3, 6, 6, 1), 7 + torch.randn(1, 9, 5, 1)]
    model = runner.load(run, weights="ema")
    torch.save([(x, model(x).detach()) for x in inputs], tmp_path / "cases.pt")
    cli("export", run, "weights=ema", "output=model.safetensors", cwd=tmp_path)
    cli("export", run, "weights=ema", "format=program", "output=model.pt2", cwd=tmp_path)
    shutil.rmtree(run)
    script = """
import sys, torch
program = torch.export.load("model.pt2").module()
assert "runner" not in sys.modules
import runner
for x, expected in torch.load("cases.pt", weights_only=True):
    torch.testing.assert_close(program(x=x), expected)
    assert torch.equal(runner.load("model.safetensors")(x), expected)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment(), check=True)


@pytest.mark.slow
def test_an_fno_program_takes_any_batch_on_its_grid(tmp_path):
    train(
        tmp_path, *(key for key in TINY_DARCY if not key.startswith("model.")), "model=fno", "model.modes=2"
    )
    program = torch.export.load(
        cli("export", tmp_path, "format=program", cwd=tmp_path).stdout.splitlines()[-1]
    )
    x = 7 + torch.randn(3, 6, 6, 1)
    torch.testing.assert_close(program.module()(x=x), runner.load(tmp_path)(x))


@pytest.mark.slow
def test_other_predictions_move_the_earlier_ones_aside(run, tmp_path):
    def predicted(*keys):
        return Path(cli("predict", run, *keys, cwd=tmp_path).stdout.splitlines()[-1]).read_bytes()

    first = predicted()
    assert predicted() == first
    second = predicted("weights=ema")
    assert predicted() == first != second
    earlier = sorted(run.glob("predictions/earlier/*/predictions.h5"))
    assert [path.read_bytes() for path in earlier] == [first, second]


def test_predictions_give_the_scores_of_the_chosen_weights(run, tmp_path):
    path = cli("predict", run, "weights=best", cwd=tmp_path).stdout.splitlines()[-1]
    with h5py.File(path) as file:
        errors = [
            np.linalg.norm(p - y) / np.linalg.norm(y)
            for p, y in zip(file["prediction"], file["y"], strict=True)
        ]
    assert np.mean(errors) == pytest.approx(summary(run)["best"][0]["score"], rel=1e-5)
    assert (
        json.loads(cli("evaluate", run, "split=test", cwd=tmp_path).stdout.splitlines()[-1])
        == summary(run)["test"]
    )


def test_evaluate_reports_on_the_test_data_that_it_is_given(run, tmp_path):
    told = cli("evaluate", run, "data.num_test=2", cwd=tmp_path).stdout
    assert json.loads(told.splitlines()[-1]) == summary(run)["test"] != summary(run)["val"]


def test_a_custom_model_lists_its_own_format_with_options(tmp_path):
    runner.run(own(compose(tmp_path / "run", "training.steps=1"), model={"_target_": "ExportsText"}))
    lines = cli("export", "run", "format=text", "digits=2", cwd=tmp_path).stdout.splitlines()
    assert lines[-2:] == ["Open model.txt in an editor.", str(tmp_path / "run" / "export" / "model.txt")]
    weight = runner.load(tmp_path / "run", trust=True).weight
    assert (tmp_path / "run" / "export" / "model.txt").read_text() == f"{float(weight.detach().sum()):.2f}"
    for keys, cure in (
        (["format=txt"], "Did you mean 'text'"),
        (["digits=2"], "unknown key for this format"),
    ):
        assert cure in cli("export", "run", *keys, cwd=tmp_path, status=2).stderr
