"""Fills in the arguments of an operator that the data decides."""

import inspect
from typing import Any

from runner.config.recipes import arguments_of, locate, options_class
from runner.contracts import OptionError, Recipe
from runner.domains.pde.source import Form


def with_sizes(model: Recipe, form: Form, input_channels: int) -> Recipe:
    """Returns the model's recipe with the sizes of the data filled in.

    It fills in the arguments that are null, and those that a class of another library cannot do without. A
    given size that contradicts the data is refused.
    """
    declared = options_class(model["_target_"])
    sizes: dict[str, Any] = {
        **dict.fromkeys(("functional_dim", "in_channels"), input_channels),
        **dict.fromkeys(("out_dim", "out_channels"), form.output_channels),
        "embedding_dim": form.coordinates,
        "grid_axes": len(form.grid),
        "time_input": form.has_time,
    }
    parameters = (
        {} if declared or "_args_" in model else inspect.signature(locate(model["_target_"])).parameters
    )
    needed = {name for name, own in parameters.items() if own.default is own.empty}
    if "functional_dim" in needed:  # PhysicsNeMo's Transolver has defaults for these that fit no data.
        needed |= {"embedding_dim", "time_input"} & parameters.keys()
    if "in_channels" in needed and "dimension" in parameters:  # So has its FNO for `dimension`.
        sizes["dimension"] = len(form.grid)
        needed.add("dimension")
    sizes = {key: size for key, size in sizes.items() if key in model or key in needed}
    for key, size in sizes.items():
        if model.get(key) not in (None, size):
            raise OptionError(f"model.{key}", model[key], f"the data has {form}. Use null, or {size}.")
    try:
        if declared:
            declared.parse(arguments_of(model | sizes))
    except OptionError as error:
        raise error.within("model") from None
    return model | sizes
