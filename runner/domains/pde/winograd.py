"""A 3 x 3 convolution by Winograd's F(4 x 4, 3 x 3), as three matrix products.

It needs a quarter of the multiplications, and avoids the CPU library's slow weight gradient. Narrow layers
lose more in the transforms than they gain, and cuDNN has its own.
"""

import torch
from torch import Tensor
from torch.nn import functional

_SMALLEST_WIDTH = 64
_SMALLEST_SIDE = 16
_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_KERNEL_TIMES_24 = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]


def pays_for(image: Tensor) -> bool:
    """Tells whether `convolve` is the faster way for (B, *grid, C). It is too inexact for half precision."""
    if (
        image.ndim != 4
        or not image.is_cpu
        or torch.compiler.is_compiling()
        or torch.is_autocast_enabled("cpu")
    ):
        return False
    return image.shape[3] >= _SMALLEST_WIDTH and min(image.shape[1:3]) >= _SMALLEST_SIDE


def _along_both_axes(rows: list[list[int]], like: Tensor) -> Tensor:
    matrix = like.new_tensor(rows)
    return torch.kron(matrix, matrix)


def convolve(image: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Convolves (B, H, W, C) to (B, H, W, K), with `weight` (K, C, 3, 3) and a padding of one zero."""
    batch, height, width, channels = image.shape
    rows, columns = -(-height // 4), -(-width // 4)
    padded = functional.pad(image, (0, 0, 1, 4 * columns + 1 - width, 1, 4 * rows + 1 - height))
    points = torch.arange(padded.numel() // channels).view(padded.shape[:3])
    in_tiles = points.unfold(1, 6, 4).unfold(2, 6, 4).reshape(-1, 36).T.flatten()
    tiles = padded.view(-1, channels).index_select(0, in_tiles).view(36, -1)
    tiles = (_along_both_axes(_INPUT, image) @ tiles).view(36, -1, channels)
    kernels = _along_both_axes(_KERNEL_TIMES_24, image) / 24**2 @ weight.permute(2, 3, 1, 0).reshape(9, -1)
    products = torch.bmm(tiles, kernels.view(36, channels, -1))
    blocks = (_along_both_axes(_OUTPUT, image) @ products.view(36, -1)).view(-1, len(weight))
    places = torch.arange(len(blocks)).view(4, 4, batch, rows, columns).permute(2, 3, 0, 4, 1)
    in_order = places.reshape(batch, 4 * rows, 4 * columns)[:, :height, :width].flatten()
    return blocks.index_select(0, in_order).add_(bias).view(batch, height, width, -1)
