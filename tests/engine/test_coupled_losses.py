"""A loss that compares the samples of a batch gives a plain PyTorch loop's weights, at any layout."""

import itertools
import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import runner
from runner.config.recipes import build
from runner.contracts.losses import LossCall
from runner.data.loss_forms import loss_form
from tests.support import classifier as parts
from tests.support.classifier import Classifier, classifier, part
from tests.support.runs import (
    TINY_DARCY,
    assert_same_bits,
    assert_same_result,
    cli,
    compose,
    last_checkpoint,
    summary,
    train_all,
    weights,
)

VECTORS = {"dataset": {"target": "vector"}}
TORCHS_WEIGHTS = {"_target_": "torch.tensor", "data": [1.0, 2.0, 9.0]}
CASES = {
    "contrastive": {"loss": part("contrastive"), **VECTORS},
    "contrastive rows": {"loss": part("contrastive", reduction="none"), **VECTORS},
    "temperature": {"loss": part("clip_loss"), "model": part("Clip"), **VECTORS},
    "class weights": {"loss": {"_target_": "torch.nn.CrossEntropyLoss", "weight": TORCHS_WEIGHTS}},
    "weights of a rare class": {"loss": part("Weighted"), "dataset": {"rare": 1}},
    "dice": {"loss": part("dice")},
    "triplet": {"loss": part("triplet")},
    "plain": {},
}
LAYOUTS = {
    "ranks": [],
    "micro-batches": ["training.micro_batch_size=2"],
    "stage 2": ["training.micro_batch_size=3", "training.zero_stage=2", "training.balance=true"],
    "stage 3": ["training.micro_batch_size=1", "training.zero_stage=3"],
}
# All losses that compare samples are gathered in one way, so the hardest case alone is tried in every layout.
LAYOUTS_OF = {case: [layout] for case, layout in zip(CASES, itertools.cycle(LAYOUTS))}
LAYOUTS_OF["temperature"] = list(LAYOUTS)


def local(name, **arguments):
    return part(name, **arguments) | {"_target_": f"{__name__}.{name}"}


def plain_loop(folder, case):
    """Returns the weights and the validation loss of a plain loop, on the batches of the run `one`."""
    config = classifier(folder / "start", "training.steps=0", **case)
    runner.run(config)
    model, loss = runner.load(folder / "start", trust=True), build(config["loss"])
    train, val = (build(config["data"][split]) for split in ("train", "val"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    if isinstance(loss, nn.Module):
        loss.double()
    for line in (folder / "one/samples.jsonl").read_text().splitlines():
        x, y = train[json.loads(line)["ids"]]
        optimizer.zero_grad()
        loss(model(x), y).mean().backward()
        optimizer.step()
    losses = [loss(model(x), y).mean() * len(x) for x, y in zip(val.x.split(7), val.y.split(7), strict=True)]
    return dict(model.state_dict()), sum(losses).item() / len(val)


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("coupled")
    pairs = [(case, layout) for case in CASES for layout in LAYOUTS_OF[case]]
    train_all([classifier(folder / c / layout, *LAYOUTS[layout], **CASES[c]) for c, layout in pairs], 2)
    return folder


@pytest.mark.xdist_group("coupled losses")
@pytest.mark.parametrize("case", CASES)
def test_the_weights_are_those_of_a_plain_loop(on_two_ranks, case):
    folder = on_two_ranks / case
    runner.run(classifier(folder / "one", "diagnostics.samples=true", **CASES[case]))
    runner.run(classifier(folder / "cut", "training.micro_batch_size=2", **CASES[case]))
    expected, loss = plain_loop(folder, CASES[case])
    for name in ("one", "cut", *LAYOUTS_OF[case]):
        torch.testing.assert_close(weights(folder / name), expected, atol=1e-8, rtol=0, msg=name)
        assert summary(folder / name)["val"]["loss"] == pytest.approx(loss, abs=1e-8), name


def test_two_passes_see_one_dropout_and_update_batch_statistics_once(tmp_path):
    """The loss couples samples in name only, so both ways must give the same weights."""
    model, cut = part("Classifier", dropout=0.3, batch_norm=True), "training.micro_batch_size=5"
    runner.run(classifier(tmp_path / "once", cut, model=model))
    runner.run(classifier(tmp_path / "twice", cut, "training.coupling=batch", model=model))
    assert last_checkpoint(tmp_path / "twice").content["state"]["couplings"][""]["loss"] == "batch"
    assert_same_result(tmp_path / "twice", tmp_path / "once")


def test_a_coupled_run_resumes_and_evaluates_as_it_began(tmp_path):
    case, cut = CASES["temperature"], "training.micro_batch_size=2"
    for name, *keys in (("whole",), ("cut", "training.stop_at_step=3"), ("cut",)):
        runner.run(classifier(tmp_path / name, cut, *keys, **case))
    assert_same_bits(tmp_path / "cut", tmp_path / "whole")
    metrics = json.loads(cli("evaluate", "cut", cwd=tmp_path).stdout.splitlines()[-1])
    assert metrics == summary(tmp_path / "cut")["val"]
    with pytest.raises(runner.InputError, match=r"training\.coupling=none: this run began with another"):
        runner.run(classifier(tmp_path / "cut", "training.coupling=none", "resume.extend_to=7", **case))


class OnlyTraining(Classifier):
    def forward(self, x):
        assert self.training
        return super().forward(x)


def test_a_loss_that_cannot_be_tested_gets_the_whole_batch(tmp_path):
    runner.run(classifier(tmp_path / "tested", **CASES["contrastive"]))
    untested = classifier(tmp_path / "untested", model=local("OnlyTraining"), **CASES["contrastive"])
    del untested["data"]["val"]
    runner.run(untested)
    torch.testing.assert_close(weights(tmp_path / "untested"), weights(tmp_path / "tested"), atol=0, rtol=0)


class Counting(nn.CrossEntropyLoss):
    calls = 0

    def forward(self, output, target):
        Counting.calls += 1
        return super().forward(output, target)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_loss_that_adds_is_called_once_for_each_micro_batch(tmp_path, reduction):
    keys, loss = ["training.micro_batch_size=4", "validation.sanity_batches=0"], local("Counting")
    loss["reduction"] = reduction
    runner.run(classifier(tmp_path / "each", *keys, "training.coupling=none", loss=loss))
    runner.run(classifier(tmp_path / "once", *keys, "training.stop_at_step=1", loss=loss))
    Counting.calls = 0
    runner.run(classifier(tmp_path / "once", *keys, "training.stop_at_step=2", loss=loss))
    assert Counting.calls == 2
    runner.run(classifier(tmp_path / "once", *keys, loss=loss))
    assert_same_result(tmp_path / "once", tmp_path / "each")


def by_sample(output, target):
    losses = functional.cross_entropy(output, target, reduction="none")
    return (losses.sum(1) / (target >= 0).sum(1)).mean()


def hardest(output, target):
    return (output - target).square().flatten().topk(min(16, len(output))).values.mean()


def with_hard_negatives(output, target):
    return (output @ target.T).topk(5).values.logsumexp(1)


def masked(output, target):
    return (output - target)[~target.isnan()].square().mean()


def correlation(output, target):
    return torch.corrcoef(torch.stack([output.flatten(), target]))[0, 1]


def test_each_form_of_loss_is_told_from_the_others():
    generator = torch.Generator().manual_seed(0)
    logits, labels = torch.randn(4, 3, 5, generator=generator), torch.randint(3, (4, 5), generator=generator)
    padded = labels.masked_fill(torch.arange(5) > torch.arange(4)[:, None], -100)
    values, zeros = logits[:, 0, :1], torch.zeros(4, dtype=torch.long)
    cases = [
        (nn.MSELoss(reduction="none"), values, values + 1, "each"),
        (nn.MSELoss(), values, values.exp(), "mean"),
        (nn.L1Loss(reduction="sum"), values, values.exp(), "sum"),
        (lambda a, b: (a - b).square().mean(), values, values.exp()[:, 0], "each"),
        (lambda a, b: (a - b).square().mean().sqrt(), values, values.exp(), "batch"),
        (correlation, values, values.exp()[:, 0], "batch"),
        (nn.CrossEntropyLoss(), logits, labels, "label_mean"),
        (lambda a, b: functional.cross_entropy(a, b), logits, padded, "label_mean"),
        (lambda a, b: functional.cross_entropy(a, b), logits, labels, "label_mean"),
        (lambda a, b: functional.cross_entropy(a, b), logits[:, :, 0], labels[:, 0], "label_mean"),
        (lambda a, b: functional.cross_entropy(a, b, ignore_index=255), logits, labels, "batch"),
        (nn.CrossEntropyLoss(ignore_index=255), logits, labels, "label_mean"),
        (hardest, values, values.exp(), "batch"),
        (with_hard_negatives, values, values.exp(), "batch"),
        (masked, logits, logits.exp(), "batch"),
        (by_sample, logits, padded, "mean"),
        (parts.Weighted(), torch.zeros(4, 3), zeros, "batch"),
        (parts.triplet, logits.flatten(1), torch.arange(4), "batch"),
        (lambda a, b: ((a - b).square() * (1 + b)).sum() / (1 + b).sum(), values, 0 * values, "batch"),
    ]
    found = [loss_form(LossCall(loss, output, target, 4), (), 64) for loss, output, target, _ in cases]
    assert found == [form for *_, form in cases]


class Sequences:
    """Samples of different lengths, the last of which has no label."""

    def __len__(self):
        return 7

    def __getitem__(self, index):
        x = torch.randn(index % 4 + 1, 4, generator=torch.Generator().manual_seed(index), dtype=torch.float64)
        return x, x[:, :3].argmax(1).fill_(-100) if index == 6 else x[:, :3].argmax(1)


def padded(samples):
    x, y = zip(*samples, strict=True)
    return nn.utils.rnn.pad_sequence(x, True), nn.utils.rnn.pad_sequence(y, True, -100)


class Tagger(Classifier):
    def __init__(self, sees_padding=False):
        super().__init__()
        self.sees_padding = sees_padding

    def forward(self, x):
        return super().forward(x + self.sees_padding * x.mean(1, keepdim=True)).mT


@pytest.mark.parametrize(
    ("loss", "sees_padding"),
    [({"_target_": "torch.nn.CrossEntropyLoss"}, False), (part("Weighted"), False), (part("Weighted"), True)],
)
def test_padded_sequences_give_the_loss_of_the_whole_padded_batch(tmp_path, loss, sees_padding):
    data = {"train": local("Sequences"), "val": local("Sequences"), "collate": local("padded")}
    case = {"loss": loss, "data": data, "model": local("Tagger", sees_padding=sees_padding)}
    runner.run(classifier(tmp_path / "one", **case))
    runner.run(classifier(tmp_path / "cut", "training.micro_batch_size=2", **case))
    assert_same_result(tmp_path / "cut", tmp_path / "one")
    x, y = padded([Sequences()[index] for index in range(7)])
    expected = build(loss)(runner.load(tmp_path / "one", trust=True)(x.double()), y).item()
    assert summary(tmp_path / "one")["val"]["loss"] == pytest.approx(expected, rel=1e-6)


def test_samples_of_different_shapes_train_one_by_one(tmp_path):
    data = {"train": local("Sequences"), "val": local("Sequences")}
    case = {"data": data, "model": local("Tagger"), "loss": local("root_mean_square")}
    runner.run(classifier(tmp_path / "tested", "training.micro_batch_size=1", **case))
    runner.run(classifier(tmp_path / "each", "training.micro_batch_size=1", "training.coupling=none", **case))
    assert_same_bits(tmp_path / "tested", tmp_path / "each")


def root_mean_square(output, target):
    return output.square().mean().sqrt()


def test_mixup_mixes_the_whole_batch_and_stays_out_of_validation(tmp_path):
    with pytest.raises(runner.InputError, match=r"data\.val_collate"):
        runner.run(classifier(tmp_path / "mixed", data={"collate": part("mixup")}))
    plain = {"_target_": "torch.utils.data.default_collate", "_partial_": True}
    data = {"collate": part("mixup"), "val_collate": plain}
    loss = runner.run(classifier(tmp_path / "one", data=data))["val"]["loss"]
    train_all([classifier(tmp_path / "two", "training.micro_batch_size=1", data=data)], 2)
    assert_same_result(tmp_path / "two", tmp_path / "one")
    val = parts.Blobs(10, seed=1)
    expected = functional.cross_entropy(runner.load(tmp_path / "one", trust=True)(val.x), val.y)
    assert loss == pytest.approx(expected.item(), abs=1e-12)


class Mixup:
    def __init__(self):
        self.generator = np.random.default_rng()

    def __call__(self, samples):
        x, y = torch.utils.data.default_collate(samples)
        return x.lerp(x.flip(0), self.generator.random()), y


def masking(samples):
    """Draws as many numbers for each sample as it is long, and mixes nothing."""
    return padded([(x * (torch.rand(len(x), 1) < 0.7), y) for x, y in samples])


def test_mixing_is_told_from_other_random_collation(tmp_path):
    with pytest.raises(runner.InputError, match=r"data\.val_collate"):
        runner.run(classifier(tmp_path / "mixed", data={"collate": local("Mixup")}))
    data = {"train": local("Sequences"), "val": local("Sequences"), "collate": local("masking")}
    for name, *keys in (("one",), ("cut", "training.micro_batch_size=2")):
        runner.run(classifier(tmp_path / name, *keys, data=data, model=local("Tagger")))
    assert_same_result(tmp_path / "cut", tmp_path / "one")


class TwoViews(Classifier):
    def forward(self, x):
        return super().forward(torch.cat([x, x.flip(1)]))


def between_views(output, target):
    return parts.contrastive(*output.chunk(2))


def test_a_loss_on_rows_that_are_not_the_samples_is_whole_or_refused(tmp_path):
    case = {"model": local("TwoViews"), "loss": local("between_views")}
    runner.run(classifier(tmp_path / "one", "diagnostics.samples=true", **case))
    torch.testing.assert_close(weights(tmp_path / "one"), plain_loop(tmp_path, case)[0], atol=1e-8, rtol=0)
    with pytest.raises(runner.InputError, match="one row for each sample"):
        runner.run(classifier(tmp_path / "cut", "training.micro_batch_size=2", **case))


class Regularised(Classifier):
    def forward(self, x):
        return {"logits": super().forward(x)} | ({"hidden": self.first(x)} if self.training else {})


def with_variance(output, target):
    variance = output["hidden"].var(0, correction=0).sum() if "hidden" in output else 0
    return functional.cross_entropy(output["logits"], target) + variance


class Squeezing(Classifier):
    """Loses the axis of the samples if it gets only one."""

    def forward(self, x):
        return super().forward(x)[:, :1].squeeze()


def against_class(output, target):
    return functional.binary_cross_entropy_with_logits(output, (target == 0).to(output.dtype))


@pytest.mark.parametrize(
    ("model", "loss"), [("Regularised", "with_variance"), ("Squeezing", "against_class")]
)
def test_a_model_is_tried_as_the_run_will_call_it(tmp_path, model, loss):
    for name, *keys in (("one",), ("cut", "training.micro_batch_size=5")):
        runner.run(classifier(tmp_path / name, *keys, model=local(model), loss=local(loss)))
    assert_same_result(tmp_path / "cut", tmp_path / "one")


class SelfScoring(Classifier):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.loss = nn.CrossEntropyLoss(torch.tensor([1.0, 1.0, 9.0]) if kind == "weights" else None)

    def forward(self, x, labels):
        logits = super().forward(x + (self.kind == "noise") * torch.randn_like(x))
        compares = self.kind == "dice" or (self.kind == "dice in training" and self.training)
        return (parts.dice if compares else self.loss)(logits, labels)


def as_dict(samples):
    return dict(zip(("x", "labels"), torch.utils.data.default_collate(samples), strict=True))


def self_scoring(folder, kind, *keys):
    model, data = local("SelfScoring", kind=kind), {"collate": local("as_dict")}
    return classifier(folder, *keys, loss=None, model=model, data=data, dataset={"rare": 1})


@pytest.mark.parametrize("kind", ["dice", "dice in training", "weights"])
def test_a_models_own_coupled_loss_trains_whole_and_is_never_split(tmp_path, kind):
    assert runner.run(self_scoring(tmp_path / "whole", kind))["status"] == "finished"
    with pytest.raises(runner.InputError, match="name the function that compares them as `loss`"):
        runner.run(self_scoring(tmp_path / "cut", kind, "training.micro_batch_size=2"))
    assert not (tmp_path / "cut").exists()


def test_noise_in_a_model_is_not_taken_for_a_coupling(tmp_path):
    runner.run(self_scoring(tmp_path, "noise", "training.micro_batch_size=2"))
    assert last_checkpoint(tmp_path).content["state"]["couplings"] == {}


@pytest.mark.slow
def test_a_pipeline_takes_a_coupled_loss_only_in_one_piece(tmp_path):
    case, stages = CASES["contrastive"], "training.pipeline_parallel=2"
    runner.run(classifier(tmp_path / "one", **case))
    cut = classifier(tmp_path / "cut", stages, "training.micro_batch_size=2", **case)
    _, refusal = train_all([classifier(tmp_path / "whole", stages, **case), cut], 2, may_fail=True)
    assert_same_result(tmp_path / "whole", tmp_path / "one")
    assert "a pipeline cannot gather" in str(refusal)


def spread(output, target):
    """Is NaN for a batch of one sample."""
    return output.std(0).mean()


class WarmingUp:
    calls = 0

    def __call__(self, output, target):
        self.calls += 1
        return min(self.calls / 1000, 1) * functional.cross_entropy(output, target)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3))

    def forward(self, output, target):
        self.centre.lerp_(output.detach().mean(0), 0.1)
        return functional.cross_entropy(output - self.centre, target)


@pytest.mark.parametrize(
    ("keys", "loss", "message"),
    [
        ([], local("Remembering"), "changes as it is called"),
        ([], local("WarmingUp"), "changes as it is called"),
        (["best.patience=1", "training.batch_size=9"], local("spread"), "not finite in any validation"),
        (["training.weighting=token"], part("dice"), "itself"),
    ],
)
def test_what_cannot_be_exact_is_refused(tmp_path, keys, loss, message):
    with pytest.raises(runner.InputError, match=message):
        runner.run(classifier(tmp_path, *keys, loss=loss))


def batch_relative(output, target):
    return (output - target).norm() / target.norm()


def test_a_coupled_loss_on_built_in_fields_sees_the_whole_batch(tmp_path):
    def config(name, *keys):
        job = compose(tmp_path / name, *TINY_DARCY, "training.precision=fp64", "optimizer=adamw", *keys)
        return job | {"loss": local("batch_relative")}

    for job in (config("one"), config("cut", "training.micro_batch_size=2")):
        runner.run(job)
    runner.run(config("each", "training.coupling=none"))
    losses = [summary(tmp_path / name)["val"]["loss"] for name in ("one", "cut", "each")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-8) and abs(losses[0] - losses[2]) > 1e-5
