"""Collects the model's weights for a checkpoint, and writes the run's model files."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from runner.parallel.model import ShardedModel
from runner.parallel.shards import local
from runner.store.checkpoints import Checkpoint, CheckpointWriter
from runner.store.model_file import SavedModel
from runner.store.tensors import checksum, prefixed


class SavedWeights:
    """Separates the weights that each checkpoint holds from the frozen weights, which are stored only once.

    A callback may still change a frozen weight, as it would in a teacher network. A checksum reveals that,
    and from then on the weight goes into each checkpoint. `checkpoint` is the one that the run resumed from.
    """

    def __init__(
        self, model: ShardedModel, header: SavedModel, writer: CheckpointWriter, checkpoint: Checkpoint | None
    ) -> None:
        self._model, self._header, self._writer = model, header, writer
        self._stored_checksums: dict[str, str] | None = None
        """The checksum of this rank's shard of each stored frozen weight. None before they are stored."""
        if checkpoint and checkpoint.frozen:
            self._stored_checksums = self._checksums(
                name for name in model.parameters if f"model/{name}" in checkpoint.frozen_names
            )

    def collect(self) -> tuple[dict[str, Tensor], dict[str, Tensor] | None]:
        """Returns the tensors that this rank writes into a checkpoint, and the frozen weights that it writes.

        The second result is None if the frozen weights are already stored, or if the model has none. All
        ranks must call it.
        """
        frozen = self._unstored_frozen()
        stored = self._stored_checksums or {}
        weights = self._gather(name for name in self._model.parameters if name not in stored)
        return weights | prefixed("model", self._model.buffers_to_save()), frozen

    def write_model(self, path: Path) -> bool:
        """Writes the present weights as one of the run's model files. All ranks must call it.

        The frozen weights are stored first, so that the file can leave them out. Rank 0 returns whether it
        has.
        """
        if (frozen := self._unstored_frozen()) is not None:
            self._writer.save_frozen(frozen)
        needs_frozen = False

        def write(weights: Mapping[str, Tensor]) -> None:
            nonlocal needs_frozen
            needs_frozen = replace(self._header, weights=weights).write(path, in_run=True)

        self._model.call_with_full_weights(write)
        return needs_frozen

    def _unstored_frozen(self) -> dict[str, Tensor] | None:
        """Returns this rank's frozen weights if they are new or their copy is lost. The caller stores them.

        A weight that has changed since it was stored no longer counts as frozen.
        """
        model, stored = self._model, self._stored_checksums
        is_due = self._writer.has_lost_frozen() or stored is None
        if stored is None:
            stored = self._checksums(name for name in model.parameters if name not in model.trainable)
            self._stored_checksums = stored
        else:
            changed = [name for name, value in self._checksums(stored).items() if value != stored[name]]
            for name in model.union_over_ranks(changed):
                stored.pop(name, None)
        return self._gather(stored) if is_due and model.union_over_ranks(stored) else None

    def _checksums(self, names: Iterable[str]) -> dict[str, str]:
        return {name: checksum("", {"": local(self._model.parameters[name])}) for name in names}

    def _gather(self, names: Iterable[str]) -> dict[str, Tensor]:
        shards = {name: local(self._model.parameters[name]) for name in names}
        return prefixed("model", self._model.gather_for_saving(shards))
