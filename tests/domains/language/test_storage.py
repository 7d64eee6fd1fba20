"""Damaged tokens are made again, and a failed export leaves the earlier one."""

from pathlib import Path

import pytest
import transformers

import runner
from runner.store.model_file import write_pretrained
from tests.domains.language.harness import config
from tests.support.runs import assert_same_bits


def test_damaged_tokens_are_made_again(tmp_path, hub, pairs):
    runner.run(config(tmp_path / "whole", hub["llama"], pairs[0]))
    runner.run(config(tmp_path / "run", hub["llama"], pairs[0], "training.stop_at_step=1"))
    (tokens,) = tmp_path.glob("run/assets/*/tokens")
    tokens.write_bytes(bytes(tokens.stat().st_size))
    runner.run(config(tmp_path / "run", hub["llama"], pairs[0]))
    assert_same_bits(tmp_path / "run", tmp_path / "whole")


def test_a_failed_export_leaves_the_earlier_one(tmp_path, hub):
    class Failing:
        def save_pretrained(self, folder):
            Path(folder).mkdir()
            Path(folder, "config.json").write_text("{")
            raise RuntimeError("Cut short.")

    write_pretrained(transformers.AutoModelForCausalLM.from_pretrained(hub["llama"]), tmp_path / "model")
    before = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    with pytest.raises(RuntimeError, match="Cut short"):
        write_pretrained(Failing(), tmp_path / "model")
    assert {path: path.read_bytes() for path in tmp_path.glob("*/*")} == before
