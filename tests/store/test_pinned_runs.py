"""Ten fp64 steps of several presets, made narrower, give what they gave in the release that stored them.

`runs/FORMAT/NAME/` was stopped at steps 0 and 5. Beside it lie the losses, scores and model of the whole run.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import runner
from runner.cli import overrides
from runner.store.checkpoints import read_checkpoint
from runner.store.run_directory import RunDirectory
from tests.support.runs import cli, rows

SAMPLES = sorted(path.parent for path in Path(__file__).parent.glob("runs/*/*/config.yaml"))
each_sample = pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)


def config_of(sample, run_dir, **keys):
    if sample.name.startswith("potential"):
        keys |= {f"data.{split}": str(sample.parent / f"alloy_{split}.xyz") for split in ("train", "val")}
    return overrides.for_another_start(RunDirectory(sample).read_config(), {"run_dir": str(run_dir), **keys})


@each_sample
@pytest.mark.parametrize("step", [0, 5])
def test_a_stored_run_goes_on_as_it_did(sample, step, tmp_path):
    run = shutil.copytree(sample, tmp_path / "run")
    if step == 0:
        shutil.rmtree(run / "checkpoints" / "step_00000005")
    scores = runner.run(config_of(sample, run, **{"stats.mode": "read"}))["val"]
    expected = json.loads(sample.with_suffix(".json").read_text())
    losses = [row["loss"] for row in rows(run) if row["split"] == "train"]
    assert len(losses) == 10
    assert losses == pytest.approx(expected["losses"], rel=1e-10, abs=0)
    assert {name: scores[name] for name in expected["val"]} == pytest.approx(expected["val"], rel=1e-9)
    ours, theirs = load_file(run / "model.safetensors"), load_file(sample.with_suffix(".safetensors"))
    torch.testing.assert_close(ours, theirs, atol=1e-10, rtol=0)


@each_sample
def test_a_new_run_measures_the_stored_statistics(sample, tmp_path):
    runner.run(config_of(sample, tmp_path, **{"training.stop_at_step": 0}))
    stored = read_checkpoint(sample / "checkpoints" / "step_00000000").tensors.within("model")
    buffers = {name: buffer for name, buffer in runner.load(tmp_path).named_buffers() if name in stored}
    assert buffers
    torch.testing.assert_close(buffers, {name: stored[name] for name in buffers}, atol=1e-10, rtol=1e-10)


def test_a_stored_runs_first_command_leaves_out_the_presets_newer_keys(tmp_path):
    stored = RunDirectory(SAMPLES[0].with_name("weather")).read_config()
    assert "autocast_decoder" not in stored["model"]
    shutil.copytree(SAMPLES[0].with_name("weather"), tmp_path / "run")
    today = stored | {"run_dir": str(tmp_path / "run"), "model": stored["model"] | {"autocast_decoder": True}}
    assert overrides.as_started(today, [])["model"] == stored["model"]
    assert overrides.as_started(today, ["model.autocast_decoder=true"]) == today
    assert overrides.as_started(today | {"run_dir": str(tmp_path / "new")}, [])["model"] == today["model"]


def test_a_stored_runs_first_command_keeps_the_presets_values_of_its_day(tmp_path):
    sample = SAMPLES[0].with_name("potential")
    run = shutil.copytree(sample, tmp_path / "run")
    record = json.loads((sample / "provenance.json").read_text())
    first = ["experiment=potential", "data=atoms", "training.steps=10"]
    (run / "provenance.json").write_text(json.dumps(record | {"command": ["python", "-m", "runner", *first]}))
    data = [f"data.{split}={sample.parent}/alloy_{split}.xyz" for split in ("train", "val")]
    assert (
        "seed: 0 in the run, now 1"
        in cli(*first, *data, "run_dir=run", "seed=1", cwd=tmp_path, status=2).stderr
    )
    stop = ["training.stop_at_step=null", "stats.mode=read"]
    cli(*first, *data, *stop, "run_dir=run", cwd=tmp_path)
    losses = [row["loss"] for row in rows(run) if row["split"] == "train"]
    assert losses == pytest.approx(json.loads(sample.with_suffix(".json").read_text())["losses"], rel=1e-10)
