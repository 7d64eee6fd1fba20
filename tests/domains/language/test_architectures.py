"""Tiny random models of many architectures, from their first loss to their export."""

import peft
import pytest
import torch
import transformers

import runner
from runner.domains.language import packing, published
from tests.domains.language.harness import (
    SIZES,
    chat_loss_by_transformers,
    config,
    write_conversations,
    write_model,
    write_vision_model,
)
from tests.support.forks import command
from tests.support.marks import slow
from tests.support.runs import assert_same_bits, rows

DENSE = {"intermediate_size": 16, "num_key_value_heads": 1, "max_position_embeddings": 64}
EXPERTS = DENSE | {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.1}
NO_DROPOUT = {"dropout": 0.0, "attention_dropout": 0.0}
TEXT_MODELS = {
    "gpt2": {"max_position_embeddings": 64},
    "llama": DENSE,
    "gemma2": DENSE | {"head_dim": 4, "sliding_window": 8},
    "opt": NO_DROPOUT | {"ffn_dim": 16, "word_embed_proj_dim": 8, "max_position_embeddings": 64},
    "bloom": {"max_position_embeddings": 64},
    "mixtral": EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8, "head_dim": 4},
}
VISION_MODELS = ["idefics3", "llava", "gemma3"]


@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        ("llama", False),
        ("idefics3", True),
        *(slow(kind, False) for kind in ("gpt2", "gemma2", "opt", "mixtral", "llava", "gemma3")),
        *(slow(kind, True) for kind in ("bloom", "qwen3_moe", "gemma3")),
    ],
)
def test_a_model_trains_resumes_and_exports_as_transformers_computes_it(tmp_path, kind, lora):
    base, path, run = tmp_path / "base", tmp_path / "chat.jsonl", tmp_path / "run"
    sees = kind in VISION_MODELS
    write_vision_model(base, kind) if sees else write_model(base, kind, **TEXT_MODELS[kind])
    records = write_conversations(path, [0, 1, 2, 1, 0] if sees else [0] * 5)
    keys = ["data.max_length=null", "training.steps=2", *["model.lora.rank=2"] * lora]
    scores = runner.run(config(run, base, path, *keys))["val"]
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    first = chat_loss_by_transformers(auto.from_pretrained(base), base, records, tmp_path)
    assert rows(run)[0]["loss"] == pytest.approx(first, rel=1e-5)
    assert rows(run)[1]["loss"] < first

    runner.run(config(tmp_path / "resumed", base, path, *keys, "training.stop_at_step=1"))
    runner.run(config(tmp_path / "resumed", base, path, *keys))
    assert_same_bits(tmp_path / "resumed", run)

    for name in ["transformers", "adapter"][: 1 + lora]:
        command("export", run, f"format={name}", f"output={tmp_path / name}")
        model = auto.from_pretrained(base if name == "adapter" else tmp_path / name)
        model.config.output_router_logits = False  # Validation has no balance loss.
        if name == "adapter":
            model = peft.PeftModel.from_pretrained(model, tmp_path / name)
        exported = chat_loss_by_transformers(model, tmp_path / name, records, tmp_path)
        assert exported == pytest.approx(scores["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("llama", "packs"),
        ("gpt_neo", "packs"),
        ("mixtral", "packs"),
        ("gemma3", "packs"),
        ("bloom", "pads"),
        ("mamba", "pads"),
        ("bert", "sees_ahead"),
        ("paligemma", "sees_ahead"),
    ],
)
def test_packing_is_judged_at_the_published_size_without_drawing_from_the_generator(kind, expected):
    entries, state = transformers.AutoConfig.for_model(kind).to_dict(), torch.get_rng_state()
    assert packing.verdict(entries, vision=False) == expected
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("keys", [[], slow(["training.precision=bf16", "training.steps=0"])], ids=str)
def test_a_model_that_cannot_be_packed_is_padded_or_refused(tmp_path, pairs, keys):
    base = write_model(tmp_path / "base", "bloom", initializer_range=0.02)
    with pytest.raises(runner.InputError, match=r"data\.packing=true: this model lets packed samples see"):
        runner.run(config(tmp_path / "packed", base, pairs[0], "data.packing=true", *keys))
    default = runner.run(config(tmp_path / "default", base, pairs[0], *keys))
    padded = runner.run(config(tmp_path / "padded", base, pairs[0], "data.packing=false", *keys))
    assert default["val"] == padded["val"]


def test_a_packed_row_keeps_to_the_models_positions(tmp_path):
    base = write_model(tmp_path / "base", "gpt_neo", attention_types=[[["global", "local"], 1]])
    most = SIZES["max_position_embeddings"]
    assert packing.verdict(published.whole_config(str(base), None, {}), vision=False) == "packs"
    path = tmp_path / "a.jsonl"
    path.write_text("".join(f'{{"text": "{"a" * length}"}}\n' for length in (most - 1, most - 1, 3, 3)))
    packed = runner.run(config(tmp_path / "packed", base, path, "data.packing=true"))
    padded = runner.run(config(tmp_path / "padded", base, path, "data.packing=false"))
    assert packed["val"] == pytest.approx(padded["val"], rel=1e-5)
