"""A user's own map-style datasets, and the supervised task that serves any module and loss."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import default_collate

from runner.base.errors import InputError
from runner.base.options import OptionError
from runner.contracts import Arrays, Batch, Data, Draw, Forward, Progress, Source, Task, sample_losses
from runner.data.loader import seed_host_generators
from runner.data.options import DatasetsOptions

_FINGERPRINT_SAMPLES = 64


class DatasetSource(Source):
    """Adapts anything with `__len__` and `__getitem__`; its `sizes()` and `fingerprint()` are used, if any."""

    uses_global_rng = True

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, ids: Sequence[int]) -> list[Any]:
        return [self.dataset[index] for index in ids]

    def sizes(self) -> np.ndarray:
        own = getattr(self.dataset, "sizes", None)
        return np.asarray(own()) if callable(own) else super().sizes()

    def fingerprint(self) -> str:
        """Without the dataset's help, a digest of its length and of the numbers in 64 evenly spaced samples."""
        if callable(own := getattr(self.dataset, "fingerprint", None)):
            return str(own())
        digest = hashlib.sha256(str(len(self)).encode())
        for index in np.unique(np.linspace(0, len(self) - 1, _FINGERPRINT_SAMPLES).astype(int)).tolist():
            seed_host_generators(index)
            for leaf in tree_leaves(self.dataset[index]):
                if isinstance(leaf, Tensor):
                    leaf = leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
                if isinstance(leaf, np.ndarray | np.generic | int | float | str):
                    digest.update(np.asarray(leaf).tobytes())
        return digest.hexdigest()[:32]


class Datasets(Data):
    def __init__(self, **options: Any) -> None:
        parsed = DatasetsOptions.parse(options)
        self.train = _as_source("train", parsed.train)
        self.val = None if parsed.val is None else _as_source("val", parsed.val)

    def task(self, loss: Any, datasets: Mapping[str, Any]) -> Task:
        return loss if isinstance(loss, Task) else Supervised(loss)


def _as_source(split: str, dataset: Any) -> Source:
    if isinstance(dataset, Source):
        return dataset
    if isinstance(dataset, str | dict) or not (
        hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    ):
        problem = "must be a _target_ that gives a dataset with __len__ and __getitem__."
        raise OptionError(f"data.{split}", dataset, problem)
    return DatasetSource(dataset)


class Supervised(Task):
    """Samples are (input, target). A tuple or dict as input is spread over the model's arguments."""

    objective = "loss"

    def __init__(self, loss: Any) -> None:
        self.loss = loss

    def collate(self, samples: list[Any], draw: Draw) -> Batch:
        if not isinstance(samples[0], tuple | list) or len(samples[0]) != 2:
            raise InputError(f"data: a sample must be a pair (input, target), not {samples[0]!r:.80}.")
        inputs, target = tree_map_only(
            Tensor, lambda x: x.to(draw.dtype) if x.is_floating_point() else x, default_collate(samples)
        )
        return {"inputs": inputs, "target": target, "count": len(samples)}

    def counts(self, batch: Batch) -> dict[str, float]:
        return {"sample": batch["count"]}

    def loss_weights(self, progress: Progress) -> dict[str, float]:
        return {"sample": 1.0}

    def loss_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        return {"sample": sample_losses(self.loss, _predict(model, batch), batch["target"]).sum()}

    def score_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        prediction, target = _predict(model, batch), batch["target"]
        losses = sample_losses(self.loss, prediction, target).double()
        baseline = sample_losses(self.loss, tree_map_only(Tensor, torch.zeros_like, prediction), target)
        return {"loss": losses.sum(), "zero": baseline.double().sum(), "count": torch.ones_like(losses).sum()}

    def scores(self, sums: Arrays, source: str) -> dict[str, float]:
        return {
            "loss": sums["loss"].item() / sums["count"],
            "baseline/loss": sums["zero"].item() / sums["count"],
        }

    def residuals(self, model: Forward, batch: Batch) -> list[Tensor]:
        prediction, target = _predict(model, batch), batch["target"]
        if not (
            isinstance(target, Tensor) and target.is_floating_point() and target.shape == prediction.shape
        ):
            raise InputError(
                "optimizer=lkf needs real targets shaped like the output. Use another optimizer."
            )
        return list((target - prediction).reshape(len(target), -1))


def _predict(model: Forward, batch: Batch) -> Any:
    inputs = batch["inputs"]
    if isinstance(inputs, Mapping):
        output = model(**inputs)
    else:
        output = model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)
    # The loss is taken outside autocast, in full precision.
    return tree_map_only(
        Tensor, lambda x: x.float() if x.dtype in (torch.half, torch.bfloat16) else x, output
    )
