"""The balance loss of a mixture of experts is transformers' own, and it and the load ignore the layout."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers

import runner
from runner.domains.language import CausalLM
from runner.domains.language.task import NextToken
from tests.domains.language.harness import config
from tests.domains.language.mixtures import FAMILIES, opened, write_mixture
from tests.support.devices import ON_DEVICE, num_ranks
from tests.support.runs import assert_same_result, rows, summary, train_all, weights

AUTO = transformers.AutoModelForCausalLM
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
WHOLE, FP64, LORA = "training.batch_size=7", "training.precision=fp64", "model.lora.rank=2"


@pytest.fixture(scope="module")
def mixtral(hub, tmp_path_factory):
    return write_mixture(tmp_path_factory.mktemp("moe") / "mixtral", "mixtral", hub["llama"], **BALANCED)


def by_transformers(folder, records, dtype=torch.float32):
    """Returns the model, its output on one padded batch, and the load (layers, experts) of its experts."""
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), opened(AUTO, folder, dtype=dtype)
    prompts = [tokenizer(record["prompt"]).input_ids for record in records]
    ends = [[*tokenizer(record["completion"]).input_ids, tokenizer.eos_token_id] for record in records]
    padded = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_value=-100)
    ids = padded([torch.tensor(prompt + end) for prompt, end in zip(prompts, ends, strict=True)])
    labels = padded([torch.tensor([-100] * len(p) + end) for p, end in zip(prompts, ends, strict=True)])
    mask, load = ids >= 0, []
    for name, layer in model.named_modules():
        if name.endswith(".experts"):
            layer.register_forward_pre_hook(
                lambda _, inputs: load.append(inputs[1][mask.flatten()].flatten().bincount(minlength=4))
            )
    return model, model(ids.clamp(0), attention_mask=mask, labels=labels), torch.stack(load).double()


def logged(run, *prefixes):
    entries = (row for row in rows(run) if row["split"] == "train")
    return [{key: value for key, value in row.items() if key.startswith(prefixes)} for row in entries]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_first_loss_and_the_load_are_those_of_transformers(hub, pairs, tmp_path, family):
    base, run = write_mixture(tmp_path / "base", family, hub["llama"], **BALANCED), tmp_path / "run"
    runner.run(config(run, base, pairs[0], WHOLE, "training.steps=1", "training.micro_batch_size=4"))
    (_, output, load), first = by_transformers(base, pairs[1]), rows(run)[0]
    assert first["loss"] == pytest.approx(output.loss.item(), rel=1e-6)
    assert ("loss/balance" in first) == (family != "deepseek_v3")
    assert [first[f"experts/load/{n}"] for n in range(4)] == pytest.approx(
        (load.sum(0) / load.sum()).tolist()
    )
    assert first["experts/imbalance"] == pytest.approx(float((load.amax(1) / load.mean(1)).max()))
    assert first["experts/idle"] == float((load == 0).double().mean())


@pytest.mark.parametrize("has_few_shapes", [False, True])
def test_the_gradient_is_that_of_transformers(mixtral, pairs, tmp_path, monkeypatch, has_few_shapes):
    collate = NextToken.collate

    def padded(task, samples, draw):
        return collate(task, samples, replace(draw, few_shapes=has_few_shapes and draw.training))

    monkeypatch.setattr(NextToken, "collate", padded)
    keys = [WHOLE, FP64, "training.steps=1", "training.micro_batch_size=4", "training.max_grad_norm=null"]
    keys += ["training.activation_checkpointing=true", "schedule.warmup_ratio=0", "schedule.start_lr=1.0"]
    runner.run(
        config(tmp_path / "run", mixtral, pairs[0], *keys) | {"optimizer": {"_target_": "torch.optim.SGD"}}
    )
    model, output, _ = by_transformers(mixtral, pairs[1], torch.float64)
    output.loss.backward()
    expected = {f"model.{name}": (p - p.grad).detach() for name, p in model.named_parameters()}
    # transformers computes its loss in float32.
    torch.testing.assert_close(weights(tmp_path / "run"), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("weighting", ["sample", "token"])
def test_the_balance_loss_counts_each_token_alike_at_any_weighting(mixtral, pairs, tmp_path, weighting):
    keys = [WHOLE, "training.steps=1", f"training.weighting={weighting}", "data.packing=false"]
    runner.run(config(tmp_path / "run", mixtral, pairs[0], *keys, "diagnostics.cost=true"))
    expected = by_transformers(mixtral, pairs[1])[1].aux_loss.item()
    assert rows(tmp_path / "run")[0]["loss/balance"] == pytest.approx(expected, rel=1e-6)


def test_validation_has_the_cross_entropy_alone(mixtral, pairs, tmp_path):
    runner.run(config(tmp_path / "run", mixtral, pairs[0], "training.steps=0"))
    output = by_transformers(mixtral, pairs[1])[1]
    expected = (output.loss - 0.5 * output.aux_loss).item()
    assert summary(tmp_path / "run")["val"]["loss"] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("flag", "micro_batch_size", "passes"), [("true", 7, [True]), ("false", 4, [True, True])]
)
def test_a_second_pass_is_made_only_where_it_is_needed(
    mixtral, pairs, tmp_path, monkeypatch, capsys, flag, micro_batch_size, passes
):
    forward, made = CausalLM.forward, []

    def counted(self, *arguments, **keywords):
        made.extend([torch.is_grad_enabled()] * self.training)
        return forward(self, *arguments, **keywords)

    monkeypatch.setattr(CausalLM, "forward", counted)
    keys = [f"model.config={{output_router_logits: {flag}}}", f"training.micro_batch_size={micro_batch_size}"]
    runner.run(config(tmp_path / "run", mixtral, pairs[0], WHOLE, "training.steps=1", *keys))
    assert made == passes
    first, console = rows(tmp_path / "run")[0], capsys.readouterr().out
    assert ("loss/balance" in first) == (flag == "true")
    assert console.count("+model.config.output_router_logits=true") == (flag == "false")
    assert "experts/load/3" in first
    assert "experts/" not in console


@pytest.mark.slow
def test_layouts_give_one_processs_weights_losses_and_load(mixtral, pairs, tmp_path):
    def run(name, model, *layout):
        keys = [FP64, "training.steps=2", *models[model], *(f"training.{key}" for key in layout)]
        return config(tmp_path / name, mixtral, pairs[0], *keys)

    models = {"whole": [], "lora": [LORA], "plain": ["model.balance_loss=false"]}
    models["tied"] = ["model.pretrained=false", "model.config={tie_word_embeddings: true}"]
    layouts = [
        ("whole", "zero_stage=0"),
        ("whole", "zero_stage=2", "micro_batch_size=2", "balance=false"),
        ("whole", "zero_stage=3", "micro_batch_size=1", "activation_checkpointing=true"),  # A dummy batch.
        ("lora", "zero_stage=3", "micro_batch_size=2", "activation_checkpointing=true"),
        ("lora", "pipeline_parallel=2", "pipeline_split=[3,1]", "micro_batch_size=2"),
        ("tied", "pipeline_parallel=2", "micro_batch_size=2", "activation_checkpointing=true"),
        ("plain", "pipeline_parallel=2", "micro_batch_size=2"),
    ]
    train_all([run(str(number), *layout) for number, layout in enumerate(layouts)], 2)
    for model in models:
        runner.run(run(model, model))
    for number, (model, *_) in enumerate(layouts):
        split, alone = tmp_path / str(number), tmp_path / model
        assert_same_result(split, alone)
        torch.testing.assert_close(
            *(logged(each, "loss", "grad") for each in (split, alone)), atol=1e-8, rtol=0
        )
        assert logged(split, "experts/") == logged(alone, "experts/")


@pytest.mark.gpu
def test_a_device_agrees_with_the_cpu_on_the_balance_loss(mixtral, pairs, tmp_path):
    keys = [LORA, "training.steps=2", "training.micro_batch_size=2"]
    train_all([config(tmp_path / "device", mixtral, pairs[0], *keys, ON_DEVICE)], num_ranks())
    runner.run(config(tmp_path / "cpu", mixtral, pairs[0], *keys))
    torch.testing.assert_close(*(logged(tmp_path / n, "loss") for n in ("device", "cpu")), rtol=1e-3, atol=0)


def test_a_model_with_the_balance_loss_generates_from_padded_prompts(mixtral):
    model = CausalLM(name="tiny", config=json.loads((mixtral / "config.json").read_text())).model
    ids, mask = torch.tensor([[0, 5, 6], [4, 5, 6]]), torch.tensor([[0, 1, 1], [1, 1, 1]])
    assert model.generate(ids, attention_mask=mask, min_new_tokens=2, max_new_tokens=2).shape == (2, 5)


def test_another_formula_is_refused():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    entries = sizes | BALANCED | {"model_type": "doge", "is_moe": True, "num_experts": 16, "vocab_size": 8}
    with pytest.raises(runner.InputError, match=r"model.balance_loss=true.*formula.*Set it to false"):
        CausalLM(name="doge", pretrained=False, config=entries | {"num_experts_per_tok": 2})
