"""With `training.expert_parallel`, a mixture of transformers gives the results of one process."""

import json
import os
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode

import runner
from runner.domains.language import CausalLM, Texts
from runner.domains.language.experts import plan_of
from runner.parallel.deferred import Deferred
from runner.parallel.shards import local, shard_like
from tests.domains.language.harness import config
from tests.domains.language.mixtures import write_mixture
from tests.domains.language.test_experts import AUTO, BALANCED, FP64, LORA, logged
from tests.domains.language.test_generation import asking
from tests.domains.language.test_generation import logged as answers
from tests.support.devices import KIND, num_ranks
from tests.support.layouts import assert_layouts_are_exact
from tests.support.runs import assert_same_result, last_checkpoint, train_all

TWO = "expert_parallel=2"
ATTENTION = [LORA, "model.lora.layers=[o_proj,v_proj]"]


@pytest.fixture(scope="module")
def bases(hub, tmp_path_factory):
    """Returns the folder of a family's model, which is written when it is first needed."""
    folder = tmp_path_factory.mktemp("stacks")

    def base(family, **entries):
        path = folder / "-".join(map(str, [family, *entries.values()]))
        return path if path.exists() else write_mixture(path, family, hub["llama"], **BALANCED, **entries)

    return base


@pytest.fixture
def models(bases, pairs):
    def model(family, entries, own_keys, run_dir, *keys):
        return config(run_dir, bases(family, **entries), pairs[0], *own_keys, *keys)

    families = ("mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3", "olmoe")
    return {family: partial(model, family, {}, []) for family in families} | {
        "lora": partial(model, "qwen3_moe", {}, ATTENTION),
        "new": partial(model, "gpt_oss", {}, ["model.pretrained=false"]),
        "two": partial(model, "olmoe", {"num_experts": 2, "num_experts_per_tok": 1}, []),
    }


@pytest.mark.slow
def test_two_ranks_are_exact(models, tmp_path):
    layouts = [("mixtral", TWO, "zero_stage=3", "micro_batch_size=2")]
    assert_layouts_are_exact(tmp_path, layouts, 2, models=models, optimizers=["hybrid_muon"])


@pytest.mark.slow
def test_two_copies_of_each_expert_are_exact(models, tmp_path):
    layouts = [("gpt_oss", TWO, "zero_stage=1")]
    assert_layouts_are_exact(tmp_path, layouts, 4, models=models, optimizers=["hybrid_muon"])


@pytest.mark.slow
def test_other_families_stages_and_optimizers_give_one_processs_run(models, tmp_path):
    def run(name, model, optimizer, *layout):
        keys = [FP64, "training.steps=2", "training.ema_decay=0.5", *(f"training.{key}" for key in layout)]
        configured = models[model](tmp_path / name, *keys)
        configured["optimizer"] = optimizer or configured["optimizer"]
        return asking([{"prompt": "the cat", "max_new_tokens": 4}], configured)

    cases = [
        ("deepseek_v3", {"_target_": "runner.optim.AdaMuon", "route_by_layer": True}, "zero_stage=1"),
        # The next two take norms over a whole stack.
        ("new", {"_target_": "runner.optim.HybridMuon", "muon_mode": "flat"}, "zero_stage=0"),
        ("olmoe", {"_target_": "torch.optim.Adafactor"}, "zero_stage=2", "micro_batch_size=2"),
        ("lora", None, "zero_stage=3", "micro_batch_size=1", "activation_checkpointing=true"),
        ("two", {"_target_": "runner.optim.HybridMuon", "muon_mode": "2d"}, "activation_checkpointing=true"),
    ]
    train_all([run(case[0], *case, TWO) for case in cases], 2)
    for model, optimizer, *_ in cases:
        split, alone = tmp_path / model, tmp_path / f"{model}-alone"
        runner.run(run(alone.name, model, optimizer))
        assert_same_result(split, alone)
        saved = (last_checkpoint(each).tensors for each in (split, alone))
        states = ({key: each[key] for key in each if "#trees" not in key} for each in saved)
        torch.testing.assert_close(*states, atol=1e-8, rtol=0)
        figures = (logged(each, "loss", "grad", "experts/") for each in (split, alone))
        torch.testing.assert_close(*figures, atol=1e-8, rtol=0)
        assert answers(split) == answers(alone) != {}


def expert_states(run):
    tensors = last_checkpoint(run).tensors
    return {key: tensors[key] for key in tensors if ".experts." in key and not key.startswith("model/")}


class Starve:
    """After each update, makes the routers of GPT-OSS choose none of the last two experts."""

    def after_update(self, model, progress, outcome):
        for name, bias in model.named_parameters():
            if name.endswith("router.bias"):
                local(bias).copy_(shard_like(torch.tensor([9.0, 9.0, -9.0, -9.0]), bias))


@pytest.mark.slow
def test_grouped_products_agree_also_on_a_rank_without_tokens(models, tmp_path):
    def run(name, precision, *layout):
        keys = [f"training.{key}" for key in (f"precision={precision}", "steps=2", *layout)]
        configured = models["gpt_oss"](tmp_path / name, *keys)
        configured["training"]["callbacks"] = [{"_target_": f"{__name__}.Starve"}]
        return configured

    train_all([run("fp32", "fp32", TWO, "zero_stage=3"), run("bf16", "bf16", TWO)], 2)
    for precision, tolerance in {"fp32": 1e-5, "bf16": 2e-2}.items():
        runs = [tmp_path / precision, tmp_path / f"{precision}-alone"]
        runner.run(run(runs[1].name, precision))
        assert logged(runs[1], "experts/idle")[-1] == {"experts/idle": 0.5}
        torch.testing.assert_close(*(logged(each, "loss", "grad") for each in runs), atol=0, rtol=tolerance)
        # A missing gradient would leave the moments of the idle experts as they were.
        found, expected = map(expert_states, runs)
        for key in (key for key in expected if key.endswith("/exp_avg")):
            gaps = (found[key] - expected[key]).flatten(1).norm(dim=1)
            assert (gaps <= 3 * tolerance * expected[key].flatten(1).norm(dim=1)).all()


@pytest.mark.slow
def test_adapters_train_and_resume_beside_frozen_experts_in_bfloat16(bases, pairs, tmp_path):
    def run(name, *layout):
        keys = [f"training.{key}" for key in ("precision=bf16", *layout)]
        return config(tmp_path / name, bases("qwen3_moe", dtype=torch.bfloat16), pairs[0], *ATTENTION, *keys)

    train_all([run("split", TWO, "stop_at_step=1"), run("split", TWO, "zero_stage=3")], 2)
    runner.run(run("alone"))
    runs = [tmp_path / "split", tmp_path / "alone"]
    torch.testing.assert_close(*(logged(each, "loss") for each in runs), atol=0, rtol=1e-2)
    loaded = [runner.load(each).state_dict() for each in runs]
    stacks = ({name: x for name, x in each.items() if ".experts." in name} for each in loaded)
    torch.testing.assert_close(*stacks, atol=0, rtol=0)


class Count:
    """Writes how many entries of the experts' weights, and of their optimizer state, this rank holds."""

    def __init__(self, folder):
        self.path = Path(folder, f"rank{os.environ.get('RANK', 0)}.json")

    def before_step(self, model, progress):
        self.optimizers = []
        self.hook = register_optimizer_step_post_hook(lambda optimizer, *_: self.optimizers.append(optimizer))

    def after_update(self, model, progress, outcome):
        self.hook.remove()
        stacks = [local(p) for name, p in model.named_parameters() if ".experts." in name]
        (optimizer,) = self.optimizers
        named = [
            pair for g in optimizer.param_groups for pair in zip(g["param_names"], g["params"], strict=True)
        ]
        states = [
            x for name, p in named if ".experts." in name for x in optimizer.state[p].values() if x.ndim
        ]
        sizes = [sum(x.untyped_storage().nbytes() // x.itemsize for x in each) for each in (stacks, states)]
        self.path.write_text(json.dumps(sizes))


@pytest.mark.parametrize(
    ("processes", "cases"),
    [
        (2, [("qwen3_moe", "adamw", 0, [2, 2]), ("two", "hybrid_muon", 0, [2, 2])]),
        # In the second case, two ranks shard one expert.
        pytest.param(4, [("olmoe", "adamw", 1, [2, 4]), ("two", "adamw", 3, [4, 4])], marks=pytest.mark.slow),
    ],
)
def test_a_rank_holds_its_share_of_the_experts_and_their_state(models, tmp_path, processes, cases):
    def run(name, model, optimizer, *keys):
        configured = models[model](tmp_path / name, f"optimizer={optimizer}", "training.steps=1", *keys)
        configured["training"]["callbacks"] = [
            {"_target_": f"{__name__}.Count", "folder": str(tmp_path / name)}
        ]
        return configured

    def counts(name):
        return [json.loads(path.read_text()) for path in (tmp_path / name).glob("rank*.json")]

    stages = [(f"training.{TWO}", f"training.zero_stage={case[2]}") for case in cases]
    train_all([run(str(n), *case[:2], *stages[n]) for n, case in enumerate(cases)], processes)
    for number, (model, optimizer, _, divisors) in enumerate(cases):
        runner.run(run(f"alone{number}", model, optimizer))
        (whole,) = counts(f"alone{number}")
        assert min(whole) > 0
        assert counts(str(number)) == [[n / d for n, d in zip(whole, divisors, strict=True)]] * processes
        # The kernel gives these families transposed gradients, which a fused optimizer must not misread.
        states = (expert_states(tmp_path / name) for name in (str(number), f"alone{number}"))
        torch.testing.assert_close(*states, atol=1e-6, rtol=1e-4)


class Writes(TorchDispatchMode):
    """Notes the largest number of entries that an operator has returned in memory."""

    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor and not result.is_meta and result.ndim == 3:
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_published_experts_are_stacked_only_as_far_as_a_rank_needs_them(bases, family):
    folder, deferred = bases(family), Deferred()
    expected = AUTO.from_pretrained(folder).state_dict()
    with deferred:
        module = CausalLM(name=str(folder), config=json.loads((folder / "config.json").read_text()))
    with Writes() as writes, deferred:
        module.load_published()
    assert writes.largest == 0
    for name, parameter in module.model.named_parameters():
        if ".experts." in name:
            index = (slice(2, 4), slice(1, 5), slice(None))
            with Writes() as writes:
                values = deferred.fill_of(parameter)(index)
            assert torch.equal(values, expected[name][index])
            assert writes.largest == values.numel()


@pytest.mark.slow
def test_experts_that_cannot_be_divided_are_refused(models, bases, pairs, tmp_path):
    cases = {
        "model.lora.layers=[o_proj]": models["mixtral"](tmp_path / "a", LORA, f"training.{TWO}"),
        "has 3 experts": config(tmp_path / "b", bases("olmoe", num_experts=3), pairs[0], f"training.{TWO}"),
    }
    for message, result in zip(cases, train_all(cases.values(), 2, may_fail=True), strict=True):
        assert (result["exit_status"], message in result["message"]) == (2, True), result
        assert "training.expert_parallel=2" in result["message"]


class TextsWithHistc(Texts):
    """Gives the rank that builds it `histc` of integers, which the simulated device lacks."""

    def __init__(self, **options):
        super().__init__(**options)
        if KIND == "sim":
            torch.histc = lambda values, **bins: values.float().cpu().histc(**bins).to(values)


@pytest.mark.gpu
def test_the_default_kernel_on_devices_agrees_with_the_cpu(models, bases, pairs, tmp_path):
    """Only frozen experts have half precision, and so reach the fused kernel of `grouped_mm`."""
    processes, base = min(num_ranks(), 2), bases("qwen3_moe", dtype=torch.bfloat16)
    models["frozen"] = lambda run_dir, *keys: config(run_dir, base, pairs[0], *ATTENTION, *keys)
    # Each has a precision, an expert degree and a ZeRO stage. `two` then has one expert on each rank.
    cases = {
        "gpt_oss": ("fp32", processes, 3),
        "two": ("bf16", processes, 1),
        "qwen3_moe": ("fp16", processes, 0),
        "frozen": ("bf16", 1, 3),
    }

    def run(place, name, *keys):
        keys = [f"training.{key}" for key in (f"precision={cases[name][0]}", "steps=2", *keys)]
        return models[name](tmp_path / place / name, "optimizer=hybrid_muon", *keys)

    runs = [
        run("device", name, f"device={KIND}", f"expert_parallel={degree}", f"zero_stage={stage}")
        for name, (_, degree, stage) in cases.items()
    ]
    for each in runs:
        each["data"]["_target_"] = f"{__name__}.TextsWithHistc"
    train_all(runs, processes)
    for name, (precision, *_) in cases.items():
        runner.run(run("cpu", name))
        losses = (logged(tmp_path / place / name, "loss") for place in ("device", "cpu"))
        torch.testing.assert_close(*losses, rtol=1e-3 if precision == "fp32" else 2e-2, atol=0)


def test_a_block_whose_batch_chooses_among_sets_of_experts_has_no_plan():
    def block(*names):
        return nn.ModuleDict({name: nn.ModuleDict({"experts": nn.Identity()}) for name in names})

    module = nn.ModuleDict({"dense": block(), "usual": block("mlp"), "modal": block("text", "vision")})
    assert plan_of(module, ["dense", "usual"]) == ("usual.mlp.experts",)
    assert plan_of(module, ["usual", "modal"]) == ()
