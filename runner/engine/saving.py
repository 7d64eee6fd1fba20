"""Collects the model's weights for a checkpoint."""

from collections.abc import Iterable

from torch import Tensor

from runner.parallel.model import ShardedModel
from runner.parallel.shards import local
from runner.store.checkpoints import Checkpoint
from runner.store.tensors import checksum, prefixed


class SavedWeights:
    """Separates the weights that each checkpoint holds from the frozen weights, which are stored only once.

    A callback may still change a frozen weight, as it would in a teacher network. A checksum reveals that,
    and from then on the weight goes into each checkpoint. `checkpoint` is the one that the run resumed from.
    """

    def __init__(self, model: ShardedModel, checkpoint: Checkpoint | None) -> None:
        self._model = model
        self._stored_checksums: dict[str, str] | None = None
        """The checksum of this rank's shard of each stored frozen weight. None before they are stored."""
        if checkpoint and checkpoint.frozen:
            self._stored_checksums = self._checksums(
                name for name in model.parameters if f"model/{name}" in checkpoint.frozen_names
            )

    def collect(self, frozen_are_lost: bool = False) -> tuple[dict[str, Tensor], dict[str, Tensor] | None]:
        """Returns the tensors that this rank writes into a checkpoint, and the frozen weights that it writes.

        The second result is None if the frozen weights are already stored, or if the model has none.
        With `frozen_are_lost`, they are collected again. All ranks must call it.
        """
        model, stored = self._model, self._stored_checksums
        frozen = None
        if stored is None:
            stored = self._checksums(name for name in model.parameters if name not in model.trainable)
            self._stored_checksums = stored
            if model.union_over_ranks(stored):
                frozen = self._gather(stored)
        else:
            changed = [name for name, value in self._checksums(stored).items() if value != stored[name]]
            for name in model.union_over_ranks(changed):
                stored.pop(name, None)
            if frozen_are_lost and model.union_over_ranks(stored):
                frozen = self._gather(stored)
        weights = self._gather(name for name in model.parameters if name not in stored)
        return weights | prefixed("model", model.buffers_to_save()), frozen

    def _checksums(self, names: Iterable[str]) -> dict[str, str]:
        return {name: checksum("", {"": local(self._model.parameters[name])}) for name in names}

    def _gather(self, names: Iterable[str]) -> dict[str, Tensor]:
        shards = {name: local(self._model.parameters[name]) for name in names}
        return prefixed("model", self._model.gather_for_saving(shards))
