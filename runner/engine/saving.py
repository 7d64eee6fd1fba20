"""What a checkpoint holds of the weights. Frozen ones are stored once, for as long as they stay the same."""

from collections.abc import Iterable

from torch import Tensor

from runner.parallel.model import ShardedModel
from runner.parallel.shards import local
from runner.store.checkpoints import Checkpoint
from runner.store.tensors import checksum, prefixed


class SavedWeights:
    def __init__(self, model: ShardedModel, checkpoint: Checkpoint | None) -> None:
        self._model = model
        self._stored: dict[str, str] | None = None
        if checkpoint and checkpoint.frozen:
            self._stored = self._digests(
                n for n in model.parameters if f"model/{n}" in checkpoint.frozen_names
            )

    def _digests(self, names: Iterable[str]) -> dict[str, str]:
        return {name: checksum("", {"": local(self._model.parameters[name])}) for name in names}

    def _share(self, names: Iterable[str]) -> dict[str, Tensor]:
        return prefixed(
            "model", self._model.gather_for_saving({n: local(self._model.parameters[n]) for n in names})
        )

    def take(self) -> tuple[dict[str, Tensor], dict[str, Tensor] | None]:
        """This rank's share for a checkpoint, and of the frozen ones if not stored yet. Collective."""
        model, frozen = self._model, None
        if self._stored is None:
            self._stored = self._digests(name for name in model.parameters if name not in model.trainable)
            frozen = self._share(self._stored) if model.union_over_ranks(self._stored) else None
        else:  # A callback may move frozen weights, as those of a teacher.
            for name in model.union_over_ranks(
                dict(self._digests(self._stored).items() - self._stored.items())
            ):
                self._stored.pop(name, None)
        own = self._share(name for name in model.parameters if name not in self._stored)
        return own | prefixed("model", model.buffers_to_save()), frozen
