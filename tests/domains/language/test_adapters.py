"""LoRA on dense models and on mixtures of experts, and its two exports."""

import copy
import json
import shutil

import peft
import pytest
import torch
import transformers

import runner
from runner.experiment.export import ExportOptions, export_model
from tests.domains.language.harness import config
from tests.domains.language.mixtures import FAMILIES, opened, write_mixture
from tests.support.marks import slow_except
from tests.support.runs import assert_same_bits, weights

LORA = "model.lora.rank=2"
IDS = torch.tensor([[5, 9, 2, 77, 130, 8]])
AUTO = transformers.AutoModelForCausalLM


def export(run, format, output, **keys):
    return export_model(run, ExportOptions(format=format, output=str(output)), keys, launcher=None)[0]


@torch.no_grad()
def assert_exports_give_the_runs_logits(run, base, dtype=torch.float32, tolerance=1e-5):
    expected = runner.load(run)(IDS)
    assert (expected - opened(AUTO, base, dtype=dtype)(IDS).logits).abs().max() > 100 * tolerance
    merged, adapter = (export(run, name, run / name) for name in ("transformers", "adapter"))
    for model in (
        opened(AUTO, merged, dtype=dtype),
        opened(peft.AutoPeftModelForCausalLM, adapter, dtype=dtype),
        peft.PeftModel.from_pretrained(opened(AUTO, base, dtype=dtype), adapter),
    ):
        torch.testing.assert_close(model(IDS).logits, expected, atol=tolerance, rtol=0)


def adapted(run):
    """The shapes of the trained `lora_B` in the first layer, by the name of the module that they adapt."""
    trained = {name: x for name, x in weights(run).items() if ".0." in name and "lora_B" in name and x.any()}
    return {name.split(".0.")[1].split(".lora_B")[0] for name in trained}


@pytest.mark.parametrize("family", slow_except(FAMILIES, "mixtral"))
def test_lora_trains_and_exports_each_family(hub, pairs, tmp_path, family):
    base = write_mixture(tmp_path / "base", family, hub["llama"])
    runner.run(config(tmp_path / "run", base, pairs[0], LORA))
    assert_exports_give_the_runs_logits(tmp_path / "run", base)


@pytest.mark.parametrize(
    ("family", "layers", "precision", "expected"),
    [
        ("gpt_oss", "gate_up_proj,down_proj,router", "fp64", {"experts", "experts.base_layer", "router"}),
        (
            "qwen2_moe",
            "experts.down_proj,shared_expert.up_proj",
            "fp32",
            {"experts", "shared_expert.up_proj"},
        ),
    ],
)
def test_layers_can_name_experts_and_routers(hub, pairs, tmp_path, family, layers, precision, expected):
    base, run = write_mixture(tmp_path / "base", family, hub["llama"]), tmp_path / "run"
    keys = [LORA, f"model.lora.layers=[{layers}]", f"training.precision={precision}"]
    runner.run(config(run, base, pairs[0], *keys))
    assert adapted(run) == {f"mlp.{name}" for name in expected}
    assert_exports_give_the_runs_logits(run, base, torch.float64 if precision == "fp64" else torch.float32)


@pytest.mark.slow
def test_adapters_on_half_precision_experts_resume_and_export(hub, pairs, tmp_path):
    base = write_mixture(tmp_path / "base", "olmoe", hub["llama"], torch.bfloat16)
    for name, *keys in (["whole"], ["run", "training.stop_at_step=1"], ["run"]):
        runner.run(config(tmp_path / name, base, pairs[0], LORA, "training.precision=bf16", *keys))
    assert_same_bits(tmp_path / "run", tmp_path / "whole")
    assert {"mlp.experts", "mlp.experts.base_layer", "mlp.gate"} <= adapted(tmp_path / "run")
    assert_exports_give_the_runs_logits(tmp_path / "run", base)


def test_merging_leaves_the_model_as_it_is(hub, pairs, tmp_path):
    runner.run(config(tmp_path / "run", hub["gpt2"], pairs[0], LORA, "model.dropout=0.1"))
    assert_exports_give_the_runs_logits(tmp_path / "run", hub["gpt2"])
    model = runner.load(tmp_path / "run")
    before = copy.deepcopy(model)
    model.save_pretrained(tmp_path / "out")
    torch.testing.assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0)
    assert model.model.config == before.model.config
    assert torch.equal(model(IDS), before(IDS))
    assert all(path.is_file() for path in (tmp_path / "out").iterdir())


def test_an_adapter_names_its_base_and_holds_the_tokenizer(hub, pairs, tmp_path, monkeypatch):
    cache, commit = tmp_path / "cache/models--me--tiny", "a" * 40
    shutil.copytree(hub["llama"], cache / "snapshots" / commit)
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    runner.run(config(tmp_path / "run", "me/tiny", pairs[0], LORA, "training.steps=1"))
    (cache / "refs/main").write_text("b" * 40)
    folder = export(tmp_path / "run", "adapter", tmp_path / "out")
    written = json.loads((folder / "adapter_config.json").read_text())
    assert (written["base_model_name_or_path"], written["revision"]) == ("me/tiny", commit)
    assert transformers.AutoTokenizer.from_pretrained(folder).eos_token == "<end>"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([], "trained without model.lora.rank"),
        ([LORA, "model.pretrained=false"], "other values in model.embed_tokens.weight"),
        ([LORA, "model.config={rms_norm_eps: 0.1, attention_dropout: 0.1}"], r"changes rms_norm_eps\."),
    ],
)
def test_an_adapter_that_would_be_another_model_is_refused(hub, pairs, tmp_path, keys, message):
    runner.run(config(tmp_path / "run", hub["llama"], pairs[0], "training.steps=0", *keys))
    with pytest.raises(runner.InputError, match=f"{message}.*format=transformers"):
        export(tmp_path / "run", "adapter", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_an_adapter_needs_the_base_that_it_was_trained_on(hub, pairs, tmp_path):
    base, other = (shutil.copytree(hub["llama"], tmp_path / name) for name in ("base", "other"))
    model = AUTO.from_pretrained(other)
    model.lm_head.weight.data *= 2
    model.save_pretrained(other)
    runner.run(config(tmp_path / "first", other, pairs[0], LORA, "training.steps=1"))
    runner.run(config(run := tmp_path / "run", base, pairs[0], LORA, f"init_from={tmp_path}/first"))
    with pytest.raises(runner.InputError, match=r"other values in lm_head.weight.*init_from.*base=FOLDER"):
        export(run, "adapter", tmp_path / "out")
    shutil.rmtree(base)
    with pytest.raises(runner.InputError, match="If it has moved, give base=FOLDER"):
        export(run, "adapter", tmp_path / "out")
    model = peft.AutoPeftModelForCausalLM.from_pretrained(
        export(run, "adapter", run / "out", base=str(other))
    )
    torch.testing.assert_close(model(IDS).logits, runner.load(run)(IDS))


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.lora.dropout=0.1", "model.lora.dropout=0.1: adapters on experts"),
        ("model.lora.layers=[gate_proj]", "model.lora.layers.*up_proj"),
        ("model.lora.layers=[gate_up]", "no such layer.*gate_up_proj"),
    ],
)
def test_a_mistake_with_experts_is_named(hub, pairs, tmp_path, key, message):
    base = write_mixture(tmp_path / "base", "qwen2_moe", hub["llama"])
    with pytest.raises(runner.InputError, match=message):
        runner.run(config(tmp_path / "run", base, pairs[0], LORA, key))
