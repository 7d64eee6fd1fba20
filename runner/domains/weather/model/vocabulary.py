"""Collects the variables and the kinds of grid for which a model needs weights, over all its sources."""

from collections.abc import Collection

from runner.contracts import InputError
from runner.domains.weather.form import Form
from runner.domains.weather.grid import Grid
from runner.domains.weather.options import ESFMOptions


def patch_size_on(grid: Grid, options: ESFMOptions) -> int:
    """Returns the side of a patch on this grid. Each station is a patch of its own."""
    return 1 if grid.is_stations else options.patch_size


class Vocabulary:
    """The variables and the kinds of grid of all sources.

    Names are sorted, so that the order of variables and sources changes no initial weight.
    """

    def __init__(self, forms: Collection[Form], options: ESFMOptions) -> None:
        self._options = options
        self.inputs = {
            "surf": sorted(
                {name for form in forms for name in form.inputs.surf + form.static + form.computed}
            ),
            "atmos": sorted({name for form in forms for name in form.inputs.atmos}),
        }
        self.outputs = {
            "surf": sorted({name for form in forms for name in form.outputs.surf}),
            "atmos": sorted({name for form in forms for name in form.outputs.atmos}),
        }
        grids = [form.grid for form in forms]
        self.patch_sizes = dict(sorted((self._suffix(grid), patch_size_on(grid, options)) for grid in grids))
        """The patch sizes, by the suffix that tells one set of tokenisers and heads from the others."""
        self.delta = options.grid_deg_delta or (1e-5 if all(grid.is_stations for grid in grids) else 0.01)
        histories = {form.history for form in forms}
        if len(histories) > 1:
            raise InputError(
                f"The sources differ in `history` ({sorted(histories)}). Give all sources the same value."
            )
        (self.history,) = histories

    def suffix(self, grid: Grid) -> str:
        """Returns the suffix of the tokenisers and heads that serve `grid`."""
        if (suffix := self._suffix(grid)) not in self.patch_sizes:
            raise InputError(
                f"The model has separate tokenisers for each grid spacing, and none for {grid.describe()}. "
                "Regrid the data to a spacing that it was trained on."
            )
        return suffix

    def _suffix(self, grid: Grid) -> str:
        if grid.is_stations:
            return "_stations"
        return f"_{grid.spacing_class()}" if self._options.use_resolution_specific_patch_tokenizers else ""
