"""With models from the hub."""

import json
import pydoc_data.topics

import pytest

from tests.domains.language.harness import config, loss_by_transformers, skip_without_the_hub
from tests.support.folders import ROOT
from tests.support.runs import cli, rows, summary, train_all

NAME = "distilbert/distilgpt2"
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hub")]


def write_lines(path, topic, count):
    """Lines of Python's reference manual, each to be completed from its first words."""
    lines = [line.split() for line in pydoc_data.topics.topics[topic].splitlines() if len(line.split()) > 9]
    records = [{"prompt": " ".join(w[:2]), "completion": " " + " ".join(w[2:])} for w in lines[:count]]
    path.write_text("\n".join(map(json.dumps, records)))
    return records


@pytest.mark.parametrize(
    "keys",
    [["schedule.start_lr=5e-5"], ["model.lora.rank=8", "schedule.start_lr=1e-3"]],
    ids=["whole", "lora"],
)
def test_distilgpt2_learns_at_stage_3(tmp_path, keys):
    skip_without_the_hub(NAME)
    train, val, run = tmp_path / "train.jsonl", tmp_path / "val.jsonl", tmp_path / "run"
    trained, held_out = write_lines(train, "specialnames", 24), write_lines(val, "attribute-access", 12)
    keys = [*keys, "training.zero_stage=3", "training.batch_size=24", "model.dropout=0", "checkpoint.keep=1"]
    train_all([config(run, NAME, train, *keys, val=val)], 2)
    assert rows(run)[0]["loss"] == pytest.approx(loss_by_transformers(NAME, trained), rel=1e-5)
    assert summary(run)["val"]["loss"] < loss_by_transformers(NAME, held_out) - 0.1
    cli("export", run, "format=transformers", cwd=tmp_path)
    expected = summary(run)["val"]["loss"]
    assert loss_by_transformers(run / "export/model", held_out) == pytest.approx(expected, rel=1e-5)
    if "lora" in keys[0]:
        stored = sum(path.stat().st_size for path in run.glob("checkpoints/step_*/*"))
        assert stored < 0.05 * (run / "model.safetensors").stat().st_size


def test_requests_to_the_hub_stay_off_the_console(tmp_path):
    skip_without_the_hub(NAME)
    write_lines(tmp_path / "train.jsonl", "specialnames", 4)
    keys = ["experiment=language", f"model.name={NAME}", "data.train=train.jsonl"]
    assert "HTTP" not in cli("inspect", *keys, cwd=tmp_path).stdout


def test_the_published_example_learns_in_a_pipeline(tmp_path):
    skip_without_the_hub(NAME, "facebook/dinov2-small")
    keys = ["training.pipeline_parallel=2", "training.pipeline_split=[1,8]", "training.processes=2"]
    keys += ["training.steps=6", "logging.every_steps=1", "logging.plots=false", "training.device=cpu"]
    folder = ROOT / "docs/examples/image_text"
    cli("--config-dir", "conf", "experiment=published", *keys, f"run_dir={tmp_path}", cwd=folder)
    assert summary(tmp_path)["val"]["loss"] < rows(tmp_path)[0]["loss"] - 1
