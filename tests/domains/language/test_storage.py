"""A LoRA run stores its base once, damaged tokens are made again, and a failed export loses nothing."""

from pathlib import Path

import pytest
import torch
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


def test_a_lora_run_takes_little_more_than_its_published_base(tmp_path, hub, pairs):
    base, run = tmp_path / "base", tmp_path / "run"
    sizes = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 256, "vocab_size": 6000}
    architecture = transformers.AutoConfig.from_pretrained(hub["llama"], **sizes, tie_word_embeddings=True)
    torch.manual_seed(0)
    published = transformers.AutoModelForCausalLM.from_config(architecture, dtype=torch.bfloat16)
    published.save_pretrained(base)
    transformers.AutoTokenizer.from_pretrained(hub["llama"]).save_pretrained(base)
    keys = ["model.lora.rank=1", "best.keep=1", "training.ema_decay=0.5", "validation.every_steps=1"]
    runner.run(config(run, base, pairs[0], *keys))
    size = sum(path.stat().st_size for path in run.rglob("*"))
    assert size <= 1.2 * (base / "model.safetensors").stat().st_size
    for weights in ("last", "best_ema"):
        table = runner.load(run, weights=weights).model.get_input_embeddings().weight
        torch.testing.assert_close(table, published.get_input_embeddings().weight.float(), atol=0, rtol=0)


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
