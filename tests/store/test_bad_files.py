"""Stored files that are cut short, or claim what they should not."""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import runner
from runner.store.model_file import read_model

SAMPLE = Path(__file__).parent / "formats" / "1"
MODEL = SAMPLE / "initial.safetensors"


@pytest.mark.parametrize("name", ["../../initial.safetensors", str(MODEL)])
def test_a_manifest_cannot_point_outside_its_folder(tmp_path, name):
    folder = shutil.copytree(SAMPLE, tmp_path / "run") / "checkpoints" / "step_00000004"
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["sha256"]
    content = MODEL.read_bytes()
    manifest["files"][name] = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    manifest["sha256"] = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(runner.InputError, match="outside its folder"):
        runner.load(folder)


DAMAGE = {
    "empty": lambda content: b"",
    "cut short": lambda content: content[:-8],
    "a terabyte of header": lambda content: (1 << 40).to_bytes(8, "little") + content[8:],
    "newer": lambda content: content.replace(b'format\\": 1', b'format\\": 9'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_model_file_is_named(tmp_path, damage):
    (tmp_path / "mine.safetensors").write_bytes(DAMAGE[damage](MODEL.read_bytes()))
    with pytest.raises(runner.InputError, match=r"mine\.safetensors"):
        runner.load(tmp_path / "mine.safetensors")


@pytest.mark.parametrize("size", [{"n_layers": 10**9}, {"n_hidden": 10**4}, {"n_hidden": 10**14}])
def test_a_recipe_cannot_claim_more_than_its_weights(tmp_path, size):
    saved = read_model(MODEL)
    recipe = saved.recipe | {"network": saved.recipe["network"] | size}
    replace(saved, recipe=recipe).write(tmp_path / "mine.safetensors")
    with pytest.raises(runner.InputError, match=r"mine\.safetensors describes a"):
        runner.load(tmp_path / "mine.safetensors")
