"""Ten fp64 steps of several presets, made narrower, give what they gave in the release that stored them.

`runs/FORMAT/NAME/` was stopped at steps 0 and 5. Beside it lie the losses, scores and model of the whole run.
The runs named `files_*` trained on files that today's defaults would read in another way.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import runner
from runner.config import overrides
from runner.store.checkpoints import read_checkpoint
from runner.store.stored_run import StoredRun
from tests.support.pinned import data_keys
from tests.support.runs import rows

SAMPLES = sorted(path.parent for path in Path(__file__).parent.glob("runs/*/*/config.yaml"))
each_sample = pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)


def config_of(sample, run_dir, **keys):
    keys |= data_keys(sample)
    return overrides.for_another_start(StoredRun(sample).config, {"run_dir": str(run_dir), **keys})


@each_sample
@pytest.mark.parametrize("step", [pytest.param(0, marks=pytest.mark.slow), 5])
def test_a_stored_run_goes_on_as_it_did(sample, step, tmp_path):
    run = shutil.copytree(sample, tmp_path / "run")
    if step == 0:
        shutil.rmtree(run / "checkpoints" / "step_00000005")
    scores = runner.run(config_of(sample, run, **{"stats.mode": "read"})).get("val")
    expected = json.loads(sample.with_suffix(".json").read_text())
    losses = [row["loss"] for row in rows(run) if row["split"] == "train"]
    assert len(losses) == 10
    assert losses == pytest.approx(expected["losses"], rel=1e-10, abs=0)
    assert {name: scores[name] for name in expected["val"]} == pytest.approx(expected["val"], rel=1e-9)
    ours, theirs = load_file(run / "model.safetensors"), load_file(sample.with_suffix(".safetensors"))
    torch.testing.assert_close(ours, theirs, atol=1e-10, rtol=0)


@pytest.mark.slow
@each_sample
def test_a_new_run_measures_the_stored_statistics(sample, tmp_path):
    runner.run(config_of(sample, tmp_path, **{"training.stop_at_step": 0}))
    stored = read_checkpoint(sample / "checkpoints" / "step_00000000").tensors.within("model")
    buffers = {name: buffer for name, buffer in runner.load(tmp_path).named_buffers() if name in stored}
    assert buffers
    torch.testing.assert_close(buffers, {name: stored[name] for name in buffers}, atol=1e-10, rtol=1e-10)
