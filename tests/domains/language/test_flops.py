"""The logged FLOPs follow the lengths of the texts, the images, the adapters and the experts."""

import random

import pytest

import runner
from tests.domains.language.harness import config, write_conversations, write_lines, write_model
from tests.domains.language.mixtures import write_mixture
from tests.support.flops import counted_run

ONE_PASS = ["diagnostics.cost=true", "training.batch_size=20", "training.steps=2", "data.max_length=256"]
UNPADDED = "training.micro_batch_size=1"


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    """Their lengths are log-normal, so attention is a small part of some and most of others."""
    generator = random.Random(0)
    lengths = [min(int(generator.lognormvariate(3, 1)) + 2, 250) for _ in range(40)]
    return write_lines(tmp_path_factory.mktemp("texts") / "t.jsonl", [{"text": "a" * n} for n in lengths])


@pytest.mark.parametrize("keys", [[], ["model.lora.rank=2"]], ids=["whole", "lora"])
@pytest.mark.slow
def test_texts_of_very_different_lengths(texts, tmp_path, keys):
    base = write_model(tmp_path / "base", "llama", max_position_embeddings=256, num_key_value_heads=1)
    result, counted = counted_run(config(tmp_path / "run", base, texts, *ONE_PASS, UNPADDED, *keys))
    assert result["flops"] == pytest.approx(counted, rel=0.01)


@pytest.mark.slow
def test_fused_experts_count_as_single_ones_do(hub, pairs, tmp_path):
    base = write_mixture(tmp_path / "base", "olmoe", hub["llama"])
    keys = ["diagnostics.cost=true", "training.batch_size=7", "training.steps=1"]
    one_by_one = config(tmp_path / "single", base, pairs[0], *keys, UNPADDED, "training.precision=fp64")
    result, counted = counted_run(one_by_one)
    fused = runner.run(config(tmp_path / "fused", base, pairs[0], *keys))
    assert fused["flops"] == pytest.approx(result["flops"])
    assert fused["flops"] == pytest.approx(counted, rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [[], ["model.freeze_encoder=true"]], ids=["whole", "frozen"])
def test_conversations_with_any_number_of_images(vision_hub, tmp_path, keys):
    write_conversations(path := tmp_path / "chat.jsonl", [0, 2, 0, 0, 1, 3, 0, 1, 0, 0] * 4)
    run = config(tmp_path / "run", vision_hub["idefics3"], path, *ONE_PASS, UNPADDED, *keys)
    result, counted = counted_run(run)
    assert result["flops"] == pytest.approx(counted, rel=0.03)
