"""Transolver (Wu et al., ICML 2024) and Transolver++, with the maths of PhysicsNeMo's version."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from runner.contracts import derive_key
from runner.domains.pde.attention import MLP, PhysicsAttention
from runner.domains.pde.geometry import unit_grid
from runner.domains.pde.options import TransolverOptions

_ACTIVATIONS = {"gelu": nn.GELU, "silu": nn.SiLU, "relu": nn.ReLU, "tanh": nn.Tanh}
_MESH_CONTEXT_PLAN = {"split_points": "split", "blocks.*.attn.sum_points": "sum", "join_points": "join"}


class Block(nn.Module):
    """A pre-norm transformer block with physics attention."""

    def __init__(self, options: TransolverOptions, grid_axes: int) -> None:
        super().__init__()
        width = options.n_hidden
        self.norm1, self.attn = nn.LayerNorm(width), PhysicsAttention(options, grid_axes)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = MLP(width, options.mlp_ratio * width, width, _ACTIVATIONS[options.act]())

    def forward(self, x: Tensor, grid: Sequence[int], mask: Tensor | None, uniform: Tensor | None) -> Tensor:
        x = x + self.attn(self.norm1(x), grid, mask, uniform)
        return x + self.mlp(self.norm2(x))


class Head(nn.Module):
    """The output layer: a layer norm and a linear map."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.norm, self.out = nn.LayerNorm(width), nn.Linear(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.norm(x))


class Transolver(nn.Module):
    """A transformer for fields on grids and meshes.

    No weight depends on the number of points, so a trained model runs on any grid or mesh.
    """

    repeated_blocks = ("blocks.*",)
    pipeline_plan = ("lift", "blocks.*", "head")
    tensor_plan = {"blocks.*.mlp.fc1": "column", "blocks.*.mlp.fc2": "row"}  # noqa: RUF012
    autocast_layers = (
        *("lift", "time", "blocks.*.mlp", "head"),
        *(f"blocks.*.attn.{name}" for name in ("route", "value", "temp", "qkv", "out")),
    )

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = chosen = TransolverOptions.parse(options)
        self.grid_axes = len(chosen.structured_shape or ()) if chosen.grid_axes is None else chosen.grid_axes
        coordinates = chosen.embedding_dim or self.grid_axes or chosen.required("embedding_dim")
        features = chosen.ref ** (self.grid_axes or coordinates) if chosen.unified_pos else coordinates
        width = chosen.n_hidden
        self.lift = MLP(
            features + chosen.required("functional_dim"), 2 * width, width, _ACTIVATIONS[chosen.act]()
        )
        if chosen.time_input:
            self.time = MLP(width, width, width, nn.SiLU())
        self.blocks = nn.ModuleList(Block(chosen, self.grid_axes) for _ in range(chosen.n_layers))
        self.head = Head(width, chosen.required("out_dim"))
        self.split_points, self.join_points = nn.Identity(), nn.Identity()
        # A convolution would need its neighbours' points too.
        self.context_plan = {} if self.grid_axes else _MESH_CONTEXT_PLAN
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=chosen.init_std or layer.in_features**-0.5)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def forward(
        self,
        fx: Tensor,
        pos: Tensor | None = None,
        time: Tensor | None = None,
        mask: Tensor | None = None,
        noise: Tensor | Sequence[int] | None = None,
    ) -> Tensor:
        """Maps (B, *grid, channels) or (B, N, channels) to the same shape with `out_dim` channels.

        `pos` is shaped likewise, and by default is the grid's, last axis first. `time` is (B,). `mask` is
        (B, N), false at the padding of a mesh. `noise`, for Transolver++, is a seed for each sample or the
        uniform numbers themselves, (layers, B, N, heads, slices); evaluation draws none.
        """
        grid, pos = self._grid(fx), None if pos is None else pos.flatten(1, -2)
        points = fx.flatten(1, -2)
        x = self.lift(self.split_points(torch.cat([self._position_features(points, pos, grid), points], -1)))
        if self.options.time_input:
            if time is None:
                raise ValueError(
                    "This Transolver was built with time_input, so it needs a time for each sample."
                )
            x = x + self.time(self._time_features(time))[:, None]
        own_mask = None if mask is None else self.split_points(mask)
        for layer, block in enumerate(self.blocks):
            x = block(x, grid, own_mask, self._uniform(noise, layer, points) if self.options.plus else None)
        return self.join_points(self.head(x)).unflatten(1, fx.shape[1:-1])

    def _grid(self, fx: Tensor) -> tuple[int, ...]:
        if fx.ndim == self.grid_axes + 2:
            return tuple(fx.shape[1:-1])
        if fx.ndim == 3 and (self.options.structured_shape or not self.grid_axes):
            return tuple(self.options.structured_shape or ())
        raise ValueError(
            f"Expected (samples, {self.grid_axes or 1} point axes, channels), not {tuple(fx.shape)}."
        )

    def _position_features(self, points: Tensor, pos: Tensor | None, grid: Sequence[int]) -> Tensor:
        if not grid and pos is None:
            raise ValueError("On a mesh, Transolver needs the positions of the points.")
        if self.options.unified_pos:
            places = unit_grid(grid, points)[None] if grid or pos is None else pos
            lattice = unit_grid([self.options.ref] * places.shape[-1], points)
            pos = (places[:, :, None] - lattice).square().sum(-1).sqrt()
        elif pos is None:
            pos = unit_grid(grid, points).flip(-1)[None]
        return pos.expand(points.shape[0], -1, -1)

    def _time_features(self, time: Tensor) -> Tensor:
        half = self.options.n_hidden // 2
        frequencies = torch.exp(
            -math.log(10000) / half * torch.arange(half, dtype=time.dtype, device=time.device)
        )
        angles = time[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], -1)

    def _uniform(self, noise: Tensor | Sequence[int] | None, layer: int, points: Tensor) -> Tensor | None:
        """Returns the noise of Transolver++ for one layer, or None if there is none."""
        if isinstance(noise, Tensor):
            return self.split_points(noise[layer])
        if not self.training:
            return None
        shape = [*points.shape[:2], self.options.n_head, self.options.slice_num]
        if noise is None:
            return self.split_points(points.new_empty(shape).uniform_())
        return self.split_points(_keyed_uniform(list(noise), layer, shape, points.dtype, points.device))


# No graph can hold a generator, so this is one operator to the compiler, which CUDA graphs leave out.
@torch.library.custom_op("runner::keyed_uniform", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _keyed_uniform(
    seeds: list[int], layer: int, shape: list[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    uniform = torch.empty(shape, dtype=dtype, device=device)
    for sample, seed in zip(uniform, seeds, strict=True):
        sample.uniform_(generator=torch.Generator(device).manual_seed(derive_key(seed, layer)))
    return uniform


_keyed_uniform.register_fake(
    lambda _, __, shape, dtype, device: torch.empty(shape, dtype=dtype, device=device)
)
