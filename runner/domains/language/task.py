"""The task of predicting the next token."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from runner.contracts import (
    Arrays,
    Batch,
    Draw,
    Forward,
    InputError,
    OptionError,
    Progress,
    Recipe,
    Source,
    Statistic,
    Statistics,
    Task,
)
from runner.domains.language import experts, packing, published
from runner.domains.language.model import CausalLM

log = logging.getLogger(__name__)

_MODEL = "runner.domains.language.CausalLM"
_BASELINE_SAMPLES = 4096

Samples = list[tuple[np.ndarray, int]]
"""Each sample is its tokens, and the number of leading tokens that have no label."""


@dataclass(frozen=True, kw_only=True)
class TextDescription:
    """What the task knows about one data set of texts. The data object makes it, and the task reads it."""

    train: Source
    val: Source | None
    tokenizer: str
    tokenizer_revision: str | None
    vocabulary: int
    """The number of tokens that the tokenizer has."""
    max_length: int
    packing: bool


class NextToken(Task):
    """Trains a causal language model by the cross-entropy of each labelled token."""

    objective = "loss"
    weighs_tokens = weighs_labels = True

    def __init__(self, datasets: Mapping[str, TextDescription]) -> None:
        self._datasets = datasets
        self._surprisals: dict[str, np.ndarray] = {}
        self._weights = {"main": 1.0}

    def pin_sizes(self, model: Recipe, saved: Recipe) -> Recipe:
        return model | {"config": saved["config"] | model["config"]} if saved["_target_"] == _MODEL else model

    def prepare(self, model: Recipe, statistics: Statistics) -> Recipe:
        first = next(iter(self._datasets.values()))
        requests = [_token_counts(data.train, first.vocabulary) for data in self._datasets.values()]
        for name, measured in zip(self._datasets, statistics(requests), strict=True):
            self._surprisals[name] = -np.log((measured["counts"] + 1) / (measured["counts"] + 1).sum())
        if model["_target_"] != _MODEL:
            return model
        if model["revision"] and first.tokenizer == model["name"] and first.tokenizer_revision is None:
            problem = f"the model is pinned, so pin its tokenizer too, to {model['revision']}."
            raise OptionError("data.tokenizer_revision", None, problem)
        entries = published.whole_config(model["name"], model["revision"], model["config"])
        config = published.config_from(entries).get_text_config()
        if config.vocab_size < first.vocabulary:
            problem = f"has {first.vocabulary} tokens, and the model only {config.vocab_size}. Use its own."
            raise OptionError("data.tokenizer", first.tokenizer, problem)
        length = max(data.max_length for data in self._datasets.values())
        most = getattr(config, "max_position_embeddings", None) or 0
        if 0 < most < length:
            raise OptionError("data.max_length", length, f"the model has only {most} positions.")
        tokenizer = model["tokenizer"] or first.tokenizer
        revision = model["tokenizer_revision"] or (
            first.tokenizer_revision if tokenizer == first.tokenizer else None
        )
        return model | {"config": entries, "tokenizer": tokenizer, "tokenizer_revision": revision}

    def initialise(self, model: nn.Module) -> None:
        if isinstance(model, CausalLM) and model.routers:
            self.logged_sums, self.uses_update_sum = ("load",), bool(model.routers.weight)
            self._weights |= {"balance": model.routers.weight} if model.routers.weight else {}
            if model.routers.advice:
                log.info("%s", model.routers.advice)

    def load_pretrained(self, model: nn.Module) -> None:
        if isinstance(model, CausalLM) and model.options.pretrained:
            model.load_published()

    def collate(self, samples: Samples, draw: Draw) -> Batch:
        data = self._datasets[draw.source]
        batch = _joined(samples, data.packing, marks_tokens=draw.training and bool(self.logged_sums))
        if draw.few_shapes:
            batch["inputs"] = _in_few_shapes(batch["inputs"], data.max_length)
        num_labels = np.array([len(tokens) - skip for tokens, skip in samples])
        shares = num_labels if draw.weighs_labels else np.array(draw.sample_weights or [1] * len(samples))
        return batch | {
            "weights": torch.from_numpy(np.repeat(shares / num_labels, num_labels)).to(draw.dtype),
            "count": float(shares.sum()),
            "baseline": float(self._surprisals[draw.source][batch["labels"].numpy()].sum()),
        }

    def counts(self, batch: Batch) -> dict[str, float]:
        balance = {"balance": float(batch["inputs"]["is_token"].sum())} if self.uses_update_sum else {}
        return {"main": batch["count"]} | balance

    def loss_weights(self, progress: Progress) -> dict[str, float]:
        return self._weights

    def inputs(self, batch: Batch) -> Any:
        return batch["inputs"]

    def loss_from(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        sums = {}
        if (is_token := batch["inputs"].get("is_token")) is not None:
            output, routes = output
            sums["load"] = routes["load"]
            if self.uses_update_sum:
                sums["balance"] = experts.balance_sum(routes, is_token)
        logits = output[: len(batch["labels"])] if len(output) > len(batch["labels"]) else output
        return {"main": (_losses(logits, batch) * batch["weights"]).sum()} | sums

    def logged_values(self, sums: Arrays) -> dict[str, float]:
        return experts.load_metrics(sums["load"])

    def score_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        total = _losses(self.call(model, batch), batch).double().sum()
        known = {"baseline": batch["baseline"], "count": len(batch["labels"])}
        return {"loss": total} | {name: torch.full_like(total, value) for name, value in known.items()}

    def scores(self, sums: Arrays, source: str) -> dict[str, float]:
        """Returns the loss and the perplexity over labelled tokens, whatever the weighting in training.

        The baseline knows only how frequent each token is.
        """
        means = {"": sums["loss"] / sums["count"], "baseline/": sums["baseline"] / sums["count"]}
        losses = {f"{prefix}loss": float(mean) for prefix, mean in means.items()}
        return losses | {f"{prefix}perplexity": float(np.exp(mean)) for prefix, mean in means.items()}

    def metric_direction(self, metric: str) -> Literal["min", "max"] | None:
        """Returns `min`, since every metric is a loss or a perplexity."""
        return "min"

    def check_at_start(self, model: Forward, to_device: Callable[[Batch], Batch]) -> None:
        """Refuses packing if the model's attention crosses the borders between packed samples."""
        if any(data.packing for data in self._datasets.values()):
            rows = [{"input_ids": torch.tensor([[first, first, 3, 4]])} for first in (1, 2)]
            borders = {"position_ids": torch.tensor([[0, 1, 0, 1]]), "places": torch.tensor([2, 3])}
            one, other = (model(**to_device(row | borders)) for row in rows)
            if (one - other).abs().max() > torch.finfo(one.dtype).eps ** 0.5 * one.float().std():
                raise OptionError("data.packing", "true", "this model lets packed samples see each other.")

    def write_predictions(
        self, model: Forward, to_device: Callable[[Batch], Batch], source: str, stem: Path, steps: int
    ) -> Path:
        """Writes a line of JSON for each sample, with its labelled tokens and the loss of each."""
        if steps != 1:
            raise InputError("steps: predict scores the given text. To generate, export format=transformers.")
        held_out = self._datasets[source].val
        assert held_out is not None
        path = stem.with_name(f"{stem.name}.jsonl")
        with path.open("w", encoding="utf-8") as file:
            for index in range(len(held_out)):
                batch = to_device(_joined(held_out.read([index]), packs=False))
                losses = _losses(self.call(model, batch), batch)
                print(json.dumps({"tokens": batch["labels"].tolist(), "loss": losses.tolist()}), file=file)
        return path


def _joined(samples: Samples, packs: bool, marks_tokens: bool = False) -> Batch:
    """Lays the samples out in rows, and returns the model's inputs and the labels.

    Padding follows its row's samples, so causal attention needs no mask for it.
    """
    starts, num_rows, width = packing.lay_out([len(tokens) for tokens, _ in samples], packs)
    ids, is_start, places = np.zeros(num_rows * width, np.int64), np.zeros(num_rows * width, bool), []
    for start, (tokens, skip) in zip(starts, samples, strict=True):
        ids[start : start + len(tokens)] = tokens
        is_start[start : start + len(tokens) + 1 : len(tokens)] = True
        places.append(start + np.arange(skip - 1, len(tokens) - 1))
    inputs = {"input_ids": ids.reshape(num_rows, width), "places": np.concatenate(places)}
    if marks_tokens:
        filled = [start + np.arange(len(tokens)) for start, (tokens, _) in zip(starts, samples, strict=True)]
        inputs["is_token"] = np.isin(np.arange(len(ids)), np.concatenate(filled)).reshape(num_rows, width)
    if num_rows < len(samples):
        counter = np.arange(len(ids))
        inputs["position_ids"] = (counter - np.maximum.accumulate(counter * is_start)).reshape(
            num_rows, width
        )
    labels = torch.from_numpy(ids[inputs["places"] + 1])
    return {"inputs": {name: torch.from_numpy(values) for name, values in inputs.items()}, "labels": labels}


def _in_few_shapes(inputs: Mapping[str, Tensor], max_length: int) -> dict[str, Tensor]:
    """Pads the rows and the places to one of a few sizes. The logits of the added places come last."""
    width, places = inputs["input_ids"].shape[1], inputs["places"]
    wider = packing.rounded_up(width)
    if width <= max_length:  # The model may have no further positions.
        wider = min(wider, max_length)
    # Only packed rows are wider than that, and there each added token has the position 0.
    rows = {name: nn.functional.pad(x, (0, wider - width)) for name, x in inputs.items() if name != "places"}
    places = places + places // width * (wider - width)
    return rows | {"places": nn.functional.pad(places, (0, packing.rounded_up(len(places)) - len(places)))}


def _losses(logits: Tensor, batch: Batch) -> Tensor:
    """Returns the cross-entropy of each label, in at least single precision."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return nn.functional.cross_entropy(logits, batch["labels"], reduction="none")


def _token_counts(source: Source, vocabulary: int) -> Statistic:
    """Returns the statistic that counts how often each token is a label, in evenly spaced samples."""

    def measure(samples: Samples) -> Arrays:
        labels = np.concatenate([tokens[skip:] for tokens, skip in samples])
        return {"counts": np.bincount(labels, minlength=vocabulary)}

    ids = range(0, len(source), -(-len(source) // _BASELINE_SAMPLES))
    return Statistic(name="tokens", source=source, settings={}, measure=measure, merge=np.add, ids=ids)
