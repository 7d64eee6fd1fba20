"""Lets the model files of a run share its one copy of the frozen weights, in `checkpoints/frozen/`.

Such a file names the tensors that it leaves out, and has a checksum of their values. It names no file, so
it is the same at any layout, and any copy of the same weights completes it.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from runner.parallel.lazy_tensors import LazyTensors
from runner.store.checkpoints import FROZEN
from runner.store.files import DamagedFile
from runner.store.run_directory import ORIGIN
from runner.store.stored_run import StoredRun
from runner.store.tensors import SavedTensors, checksum, have_same_bits, unread

_LEAST_SHARE, _LEAST_BYTES = 0.75, 1 << 20
"""A model file stays whole unless it can leave out this share of its bytes, and this many."""


def _folders(model_file: Path) -> tuple[Path, Path]:
    """Returns where a model file's frozen weights may lie: in its run, and in that run's `origin/`."""
    run = model_file.parent
    if run.name in ("best", "best_ema") and not StoredRun(run).checkpoints.exists():  # A run may be so named.
        run = run.parent
    return StoredRun(run).checkpoints / FROZEN, StoredRun(run / ORIGIN).checkpoints / FROZEN


def _stored_in(folder: Path) -> SavedTensors:
    return SavedTensors(sorted(folder.glob("rank_*.safetensors"))).within("model")


def _only(tensors: Mapping[str, Tensor], names: Iterable[str]) -> LazyTensors:
    return LazyTensors({name: unread(tensors)[name] for name in names}, tensors.__getitem__)


def without_frozen(weights: Mapping[str, Tensor], path: Path) -> tuple[Mapping[str, Tensor], dict[str, Any]]:
    """Returns the weights that the model file `path` must hold, and its header's entry for the others.

    A tensor is left out only if the run's frozen copy has the same bits. So a weight that a callback has
    changed, or whose copy is damaged, stays in the file.
    """
    described = unread(weights)
    least = max(_LEAST_SHARE * sum(tensor.nbytes for tensor in described.values()), _LEAST_BYTES)

    def save_enough(names: Iterable[str]) -> bool:
        return sum(described[name].nbytes for name in names) >= least

    try:
        stored = _stored_in(_folders(path)[0])
    except DamagedFile:
        return weights, {}
    names = sorted(name for name in stored if name in described)
    if save_enough(names):
        names = [name for name in names if have_same_bits(weights[name], stored[name])]
    if not save_enough(names):
        return weights, {}
    entry = {"names": names, "sha256": checksum("", _only(stored, names))}
    return _only(weights, described.keys() - set(names)), {FROZEN: entry}


def with_frozen(own: SavedTensors, entry: Mapping[str, Any], path: Path) -> SavedTensors:
    """Returns the tensors of the model file `path`, with the frozen ones that its header's `entry` names."""
    folders = list(dict.fromkeys((*_folders(path), *_folders(path.resolve()))))
    for folder in folders:
        with suppress(DamagedFile, KeyError):
            stored = _stored_in(folder)
            if checksum("", _only(stored, entry["names"])) == entry["sha256"]:
                return own.joined(stored, entry["names"])
    problem = "are damaged or belong to another model" if folders[0].exists() else "are missing"
    raise DamagedFile(
        f"{path} holds only the weights that trained, and the frozen ones in {folders[0]} {problem}. Restore "
        "that folder from the file's run. For a file that stands alone, use `python -m runner export RUN`."
    )
