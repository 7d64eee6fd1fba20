"""An encoder that runs data-parallel over all ranks, in custom models."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import runner
from benchmarks import encoder_balance
from runner.config.training import Training
from runner.contracts import MicroBatch
from runner.parallel.encoder_calls import Call, assign_images
from runner.parallel.model import ShardedModel
from runner.parallel.world import World
from tests.parallel.harness import assert_layouts_equal_one_process
from tests.support.devices import ON_DEVICE
from tests.support.layouts import assert_layouts_are_exact, captions
from tests.support.runs import assert_same_bits, assert_same_result, compose, summary, train_all

KEY = "encoder_parallel=true"
COUNTS = [0, 5, 0, 0, 1, 0, 2, 0, 0, 0, 1]
"""The images of each sample. One has most of them, and some batches have none."""


class Albums:
    def __init__(self, count, counts=COUNTS):
        generator = torch.Generator().manual_seed(count)
        draw = partial(torch.randn, generator=generator, dtype=torch.float64)
        self.samples = [(index % 4, draw(counts[index], 3), draw(2)) for index in range(count)]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


def collate(samples):
    words, images, targets = zip(*samples, strict=True)
    owners = torch.arange(len(words)).repeat_interleave(torch.tensor(list(map(len, images))))
    return {"words": torch.tensor(words), "images": torch.cat(images), "owners": owners}, torch.stack(targets)


class Encoder(nn.Module):
    def __init__(self, parts):
        super().__init__()
        self.parts, self.calls = parts, []
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Dropout(0.5 * ("dropout" in parts)))
        self.norm = nn.BatchNorm1d(4) if "norm" in parts else nn.Identity()
        self.pool, self.gate = nn.Linear(4, 4), nn.Parameter(torch.zeros(1))

    def forward(self, images, scale, lengths=None):
        self.calls.append(len(images))
        x = self.norm(self.layers(images * scale))
        if "mixing" in self.parts or ("mixing in training" in self.parts and self.training):
            x = x + self.gate * x.mean(0)
        if "numbered" in self.parts:
            x = x * torch.arange(1, len(x) + 1, device=x.device)[:, None]
        if lengths is not None:
            x = torch.stack([each.sum(0) for each in x.split(list(map(int, lengths)))])
        return {"features": x, "unused": self.pool(x), "name": "plain"}


class Viewer(nn.Module):
    """Adds the features of its images to each sample's word. `parts` names its peculiarities."""

    encoder_plan = ("encoder",)

    def __init__(self, parts=()):
        super().__init__()
        self.parts, self.passes = parts, 0
        self.pipeline_plan = ("embedding", *["encoder"] * ("unplanned" not in parts), "up", "down", "head")
        self.tensor_plan = {"up": "column", "down": "row"}
        self.embedding, self.encoder = nn.Embedding(4, 4), Encoder(parts)
        self.up, self.down, self.head = nn.Linear(4, 8), nn.Linear(8, 4), nn.Linear(4, 2)
        self.gain = nn.Parameter(torch.ones(3))
        if "tied" in parts:
            self.encoder.pool.bias = self.down.bias
        if "hooked" in parts:
            self.encoder.register_forward_pre_hook(lambda module, inputs: None)
        if "side channel" in parts:
            self.encoder.layers.register_forward_hook(lambda *call: setattr(self, "kept", call[2]))

    def forward(self, words, images, owners):
        self.passes += 1
        x = self.embedding(words) * (self.passes if "counting" in self.parts else 1)
        if "late" in self.parts:
            x = self.down(self.up(x))
        if len(images) or "alone" in self.parts:
            images = images * self.gain if "learned input" in self.parts else images
            if "ragged" in self.parts:  # Like the patches of Qwen2-VL, the rows are parts of images.
                owners, lengths = owners.unique_consecutive(return_counts=True)
                features = self.encoder(images, 0.5, lengths)["features"]
            elif "listed" in self.parts:
                features = self.encoder(images, 0.5, [1] * len(images))["features"]
            else:
                features = self.encoder(images, scale=0.5)["features"]
            if "twice" in self.parts:
                features = features * self.encoder(features[:, :3], 1.0)["features"]
            if "side channel" in self.parts:
                features = features + self.kept.mean()
            x = x.index_add(0, owners, features.to(x.dtype))
        return self.head(x + self.down(self.up(x).tanh()))


def viewer(parts, run_dir, *keys):
    settings = ["training.batch_size=3", "schedule=constant", "schedule.start_lr=0.02"]
    if "alone" in parts:
        settings += ["training.batch_size=11", "training.freeze=[embedding,up,down,head,gain]"]
    return compose(run_dir, *settings, *keys) | {
        "model": {"_target_": f"{__name__}.Viewer", "parts": list(parts)},
        "loss": {"_target_": "torch.nn.MSELoss", "reduction": "none"},
        "data": {
            "_target_": "runner.data.Datasets",
            "train": {"_target_": f"{__name__}.Albums", "count": 11},
            "val": {"_target_": f"{__name__}.Albums", "count": 5},
            "collate": {"_target_": f"{__name__}.collate", "_partial_": True},
        },
    }


MODELS = {name: partial(viewer, [name]) for name in ("plain", "unplanned", "ragged", "twice", "alone")}
MODELS["captions"] = captions
SMALL = "encoder_micro_batch_size=2"


@pytest.mark.slow
def test_two_ranks_give_the_result_of_one_process_and_resume(tmp_path):
    layout = ("plain", KEY, "zero_stage=3", "blocks=[up,encoder.layers]", "activation_checkpointing=true")
    assert_layouts_are_exact(tmp_path, [layout], 2, models=MODELS, optimizers=["hybrid_muon"])


@pytest.mark.slow
def test_unusual_encoders_give_the_result_of_one_process(tmp_path):
    layouts = [
        ("unplanned", KEY, "pipeline_parallel=2", "pipeline_split=[2,2]"),
        ("ragged", KEY, "tensor_parallel=2", "micro_batch_size=2"),
        ("twice", KEY, SMALL, "zero_stage=1"),
        ("alone", KEY),
        ("captions", KEY, "expert_parallel=2"),
        ("plain", KEY, SMALL, "pipeline_parallel=2", "micro_batch_size=1"),
    ]
    assert_layouts_equal_one_process(tmp_path, layouts, 2, models=MODELS, optimizers=["adamw"])
    assert "only a pass's first call" in (tmp_path / "2/run.log").read_text()


@pytest.mark.slow
def test_four_ranks_give_the_result_of_one_process(tmp_path):
    layouts = [
        ("plain", KEY, "pipeline_parallel=2", "tensor_parallel=2", "micro_batch_size=2"),
        ("plain", KEY, SMALL, "pipeline_parallel=2", "zero_stage=3", "micro_batch_size=1"),
    ]
    assert_layouts_equal_one_process(tmp_path, layouts, 4, models=MODELS)


@pytest.mark.slow
def test_the_busiest_rank_counts_few_more_flops_than_the_mean(tmp_path):
    train_all([encoder_balance.config(tmp_path, steps=4, encoder_parallel=True)], 4)
    flops = encoder_balance.counted_flops(tmp_path)
    assert flops.shape == (3, 4) and (flops.max(1) <= 1.15 * flops.mean(1)).all()


class Noisy(torch.optim.SGD):
    def step(self):
        for parameter in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            parameter.add_(torch.randn_like(parameter), alpha=0.01)


@pytest.mark.slow
def test_dropout_resumes_to_the_same_bits_and_a_coupled_loss_is_exact(tmp_path):
    def config(name, parts, *keys):
        keys = ["steps=4", "precision=fp64", "micro_batch_size=1", *keys]
        return viewer(parts, tmp_path / name, *(f"training.{key}" for key in keys))

    keys = [KEY, SMALL, "pipeline_parallel=2"]
    starts = [("whole", []), ("resumed", ["stop_at_step=2"]), ("resumed", [])]
    configs = [config(name, ["dropout"], *keys, *stop) for name, stop in starts]
    # A run stops at its checkpoint if the stages have added different noise to their copies of the encoder.
    configs += [config("noisy", [], *keys) | {"optimizer": {"_target_": f"{__name__}.Noisy"}}]
    train_all([*configs, config("coupled", [], KEY, "coupling=batch")], 2)
    assert_same_bits(tmp_path / "resumed", tmp_path / "whole")
    runner.run(config("alone", []))
    assert_same_result(tmp_path / "coupled", tmp_path / "alone")


def small_loss(prediction, target):
    """It does not overflow in fp16, where the layout decides which steps the loss scale skips."""
    return (prediction - target).square() / 100


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp64", 1e-8), ("bf16", 0.05), ("fp16", 0.01)])
def test_two_devices_agree_with_the_cpu(tmp_path, precision, tolerance):
    if torch.accelerator.device_count() < 2:
        pytest.skip("needs two devices")
    keys = ["training.steps=4", f"training.precision={precision}", "training.micro_batch_size=2"]
    layouts = {"pipeline": ["pipeline_parallel=2", SMALL], "sharded": ["zero_stage=3"]}
    own = {name: [f"training.{key}" for key in (KEY, *layout)] for name, layout in layouts.items()}
    loss = {"loss": {"_target_": f"{__name__}.small_loss", "_partial_": True}}
    train_all([viewer([], tmp_path / name, ON_DEVICE, *keys, *own[name]) | loss for name in own], 2)
    expected = runner.run(viewer([], tmp_path / "cpu", *keys) | loss)["val"]
    for name in own:
        torch.testing.assert_close(summary(tmp_path / name)["val"], expected, rtol=tolerance, atol=0)


def gradients(parts, **training):
    """The gradients of two micro-batches in one process, and the rows of each call of the encoder."""
    torch.manual_seed(0)
    module, albums = Viewer(parts).double(), Albums(11)
    model = ShardedModel(module, World(device=torch.device("cpu")), Training(**training))
    micro_batches = [MicroBatch(collate(albums[part])[0], {}, False) for part in (slice(2), slice(2, 11))]
    for _ in range(2):  # The first step also tests the encoder.
        model.clear_gradients()
        module.encoder.calls.clear()
        loss = model.with_images_encoded(lambda _, batch: model(**batch).square().sum(), micro_batches, 0)
        model.forward_backward(micro_batches, loss, lambda _: torch.enable_grad())
    return model.gradients(), module.encoder.calls


@pytest.mark.parametrize(
    ("parts", "size", "calls"),
    [
        ([], None, [9]),
        (["counting"], None, [9]),
        ([], 4, [4, 4, 1] * 2),
        *(
            ([part], None, [5, 4])
            for part in ("mixing", "mixing in training", "numbered", "ragged", "listed")
        ),
    ],
)
def test_images_are_regrouped_only_if_the_encoder_treats_each_alone(parts, size, calls):
    found, found_calls = gradients(parts, encoder_parallel=True, encoder_micro_batch_size=size)
    assert found_calls == calls
    torch.testing.assert_close(found, gradients(parts)[0], atol=1e-12, rtol=0)


def test_recomputation_draws_the_same_masks():
    kept, _ = gradients(["dropout"], encoder_parallel=True)
    recomputed, calls = gradients(["dropout"], encoder_parallel=True, encoder_micro_batch_size=9)
    assert calls == [9, 9]
    torch.testing.assert_close(recomputed, kept, atol=0, rtol=0)


@pytest.mark.parametrize("size", [None, 3])
def test_images_of_unequal_sizes_are_assigned_once_each_and_by_their_cost(size):
    generator = np.random.default_rng(0)
    shapes = [(int(generator.integers(1, 9)), int(generator.choice([4, 16, 36]))) for _ in range(30)]
    calls = {n: Call(n, (), ("", (shape, None, False)), shape[0]) for n, shape in enumerate(shapes)}
    seen, loads = [], []
    for own in assign_images(calls, 7, size):
        batches = [[(n, row) for n, rows in each for row in range(shapes[n][0])[rows]] for each in own]
        assert all(len({shapes[n][1] for n, _ in each}) == 1 for each in batches)
        assert max(map(len, batches)) <= (size or math.inf)
        seen += [image for each in batches for image in each]
        loads.append(sum(shapes[n][1] for each in batches for n, _ in each))
    assert sorted(seen) == [(n, row) for n, shape in enumerate(shapes) for row in range(shape[0])]
    assert max(loads) - min(loads) <= 4


@pytest.mark.parametrize(
    ("parts", "keys", "message"),
    [
        (["norm"], ["training.batch_size=11"], "its buffer norm.running_mean.*batch_statistics=false"),
        (["tied"], [], "shares a weight"),
        (["hooked"], [], "forward pre-hook"),
        (["late"], [], "no layer with weights before the encoder"),
        (["learned input"], [], "must depend on no weight"),
        (["side channel"], [], "only by returning them"),
        (["mixing"], [f"training.{SMALL}"], "encoder_micro_batch_size=2: the encoder's calls cannot be cut"),
        ([], ["training.compile=true"], "does not go with encoder_parallel"),
        ([], ["training.encoder_parallel=false", f"training.{SMALL}"], "needs training.encoder_parallel"),
    ],
)
def test_what_cannot_work_is_refused_before_training(tmp_path, parts, keys, message):
    with pytest.raises(runner.InputError, match=message):
        runner.run(viewer(parts, tmp_path, f"training.{KEY}", "logging.every_steps=1", *keys))
    assert not any(path.read_text() for path in tmp_path.glob("metrics.jsonl"))


@pytest.mark.parametrize(("part", "message"), [("norm", "its buffer"), ("side channel", "only by returning")])
def test_the_refusal_comes_before_training_even_if_few_samples_have_images(tmp_path, part, message):
    config = viewer([part], tmp_path, f"training.{KEY}", "training.steps=0")
    config["data"]["train"] |= {"count": 40, "counts": [0] * 20 + [2] + [0] * 19}
    with pytest.raises(runner.InputError, match=message):
        runner.run(config)


def test_a_model_without_a_plan_is_refused():
    with pytest.raises(runner.InputError, match="no encoder_plan"):
        ShardedModel(nn.Linear(1, 1), World(device=torch.device("cpu")), Training(encoder_parallel=True))
