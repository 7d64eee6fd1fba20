"""Saves memory in the encoder and the decoder, by processing the columns of the atmosphere in chunks."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_CHUNK_ENTRIES = 1 << 28
"""The most entries in one chunk's tokens: 1 GB in float32, of which a pass holds about a dozen."""
_RECOMPUTED_CHUNKS = 8


class ColumnWise(nn.Module):
    """A module that can process its columns in chunks, and recompute them in the backward pass."""

    recomputes = False
    """Set by `training.activation_checkpointing`. Large inputs are cut and recomputed without it too."""

    def in_chunks(
        self, function: Callable[[Tensor], Tensor], values: Tensor, axis: int, entries: int
    ) -> Tensor:
        """Returns `function(values)`, computed in chunks of columns.

        The columns lie along `axis` of both input and result. `entries` is the size of one column's tokens.
        """
        fewest = _RECOMPUTED_CHUNKS if self.recomputes and torch.is_grad_enabled() else 1
        count = max(math.ceil(values.shape[axis] * entries / _CHUNK_ENTRIES), fewest)
        if count == 1:
            return function(values)
        if torch.is_grad_enabled():
            function = partial(checkpoint, function, use_reentrant=False)
        return torch.cat([function(chunk) for chunk in values.chunk(count, axis)], axis)
