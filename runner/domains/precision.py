"""Keeps chosen parts of a model out of autocast."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor


def full_precision(like: Tensor) -> AbstractContextManager[object]:
    """Suspends autocast on the device of `like`."""
    return torch.autocast(like.device.type, enabled=False)
