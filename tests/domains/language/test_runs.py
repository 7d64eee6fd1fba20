import json
import math
import shutil
from functools import partial

import pytest
import torch
import transformers

import runner
from tests.domains.language.harness import config, loss_by_transformers, write_model
from tests.parallel.harness import assert_layouts_equal_one_process
from tests.support.devices import ON_DEVICE, num_ranks
from tests.support.forks import command
from tests.support.layouts import assert_layouts_are_exact
from tests.support.marks import slow
from tests.support.runs import (
    assert_same_bits,
    assert_same_result,
    cli,
    rows,
    summary,
    train_all,
    weights,
)

LORA = "model.lora.rank=2"


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("gpt2", []),
        slow("llama", [LORA]),
        slow("llama", ["data.packing=false", "training.micro_batch_size=3"]),
    ],
    ids=str,
)
def test_the_first_loss_and_the_exports_are_those_of_transformers(hub, pairs, tmp_path, kind, keys):
    (path, records), run = pairs, tmp_path / "run"
    scores = runner.run(config(run, hub[kind], path, "training.batch_size=7", *keys))["val"]
    assert rows(run)[0]["loss"] == pytest.approx(loss_by_transformers(hub[kind], records), rel=1e-6)
    assert scores["loss"] < rows(run)[0]["loss"]
    assert scores["perplexity"] == pytest.approx(math.exp(scores["loss"]))
    cli("export", run, "format=transformers", cwd=tmp_path)
    assert loss_by_transformers(run / "export/model", records) == pytest.approx(scores["loss"], rel=1e-6)
    ids = torch.tensor([[5, 9, 2]])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(run / "export/model")(ids).logits
    torch.testing.assert_close(runner.load(run)(ids), theirs)


def test_a_tied_weight_is_counted_once(hub, pairs, tmp_path, capsys):
    runner.run(config(tmp_path, hub["gpt2"], pairs[0], "training.steps=0"))
    count = transformers.AutoModelForCausalLM.from_pretrained(hub["gpt2"]).num_parameters()
    assert f"Total params: {count:,}\nTrainable params: {count:,}\n" in capsys.readouterr().out


@pytest.mark.parametrize("weighting", ["sample", "token", "label"])
def test_each_weighting_is_its_mean(hub, pairs, tmp_path, weighting):
    path, records = pairs
    keys = ["training.batch_size=7", "training.steps=1", f"training.weighting={weighting}"]
    runner.run(config(tmp_path / "run", hub["gpt2"], path, *keys))
    losses = torch.tensor([loss_by_transformers(hub["gpt2"], [record]) for record in records])
    prompts, ends = (torch.tensor([len(r[key].encode()) for r in records]) for key in records[0])
    shares = {"sample": torch.ones(7), "token": prompts + ends + 1, "label": ends + 1}[weighting]
    assert rows(tmp_path / "run")[0]["loss"] == pytest.approx(float((losses * shares).sum() / shares.sum()))


@pytest.mark.slow
def test_a_run_needs_its_source_only_at_the_first_start(hub, pairs, tmp_path):
    source, path = shutil.copytree(hub["gpt2"], tmp_path / "source"), pairs[0]
    keys = [LORA, "model.dropout=0.1", "training.ema_decay=0.5", "checkpoint.every_steps=1"]
    runner.run(config(tmp_path / "whole", source, path, *keys))
    runner.run(config(tmp_path / "resumed", source, path, *keys, "training.stop_at_step=1"))
    shutil.rmtree(source)
    cli("resume", "resumed", cwd=tmp_path)
    assert_same_bits(tmp_path / "resumed", tmp_path / "whole")
    scores = json.loads(cli("evaluate", "resumed", cwd=tmp_path).stdout.splitlines()[-1])
    assert scores["loss"] == summary(tmp_path / "whole")["val"]["loss"]
    cli("predict", "resumed", cwd=tmp_path)
    lines = (tmp_path / "resumed/predictions/predictions.jsonl").read_text().splitlines()
    losses = torch.tensor([loss for line in lines for loss in json.loads(line)["loss"]])
    assert float(losses.mean()) == pytest.approx(scores["loss"])
    cli("export", "resumed", "format=transformers", "output=out", cwd=tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").eos_token == "<end>"
    told = cli("export", "resumed", "format=transformers", "output=out", cwd=tmp_path, status=2).stderr
    assert "is in use" in told


def test_a_run_records_the_hubs_commit_and_keeps_to_it(hub, pairs, tmp_path, monkeypatch, capsys):
    cache, commits = tmp_path / "cache/models--me--tiny", {"gpt2": "a" * 40, "llama": "b" * 40}
    for kind, commit in commits.items():
        shutil.copytree(hub[kind], cache / "snapshots" / commit)
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(commits["gpt2"])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    runner.run(config(tmp_path / "first", "me/tiny", pairs[0]))
    recorded = json.loads((tmp_path / "first/provenance.json").read_text())["hub"]
    assert {(each["name"], each["commit"]) for each in recorded} == {("me/tiny", commits["gpt2"])}
    (cache / "refs/main").write_text(commits["llama"])
    command("reproduce", tmp_path / "first")
    assert "bit for bit" in capsys.readouterr().out
    pins = [f"{key}={commits['gpt2']}" for key in ("model.revision", "data.tokenizer_revision")]
    runner.run(config(tmp_path / "pinned", "me/tiny", pairs[0], *pins))
    assert rows(tmp_path / "pinned") == rows(tmp_path / "first")
    shutil.rmtree(cache)
    assert command("export", tmp_path / "pinned", "format=transformers") == 0


def test_reproduce_takes_the_config_and_tokenizer_from_the_assets(hub, pairs, tmp_path):
    source = shutil.copytree(hub["llama"], tmp_path / "source")
    runner.run(config(tmp_path / "run", source, pairs[0], "model.pretrained=false"))
    with pytest.raises(runner.InputError, match="is a folder"):
        runner.run(config(tmp_path / "other", source, pairs[0], "model.revision=main"))
    shutil.rmtree(source)
    assert "bit for bit" in cli("reproduce", "run", cwd=tmp_path).stdout


@pytest.mark.slow
def test_a_model_file_exports_inside_and_outside_its_run(hub, pairs, tmp_path):
    scores = runner.run(config(tmp_path / "run", hub["llama"], pairs[0], LORA))["val"]
    cli("export", "run", "output=alone.safetensors", cwd=tmp_path)
    for number, file in enumerate(["run/model.safetensors", "alone.safetensors"]):
        cli("export", file, "format=transformers", f"output=out{number}", cwd=tmp_path)
        loss = loss_by_transformers(tmp_path / f"out{number}", pairs[1])
        assert loss == pytest.approx(scores["loss"], rel=1e-6)


@pytest.mark.slow
def test_an_export_is_a_start(hub, pairs, tmp_path):
    scores = runner.run(config(tmp_path / "a", hub["gpt2"], pairs[0]))["val"]
    cli("export", "a", "format=transformers", "output=out", cwd=tmp_path)
    for number, (name, *keys) in enumerate([[tmp_path / "out"], [hub["gpt2"], f"init_from={tmp_path}/out"]]):
        again = runner.run(config(tmp_path / str(number), name, pairs[0], "training.steps=0", *keys))
        assert again["val"] == scores


@pytest.mark.slow
def test_a_half_precision_base_stays_so_under_adapters(pairs, tmp_path):
    source = write_model(tmp_path / "source", "llama", torch.bfloat16)
    keys = [LORA, "training.precision=bf16"]
    train_all([config(tmp_path / "sharded", source, pairs[0], *keys, "training.zero_stage=3")], 2)
    runner.run(config(tmp_path / "alone", source, pairs[0], *keys))
    assert_same_result(tmp_path / "sharded", tmp_path / "alone", 0.05)
    matrices = {
        (".lora_" in name, each.dtype)
        for name, each in weights(tmp_path / "sharded").items()
        if each.ndim > 1
    }
    assert matrices == {(True, torch.float32), (False, torch.bfloat16)}
    cli("export", "sharded", "format=transformers", "output=out", cwd=tmp_path)
    expected = summary(tmp_path / "sharded")["val"]["loss"]
    assert loss_by_transformers(tmp_path / "out", pairs[1]) == pytest.approx(expected, abs=0.02)


def tiny_models(hub, path):
    def model(kind, own, run_dir, *keys):
        return config(
            run_dir, hub[kind], path, "training.blocks=[h.*]" if kind == "gpt2" else "seed=0", *own, *keys
        )

    return {
        "gpt2": partial(model, "gpt2", []),
        "lora": partial(model, "gpt2", [LORA]),
        "llama": partial(model, "llama", ["model.pretrained=false"]),
    }


@pytest.mark.slow
def test_layouts_equal_one_process_and_adapters_resume(hub, pairs, tmp_path):
    layouts = [
        ("lora", "zero_stage=3"),
        ("lora", "pipeline_parallel=2", "pipeline_split=[1,3]", "micro_batch_size=2"),
        ("gpt2", "zero_stage=3", "activation_checkpointing=true"),
        ("gpt2", "pipeline_parallel=2", "micro_batch_size=2"),
        ("llama", "pipeline_parallel=2", "pipeline_split=[3,1]", "activation_checkpointing=true"),
        ("llama", "tensor_parallel=2"),
    ]
    options = {"models": tiny_models(hub, pairs[0]), "optimizers": ["adamw"], "tolerance": 1e-5}
    assert_layouts_are_exact(tmp_path, layouts[:2], 2, **options)
    assert_layouts_equal_one_process(tmp_path, layouts[2:], 2, **options)


@pytest.mark.gpu
def test_a_device_agrees_with_the_cpu(hub, pairs, tmp_path):
    models, ranks = tiny_models(hub, pairs[0]), num_ranks()
    layouts = {"lora": "training.zero_stage=3", "gpt2": f"training.pipeline_parallel={ranks}"}
    train_all([models[n](tmp_path / n, ON_DEVICE, key) for n, key in layouts.items()], ranks)
    for name in layouts:
        runner.run(models[name](tmp_path / f"{name}-cpu"))
        torch.testing.assert_close(
            summary(tmp_path / name)["val"], summary(tmp_path / f"{name}-cpu")["val"], rtol=1e-3, atol=0
        )


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("gpt2", ["model.freeze_encoder=true"], "this model has no image encoder"),
        ("gpt2", ["model.vision=true"], "a gpt2 reads no images"),
        ("gpt2", ["model.config={model_type: bert}"], "its tokens see later ones"),
        ("gpt2", ["data.max_length=33"], "only 32 positions"),
        ("gpt2", ["model.config={n_layers: 1}"], "model.config.n_layers=1: unknown. Did you mean 'n_layer'"),
        ("gpt2", ["model.config={num_hidden_layers: 3}"], "has no weights for transformer.h.2"),
        ("gpt2", ["model.config={vocab_size: 99}"], "has 258 tokens"),
        ("gpt2", ["model.config={model_type: t5}"], "no causal language model"),
        ("gpt2", [LORA, "model.lora.layers=[q_proj]"], "no such layer.*c_attn"),
        ("gpt2", ["model.lora.alpha=4"], "model.lora.rank=null"),
        ("gpt2", ["model.name=/no/such/folder"], "/no/such/folder cannot be opened"),
    ],
)
def test_a_mistake_is_named(hub, pairs, tmp_path, kind, keys, message):
    with pytest.raises(runner.InputError, match=message):
        runner.run(config(tmp_path / "run", hub[kind], pairs[0], *keys))
