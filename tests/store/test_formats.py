"""A run stored in any released format opens whole. Each sample was stopped at step 4 of 6, on two ranks."""

import json
import pickletools
import pkgutil
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import runner
from runner.config import overrides
from runner.store.stored_run import StoredRun
from runner.store.upgrade import FORMAT
from tests.support.runs import assert_same_result, rows, weights

SAMPLES = sorted((Path(__file__).parent / "formats").iterdir())
MODELS = Path(__file__).parent / "models"


def test_there_is_a_sample_of_each_format():
    assert [int(sample.name) for sample in SAMPLES] == list(range(1, FORMAT + 1))


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
def test_a_stored_run_loads_and_continues(sample, tmp_path):
    torch.testing.assert_close(dict(runner.load(sample).state_dict()), weights(sample))
    assert (
        runner.load(sample, weights="best_ema")(torch.ones(1, 4, 4, 1, dtype=torch.float64)).isfinite().all()
    )
    config = overrides.for_another_start(StoredRun(sample).config, {"training.processes": 1})
    shutil.copytree(sample, tmp_path / "old")
    runner.run(config | {"run_dir": str(tmp_path / "old"), "stats": {"mode": "read"}})
    # Initial weights are drawn differently by different versions of torch, so they are part of the sample.
    runner.run(config | {"run_dir": str(tmp_path / "new"), "init_from": str(sample / "initial.safetensors")})
    assert_same_result(tmp_path / "old", tmp_path / "new")
    assert [row["step"] for row in rows(tmp_path / "old")] == [row["step"] for row in rows(tmp_path / "new")]


@pytest.mark.parametrize("path", sorted(MODELS.glob("*/*.safetensors")), ids=lambda path: path.stem)
def test_a_stored_model_predicts_what_it_did(path):
    """Beside each lie the method to call, its arguments, and what it gave when the model was written."""
    case = json.loads(path.with_suffix(".json").read_text())
    outputs = getattr(runner.load(path), case["method"])(**case["arguments"])
    for name, expected in case["outputs"].items():
        np.testing.assert_allclose(outputs[name], expected, rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize("path", sorted(MODELS.glob("*/*.pkl")), ids=lambda path: path.stem)
def test_a_stored_lammps_file_names_a_class_that_still_takes_its_arguments(path):
    """The pickle is only taken apart: the class, the model file, its types, cut-off and hops."""
    values = [
        value for op, value, _ in pickletools.genops(path.read_bytes()) if op.name not in ("PROTO", "FRAME")
    ]
    module, name, model_file, *type_map, rcut, hops = (value for value in values if value is not None)
    potential = pkgutil.resolve_name(f"{module}:{name}")(model_file, type_map, rcut, hops, {})._potential
    case = json.loads(path.with_suffix(".json").read_text())
    np.testing.assert_allclose(
        potential.model.predict(**case["arguments"])["force"], case["outputs"]["force"], rtol=1e-7
    )
