"""Ranks that each hold a slice of the tokens compute what one process does, or the model is refused."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import runner
from runner.base.errors import InputError
from runner.config.check import check_config
from runner.config.training import Training
from runner.contracts.losses import Coupling
from runner.data.metrics import Metrics
from runner.data.splitter import BatchSplitter
from runner.domains.language import attention, experts, slicing
from runner.domains.language.batches import TokenSlice
from runner.jobs.coupling import _refuse_split
from runner.parallel.mesh import Mesh
from runner.parallel.world import World
from tests.domains.language.harness import (
    SIZES,
    VISION,
    config,
    loss_by_transformers,
    write_lines,
    write_model,
)
from tests.domains.language.uneven import LONG_ROPE, MIXTURE, WINDOWS, uneven_models
from tests.support.devices import ON_DEVICE, num_ranks
from tests.support.layouts import assert_layouts_are_exact
from tests.support.runs import TINY_DARCY, assert_same_result, compose, summary, train_all

TEXT = SIZES | {"intermediate_size": 16, "pad_token_id": None}
ODD_HEADS = {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3}
ARCHITECTURES = {
    "llama": ODD_HEADS,
    "gpt2": {},
    "opt": {"ffn_dim": 16, "word_embed_proj_dim": 8},
    "mistral": WINDOWS,
    "gemma2": WINDOWS | {"attn_logit_softcapping": 0.5},
    "gpt_oss": MIXTURE | WINDOWS | {"rope_parameters": {"rope_type": "default"}},
    "deepseek_v3": {"kv_lora_rank": 4, "q_lora_rank": 4, "v_head_dim": 6, "num_key_value_heads": 2}
    | {"qk_rope_head_dim": 2, "qk_nope_head_dim": 2},
}
LENGTHS = np.array([6, 13, 2])


def sliceable(model_config, vision=False):
    torch.manual_seed(0)
    auto = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    model = auto.from_config(model_config, dtype=torch.float64, experts_implementation="eager").eval()
    experts.choose_kernel(model)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    plain = copy.deepcopy(model)
    slicing.prepare(model, model_config.to_dict(), vision)
    return model, plain


class ThreadExchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rank, posted, barrier, parts):
        ctx.group, posted[rank] = (rank, posted, barrier), parts
        barrier.wait(60)
        received = torch.stack([posted[other][rank] for other in range(len(parts))])
        barrier.wait(60)
        return received

    @staticmethod
    def backward(ctx, gradient):
        return None, None, None, ThreadExchange.apply(*ctx.group, gradient)


def assert_slices_add_up(model, plain, size, input_ids, **images):
    """The logits of each slice are the plain model's, and the slices' gradients add up to its gradient."""
    width, posted, barrier = input_ids.shape[1], {}, Barrier(size)
    logits = plain(input_ids=input_ids, use_cache=False, **images).logits
    logits[torch.arange(width) < torch.from_numpy(LENGTHS)[:, None]].sin().sum().backward()

    def gradients(rank, model):
        own = TokenSlice.of(np.arange(len(LENGTHS)) * width, LENGTHS, width, rank, size)
        with slicing.sliced(
            model, own, partial(ThreadExchange.apply, rank, posted, barrier), input_ids
        ) as more:
            found = model(input_ids=input_ids, use_cache=False, **images, **more).logits[0, : own.num_tokens]
        found.sin().sum().backward()
        expected = logits.flatten(0, 1)[own.tokens[: own.num_tokens]]
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)  # Some softmax is in single precision.
        return flat_gradient(model)

    with ThreadPoolExecutor(size) as threads:
        total = sum(threads.map(gradients, range(size), [copy.deepcopy(model) for _ in range(size)]))
    assert (total - flat_gradient(plain)).norm() < 1e-5 * total.norm()


def flat_gradient(model):
    return torch.cat([(0 * p if p.grad is None else p.grad).flatten() for p in model.parameters()])


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_slices_give_the_logits_and_gradients_of_whole_samples(kind, monkeypatch):
    monkeypatch.setattr(attention, "_QUERIES", 4)
    model, plain = sliceable(transformers.AutoConfig.for_model(kind, **TEXT | ARCHITECTURES[kind]))
    ids = torch.randint(256, (3, 13))
    for size in (2, 3, 4) if kind in ("llama", "gpt_oss") else (3,):
        assert_slices_add_up(model, copy.deepcopy(plain), size, ids)
    assert torch.equal(model(ids).logits, plain(ids).logits)
    assert "sliced" not in model.config.to_json_string(use_diff=False)


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl"])
def test_images_reach_their_slices(kind, monkeypatch):
    """Gemma's image tokens see later ones. Qwen has three positions, and adds images to a later layer too."""
    monkeypatch.setattr(attention, "_QUERIES", 4)
    ids = torch.randint(200, (3, 13))
    ids[0, 1:5] = ids[1, 6:10] = 259
    if kind == "gemma3":
        sizes = {"text_config": TEXT | WINDOWS, "vision_config": VISION | {"intermediate_size": 8}}
        sizes |= {"mm_tokens_per_image": 4, "image_token_index": 259}
        images = {"pixel_values": torch.randn(2, 3, 8, 8).double(), "token_type_ids": (ids == 259).long()}
    else:
        rope = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
        vision = {"depth": 2, "hidden_size": 8, "num_heads": 2, "intermediate_size": 8, "patch_size": 2}
        vision |= {"out_hidden_size": 8, "deepstack_visual_indexes": [0], "num_position_embeddings": 16}
        sizes = {"text_config": TEXT | rope | {"head_dim": 8, "num_key_value_heads": 1}}
        sizes |= {"vision_config": vision, "image_token_id": 259}
        images = {"pixel_values": torch.randn(32, 24).double(), "mm_token_type_ids": (ids == 259).long()}
        images["image_grid_thw"] = torch.tensor([[1, 4, 4]] * 2)
    model, plain = sliceable(transformers.AutoConfig.for_model(kind, **sizes), vision=True)
    assert_slices_add_up(model, plain, 3, ids, **images)


@pytest.mark.parametrize(
    ("kind", "entries"),
    [
        ("bloom", {}),
        ("mamba", {}),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 1}),
        ("opt", ARCHITECTURES["opt"] | {"layerdrop": 0.1}),
    ],
)
def test_a_model_whose_tokens_meet_elsewhere_is_refused(kind, entries):
    with pytest.raises(InputError, match=r"training\.context_parallel: this model cannot be split"):
        sliceable(transformers.AutoConfig.for_model(kind, **TEXT | entries))


@pytest.mark.parametrize(
    ("ranks", "longest", "expected"),
    [(8, 10, 1), (8, 11, 2), (8, 21, 4), (8, 999, 8), (6, 20, 2), (6, 21, 6), (3, 11, 3), (1, 99, 1)],
)
def test_auto_takes_the_fewest_ranks_that_fit_the_longest_sample(ranks, longest, expected):
    counts, sizes = Mesh(data=ranks).slice_counts("auto"), np.array([3, longest, 9, 4, 8, 7])
    splitter = BatchSplitter(num_ranks=ranks, micro_batch_tokens=10, slice_counts=counts)
    parts = splitter.cut(sizes, sizes)
    assert splitter.num_slices(sizes) == expected
    assert all(
        parts[rank] == parts[group[0]] for group in Mesh(data=ranks).slice_groups(expected) for rank in group
    )
    micro_batches = [positions for part in parts[::expected] for positions in part]
    assert sorted(position for positions in micro_batches for position in positions) == list(range(6))
    assert all(sizes[positions].sum() <= 10 * expected or len(positions) == 1 for positions in micro_batches)


@pytest.mark.parametrize(
    ("kind", "keys"), [("phi3", []), ("phi3", ["data.packing=false"]), ("phimoe", []), ("dynamic", [])]
)
def test_a_sample_gets_the_frequencies_that_it_would_get_alone(kind, keys, tmp_path):
    """Some of the samples are longer than the model's original positions."""
    entries = LONG_ROPE | {"intermediate_size": 8, "pad_token_id": None, "num_key_value_heads": 2}
    if kind == "phimoe":
        scales = {"short_mscale": 1.0, "long_mscale": 2.0, "original_max_position_embeddings": 12}
        entries |= MIXTURE | {"rope_parameters": LONG_ROPE["rope_parameters"] | scales}
    elif kind == "dynamic":
        entries["rope_parameters"] = {"rope_type": "dynamic", "factor": 4.0}
    base = write_model(tmp_path / "base", kind.replace("dynamic", "llama"), **entries)
    records = [{"prompt": "t", "completion": "he quick brown fox jumps"[:n]} for n in (3, 24, 10, 11, 5)]
    path = write_lines(tmp_path / "lines.jsonl", records)
    found = runner.run(config(tmp_path / "run", base, path, "training.steps=0", *keys))["val"]["loss"]
    losses = [loss_by_transformers(base, [record]) for record in records]
    expected = np.average(losses, weights=[len(record["completion"]) + 1 for record in records])
    assert found == pytest.approx(expected, rel=1e-6)


AUTO = ("context_parallel=auto", "micro_batch_tokens=8")


@pytest.mark.slow
def test_slices_of_packed_samples_give_the_result_of_one_process(tmp_path):
    layout = ("llama", *AUTO, "zero_stage=3", "activation_checkpointing=true")
    assert_layouts_are_exact(tmp_path, [layout], 2, models=uneven_models(tmp_path), optimizers=["adamw"])


class CountingExchanges:
    """Logs the number of all-to-alls in each step."""

    def __init__(self):
        self.count, original = 0, torch.distributed.all_to_all_single

        def counted(*arguments, **keywords):
            self.count += 1
            return original(*arguments, **keywords)

        torch.distributed.all_to_all_single = counted

    def before_step(self, model, progress):
        count, self.count = self.count, 0
        return {"exchanges": count}


FAULTS = ("none", "own_tokens", "gradient", "attribute")


class RunningMean(torch.nn.Module):
    """A custom `Sliceable` model, in which a token sees the mean of those before it in its sample."""

    def __init__(self, fault):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(260, 4), torch.nn.Linear(4, 260)
        self.fault, self.gain = fault, 1.0

    def use_exchange(self, exchange):
        self.exchange = exchange

    def forward(self, input_ids, places, own=None):
        if self.fault == "attribute" and self.training:
            self.gain += 1
        x = self.embed(input_ids)
        if own is None:
            return self.gain * self.head(self.means(x).flatten(0, 1)[places])
        x = x.flatten(0, 1)[own.tokens].expand(own.size, -1, -1)
        x = x if self.fault == "own_tokens" else self.exchange(x)
        x = x.detach() + 0 * x if self.fault == "gradient" else x
        samples = x.transpose(0, 1).flatten(0, 1)[: sum(own.lengths)].split(own.lengths)
        return self.gain * self.head(torch.cat(list(map(self.means, samples)))[own.rank :: own.size][places])

    def means(self, x):
        return x.cumsum(-2) / torch.arange(1, x.shape[-2] + 1)[:, None]


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    """The folder of a few runs under `auto`, the function that makes their configs, and their results."""
    folder = tmp_path_factory.mktemp("auto")
    models, keys = uneven_models(folder), [f"training.{key}" for key in (*AUTO, "steps=4", "precision=fp64")]
    counting = [f"training.callbacks=[{{_target_: {__name__}.CountingExchanges}}]"]
    counting += ["validation.sanity_batches=0", "validation.prompts=[{prompt: the, max_new_tokens: 2}]"]

    def make(name, run_dir):
        if name == "counting":
            return models["gpt2"](run_dir, *keys, *counting)
        if name == "tasks":
            return models["mixtral"](run_dir, *keys) | {
                "tasks": {"a": {}, "b": {}},
                "shared": ["model.model"],
            }
        if name == "phi3":
            return models["phi3"](run_dir, *keys)
        if name in FAULTS:
            model = {"_target_": f"{__name__}.RunningMean", "fault": name}
            return models["gpt2"](run_dir, *keys, "training.context_parallel=2") | {"model": model}
        if name == "graphs":
            return models["gpt2"](
                run_dir, *keys, "training.compile=true", "training.compile_mode=max-autotune"
            )
        if name == "points":
            return compose(run_dir, *TINY_DARCY, "training.context_parallel=2", "training.expert_parallel=2")
        return config(run_dir, write_model(folder / "base", name), folder / "uneven.jsonl", *keys)

    names = ["counting", "tasks", "phi3", "mamba", "graphs", "points", *FAULTS]
    results = train_all([make(name, folder / f"{name}-run") for name in names], 2, may_fail=True)
    return folder, make, dict(zip(names, results, strict=True))


@pytest.mark.slow
@pytest.mark.xdist_group("slices on two ranks")
class TestUnderAuto:
    def test_only_the_steps_with_a_long_text_make_an_all_to_all(self, on_two_ranks):
        entries = map(json.loads, (on_two_ranks[0] / "counting-run/metrics.jsonl").read_text().splitlines())
        steps = [(e["speed/context_parallel"], e["exchanges"]) for e in entries if e["split"] == "train"]
        assert {(size, count > 0) for size, count in steps} == {(1, False), (2, True)}

    def test_no_stored_file_names_the_attention_function(self, on_two_ranks):
        run = on_two_ranks[0] / "counting-run"
        stored = [path for path in run.rglob("*") if path.suffix in (".json", ".yaml", ".safetensors")]
        assert stored and not any(b"sliced_" in path.read_bytes() for path in stored)

    @pytest.mark.parametrize("name", ["tasks", "phi3", "none"])
    def test_shared_mixtures_long_rope_and_custom_models_equal_one_process(self, on_two_ranks, name):
        folder, make, results = on_two_ranks
        assert "message" not in results[name]
        alone = make(name, folder / f"{name}-alone")
        alone["training"] |= {"context_parallel": 1, "micro_batch_tokens": None}
        runner.run(alone)
        assert_same_result(folder / f"{name}-run", folder / f"{name}-alone")

    def test_the_model_file_is_rebuilt_to_compare_it(self, on_two_ranks):
        assert "is not the model that was validated" in on_two_ranks[2]["attribute"]["message"]

    @pytest.mark.parametrize(
        ("name", "reason"),
        [
            ("mamba", "cannot be split by tokens"),
            ("graphs", "CUDA graphs"),
            ("own_tokens", "the loss term main is off"),
            ("gradient", "the gradient of embed.weight is off"),
            ("points", "only in a language model"),
        ],
    )
    def test_an_unfit_run_is_refused_before_training(self, on_two_ranks, name, reason):
        folder, _, results = on_two_ranks
        assert reason in results[name]["message"]
        assert not (folder / f"{name}-run" / "metrics.jsonl").exists()


def test_what_cannot_work_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"auto.*needs training\.micro_batch_tokens"):
        check_config(compose(tmp_path, *TINY_DARCY, "training.context_parallel=auto"))
    with pytest.raises(InputError, match="only a language model"):
        runner.run(compose(tmp_path, *TINY_DARCY, *(f"training.{key}" for key in AUTO)))


@pytest.mark.gpu
def test_devices_with_slices_agree_with_the_cpu(tmp_path):
    if num_ranks() < 2:
        pytest.skip("needs two devices")
    models, cases = uneven_models(tmp_path), {"gemma2": ("fp32", 1e-3), "llama": ("bf16", 5e-2)}
    keys = [
        ON_DEVICE,
        *(f"training.{key}" for key in (*AUTO, "zero_stage=3", "activation_checkpointing=true")),
    ]
    train_all(
        [models[n](tmp_path / f"{n}-run", *keys, f"training.precision={cases[n][0]}") for n in cases], 2
    )
    for name, (_, tolerance) in cases.items():
        expected = runner.run(models[name](tmp_path / f"{name}-cpu"))["val"]["loss"]
        assert summary(tmp_path / f"{name}-run")["val"]["loss"] == pytest.approx(expected, rel=tolerance)


def test_a_task_that_compares_samples_is_refused():
    training, world = Training(context_parallel=2), World(device=torch.device("cpu"), mesh=Mesh(data=2))
    for coupling in (Coupling(collate=True), Coupling(loss="batch")):
        with pytest.raises(InputError, match="cannot take slices"):
            _refuse_split(coupling, SimpleNamespace(batch_size=None), training, world)


def test_a_metric_may_get_a_slice_without_labels():
    metrics = Metrics({"hits": torch.eq}, World(device=torch.device("cpu")))
    for labels in (torch.arange(4), torch.arange(0)):
        metrics.update((labels.clamp(max=2), labels))
    assert metrics.compute() == {"hits": 0.75}
