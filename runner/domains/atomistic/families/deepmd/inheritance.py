"""Carries the slots, the excluded pairs and the short-range blend of a pretrained model over to a new run."""

from typing import Any, ClassVar

import numpy as np

from runner.contracts import OptionError
from runner.domains.atomistic.config.models import revise
from runner.domains.atomistic.families.deepmd.slots import SlotRules
from runner.domains.atomistic.graph import Tensors
from runner.domains.atomistic.model.inheritance import Inheritance


class DeepmdInheritance(Inheritance):
    """The inheritance of all of DeePMD-kit's models."""

    before: SlotRules
    type_axes: ClassVar = Inheritance.type_axes | {
        r"descriptor\.environment\.(mean|std)": 1,
        r"short_range\.coefficients": 2,
    }

    def with_new_types(self, options: Any) -> Any:
        changes: dict[str, Any] = {
            key: [pair for pair in map(self.named, getattr(options, key)) if set(pair) <= set(self.type_map)]
            for key in ("exclude_types", "pair_exclude_types")
        }
        return super().with_new_types(revise(options, **changes))

    def with_saved_sizes(self, options: Any) -> Any:
        if self.adds_types and options.short_range.grid and options.short_range.table is None:
            raise OptionError(
                "model.short_range.table",
                None,
                "this run adds types that the pretrained model's table lacks. Give a table for all pairs "
                f"of {self.type_map}.",
            )
        return revise(
            super().with_saved_sizes(options),
            sel=self.saved.sel if isinstance(options.sel, str) else options.sel,
            keep_all_neighbours=self.given.keep_all_neighbours is not False,
        )

    def replaces_saved(self, given: Any) -> dict[str, Any]:
        return super().replaces_saved(given) | {
            "short_range": given.short_range.blends,
            "data_stat_protect": given.data_stat_protect != given.defaults()["data_stat_protect"],
            # With blocks by type, there is a fitting net for each type that has an output.
            "atom_exclude_types": given.atom_exclude_types and not self.before.blocks_by_type,
        }

    def compare_by_type(self, ours: SlotRules, theirs: SlotRules, old: list[int]) -> dict[str, bool]:
        pairs = np.ix_(old, old)
        return {
            "sel": np.array_equal(ours.slots, theirs.slots),
            "exclude_types": np.array_equal(ours.silenced[pairs], theirs.silenced[pairs]),
            "pair_exclude_types": np.array_equal(ours.emptied[pairs], theirs.emptied[pairs]),
        } | super().compare_by_type(ours, theirs, old)

    def adapt_weights(self, weights: Tensors, model: Any) -> Tensors:
        result, blend = super().adapt_weights(weights, model), self.options.short_range
        if not (blend.blends and (blend.zbl or blend.table is not None)):
            return result
        # A pair energy learns nothing, so a given one may replace the saved one, or be the first.
        kept = {name: tensor for name, tensor in result.items() if not name.startswith("short_range.")}
        return kept | {n: t.clone() for n, t in model.state_dict().items() if n.startswith("short_range.")}
