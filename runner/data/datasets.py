"""Lets users train on their own map-style PyTorch datasets."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset

from runner.base.errors import InputError
from runner.config.live import live_recipes
from runner.config.options import OptionError, children
from runner.contracts import Data, Source, Task
from runner.data.dataset_source import DatasetSource
from runner.data.options import DatasetsOptions
from runner.data.own_loss import OwnLoss
from runner.data.supervised import Supervised


class Datasets(Data):
    """Trains on your own map-style PyTorch datasets, which are given as `train`, `val` and `test`.

    A sample is a pair (input, target) or a dict. The config reference lists all arguments.
    """

    def __init__(self, **options: Any) -> None:
        self.options = parsed = DatasetsOptions.parse(options)
        self.train = _as_source("train", parsed)
        self.val = None if parsed.val is None else _as_source("val", parsed)
        self.test = None if parsed.test is None else _as_source("test", parsed)

    def watch_named_files(self, recipe: Mapping[str, Any]) -> None:
        """Makes each file that `recipe`, the config of this object, gives to a dataset a part of its data."""
        for split in ("train", "val", "test"):
            if isinstance(source := getattr(self, split), DatasetSource):
                source.is_live = any(live_recipes(recipe[split]))
                if self.options.watch_files:
                    source.watch(list(_named_files(recipe[split])))

    def task(self, loss: Any, datasets: Mapping[str, Any]) -> Task:
        """Returns `OwnLoss` if `loss` is None, `loss` itself if it is a `Task`, and else `Supervised`."""
        if others := [name for name, data in datasets.items() if not isinstance(data, Datasets)]:
            raise InputError(
                f"data.sources.{others[0]} must be a runner.data.Datasets, like the first source of the mix."
            )
        options = {name: data.options for name, data in datasets.items()}
        if loss is None:
            return OwnLoss(options)
        if any(each.label_shift is not None for each in options.values()):
            raise InputError("data.label_shift describes the model's own loss. Unset it, or use loss=null.")
        if not isinstance(loss, Task):
            return Supervised(loss, options)
        for key in ("collate", "val_collate", "output", "target", "auxiliary_losses"):
            if any(getattr(each, key) != DatasetsOptions.defaults()[key] for each in options.values()):
                raise InputError(
                    f"The loss is a Task, which collates the samples and computes the loss itself. "
                    f"Unset data.{key}."
                )
        return loss


def _named_files(value: Any) -> Iterator[str]:
    """Yields the existing files that a recipe names, at any depth.

    Folders are left out: a dataset's root often holds its caches too, or millions of files.
    """
    if isinstance(value, str) and os.path.isfile(path := os.path.expanduser(value)):  # noqa: PTH111, PTH113
        yield os.path.abspath(path)  # noqa: PTH100  `Path` raises for a text that is too long to be a path.
    for key, item in children(value):
        if key != "_target_":
            yield from _named_files(item)


def _as_source(split: str, options: DatasetsOptions) -> Source:
    """Wraps a map-style dataset, passes a `Source` through, and refuses anything else."""
    dataset = getattr(options, split)
    if isinstance(dataset, Source):
        return dataset
    if isinstance(dataset, IterableDataset) and type(dataset).__getitem__ is IterableDataset.__getitem__:
        problem = (
            "an IterableDataset can be neither resumed nor split over the ranks exactly. Use "
            "runner.data.Shards, or give the dataset __len__ and __getitem__."
        )
        raise OptionError(f"data.{split}", type(dataset).__name__, problem)
    is_indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, str | dict) or not is_indexable:
        problem = (
            "must be a _target_ that gives a dataset with __len__ and __getitem__, or runner.data.Shards."
        )
        raise OptionError(f"data.{split}", dataset, problem)
    return DatasetSource(dataset, options.seed_generators, (options.collate, options.val_collate))
