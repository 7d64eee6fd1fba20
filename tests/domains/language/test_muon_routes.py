"""Muon leaves embeddings and output heads to AdamW, and orthogonalises each expert by itself."""

import re

import pytest
import torch
import transformers
import yaml
from torch import nn

import runner
from runner.optim import AdaMuon, HybridMuon
from runner.optim.layers import roles_in
from tests.domains.language.harness import config
from tests.support.forks import command
from tests.support.runs import assert_same_bits, assert_same_result, last_checkpoint, train_all

SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}
TEXT = SMALL | {"vocab_size": 20, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
EXPERTS = TEXT | {"num_key_value_heads": 2, "num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 4}
PICTURES = SMALL | {"image_size": 8, "patch_size": 4}
both_muons = pytest.mark.parametrize("kind", [AdaMuon, HybridMuon])


def built(name, auto=transformers.AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    return auto.from_config(transformers.AutoConfig.for_model(name, **options))


def routed(kind, model, **options):
    tensors = dict(model.named_parameters())
    names = {tensor: name for name, tensor in tensors.items()}
    aliases = {path: names[tensor] for path, tensor in model.named_parameters(remove_duplicate=False)}
    optimizer = kind(model.named_parameters(), **options)
    optimizer.assign_routes(roles_in(model, aliases, tensors))
    return optimizer


def on_adamw(kind, model, **options):
    return {name for name, route in routed(kind, model, **options).routes().items() if route == "adamw"}


@both_muons
def test_embeddings_and_heads_go_to_adamw_whatever_their_names(kind):
    assert on_adamw(kind, built("gpt2", **TEXT | {"n_inner": 12})) == {
        "transformer.wte.weight",
        "transformer.wpe.weight",
    }
    # The wrapper's last linear layer is not the head.
    wrapper = nn.ModuleDict({"text": built("gpt_neox", **TEXT), "projection": nn.Linear(8, 8)})
    ends = wrapper.text.get_input_embeddings().weight, wrapper.text.get_output_embeddings().weight
    names = {name for name, tensor in wrapper.named_parameters() if any(tensor is end for end in ends)}
    assert on_adamw(kind, wrapper) == names
    assert len(names) == 2


@both_muons
def test_a_vision_encoders_patches_and_positions_go_to_adamw(kind):
    text = TEXT | {"model_type": "llama"}
    model = built(
        "idefics3", transformers.AutoModelForImageTextToText, text_config=text, vision_config=PICTURES
    )
    assert on_adamw(kind, model) == {
        "model.vision_model.embeddings.patch_embedding.weight",
        "model.vision_model.embeddings.position_embedding.weight",
        "model.text_model.embed_tokens.weight",
        "lm_head.weight",
    }
    assert on_adamw(kind, built("vit", transformers.AutoModel, **PICTURES)) >= {
        "embeddings.position_embeddings",
        "embeddings.patch_embeddings.projection.weight",
    }


@both_muons
def test_a_plain_model_and_the_ways_to_overrule_its_layers(kind):
    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20), nn.Linear(20, 8), nn.Linear(8, 20))
    assert on_adamw(kind, model) == {"0.weight", "3.weight"}
    assert on_adamw(kind, model, routes={"3.weight": "muon"}) == {"0.weight"}
    model.route_by_layer = False
    assert on_adamw(kind, model) == set()


@both_muons
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_each_fused_expert_is_updated_like_a_matrix_of_its_own(kind, name):
    model = built(name, **EXPERTS).double()
    optimizer = routed(kind, model)
    routes = {path.partition(".mlp.")[2]: route for path, route in optimizer.routes().items()}
    assert routes["router.weight" if name == "gpt_oss" else "gate.weight"] == (1, 3, 8)
    assert name == "mixtral" or routes["experts.down_proj_bias"] == "adam"
    fused = model.model.layers[0].mlp.experts.gate_up_proj
    fused.grad = torch.randn_like(fused) * torch.tensor([1.0, 100.0, 0.0])[:, None, None]
    apart = [matrix.clone() for matrix in fused.detach()]
    for matrix, gradient in zip(apart, fused.grad, strict=True):
        matrix.grad = gradient.clone()
    optimizer.step()
    kind([(f"w{number}", matrix) for number, matrix in enumerate(apart)]).step()
    torch.testing.assert_close(fused.detach(), torch.stack(apart), atol=1e-14, rtol=0)


def on_adam_in(run):
    """The parameters for which the last checkpoint has Adam's state, without the vectors."""
    state = last_checkpoint(run).tensors.within("optimizer")
    return {name.partition("/")[0] for name in state if name.endswith("/exp_avg") and state[name].ndim > 1}


@pytest.mark.slow
def test_a_run_takes_these_routes_at_any_layout(tmp_path, hub, pairs):
    keys = [hub["llama"], pairs[0], "optimizer=hybrid_muon", "training.precision=fp64", "training.steps=2"]
    runner.run(config(tmp_path / "alone", *keys))
    assert on_adam_in(tmp_path / "alone") == {"model.model.embed_tokens.weight", "model.lm_head.weight"}
    layouts = {"sharded": "training.zero_stage=3", "staged": "training.pipeline_parallel=2"}
    train_all([config(tmp_path / name, *keys, key) for name, key in layouts.items()], 2)
    for name in layouts:
        assert_same_result(tmp_path / name, tmp_path / "alone", 1e-6)


def test_adapters_train_as_matrices(tmp_path, hub, pairs):
    runner.run(config(tmp_path, hub["llama"], pairs[0], "optimizer=ada_muon", "model.lora.rank=2"))
    routes = re.findall(r"\.lora_[AB]\.default\.weight: (\w+)", (tmp_path / "run.log").read_text())
    assert routes == ["muon"] * 28
    assert all(tensor.isfinite().all() and tensor.any() for tensor in runner.load(tmp_path).parameters())


def test_a_run_of_format_1_resumes_with_its_own_routes(tmp_path, hub, pairs):
    keys = [hub["llama"], pairs[0], "optimizer=hybrid_muon", "optimizer.route_by_layer=false"]
    runner.run(config(tmp_path / "whole", *keys))
    runner.run(config(tmp_path / "old", *keys, "training.stop_at_step=1"))
    stored = yaml.safe_load((tmp_path / "old/config.yaml").read_text())
    del stored["format"], stored["optimizer"]["route_by_layer"]
    (tmp_path / "old/config.yaml").write_text(yaml.safe_dump(stored, sort_keys=False))
    command("resume", tmp_path / "old")
    assert on_adam_in(tmp_path / "old") == set()
    assert_same_bits(tmp_path / "old", tmp_path / "whole")
