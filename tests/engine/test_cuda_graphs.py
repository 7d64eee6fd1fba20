"""Nothing reads memory that CUDA graphs have reused: a run with them equals an eager one."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

import runner
from runner.domains.language.batches import in_few_shapes, joined
from runner.domains.language.files import Sample
from runner.domains.language.model import CausalLM
from runner.parallel.cuda_graphs import copied
from tests.domains.language import harness as language
from tests.support import cuda_graphs
from tests.support.classifier import Classifier, classifier, part
from tests.support.presets import TINY
from tests.support.runs import assert_same_result, compose, rows, train_all

CAPTURED = ["training.compile=true", "training.compile_mode=reduce-overhead"]
SHORT = ["training.precision=fp64", "training.steps=3", "validation.every_steps=2", "logging.every_steps=1"]
GPT2 = {"model_type": "gpt2", **language.SIZES, **language.KINDS["gpt2"], "max_position_embeddings": 29}
ROLL_OUTS = [
    *(
        "experiment=burgers",
        "data.resolution=16",
        "data.num_train=2",
        "data.num_val=2",
        "data.rollout_steps=2",
    ),
    *("model.modes=2", "model.width=4", "model.n_layers=1", "training.batch_size=2"),
]


@pytest.fixture
def graphs(monkeypatch):
    return cuda_graphs.install(monkeypatch)


def assert_as_eager(config, folder, graphs):
    """`config(run_dir, *keys)` must give the same weights, metrics and logged values with graphs."""
    runner.run(config(folder / "eager", *SHORT))
    runner.run(config(folder / "graphs", *SHORT, *CAPTURED))
    assert graphs.num_runs >= 6
    assert_same_result(folder / "graphs", folder / "eager")
    ours, eager = ([row | {"split": 0} for row in rows(folder / name)] for name in ("graphs", "eager"))
    torch.testing.assert_close(ours, eager, rtol=1e-8, atol=1e-8)


def test_the_stand_in_overwrites_outputs_and_gradients_as_torch_does(graphs):
    model, x = Classifier(), torch.ones(1, 4)
    model.compile(mode="reduce-overhead")
    with torch.no_grad():
        first, second = model(x), model(x)
        assert first.isnan().all() and second.isfinite().all()
        torch.compiler.cudagraph_mark_step_begin()
        assert all(output.isfinite().all() for output in [model(x), model(x)])
    model(x).sum().backward()
    torch.compiler.cudagraph_mark_step_begin()
    model(x)
    assert model.first.bias.grad.isnan().all()


@dataclasses.dataclass(frozen=True)
class Output:
    values: dict


def test_copies_of_an_output_keep_its_form_and_its_gradient():
    weight = torch.ones(2, requires_grad=True)
    given = (Output({"twice": 2 * weight}), weight, "text")
    output, same, text = copied(given)
    given[0].values["twice"].detach().fill_(torch.nan)
    assert (output.values["twice"].tolist(), same is weight, text) == ([2, 2], True, "text")
    assert torch.autograd.grad(output.values["twice"].sum(), weight)[0].tolist() == [2, 2]


class Remembering(Classifier):
    """Replaces a buffer and an attribute in each training pass."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))
        self.latest = torch.zeros(3)

    def forward(self, x):
        y = super().forward(x)
        if self.training:
            self.mean, self.latest = 0.5 * self.mean + y.detach().mean(0), 2 * y.detach()[0] - self.latest
        return y - self.mean


class Trailing(nn.Module):
    """A loss that keeps each output of training, as a memory bank does."""

    kept = []  # noqa: RUF012

    def forward(self, output, target):
        if output.requires_grad:
            self.kept.append(output.detach())
        return nn.functional.cross_entropy(output, target, reduction="none")


class Watching:
    """Calls the model between the steps, and keeps its outputs and gradients."""

    def __init__(self):
        self.kept = []

    def before_step(self, model, progress):
        self.kept.append(model.first.weight.grad)

    def after_update(self, model, progress, outcome):
        self.kept += [model(torch.full((2, 4), value)) for value in (1.0, 2.0)]
        return {"kept": sum(each.square().sum() for each in [*self.kept, model.latest])}


@pytest.mark.slow
def test_what_a_model_a_loss_and_a_callback_keep_stays_valid(tmp_path, graphs):
    def config(run_dir, *keys):
        Trailing.kept.clear()
        keys += (f"training.callbacks=[{{_target_:{__name__}.Watching}}]", "training.micro_batch_size=3")
        parts = {"model": "Remembering", "loss": "Trailing"}
        parts = {key: {"_target_": f"{__name__}.{name}"} for key, name in parts.items()}
        return classifier(run_dir, *keys, "training.batch_size=6", **parts)

    assert_as_eager(config, tmp_path, graphs)
    assert len(Trailing.kept) >= 6 and torch.cat(Trailing.kept).isfinite().all()


def test_both_passes_of_a_loss_over_the_whole_batch_are_compiled(tmp_path, graphs):
    def config(run_dir, *keys):
        parts = {"loss": part("clip_loss"), "model": part("Clip"), "dataset": {"target": "vector"}}
        return classifier(run_dir, *keys, "training.batch_size=4", "training.micro_batch_size=2", **parts)

    assert_as_eager(config, tmp_path, graphs)
    assert graphs.num_runs == 3 * 2 * 3  # Each micro-batch has two forward passes and a backward pass.


def test_a_script_may_keep_what_the_model_returns(tmp_path, graphs):
    with runner.start(classifier(tmp_path, *SHORT, *CAPTURED)) as run:
        outputs = [run.model(torch.ones(2, 4, dtype=torch.float64)).detach() for _ in range(2)]
        runner.train_epoch(run)
    assert graphs.num_runs
    assert torch.equal(*outputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [ROLL_OUTS, [*TINY["se_a"], "optimizer=lkf"]], ids=["roll-outs", "Kalman filter"]
)
def test_several_passes_in_a_step(tmp_path, graphs, keys):
    assert_as_eager(lambda run_dir, *more: compose(run_dir, *keys, *more), tmp_path, graphs)


@pytest.mark.slow
def test_packed_text(tmp_path, graphs):
    model = language.write_model(tmp_path / "model", "gpt2")
    language.write_pairs(pairs := tmp_path / "pairs.jsonl", 15)
    keys = ["data.packing=true", "model.config.n_layer=1", "model.pretrained=false"]
    assert_as_eager(lambda path, *more: language.config(path, model, pairs, *keys, *more), tmp_path, graphs)


@pytest.mark.parametrize("packs", [False, True])
def test_text_comes_in_few_shapes_with_the_same_logits(packs):
    model = CausalLM(name="tiny", pretrained=False, config=GPT2).double()
    generator, shapes = np.random.default_rng(0), set()
    for _ in range(200):
        sizes = generator.integers(2, 30, 8)
        samples = [Sample(generator.integers(256, size=size), np.arange(size) > 0) for size in sizes]
        inputs = joined(samples, None, torch.float64, 29 if packs else None)["inputs"]
        padded = in_few_shapes(inputs, max_width=29)
        if (shape := tuple(each.shape for each in padded.values())) not in shapes:
            torch.testing.assert_close(model(**padded)[: len(inputs["places"])], model(**inputs))
        shapes.add(shape)
    assert len(shapes) <= (30 if packs else 10)


class WithGraphs(Classifier):
    """Installs the stand-in on its rank, and notes the mode in which its blocks are compiled."""

    def __init__(self, notes):
        super().__init__()
        graphs = cuda_graphs.Graphs()

        def compile_block(block, mode):
            with open(notes, "a") as file:  # noqa: PTH123
                file.write(f"{mode}\n")
            block._compiled_call_impl = torch.compile(block._call_impl, backend=graphs.backend)

        nn.Module.compile = compile_block


@pytest.mark.slow
def test_ranks_use_graphs_only_where_the_weights_stay_in_place(tmp_path):
    cases = {(0, "reduce-overhead"): "reduce-overhead", (2, "reduce-overhead"): "default"}
    cases[3, "max-autotune"] = "max-autotune-no-cudagraphs"

    def config(stage, mode):
        keys = ["training.compile=true", f"training.compile_mode={mode}", f"training.zero_stage={stage}"]
        model = {"_target_": f"{__name__}.WithGraphs", "notes": str(tmp_path / f"{stage}.txt")}
        return classifier(tmp_path / str(stage), *SHORT, *keys, "training.micro_batch_size=2", model=model)

    train_all([config(*case) for case in cases], 2)
    runner.run(classifier(tmp_path / "eager", *SHORT))
    for (stage, _), used in cases.items():
        assert_same_result(tmp_path / str(stage), tmp_path / "eager")
        assert set((tmp_path / f"{stage}.txt").read_text().split()) == {used}
        assert (f"in the mode {used}" in (tmp_path / str(stage) / "run.log").read_text()) == (stage > 0)


class NotesAttention:
    def after_update(self, model, progress, outcome):
        return {"cudnn": torch.backends.cuda.cudnn_sdp_enabled()}


@pytest.mark.parametrize(("keys", "expected"), [([], 0), (["training.cudnn_attention=true"], 1)])
def test_attention_that_plans_for_each_shape_is_used_only_on_request(tmp_path, keys, expected):
    callbacks = f"training.callbacks=[{{_target_:{__name__}.NotesAttention}}]"
    runner.run(classifier(tmp_path, "training.steps=1", callbacks, *keys))
    assert [value for name, value in rows(tmp_path)[0].items() if name.endswith("cudnn")] == [expected]
    assert torch.backends.cuda.cudnn_sdp_enabled()
