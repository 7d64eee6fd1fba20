"""`predict` for a task without a format of its own."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_leaves_with_path

from runner.base.heartbeat import beat
from runner.config.options import OptionError
from runner.data.loader import Loader
from runner.data.splitter import BatchSplitter
from runner.data.task_data import TaskData
from runner.parallel.model import ShardedModel


def write_outputs(model: ShardedModel, loader: Loader, data: TaskData, stem: Path, steps: int) -> Path:
    """HDF5, with the samples joined along axis 0. If they differ in shape, `shapes` has that of each."""
    import h5py

    if steps != 1:
        raise OptionError("steps", steps, "this model has no roll-out. Leave it out.")
    # Only of one sample is it known which entries of an output belong to it.
    singly = replace(loader, splitter=BatchSplitter(micro_batch_size=1)).evaluation_batches(data, "val")
    path, count = stem.with_name(f"{stem.name}.h5"), len(data.splits["val"].source)
    shapes = defaultdict[str, dict[int, tuple[int, ...]]](dict)
    with h5py.File(path, "w") as file:
        for index, micro_batch in enumerate(
            micro_batch for batch in singly for micro_batch in batch.micro_batches
        ):
            for name, values in _arrays(data.task.call(model, model.to_device(micro_batch.batch))).items():
                shapes[name][index] = values.shape
                _append(file, name, values)
            beat()
        for name, rows in shapes.items():
            if len(set(rows.values())) > 1 or len(rows) < count:
                blank = (0,) * file[name].ndim
                file[f"shapes/{name}"] = [rows.get(index, blank) for index in range(count)]
    return path


def _arrays(output: Any) -> dict[str, np.ndarray]:
    """By their paths in the output."""
    arrays = {}
    for path, leaf in tree_leaves_with_path(output):
        if isinstance(leaf, Tensor):
            name = ".".join(["output", *(keystr((key,)).strip("[].'") for key in path)])
            leaf = leaf.float() if leaf.dtype == torch.bfloat16 else leaf
            arrays[name] = np.atleast_1d(leaf.detach().cpu().numpy())
    return arrays


def _append(file: Any, name: str, values: np.ndarray) -> None:
    """The other axes are padded with NaN, or else with 0."""
    if name not in file:
        padding = np.nan if values.dtype.kind == "f" else None
        shape, limits = (0, *values.shape[1:]), (None,) * values.ndim
        file.create_dataset(name, shape, values.dtype, maxshape=limits, fillvalue=padding)
    start, *widths = (rows := file[name]).shape
    rows.resize((start + len(values), *map(max, widths, values.shape[1:])))
    rows[(slice(start, None), *map(slice, values.shape[1:]))] = values
