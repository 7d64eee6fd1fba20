"""The options of the PDE models, losses and data."""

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
        None, "The number of input channels. null takes it from the data.", minimum=0, binds="lift"
    )
    out_dim: int | None = option(
        None, "The number of output channels. null takes it from the data.", minimum=1, binds="head"
    )
    embedding_dim: int | None = option(
        None, "The number of coordinates of a point. null takes it from the data.", minimum=1, binds="lift"
    )
    grid_axes: int | None = option(
        None,
        "The number of axes of the grid, or 0 on a mesh. null takes it from the data.",
        minimum=0,
        maximum=3,
        binds=(ATTENTION, "layers"),
    )

    def required(self, key: str) -> int:
        """Returns the size `key`, and raises an error if neither the data nor the user has set it."""
        if (value := getattr(self, key)) is None:
            raise OptionError(f"model.{key}", None, "there is no field data to take this size from. Set it.")
        return int(value)


class TransolverOptions(_OperatorOptions):
    """The options of `model=transolver`."""

    n_layers: int = option(4, "The number of transformer blocks.", minimum=1, binds="blocks")
    n_hidden: int = option(256, "The width of the hidden features.", minimum=1)
    n_head: int = option(
        8, "The number of attention heads. It must divide `n_hidden`.", minimum=1, binds=ATTENTION
    )
    slice_num: int = option(
        32,
        "The number of slices (learnt groups of points) in each attention head.",
        minimum=1,
        binds=ATTENTION,
    )
    mlp_ratio: int = option(
        4, "The width of a block's MLP, as a multiple of `n_hidden`.", minimum=1, binds=MLP
    )
    act: Literal["gelu", "silu", "relu", "tanh"] = option(
        "gelu", "The activation of the input MLP and of the blocks' MLPs.", binds=("lift", MLP)
    )
    dropout: float | None = option(
        0.0,
        "The dropout rate on the attention's output. null means 0, or the pretrained model's rate with "
        "`init.architecture`.",
        minimum=0,
        below=1,
        binds=(),
    )
    structured_shape: list[int] | None = option(
        None,
        "The shape of the grid, for inputs that come as a flat list of points.",
        minimum=1,
        binds=(),
    )
    unified_pos: bool = option(
        False,
        "Encodes each point's position as its distances to a regular lattice of reference points in the "
        "unit box.",
        binds="lift",
    )
    ref: int = option(
        8, "The number of points along each axis of the lattice of `unified_pos`.", minimum=2, binds="lift"
    )
    time_input: bool | None = option(
        None,
        "Gives the model each sample's time as an input. null turns this on if the data has times.",
        binds="time",
    )
    plus: bool = option(
        False,
        "Uses Transolver++, with a temperature for each point and Gumbel noise in training.",
        binds=ATTENTION,
    )
    init_std: float | None = option(
        None, "The standard deviation of the initial linear weights. null means 1/√fan-in.", above=0, binds=()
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
        shape = self.structured_shape
        if shape is not None and self.grid_axes not in (None, len(shape)):
            raise OptionError("structured_shape", shape, f"the grid has {self.grid_axes} axes.")


class FNOOptions(_OperatorOptions):
    """The options of `model=fno`."""

    width: int = option(16, "The number of hidden channels.", minimum=1)
    modes: int = option(
        6,
        "The number of Fourier modes that are kept along each axis, of each sign.",
        minimum=1,
        binds="layers.*",
    )
    n_layers: int = option(4, "The number of Fourier layers.", minimum=1, binds="layers")
    padding: float = option(
        0.1,
        "The zero padding of each axis, as a fraction of its length. Use 0 on a periodic domain.",
        minimum=0,
        binds="",
    )

    def check(self) -> None:
        if self.grid_axes == 0:
            raise OptionError("grid_axes", 0, "FNO needs a grid. On a mesh, use model=transolver.")


class RelativeL2Options(Options):
    """The options of `loss=relative_l2`."""

    kinds = ("field", "datasets")

    gradient_weight: float = option(
        0.0, "The weight of the relative error of the derivatives along each grid axis.", minimum=0
    )
    zero_boundary: bool = option(False, "Sets the prediction's boundary to zero before taking derivatives.")
    equal_channels: bool = option(
        True, "Standardises a field of several channels first, so that all channels weigh alike."
    )

    def check(self) -> None:
        if self.zero_boundary and not self.gradient_weight:
            raise OptionError(
                "zero_boundary",
                "true",
                "this acts only on the error of the derivatives, so set a gradient_weight too.",
            )


class MSEOptions(Options):
    """The options of `loss=mse`, which has none."""

    kinds = ("field", "datasets")


class FieldDataOptions(Options):
    """The options that all data sets of fields have."""

    kinds = ("field",)

    channels_first: bool = option(
        False,
        "Passes fields to a custom model and loss as (samples, channels, *points). Otherwise the channels "
        "come last.",
    )
    symmetries: list[Symmetry] = option(
        [],
        "The symmetries of the problem, which are used for data augmentation. `flip` reverses an axis. "
        "`mirror` reverses it but keeps its first point in place, for a periodic grid.",
    )
    vectors: list[list[str]] = option(
        [],
        "The groups of channels that are the components of a vector or tensor, such as [[Vx, Vy]]. A "
        "symmetry transforms them together with the axes.",
    )

    def idle(self) -> dict[str, str]:
        return {} if self.symmetries else {"vectors": "symmetries"}


class _GeneratedOptions(FieldDataOptions):
    num_train: int = option(1000, "The number of training samples.", minimum=1, maximum=10**8)
    num_val: int = option(128, "The number of validation samples.", minimum=1, maximum=10**8)
    num_test: int = option(
        0, "The number of test samples, which are evaluated once, after training.", minimum=0, maximum=10**8
    )
    seed: int = option(0, "The seed of the samples. The run's own seed does not change the data.", minimum=0)


class DarcyOptions(_GeneratedOptions):
    """The options of `data=darcy`."""

    resolution: int = option(
        16, "The number of points along each side of the unit square.", minimum=4, maximum=1024
    )


class SteppingOptions(Options):
    """The options that say how a model steps along a trajectory."""

    history: int = option(1, "The number of past frames in the model's input.", minimum=1)
    rollout_steps: int = option(1, "The number of frames that training predicts autoregressively.", minimum=1)
    predict_change: bool = option(
        True,
        "Makes the network predict the change since the last frame. False makes it predict the next frame "
        "itself.",
    )
    time_subsample: int = option(1, "Keeps every n-th frame, starting with the first.", minimum=1)
    time_tolerance: float | None = option(
        0.01,
        "The fraction by which the time between two frames may differ from the model's step. null accepts "
        "any step.",
        minimum=0,
        machine=True,
    )


class BurgersOptions(_GeneratedOptions, SteppingOptions):
    """The options of `data=burgers`."""

    resolution: int = option(
        32, "The number of points on the periodic unit interval.", minimum=8, maximum=8192
    )
    frames: int = option(
        17, "The number of frames of a trajectory, from time 0 to 1.", minimum=2, maximum=10**4
    )
    viscosity: float = option(0.02, "The viscosity ν in u_t + u u_x = ν u_xx.", minimum=0.005)


class FilesOptions(FieldDataOptions):
    """The options of fields that are read from files.

    A `…_key` names an array or a list of arrays. `NAME:4` takes one channel of an array, and `NAME:0:2` a
    range of channels.
    """

    without_training = MappingProxyType({"train": None, "num_train": None, "num_val": None})

    train: str | list[str] | None = option(
        REQUIRED,
        "The training files, which hold arrays or meshes. A folder or a glob pattern names several files.",
        path=True,
        machine=True,
    )
    val: str | list[str] | None = option(
        None,
        "The validation files. null holds out some samples of `train` for validation.",
        path=True,
        machine=True,
    )
    test: str | list[str] | None = option(
        None, "The test files, which are evaluated once, after training.", path=True, machine=True
    )
    numeric_order: bool = option(
        True,
        "Sorts the files of a folder or a pattern by their numbers, so that 9 comes before 10. False sorts "
        "them as text.",
    )
    suffixes: list[str] = option(
        [],
        "Reads only the files of a folder that have these suffixes. An empty list reads all known formats.",
    )
    num_train: int | None = option(None, "Trains on only the first n samples. null takes all.", minimum=1)
    num_val: int | None = option(
        None,
        "The number of validation samples, or with `split_in_time` the number of validation frames. null "
        "takes all of `val`, or a tenth of `train` if there is no `val`.",
        minimum=1,
    )
    held_out: Literal["last", "next", "first"] | None = option(
        None,
        "Which samples of `train` are held out for validation. `next` takes those that directly follow the "
        "`num_train` training samples. null means `last`, but `first` for PDEBench's trajectories.",
    )
    split_in_time: bool | None = option(
        None,
        "Holds out the last frames of each trajectory for validation, in place of whole trajectories. null "
        "turns this on if there is only one trajectory.",
    )
    subsample: int = option(1, "Keeps every n-th point along each axis, starting with the first.", minimum=1)
    points_per_sample: int | None = option(
        None,
        "Trains on this many points of each mesh, drawn anew at each step. Validation takes all points.",
        minimum=1,
    )
    scratch_gb: float = option(
        20.0,
        "The disk space that each rank may use in the temporary folder, in GB. With `points_per_sample`, it "
        "keeps the meshes there uncompressed, so that single points can be read fast.",
        minimum=0,
        machine=True,
    )
    input_key: str | list[str] | None = option(
        None, "The names of the input arrays. null tries `coeff`, `x` and `nu`."
    )
    target_key: str | list[str] | None = option(
        None, "The names of the solution arrays. null tries `sol`, `y` and `tensor`."
    )
    position_key: str | list[str] | None = option(
        None,
        "The names of the arrays with the coordinates of a mesh or a curved grid. null tries `pos`, "
        "`vertices` and `points`.",
    )
    parameter_key: str | list[str] | None = option(
        None,
        "The names of arrays with values that hold for a whole sample, such as a Reynolds number. They "
        "become input channels at every point. `U@inlet` is the mean of `U` over a mesh's block `inlet`.",
    )
    mask_key: str | None = option(
        None,
        "The name of an array that is true where a grid's cells have values, or where the points of a "
        "padded mesh are real. On a mesh, null tries `mask`.",
    )
    fill_values: list[float] | None = option(
        None,
        "The numbers that mark a missing cell, besides NaN. null takes a number of 1e19 or more for a fill "
        "value if it is far from all other values.",
    )
    mask_input: bool | None = option(
        None,
        "Gives the model an input channel that marks the missing cells. null turns this on if the training "
        "data has any. With false, only the solution may have missing cells.",
    )
    rename: dict[str, str] = option(
        {}, "Renames arrays or channels to match a trained model or other files, such as {Temp: T}."
    )
    axes: str | dict[str, str] = option(
        {},
        "Names the axes of the solution, such as `ncxy`, or those of each array, such as {sol: ncxy}. The "
        "letters are n for samples, t for time, x, y and z for a grid, p for a mesh's points, and c for "
        "channels.",
    )
    location: Literal["points", "cells"] | None = option(
        None,
        "Whether a mesh's point data or its cell data is read. null takes the one that holds the solution, "
        "and the cells if both do.",
    )
    blocks: list[str] = option(
        [],
        "The blocks to read of a mesh that has several, such as the patches of an OpenFOAM case. An empty "
        "list takes the interior.",
    )
    as_mesh: bool = option(False, "Reads a structured VTK file as a mesh, and not as a grid.")
    area_weights: bool | None = option(
        None,
        "Weights the loss and the metrics by each cell's area. null turns this on for surfaces in 3-D "
        "space. True also weights a flat 2-D mesh.",
    )
    decode_netcdf: bool = option(
        True, "Reads NetCDF with xarray, which unpacks and masks its values. False reads it as plain HDF5."
    )
    own_times: bool = option(
        True,
        "Gives each sample its own times, if the file has a row of times for each. False gives all samples "
        "the times of the first.",
    )
    normalise_coordinates: bool = option(
        True, "Standardises positions and times before the network gets them."
    )
    refuse_ambiguous: bool = option(
        True,
        "Refuses a file that could be read in two ways, or whose fields have other names than expected. "
        "False takes the most likely interpretation.",
        machine=True,
    )

    def check(self) -> None:
        if self.train is None and not (self.val or self.test):
            raise OptionError("train", None, "name at least one file.")
        by_array = {"": self.axes} if isinstance(self.axes, str) else self.axes
        for name, axes in by_array.items():
            single = axes.replace("c", "")
            if not AXES.fullmatch(axes) or len(set(single)) < len(single):
                problem = "expected letters of n, t, x, y, z, p and c, such as nxyc. Only c may repeat."
                raise OptionError(f"axes.{name}".rstrip("."), axes, problem)

    def idle(self) -> dict[str, str]:
        idle = super().idle() | ({} if self.points_per_sample else {"scratch_gb": "points_per_sample"})
        if self.split_in_time:
            idle |= {"split_in_time": "val=null"} if self.val else {"held_out": "split_in_time=false"}
        return idle | ({"held_out": "val=null"} if self.val else {})


class FieldsOptions(FilesOptions):
    """The options of `data=fields`."""

    time_key: str | None = option(
        None, "The name of an array with one time for each sample, which the model gets as an input."
    )
    grid_axes: int | None = option(
        None,
        "The number of axes of the grid. It is a shorter way than `axes` to resolve an ambiguous shape.",
        minimum=1,
        maximum=3,
    )
    channel_axis: Literal["first", "last"] | None = option(
        None,
        "Whether a sample's channels are its first or its last axis. It is a shorter way than `axes` to "
        "resolve an ambiguous shape.",
    )


class TrajectoriesOptions(FilesOptions, SteppingOptions):
    """The options of `data=trajectories`."""

    input_key: str | list[str] | None = option(
        None, "The names of arrays with further inputs, which are not predicted. They may vary in time."
    )
    varying_scalars: bool = option(
        True, "For the files of The Well, also takes the scalars that vary in time as inputs."
    )
    target_key: str | list[str] | None = option(
        None,
        "The names of the arrays that evolve in time. null takes the usual ones of PDEBench, The Well or "
        "neuraloperator, or else the file's only array.",
    )
