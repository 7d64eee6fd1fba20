"""The task of predicting the next token."""

import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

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
from runner.domains.language import batches, experts, packing, published
from runner.domains.language.chat import Chat
from runner.domains.language.files import Sample
from runner.domains.language.model import CausalLM
from runner.domains.language.options import TextsOptions
from runner.domains.language.source import TextSource

log = logging.getLogger(__name__)

_MODEL = "runner.domains.language.CausalLM"
_BASELINE_SAMPLES = 4096
_FROM_DATA = ("chat_template", "processor", "conversational", "vision")
"""The model's options that follow the data unless they are set."""
_WHY_NOT_PACKED = {
    "images": "samples with images cannot share a row",
    "pads": "this model lets packed samples see each other, or gives them other positions",
    "unknown": "the test for packing does not run on this model",
}


class TextDescription(NamedTuple):
    """The options and the splits of one data set of texts."""

    options: TextsOptions
    splits: Mapping[str, TextSource]


class NextToken(Task):
    """Trains a causal language model by the cross-entropy of each labelled token."""

    objective = "loss"
    weighs_tokens = weighs_labels = slices_tokens = True

    def __init__(self, datasets: Mapping[str, TextDescription], chat: Chat) -> None:
        self._datasets, self._chat = datasets, chat
        self._sources = [source for data in datasets.values() for source in data.splits.values()]
        self._surprisals: dict[str, np.ndarray] = {}
        self._weights = {"main": 1.0}
        self._max_width = max(int(source.sizes().max()) for source in self._sources)
        """The most tokens that a row may have."""
        self._packed: set[str] = set()
        """The data sets whose samples share rows."""
        self._marks: list[str] = []
        """The inputs for each token that the model always needs. See `batches.joined`."""

    def pin_sizes(self, model: Recipe, saved: Recipe) -> Recipe:
        if saved["_target_"] != _MODEL:
            return model
        from_data = {key: model[key] or saved[key] for key in _FROM_DATA if key in saved}
        return model | from_data | {"config": saved["config"] | model["config"]}

    def prepare(self, model: Recipe, statistics: Statistics) -> Recipe:
        vocabulary, data = len(self._chat.tokenizer), next(iter(self._datasets.values())).options
        trained = [each.splits["train"] for each in self._datasets.values()]
        requests = [_token_counts(source, vocabulary) for source in trained]
        for name, measured in zip(self._datasets, statistics(requests), strict=True):
            self._surprisals[name] = -np.log((measured["counts"] + 1) / (measured["counts"] + 1).sum())
        if model["_target_"] != _MODEL:
            self._choose_packing("unknown")
            return model
        if model["revision"] and data.tokenizer == model["name"] and data.tokenizer_revision is None:
            problem = f"model.revision is set, so the tokenizer needs one too. Give {model['revision']}."
            raise OptionError("data.tokenizer_revision", None, problem)
        entries = published.whole_config(model["name"], model["revision"], model["config"])
        found = {
            "chat_template": data.chat_template,
            "processor": data.processor,
            "conversational": any(source.has_conversations for source in trained),
            "vision": any(source.has_images for source in self._sources),
        }
        model = model | {key: model[key] or found[key] for key in _FROM_DATA}
        self._fit_to(published.config_from(entries), model["vision"], data.tokenizer)
        self._choose_packing(packing.verdict(entries, model["vision"]))
        tokenizer = model["tokenizer"] or data.tokenizer
        revision = model["tokenizer_revision"] or (
            data.tokenizer_revision if tokenizer == data.tokenizer else None
        )
        return model | {"config": entries, "tokenizer": tokenizer, "tokenizer_revision": revision}

    def _fit_to(self, config: Any, vision: bool, tokenizer: str) -> None:
        """Refuses data that the model with this config cannot read, and limits the rows to its positions."""
        if vision and not published.reads_images(config):
            raise InputError(f"model.name: a {config.model_type} reads no images. Name a model that does.")
        text, vocabulary = config.get_text_config(), len(self._chat.tokenizer)
        # In such a model, a sample without an image gives other logits beside one with images than alone.
        for source in self._sources if getattr(text, "cross_attention_layers", None) else ():
            if source.has_images and not source.num_images().all():
                raise InputError(
                    f"{source.place(int(source.num_images().argmin()))} has no image, but this model cannot "
                    "mix such samples with others. Put them into another source of data=mix."
                )
        # A published tokenizer may have a few tokens that its model lacks, and that no text uses.
        if text.vocab_size < vocabulary and any(
            each.has_token_from(text.vocab_size) for each in self._sources
        ):
            problem = (
                f"this tokenizer has {vocabulary} tokens, but the model has only {text.vocab_size}. Use the "
                "model's own tokenizer."
            )
            raise OptionError("data.tokenizer", tokenizer, problem)
        most = published.num_positions(config)
        if most <= 0:
            return
        for data in self._datasets.values():
            if (data.options.max_length or 0) > most:
                problem = f"the model has only {most} positions. Use at most {most}."
                raise OptionError("data.max_length", data.options.max_length, problem)
        for source in self._sources:
            if (sizes := source.sizes()).max() > most:
                raise InputError(
                    f"{source.place(int(sizes.argmax()))} gives a sample of {sizes.max()} tokens, but the "
                    f"model has only {most} positions. To shorten such samples, give data.max_length={most}."
                )
        self._max_width = most

    def _choose_packing(self, verdict: packing.Verdict) -> None:
        """Decides which data sets are packed, given what the model allows."""
        if verdict == "sees_ahead":
            raise InputError(
                "model.name: this model is not causal: its tokens see later ones, and so would see their own "
                "labels. Use a causal language model."
            )
        self._packed = set()
        for name, data in self._datasets.items():
            cause = "images" if any(source.has_images for source in data.splits.values()) else verdict
            if data.options.packing is False:
                continue
            if cause == "packs":
                self._packed.add(name)
            elif data.options.packing and cause != "unknown":
                raise OptionError("data.packing", "true", f"{_WHY_NOT_PACKED[cause]}. Set it to null.")
            else:
                log.info("Samples are padded, without packing: %s.", _WHY_NOT_PACKED[cause])

    def initialise(self, model: nn.Module) -> None:
        self._marks = ["lengths"] if isinstance(model, CausalLM) and model.long_ropes else []
        if isinstance(model, CausalLM) and model.routers:
            self.logged_sums, self.uses_update_sum = ("load",), bool(model.routers.weight)
            self._weights |= {"balance": model.routers.weight} if model.routers.weight else {}
            if model.routers.advice:
                log.info("%s", model.routers.advice)

    def load_pretrained(self, model: nn.Module) -> None:
        if isinstance(model, CausalLM) and model.options.pretrained:
            model.load_published()

    def collate(self, samples: list[Sample], draw: Draw) -> Batch:
        packed_width = self._max_width if draw.source in self._packed else None
        marks = [*self._marks, "is_token"] if draw.training and self.logged_sums else self._marks
        batch = batches.joined(
            samples, self._chat, draw.dtype, packed_width, marks, draw.slice_index, draw.num_slices
        )
        if draw.few_shapes and not any(sample.images for sample in samples):
            batch["inputs"] = batches.in_few_shapes(batch["inputs"], self._max_width)
        num_labels = np.array([sample.labelled.sum() for sample in samples])
        shares = num_labels if draw.weighs_labels else np.array(draw.sample_weights or [1] * len(samples))
        weights = np.repeat(shares / num_labels, num_labels)[batch.pop("label_indices")]
        return batch | {
            "weights": torch.from_numpy(weights).to(draw.dtype),
            "count": float(shares.sum()) if draw.slice_index == 0 else 0.0,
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

    def write_predictions(
        self, model: Forward, to_device: Callable[[Batch], Batch], source: str, stem: Path, steps: int
    ) -> Path:
        """Writes a line of JSON for each sample, with its labelled tokens and the loss of each."""
        if steps != 1:
            raise InputError(
                "steps: for a language model, `predict` only computes the loss of the given text, so steps "
                "must be 1. To write new text, use `generate`."
            )
        held_out = self._datasets[source].splits["val"]
        path = stem.with_name(f"{stem.name}.jsonl")
        with path.open("w", encoding="utf-8") as file:
            for index in range(len(held_out)):
                batch = to_device(
                    batches.joined(held_out.read([index]), self._chat, torch.get_default_dtype(), None)
                )
                losses = _losses(self.call(model, batch), batch)
                print(json.dumps({"tokens": batch["labels"].tolist(), "loss": losses.tolist()}), file=file)
        return path


def _losses(logits: Tensor, batch: Batch) -> Tensor:
    """Returns the cross-entropy of each label, in at least single precision."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return nn.functional.cross_entropy(logits, batch["labels"], reduction="none")


def _token_counts(source: Source, vocabulary: int) -> Statistic:
    """Returns the statistic that counts how often each token is a label, in evenly spaced samples."""

    def measure(samples: list[Sample]) -> Arrays:
        labels = np.concatenate([sample.labels for sample in samples])
        return {"counts": np.bincount(labels, minlength=vocabulary)}

    ids = range(0, len(source), -(-len(source) // _BASELINE_SAMPLES))
    return Statistic(name="tokens", source=source, settings={}, measure=measure, merge=np.add, ids=ids)
