"""The wrapper that normalises an operator's inputs and outputs, so that it is used in physical units."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from runner.contracts import Recipe
from runner.domains.pde.geometry import unit_grid


def accepted_arguments(network: Any) -> set[str]:
    """Returns the names that the `forward` of a module, or of a module class, takes.

    PhysicsNeMo's Transolver calls its positions `embedding`, which counts as `pos`.
    """
    names = set(inspect.signature(network.forward).parameters) if hasattr(network, "forward") else set()
    return names | ({"pos"} if "embedding" in names else set())


class Normalised(nn.Module):
    """Wraps `network` with one mean and one standard deviation for each channel.

    The network is given those of `pos`, `time`, `mask` and `noise` that its `forward` names. `coordinates` is
    the width of the positions if they are normalised, and `scales_time` normalises the time. With
    `appends_positions`, the positions of a curved grid become input channels, for a network without `pos`.

    A model of trajectories has a `history`: its first input channels hold that many frames, oldest first and
    `time_subsample` stored frames apart. With `predict_change`, the network predicts the change from the last
    of them. If inputs vary in time, the last channels hold them at each of those frames and at the next.

    A model with a `mask_rule` takes NaN for a missing cell, and its network gets one more channel: the share
    of a point's values that are missing. The rule also says where the output is NaN. With `input` that is
    nowhere, with `shared` it is where the input is NaN, and with `solution` the argument `missing` tells.

    The names of the channels and axes, the `time_step`, and a mesh's `location` and `cell_dimension` are
    those of the training data, as far as it had them. The commands compare other data with them.
    """

    input_mean: Tensor
    input_std: Tensor
    output_mean: Tensor
    output_std: Tensor
    position_mean: Tensor
    position_std: Tensor
    """One scale for all coordinates, so that the geometry is not distorted."""
    time_mean: Tensor
    time_std: Tensor

    def __init__(
        self,
        network: nn.Module,
        input_channels: int,
        output_channels: int,
        *,
        coordinates: int = 0,
        scales_time: bool = False,
        appends_positions: bool = False,
        channels_first: bool = False,
        history: int = 0,
        predict_change: bool = False,
        time_subsample: int = 1,
        mask_rule: str = "",
        input_names: Sequence[str] = (),
        forcing_names: Sequence[str] = (),
        output_names: Sequence[str] = (),
        axis_names: Sequence[str] = (),
        time_step: float | None = None,
        location: str | None = None,
        cell_dimension: int = 0,
    ) -> None:
        super().__init__()
        self.network, self._accepted = network, accepted_arguments(network)
        self.coordinates = coordinates
        self.scales_time = scales_time
        self.appends_positions = appends_positions
        self.channels_first, self.history = channels_first, history
        self.predict_change, self.time_subsample = predict_change, time_subsample
        self.mask_rule, self.time_step = mask_rule, time_step
        self.location, self.cell_dimension = location, cell_dimension
        self.input_names, self.forcing_names = list(input_names), list(forcing_names)
        self.output_names, self.axis_names = list(output_names), list(axis_names)
        widths = {"input": input_channels, "output": output_channels}
        if coordinates:
            widths["position"] = coordinates
        if scales_time:
            widths["time"] = 1
        for name, width in widths.items():
            self.register_buffer(f"{name}_mean", torch.zeros(width))
            self.register_buffer(f"{name}_std", torch.ones(1 if name == "position" else width))

    def usage(self) -> dict[str, Recipe]:
        """Returns the data and loss configs with which a model file is used."""
        stepping = {key: getattr(self, key) for key in ("history", "predict_change", "time_subsample")}
        stepping["varying_scalars"] = bool(self.forcing_names)
        data = {"_target_": "runner.domains.pde.Trajectories", **stepping}
        data = data if self.history else {"_target_": "runner.domains.pde.Fields"}
        takes_meshes = getattr(getattr(self.network, "options", None), "grid_axes", None) == 0
        return {
            "data": data | {"location": self.location, "as_mesh": takes_meshes},
            "loss": {"_target_": "runner.domains.pde.RelativeL2"},
        }

    def forward(
        self,
        x: Tensor,
        pos: Tensor | None = None,
        time: Tensor | None = None,
        mask: Tensor | None = None,
        noise: Any = None,
        missing: Tensor | None = None,
    ) -> Tensor:
        """Predicts in physical units.

        `x`, `pos` and the result are (B, *grid, channels), or (B, points, channels) on a mesh. `missing`
        is shaped like the result, or has one channel, and is true where the solution has no value.
        """
        extra_channels = []
        if self.mask_rule:
            x, missing, share = self._fill_gaps(x, missing)
            extra_channels.append(share)
        if pos is not None and self.coordinates:
            pos = (pos - self.position_mean) / self.position_std
        if time is not None and self.scales_time:
            time = (time - self.time_mean) / self.time_std
        inputs = (x - self.input_mean) / self.input_std
        if self.appends_positions and pos is not None:
            extra_channels.append(pos)
        if extra_channels:
            inputs = torch.cat([inputs, *extra_channels], -1)
        given = {"pos": pos, "time": time, "mask": mask, "noise": noise}
        extras = {
            name: value for name, value in given.items() if value is not None and name in self._accepted
        }
        output = self._call_network(inputs, extras) * self.output_std + self.output_mean
        if self.predict_change:
            output = output + self._last_frame(x)
        return output if missing is None else output.masked_fill(missing, torch.nan)

    def _last_frame(self, x: Tensor) -> Tensor:
        width = len(self.output_mean)
        return x.narrow(-1, (self.history - 1) * width, width)

    def _fill_gaps(self, x: Tensor, missing: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor]:
        """Returns `x` with the means in its gaps, where the solution is missing, and the mask's channel."""
        gaps = x.isnan()
        if missing is None and self.mask_rule == "solution":
            raise ValueError("This model must be told where the solution has no value. Pass missing=MASK.")
        if missing is None and self.mask_rule == "shared":
            missing = self._last_frame(gaps) if self.history else gaps.any(-1, keepdim=True)
        flags = gaps
        if missing is not None:
            # The result is then the same whether or not a file has inputs inside an obstacle.
            gaps = gaps | missing.all(-1, keepdim=True)
            flags = torch.cat([gaps, missing.expand(*x.shape[:-1], len(self.output_mean))], -1)
        return torch.where(gaps, self.input_mean, x), missing, flags.to(x.dtype).mean(-1, keepdim=True)

    def _call_network(self, inputs: Tensor, extras: dict[str, Any]) -> Tensor:
        if "embedding" in self._accepted:
            points, pos = inputs.shape[1:-1], extras.pop("pos", None)
            pos = unit_grid(points, inputs).expand(len(inputs), -1, -1) if pos is None else pos.flatten(1, -2)
            return self.network(inputs.flatten(1, -2), embedding=pos, **extras).unflatten(1, points)
        if self.channels_first:
            return self.network(inputs.movedim(-1, 1), **extras).movedim(1, -1)
        return self.network(inputs, **extras)
