"""Lets users train on their own map-style PyTorch datasets."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import IterableDataset

from runner.base.errors import InputError
from runner.base.heartbeat import beat
from runner.config.options import OptionError
from runner.contracts import Data, Source, Task
from runner.data.loader import seed_host_generators
from runner.data.options import DatasetsOptions
from runner.data.own_loss import OwnLoss
from runner.data.supervised import Supervised

_FINGERPRINT_SAMPLES = 64


class DatasetSource(Source):
    """Turns a map-style dataset into a `Source`.

    The dataset needs `__len__` and `__getitem__`. It may also have the methods `sizes()`, `files()` and
    `fingerprint()`, which mean the same as those of `Source`.
    """

    uses_global_rng = True

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, ids: Sequence[int]) -> list[Any]:
        return [self.dataset[index] for index in ids]

    def sizes(self) -> np.ndarray:
        sizes = getattr(self.dataset, "sizes", None)
        return np.asarray(sizes()) if callable(sizes) else super().sizes()

    def files(self) -> list[str]:
        files = getattr(self.dataset, "files", None)
        return list(map(str, files())) if callable(files) else []

    def fingerprint(self) -> str:
        """Returns the dataset's own fingerprint, or else a digest of its length and of 64 spaced samples."""
        fingerprint = getattr(self.dataset, "fingerprint", None)
        if callable(fingerprint):
            return str(fingerprint())
        digest = hashlib.sha256(str(len(self)).encode())
        for index in np.unique(np.linspace(0, len(self) - 1, _FINGERPRINT_SAMPLES).astype(int)).tolist():
            seed_host_generators(index)
            beat()
            for leaf in tree_leaves(self.dataset[index]):
                if isinstance(leaf, Tensor):
                    leaf = leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
                if isinstance(leaf, np.ndarray | np.generic | int | float | str):
                    digest.update(np.asarray(leaf).tobytes())
        return digest.hexdigest()[:32]


class Datasets(Data):
    """Holds a user's training, validation and test datasets. `DatasetsOptions` describes the arguments."""

    def __init__(self, **options: Any) -> None:
        self.options = parsed = DatasetsOptions.parse(options)
        self.train = _as_source("train", parsed.train)
        self.val = None if parsed.val is None else _as_source("val", parsed.val)
        self.test = None if parsed.test is None else _as_source("test", parsed.test)

    def task(self, loss: Any, datasets: Mapping[str, Any]) -> Task:
        """Returns `OwnLoss` if `loss` is None, `loss` itself if it is a `Task`, and else `Supervised`."""
        if others := [name for name, data in datasets.items() if not isinstance(data, Datasets)]:
            raise InputError(
                f"data.sources.{others[0]} must be a runner.data.Datasets, like the first source."
            )
        options = {name: data.options for name, data in datasets.items()}
        if loss is None:
            return OwnLoss(options)
        if any(each.label_shift is not None for each in options.values()):
            raise InputError("data.label_shift describes the model's own loss. Unset it, or use loss=null.")
        if not isinstance(loss, Task):
            return Supervised(loss, options)
        if any(each.collate or each.auxiliary_losses or each.target != "labels" for each in options.values()):
            raise InputError(
                "The loss is a Task, which collates the samples and weighs the loss terms itself. "
                "Unset data.collate, target and auxiliary_losses."
            )
        return loss


def _as_source(split: str, dataset: Any) -> Source:
    """Wraps a map-style dataset, passes a `Source` through, and refuses anything else."""
    if isinstance(dataset, Source):
        return dataset
    if isinstance(dataset, IterableDataset) and type(dataset).__getitem__ is IterableDataset.__getitem__:
        problem = "a stream can be neither resumed nor split over the ranks exactly. Use runner.data.Shards."
        raise OptionError(f"data.{split}", type(dataset).__name__, problem)
    is_indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, str | dict) or not is_indexable:
        problem = (
            "must be a _target_ that gives a dataset with __len__ and __getitem__, or runner.data.Shards."
        )
        raise OptionError(f"data.{split}", dataset, problem)
    return DatasetSource(dataset)
