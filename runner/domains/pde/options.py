"""Options of the PDE models, losses and data."""

import re
from types import MappingProxyType
from typing import Literal

from runner.config.options import REQUIRED, OptionError, Options, option

Symmetry = Literal[
    "transpose", "transpose_yz", "flip_x", "flip_y", "flip_z", "mirror_x", "mirror_y", "mirror_z"
]
AXES = re.compile(r"[ntxyzpc]*")
ATTENTION, MLP = "blocks.*.attn", "blocks.*.mlp"


class _OperatorOptions(Options):
    kinds = ("field",)

    functional_dim: int | None = option(
        None, "Channels of the input field; null: from the data.", minimum=0, binds="lift"
    )
    out_dim: int | None = option(
        None, "Channels of the output; null: from the data.", minimum=1, binds="head"
    )
    embedding_dim: int | None = option(
        None, "Coordinates of a point; null: from the data.", minimum=1, binds="lift"
    )
    grid_axes: int | None = option(
        None,
        "Axes of the grid, 0 on a mesh; null: from the data.",
        minimum=0,
        maximum=3,
        binds=(ATTENTION, "layers"),
    )


class TransolverOptions(_OperatorOptions):
    n_layers: int = option(4, "Blocks.", minimum=1, binds="blocks")
    n_hidden: int = option(256, "Width.", minimum=1)
    n_head: int = option(8, "Heads; must divide the width.", minimum=1, binds=ATTENTION)
    slice_num: int = option(32, "Slices of each head.", minimum=1, binds=ATTENTION)
    mlp_ratio: int = option(4, "Width of a block's MLP over the model's.", minimum=1, binds=MLP)
    act: Literal["gelu", "silu", "relu", "tanh"] = option(
        "gelu", "Activation of the lift and the MLPs.", binds=("lift", MLP)
    )
    dropout: float | None = option(
        0.0,
        "On the output of the attention; null: 0, or the saved rate with `init.architecture`.",
        minimum=0,
        below=1,
        binds=(),
    )
    structured_shape: list[int] | None = option(
        None,
        "The grid of inputs that come as a flat list of points; others show their own.",
        minimum=1,
        binds=(),
    )
    unified_pos: bool = option(
        False, "Describes a point by its distances to a lattice in the unit box.", binds="lift"
    )
    ref: int = option(8, "Points along each axis of that lattice.", minimum=2, binds="lift")
    time_input: bool | None = option(
        None, "Takes one time for each sample; null: if the data has one.", binds="time"
    )
    plus: bool = option(
        False, "Transolver++: a temperature for each point, and Gumbel noise in training.", binds=ATTENTION
    )
    init_std: float | None = option(
        None, "Of linear weights at the start; null is 1/√fan-in.", above=0, binds=()
    )

    def idle(self) -> dict[str, str]:
        return {} if self.unified_pos else {"ref": "unified_pos=true"}

    def check(self) -> None:
        if self.n_hidden % self.n_head:
            divisors = [count for count in range(1, self.n_hidden + 1) if self.n_hidden % count == 0]
            nearest = min(divisors, key=lambda count: abs(count - self.n_head))
            problem = f"must divide n_hidden={self.n_hidden}. The nearest valid value is {nearest}."
            raise OptionError("n_head", self.n_head, problem)
        if self.time_input and self.n_hidden % 2:
            raise OptionError("n_hidden", self.n_hidden, "must be even with a time input.")
        if self.structured_shape is not None and len(self.structured_shape) != (
            len(self.structured_shape) if self.grid_axes is None else self.grid_axes
        ):
            raise OptionError(
                "structured_shape", self.structured_shape, f"the grid has {self.grid_axes} axes."
            )


class FNOOptions(_OperatorOptions):
    width: int = option(16, "Channels.", minimum=1)
    modes: int = option(6, "Frequencies kept along each axis, of each sign.", minimum=1, binds="layers.*")
    n_layers: int = option(4, "Fourier layers.", minimum=1, binds="layers")
    padding: float = option(
        0.1, "Zeros added to each axis, as a share of it; 0 if periodic.", minimum=0, binds=""
    )

    def check(self) -> None:
        if self.grid_axes == 0:
            raise OptionError("grid_axes", 0, "FNO needs a grid. On a mesh, use model=transolver.")


class RelativeL2Options(Options):
    kinds = ("field", "datasets")

    gradient_weight: float = option(
        0.0, "Of the same error in the derivatives along each grid axis.", minimum=0
    )
    zero_boundary: bool = option(False, "Sets the prediction's boundary to zero before taking derivatives.")
    equal_channels: bool = option(
        True, "A field of several channels is standardised first, so that they weigh alike."
    )

    def check(self) -> None:
        if self.zero_boundary and not self.gradient_weight:
            raise OptionError("zero_boundary", "true", "acts on the derivatives only: set a gradient_weight.")


class MSEOptions(Options):
    kinds = ("field", "datasets")


class FieldDataOptions(Options):
    kinds = ("field",)

    channels_first: bool = option(False, "Your own model and loss take (samples, channels, *points).")
    symmetries: list[Symmetry] = option(
        [], "Those that hold, to augment with. `flip` reverses an axis, and `mirror` keeps its first point."
    )
    vectors: list[list[str]] = option([], "Channels that turn with the axes, such as [[Vx, Vy]].")

    def idle(self) -> dict[str, str]:
        return {} if self.symmetries else {"vectors": "symmetries"}


class _GeneratedOptions(FieldDataOptions):
    num_train: int = option(1000, "Training samples.", minimum=1, maximum=10**8)
    num_val: int = option(128, "Validation samples.", minimum=1, maximum=10**8)
    num_test: int = option(0, "Test samples, scored once at the end.", minimum=0, maximum=10**8)
    seed: int = option(0, "Of the samples; the run's own seed leaves the data alone.", minimum=0)


class DarcyOptions(_GeneratedOptions):
    resolution: int = option(16, "Points along each side of the unit square.", minimum=4, maximum=1024)


class SteppingOptions(Options):
    history: int = option(1, "Frames that the model is given.", minimum=1)
    rollout_steps: int = option(1, "Frames that training predicts, each from its own last ones.", minimum=1)
    predict_change: bool = option(True, "The network gives the change since the last frame.")
    time_subsample: int = option(1, "Keeps every so-manyth frame, from the first.", minimum=1)


class BurgersOptions(_GeneratedOptions, SteppingOptions):
    resolution: int = option(32, "Points on the periodic unit interval.", minimum=8, maximum=8192)
    frames: int = option(17, "Of a trajectory, from time 0 to 1.", minimum=2, maximum=10**4)
    viscosity: float = option(0.02, "ν in u_t + u u_x = ν u_xx.", minimum=0.005)


class FilesOptions(FieldDataOptions):
    """A key names an array or a list of them. `NAME:4` takes one channel of it, and `NAME:0:2` a range."""

    without_training = MappingProxyType({"train": None, "num_train": None, "num_val": None})

    train: str | list[str] | None = option(
        REQUIRED,
        "`.mat`, `.npz`, `.pt`, HDF5, `.npy`, `.vtu` or `.vtk` files, or folders of them.",
        path=True,
        machine=True,
    )
    val: str | list[str] | None = option(
        None, "The same; null holds out samples of `train`.", path=True, machine=True
    )
    test: str | list[str] | None = option(None, "The same, scored once at the end.", path=True, machine=True)
    num_train: int | None = option(None, "Takes the first so many; null takes all.", minimum=1)
    num_val: int | None = option(None, "The same for `val`; null is all, or a tenth of `train`.", minimum=1)
    held_out: Literal["last", "next", "first"] | None = option(
        None, "Which of `train` are held out; `next` follow the training ones. null: `last`, or the layout's."
    )
    subsample: int = option(1, "Keeps every so-manyth point along each axis, from the first.", minimum=1)
    input_key: str | list[str] | None = option(None, "The input's arrays; null tries `coeff`, `x`, `nu`.")
    target_key: str | list[str] | None = option(None, "The solution's; null tries `sol`, `y`, `tensor`.")
    position_key: str | list[str] | None = option(
        None, "Coordinates of a mesh or a curved grid; null tries `pos`, `vertices`, `points`."
    )
    parameter_key: str | list[str] | None = option(None, "Values for a whole sample: inputs at every point.")
    mask_key: str | None = option(None, "Marks the real points of padded meshes; null tries `mask`.")
    axes: str | dict[str, str] = option(
        {},
        "By array, or for the solution's: a letter for each axis. n samples, t time, x y z a grid, "
        "p a mesh's points, c channels.",
    )
    normalise_coordinates: bool = option(
        True, "The model sees positions and times less their mean, over their spread."
    )

    refuse_ambiguous_xy: bool = option(
        True, "Refuses to take arrays X and Y for input and target if they may be coordinates.", machine=True
    )

    def check(self) -> None:
        if self.train is None and not (self.val or self.test):
            raise OptionError("train", None, "name at least one file.")
        for name, axes in {"": self.axes}.items() if isinstance(self.axes, str) else self.axes.items():
            single = axes.replace("c", "")
            if not AXES.fullmatch(axes) or len(set(single)) < len(single):
                problem = "expected letters of n, t, x, y, z, p and c, such as nxyc. Only c may repeat."
                raise OptionError(f"axes.{name}".rstrip("."), axes, problem)

    def idle(self) -> dict[str, str]:
        return super().idle() | ({"held_out": "val=null"} if self.val else {})


class FieldsOptions(FilesOptions):
    time_key: str | None = option(None, "One time for each sample, if the model is to take it.")
    grid_axes: int | None = option(None, "Needed when the shapes alone do not tell.", minimum=1, maximum=3)
    channel_axis: Literal["first", "last"] | None = option(None, "Likewise: where the channels are.")


class TrajectoriesOptions(FilesOptions, SteppingOptions):
    input_key: str | list[str] | None = option(None, "Fields that are constant in time, as further inputs.")
    target_key: str | list[str] | None = option(None, "The fields that evolve; null follows the layout.")
