"""Custom metrics count each sample once at any layout, and the run has one objective with one direction."""

import json

import pytest
import torch
from torch.nn import functional
from torchmetrics.functional.classification import multiclass_auroc, multiclass_f1_score

import runner
from tests.engine.test_own_parts import Regression
from tests.support.classifier import Blobs, Classifier, classifier, part
from tests.support.parts import own
from tests.support.runs import assert_same_bits, cli, compose, rows, summary, train_all

CLASSES = {"task": "multiclass", "num_classes": 3}
ACCURACY = {"_target_": "torchmetrics.Accuracy", **CLASSES}


def local(name, **arguments):
    return part(name, **arguments) | {"_target_": f"{__name__}.{name}"}


def is_wrong(output, target):
    """Works in place, which no other metric may notice."""
    return output.mul_(3).argmax(1) != target


def mean_error(output, target):
    return is_wrong(output.clone(), target).float().mean()


METRICS = {
    "f1": {"_target_": "torchmetrics.F1Score", "average": "macro", **CLASSES},
    "each": {"_target_": "torchmetrics.F1Score", "average": "none", **CLASSES},
    "auroc": {"_target_": "torchmetrics.AUROC", **CLASSES},
    "error": local("is_wrong"),
}


class SelfScoring(Classifier):
    def forward(self, x, labels):
        logits = super().forward(x)
        return {"loss": functional.cross_entropy(logits, labels), "logits": logits}


class Named(Classifier):
    def forward(self, x):
        return {"hidden": x, "logits": super().forward(x)}


def as_dict(samples):
    return dict(zip(("x", "labels"), torch.utils.data.default_collate(samples), strict=True))


def on_all_predictions(run_dir, weights="last", seed=1):
    val, model = Blobs(10, seed=seed), runner.load(run_dir, weights=weights, trust=True)
    with torch.no_grad():
        logits = Classifier.forward(model, val.x)
    each = multiclass_f1_score(logits, val.y, 3, average="none").tolist()
    return {
        "f1": multiclass_f1_score(logits, val.y, 3, average="macro").item(),
        **{f"each/{number}": value for number, value in enumerate(each)},
        "auroc": multiclass_auroc(logits, val.y, 3).item(),
        "error": mean_error(logits, val.y).item(),
        "loss": functional.cross_entropy(logits, val.y).item(),
    }


@pytest.mark.slow
def test_metrics_on_three_ranks_equal_those_of_all_predictions(tmp_path):
    """Ten samples in batches of 8 and 2 leave a rank with a dummy batch."""
    own_loss = {"loss": None, "model": local("SelfScoring")}
    own_loss["data"] = {"collate": local("as_dict"), "output": "logits"}
    cases = {
        "plain": ([], {}),
        "cut": (["training.micro_batch_size=2", "training.zero_stage=3"], {}),
        "picked": ([], {"model": local("Named"), "data": {"output": "logits"}}),
        "own": (["training.micro_batch_size=1"], own_loss),
        "coupled": (["training.micro_batch_size=2"], {"loss": part("dice")}),
    }
    configs = [
        classifier(tmp_path / name, "training.batch_size=8", *keys, metrics=METRICS, **parts)
        for name, (keys, parts) in cases.items()
    ]
    for name, result in zip(cases, train_all(configs, 3), strict=True):
        expected = on_all_predictions(tmp_path / name)
        if name == "coupled":
            del expected["loss"]
        assert {key: result["val"][key] for key in expected} == pytest.approx(expected, abs=1e-7), name
    evaluated = cli("evaluate", "plain", "training.processes=1", cwd=tmp_path).stdout.splitlines()[-1]
    assert json.loads(evaluated) == pytest.approx(summary(tmp_path / "plain")["val"], abs=1e-12)


def test_each_task_has_its_own_metrics(tmp_path):
    job = classifier(tmp_path, "best.score=a/accuracy", metrics={"accuracy": ACCURACY})
    result = runner.run(job | {"tasks": {"a": {}, "b": {"metrics": {"error": local("is_wrong")}}}})
    assert {"a/accuracy", "b/error"} == {name for name in result["val"] if "loss" not in name}
    assert (result["objective"], result["objective_mode"]) == (result["val"]["a/accuracy"], "max")


@pytest.mark.parametrize(
    ("keys", "parts", "message"),
    [
        ([], {"metrics": {"error": local("mean_error")}}, r"metrics\.error: .*one value for each sample"),
        ([], {"metrics": {"loss": local("is_wrong")}}, r"metrics\.loss: the task has a metric of this name"),
        ([], {"metrics": {"error": "accuracy"}}, r"metrics\.error=accuracy: must name a torchmetrics class"),
        ([], {"metrics": {"a": local("is_wrong") | {"_partial_": False}}}, r"metrics\.a .*_partial_: true"),
        ([], {"metrics": {"a": ACCURACY | {"num_classes": 5}}}, r"metrics\.a: ValueError"),
        ([], {"model": local("Named"), "data": {"output": "logit"}}, r"data\.output=logit: .*'logits'"),
        (["best.score=error"], {"metrics": METRICS}, r"best\.mode=.*lower or a higher error is better"),
        (["best.score=f2"], {"metrics": METRICS}, r"best\.score=f2: there is no such validation metric"),
    ],
)
def test_a_mistake_is_named_before_training(tmp_path, keys, parts, message):
    with pytest.raises(runner.InputError, match=message):
        runner.run(classifier(tmp_path / "run", *keys, **parts))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("keys", "name", "choose"),
    [
        (["best.score=accuracy"], "accuracy", max),
        (["best.score=error", "best.mode=min"], "error", min),
        (["best.score=accuracy", "best.mode=min"], "accuracy", min),
        ([], "loss", min),
    ],
)
def test_the_best_model_and_the_objective_follow_one_metric(tmp_path, keys, name, choose):
    keys = [*keys, "best.keep=1", "validation.every_steps=1", "training.steps=9"]
    result = runner.run(
        classifier(tmp_path, *keys, metrics={"accuracy": ACCURACY, "error": local("is_wrong")})
    )
    seen = [row[name] for row in rows(tmp_path) if row["split"] == "val"]
    assert min(seen) < max(seen) and result["best"][0]["score"] == choose(seen)
    assert (result["objective"], result["objective_mode"]) == (seen[-1], choose.__name__)


class Rewarded(Regression):
    higher_is_better = True


def test_a_task_gives_the_direction_of_its_objective(tmp_path):
    for loss, mode in ((Regression, "min"), (Rewarded, "max")):
        job = own(compose(tmp_path / mode, "training.steps=1"))
        target = f"{loss.__module__}.{loss.__name__}"
        assert runner.run(job | {"loss": {"_target_": target}})["objective_mode"] == mode


class Shifted(Blobs):
    """Every second label is wrong, so the validation loss falls and then rises."""

    def __init__(self, count, seed):
        super().__init__(count, seed)
        self.y[::2] = (self.y[::2] + 1) % 3


@pytest.mark.slow
def test_early_stopping_stands_for_its_best_model(tmp_path):
    def config(name, *keys):
        keys = ["best.patience=3", "validation.every_steps=1", "training.steps=60", *keys]
        data = {"val": local("Shifted", count=10, seed=1), "test": part("Blobs", count=10, seed=2)}
        return classifier(tmp_path / name, *keys, data=data, metrics=METRICS)

    result = runner.run(config("one"))
    losses = {row["step"]: row["loss"] for row in rows(tmp_path / "one") if row["split"] == "val"}
    assert result["objective_step"] == min(losses, key=losses.get) == result["step"] - 3
    assert result["objective"] == min(losses.values()) < result["val"]["loss"] == losses[result["step"]]
    expected = on_all_predictions(tmp_path / "one", "best", seed=2)
    assert {key: result["test"][key] for key in expected} == pytest.approx(expected, abs=1e-7)

    for keys in ([f"training.stop_at_step={result['step'] - 1}"], []):
        runner.run(config("resumed", *keys))
    assert_same_bits(tmp_path / "resumed", tmp_path / "one")
    layouts = {"sharded": ["training.zero_stage=3"], "staged": ["training.pipeline_parallel=2"]}
    for other in train_all([config(name, *keys) for name, keys in layouts.items()], 2):
        assert other["test"] == pytest.approx(result["test"], abs=1e-7)

    subset = runner.run(config("subset", "validation.max_samples=6"))
    val, best = Shifted(10, 1), runner.load(tmp_path / "subset", weights="best", trust=True)
    assert subset["objective"] == pytest.approx(
        functional.cross_entropy(best(val.x), val.y).item(), abs=1e-12
    )
