"""Dict samples, a model's own loss, the weighting by labels, shards, and predictions."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import runner
from docs.examples.image_text.captions import Captions
from runner.data import Shards
from runner.data.plan import ShardOrder
from tests.support.layouts import captions
from tests.support.parts import Points, own
from tests.support.runs import assert_same_bits, assert_same_result, cli, compose, rows, train_all

HERE = "tests.data.test_own_data"
ONE_STEP = ["training.steps=1", "training.batch_size=5", "logging.every_steps=1"]


class Tokens:
    """As a tokenizer leaves them: lists. One sample has no label at all."""

    def __len__(self):
        return 5

    def __getitem__(self, index):
        ids = [(3 * index + place) % 16 for place in range(6)]
        return {"input_ids": ids, "labels": [-100] * (index + index // 2) + ids[index + index // 2 :]}


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=16, initializer_range=0.5, **sizes)
    )


class Tagger(nn.Embedding):
    def forward(self, input_ids):
        return super().forward(input_ids).mT


class Summing(nn.Embedding):
    def forward(self, input_ids, labels):
        return {"loss": super().forward(input_ids).square().sum()}


def tokens(run_dir, model, loss, *keys, **data):
    dataset = {"_target_": f"{HERE}.Tokens"}
    sizes = {} if model == "llama" else {"num_embeddings": 16, "embedding_dim": 16}
    return compose(run_dir, *ONE_STEP, *keys) | {
        "model": {"_target_": f"{HERE}.{model}", **sizes},
        "loss": loss,
        "data": {"_target_": "runner.data.Datasets", "train": dataset, "val": dataset, **data},
    }


def whole_batch():
    return {key: torch.tensor([Tokens()[index][key] for index in range(5)]) for key in Tokens()[0]}


@pytest.mark.slow
@pytest.mark.parametrize("size", [5, 1])
def test_a_models_own_loss_is_that_of_the_whole_batch(tmp_path, size):
    runner.run(tokens(tmp_path / "start", "llama", None, "training.steps=0"))
    runner.run(tokens(tmp_path / "run", "llama", None, f"training.micro_batch_size={size}"))
    loss = (model := runner.load(tmp_path / "start", trust=True))(**whole_batch()).loss
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    row = rows(tmp_path / "run")[0]
    assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    cli("export", "start", "format=transformers", "output=out", cwd=tmp_path)
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(**whole_batch()).loss == loss


def test_an_own_loss_that_is_no_mean_is_not_split(tmp_path):
    with pytest.raises(runner.InputError, match="together is not that of the same samples apart"):
        runner.run(tokens(tmp_path, "Summing", None, "training.micro_batch_size=2"))


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_weighting_by_label_is_the_mean_over_labelled_tokens(tmp_path, reduction):
    loss = {"_target_": "torch.nn.CrossEntropyLoss", "reduction": reduction}
    keys = ["training.weighting=label"]
    scores = runner.run(tokens(tmp_path / "start", "Tagger", loss, *keys, "training.steps=0"))["val"]
    runner.run(tokens(tmp_path / "run", "Tagger", loss, *keys, "training.micro_batch_size=2"))
    model, batch = runner.load(tmp_path / "start", trust=True), whole_batch()
    expected = nn.functional.cross_entropy(model(batch["input_ids"]), batch["labels"]).item()
    assert (rows(tmp_path / "run")[0]["loss"], scores["loss"]) == pytest.approx((expected, expected))


def own_loss(output, target):
    return output["loss"]


def with_labels_as_input(samples):
    return whole_batch(), whole_batch()["labels"]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(Tokens())


def test_mistakes_are_named(tmp_path):
    entropy = {"_target_": "torch.nn.CrossEntropyLoss"}
    picked, collate = (
        {"_target_": f"{HERE}.{n}", "_partial_": True} for n in ("own_loss", "with_labels_as_input")
    )
    cases = {
        "use loss=null": tokens(tmp_path / "a", "Summing", picked, collate=collate),
        "data.target=label: .*Did you mean 'labels'": tokens(
            tmp_path / "b", "Tagger", entropy, target="label"
        ),
        "must return its mean loss": own(compose(tmp_path / "c")) | {"loss": None},
        "needs a target of class labels": own(compose(tmp_path / "d", "training.weighting=label")),
        "defines its own weighting": compose(tmp_path / "e", "data.resolution=4", "training.weighting=label"),
        "Use runner.data.Shards": tokens(
            tmp_path / "f", "Tagger", entropy, train={"_target_": f"{HERE}.Stream"}
        ),
    }
    for message, config in cases.items():
        with pytest.raises(runner.InputError, match=message):
            runner.run(config)


def read_points(path):
    for x, y in map(json.loads, Path(path).read_text().splitlines()):
        yield torch.tensor(x) + 0.1 * torch.rand(3), torch.tensor(y)


def write_shards(folder, counts):
    points = (json.dumps([x.tolist(), y.tolist()]) + "\n" for x, y in Points(sum(counts)))
    for number, count in enumerate(counts):
        (folder / f"part-{number}.jsonl").write_text("".join(next(points) for _ in range(count)))
    return str(folder / "part-*.jsonl")


@pytest.mark.slow
def test_shards_give_the_same_samples_at_any_layout_and_after_a_resume(tmp_path):
    shards = {
        "_target_": "runner.data.Shards",
        "files": write_shards(tmp_path, [3, 0, 4, 1, 5]),
        "at_once": 2,
    }
    shards["read"] = {"_target_": f"{HERE}.read_points", "_partial_": True}

    def config(name, *keys):
        common = ["training.steps=7", "training.precision=fp64", "diagnostics.samples=true"]
        config = own(compose(tmp_path / name, *common, *keys))
        return config | {"data": config["data"] | {"train": shards}}

    for name, *keys in [["alone"], ["resumed", "training.stop_at_step=2"], ["resumed", "training.workers=2"]]:
        runner.run(config(name, *keys))
    train_all([config("two", "training.stop_at_step=3"), config("two", "training.micro_batch_size=1")], 2)
    assert_same_bits(tmp_path / "resumed", tmp_path / "alone")
    assert_same_result(tmp_path / "two", tmp_path / "alone")
    steps = map(json.loads, (tmp_path / "alone/samples.jsonl").read_text().splitlines()[:4])
    assert sorted(index for step in steps for index in step["ids"]) == list(range(13))


@given(st.lists(st.integers(0, 6), min_size=1).filter(any), st.integers(1, 4), st.integers(1, 9))
def test_a_pass_has_each_sample_once_however_it_is_cut(counts, at_once, size):
    order, total = ShardOrder(np.array(counts), at_once), sum(counts)
    ids = np.concatenate([order.take(1, offset, size) for offset in range(0, total, size)]).tolist()
    assert ids == order.take(1, 0, total).tolist()
    assert sorted(ids) == list(range(total))


def test_a_pass_reads_each_shard_once_and_a_wrong_count_is_named(tmp_path):
    files, opened = write_shards(tmp_path, [4] * 6 + [2]), []
    shards = Shards(
        files=files, read=lambda path: opened.append(path) or read_points(path), counts=4, at_once=2
    )
    opened.clear()
    for offset in range(0, 26, 3):
        shards.read(shards.order.take(0, offset, 3))
    assert sorted(opened) == shards.files()
    with pytest.raises(runner.InputError, match=r"part-0\.jsonl gives 4 samples, not 5"):
        Shards(files=files, read=read_points, counts=5).read([0])


def test_billions_of_samples_take_no_memory(tmp_path):
    order = ShardOrder(np.full(100_000, 100_000), 4)
    assert len(set(order.take(0, 9_000_000_000 - 2, 5))) == 5
    source = Shards(files=write_shards(tmp_path, [1, 1]), read=read_points, counts=[10**10] * 2)
    assert (len(source.sizes()), source.sizes().strides, source.costs().strides) == (2 * 10**10, (0,), (0,))


def test_predict_writes_an_own_models_outputs(tmp_path):
    runner.run(own(compose(tmp_path, *ONE_STEP)))
    cli("predict", tmp_path, cwd=tmp_path)
    with h5py.File(tmp_path / "predictions/predictions.h5") as file, torch.no_grad():
        assert list(file) == ["output"]
        expected = runner.load(tmp_path, trust=True)(Points(7, 1).x.float())
        torch.testing.assert_close(torch.from_numpy(file["output"][:]), expected)


def test_predict_pads_ragged_outputs(tmp_path):
    runner.run(captions(tmp_path, "training.steps=1"))
    cli("predict", tmp_path, cwd=tmp_path)
    with h5py.File(tmp_path / "predictions/predictions.h5") as file:
        lengths = np.isfinite(file["output.0"][:, :, 0]).sum(1).tolist()
        assert lengths == file["shapes/output.0"][:, 1].tolist() == Captions(3, 1).lengths.tolist()
        assert file["output.1.balance"].shape == (3,)
