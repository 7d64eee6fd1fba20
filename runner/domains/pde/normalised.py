"""Puts an operator between the statistics of its data, so that it is used in physical units."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn


def accepted_arguments(network: Any) -> set[str]:
    return set(inspect.signature(network.forward).parameters)


class Normalised(nn.Module):
    """One mean and deviation for each channel. `network` gets those of the extras that it names."""

    input_mean: Tensor
    input_std: Tensor
    output_mean: Tensor
    output_std: Tensor

    def __init__(self, network: nn.Module, input_channels: int, output_channels: int) -> None:
        super().__init__()
        self.network = network
        self._accepted = accepted_arguments(network)
        for name, channels in (("input", input_channels), ("output", output_channels)):
            self.register_buffer(f"{name}_mean", torch.zeros(channels))
            self.register_buffer(f"{name}_std", torch.ones(channels))

    def forward(
        self,
        x: Tensor,
        pos: Tensor | None = None,
        time: Tensor | None = None,
        mask: Tensor | None = None,
        noise: Any = None,
    ) -> Tensor:
        """`x` is (B, *grid, channels) or, on a mesh, (B, points, channels); so is the result."""
        given = {"pos": pos, "time": time, "mask": mask, "noise": noise}
        extras = {
            name: value for name, value in given.items() if value is not None and name in self._accepted
        }
        return (
            self.network((x - self.input_mean) / self.input_std, **extras) * self.output_std
            + self.output_mean
        )
