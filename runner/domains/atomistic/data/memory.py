"""Frames that are held in memory."""

from collections.abc import Collection, Sequence

import numpy as np

from runner.domains.atomistic.data.frames import FrameSet, StoredFrame


class MemorySet(FrameSet):
    def __init__(self, path: str, names: Sequence[str], frames: Sequence[StoredFrame]) -> None:
        self.path = path
        self.names = list(names)
        self.num_types = len(names)
        self.sizes = np.array([(frame.types >= 0).sum() for frame in frames])
        self.first_with = {name: i for i in reversed(range(len(frames))) for name in frames[i].arrays}
        self._frames = frames

    def load(self, index: int, names: Collection[str]) -> StoredFrame:
        return self._frames[index]
