"""Converts between fields and tokens, by one linear map for each variable in each direction."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.domains.weather.grid import Grid
from runner.domains.weather.model.layers import key_of, linear


def cut_patches(fields: Tensor, grid: Grid, size: int) -> Tensor:
    """Cuts (B, T, F, H, W) into (F, B·h·w, T·size²).

    Padding repeats the edge, or goes on around the globe.
    """
    extra_rows, extra_columns = (-length % size for length in grid.shape)
    if extra_rows:
        fields = torch.cat([fields, *[fields[..., -1:, :]] * extra_rows], -2)
    if extra_columns:
        columns = [index % grid.shape[1] if grid.is_periodic else -1 for index in range(extra_columns)]
        fields = torch.cat([fields, *(fields[..., column, None] for column in columns)], -1)
    cells = fields.unflatten(4, (-1, size)).unflatten(3, (-1, size))
    return cells.permute(2, 0, 3, 5, 1, 4, 6).flatten(4).flatten(1, 3)


def join_patches(patches: Tensor, grid: Grid, size: int) -> Tensor:
    """Joins (B, E, h·w, F, size²) into (B, E, F, H, W), and drops the padding."""
    height, width = grid.shape
    cells = patches.unflatten(4, (size, size)).unflatten(2, (-(-height // size), -1))
    return cells.permute(0, 1, 4, 2, 5, 3, 6).flatten(5).flatten(3, 4)[..., :height, :width]


class Tokeniser(nn.Module):
    """Turns each variable's patches, (V, N, T·P²) with NaN where missing, into tokens."""

    def __init__(self, names: Sequence[str], width: int, history: int, patch_size: int, summed: bool) -> None:
        super().__init__()
        bound = (history * patch_size**2) ** -0.5

        def uniform(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))

        keys = [key_of(name) for name in names]
        self.weights = nn.ParameterDict(
            {key: uniform(width, 1, history, patch_size, patch_size) for key in keys}
        )
        self.bias = uniform(width) if summed else nn.ParameterDict({key: uniform(width) for key in keys})

    def summed(self, patches: Tensor, names: Sequence[str]) -> Tensor:
        """Returns the sum of the variables' tokens, (N, D), with missing values as 0."""
        weight = torch.cat([self.weights[key_of(name)].flatten(1) for name in names], 1)
        return functional.linear(_zero_missing(patches).transpose(0, 1).flatten(1), weight, self.bias)  # type: ignore[arg-type]

    def separate(self, patches: Tensor, names: Sequence[str], nan_token: Tensor) -> Tensor:
        """Returns each variable's tokens, (V, N, D), with `nan_token` for a patch with a missing value."""
        weight = torch.stack([self.weights[key_of(name)].flatten(1) for name in names])
        bias = torch.stack([self.bias[key_of(name)] for name in names])  # type: ignore[index]
        tokens = torch.baddbmm(bias[:, None], _zero_missing(patches), weight.mT)
        return torch.where(patches.isnan().any(-1, keepdim=True), nan_token, tokens)


def _zero_missing(values: Tensor) -> Tensor:
    """Replaces NaN by 0. That must precede a product, since 0 · NaN would spoil the weights' gradient."""
    return values.nan_to_num(0.0, torch.inf, -torch.inf)


class Heads(nn.ModuleDict):
    """Turns each token into `size` values for each variable, such as the P² cells of a patch."""

    def __init__(self, names: Sequence[str], width: int, size: int) -> None:
        super().__init__({key_of(name): linear(width, size) for name in names})

    def forward(self, features: Tensor, names: Sequence[str]) -> Tensor:
        """Maps (C, B, E, N, D) to (B, E, N, V·C, size)."""
        heads = [self[key_of(name)] for name in names]
        weight, bias = (torch.cat([getattr(head, part) for head in heads]) for part in ("weight", "bias"))
        patches = functional.linear(features, weight, bias).unflatten(4, (len(names), -1))
        return patches.movedim(0, 4).flatten(3, 4)
