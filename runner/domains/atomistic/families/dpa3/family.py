"""The family of DPA-3, whose `sel` and `a_sel` are divisors and refuse no frame."""

import logging
from typing import Any, ClassVar

import numpy as np

from runner.contracts import Arrays, Recipe
from runner.domains.atomistic.config.models import revise
from runner.domains.atomistic.families.deepmd.family import DeepmdFamily, auto_sel
from runner.domains.atomistic.families.deepmd.inheritance import DeepmdInheritance
from runner.domains.atomistic.families.dpa3.deepmd_io import Dpa3Reader, Dpa3Writer
from runner.domains.atomistic.families.dpa3.edges import EdgeRules
from runner.domains.atomistic.model import Reach, SizingFacts

log = logging.getLogger(__name__)


class Dpa3Inheritance(DeepmdInheritance):
    """Also keeps `a_sel`, the default charge and spin, and whether edges are dropped."""

    def with_saved_sizes(self, options: Any) -> Any:
        # DeePMD-kit's usual a_sel does drop edges, and the weights have been trained with that.
        deciding = self.saved if self.given.keep_all_neighbours is None else self.given
        return revise(
            super().with_saved_sizes(options),
            a_sel=self.saved.a_sel if isinstance(options.a_sel, str) else options.a_sel,
            keep_all_neighbours=deciding.keep_all_neighbours is not False,
            default_chg_spin=options.default_chg_spin or self.saved.default_chg_spin,
        )


class Dpa3Family(DeepmdFamily):
    """The family of `model=dpa3`."""

    sizes_from_data = ("type_map", "sel", "a_sel")
    deepmd_types: ClassVar = {"dpa3": "dpa3"}
    inheritance_class = Dpa3Inheritance
    reader_class = Dpa3Reader
    writer_class = Dpa3Writer

    def configure(self, model: Recipe, type_map: list[str]) -> Any:
        keeps_all = model.get("keep_all_neighbours") is not False
        return super().configure(model | {"keep_all_neighbours": keeps_all}, type_map)

    def neighbours(self, options: Any) -> EdgeRules:
        return EdgeRules(options)

    def choose_slots(self, rules: Any, facts: SizingFacts) -> tuple[dict[str, Any], None]:
        sizes = {}
        for place, key in enumerate(("sel", "a_sel")):
            given, most = getattr(rules.options, key), facts.all_splits["most_neighbours"][place]
            sizes[key] = int(auto_sel(given, facts.pooled["most_neighbours"][place]) or given)
            if sizes[key] < most and not rules.options.keep_all_neighbours:
                log.warning(
                    "model.%s is %d, and an atom has up to %d such neighbours. The farthest are dropped, as "
                    "DeePMD-kit does, so the energy can jump. model.keep_all_neighbours=true uses all.",
                    *(key, sizes[key], most),
                )
        return sizes, None

    def environment_statistics(self, rules: Any, survey: Arrays) -> tuple[np.ndarray, np.ndarray]:
        mean, std = super().environment_statistics(rules, survey)
        if fixed := rules.options.fix_stat_std:
            std[:] = fixed
        return mean, std

    def reach(self, model: Any) -> Reach:
        return Reach(model.options.nlayers, gathers_at_centre=True)
