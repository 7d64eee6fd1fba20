"""What DeePMD's models need to know of the neighbours in the data: `sel`, the scales, the table's range."""

import logging
import math
from typing import Any, cast

import numpy as np

from runner.contracts import Arrays, OptionError, deviation, merge_moments
from runner.domains.atomistic.edges import EdgeRules
from runner.domains.atomistic.model.environment import switch
from runner.domains.atomistic.model.table import KNOT_COUNTS
from runner.domains.atomistic.neighbours import Pairs
from runner.domains.atomistic.options import Dpa3Options
from runner.domains.atomistic.options.models import AUTO_SEL, EmbeddingOptions
from runner.domains.atomistic.slots import SlotRules, count_neighbours, drop_pairs
from runner.domains.atomistic.survey import Surveyor

log = logging.getLogger(__name__)

SMALLEST_DEVIATION = 0.01
DEVIATION_WITHOUT_ATOMS = 0.1
PAIRS_PER_BLOCK_TO_TABULATE = 4
"""With fewer neighbours of each type, an atom's share of the table is more work than its pairs."""


class SlotSurveyor(Surveyor):
    rules: SlotRules

    def settings(self) -> dict[str, Any]:
        rules = self.rules
        return super().settings() | {
            "rcut_smth": rules.options.rcut_smth,
            "env_protection": rules.protection,
            "blocks_by_type": rules.blocks_by_type,
            "emptied": np.argwhere(rules.emptied).tolist(),
            "silenced": np.argwhere(rules.silenced).tolist(),
        }

    def geometry(self, pairs: Pairs) -> Arrays:
        rules, num_types = self.rules, self.rules.num_node_types
        most_neighbours = count_neighbours(pairs, rules).max(0)
        pairs = drop_pairs(pairs, rules.emptied | rules.silenced)
        distances, types = pairs.distances(), pairs.types[pairs.centre]
        inverse = 1 / (distances + rules.protection)
        radial = switch(distances, rules.options.rcut_smth, rules.rcut) * inverse
        return {
            "most_neighbours": most_neighbours,
            "min_distance": np.array([distances.min(initial=rules.rcut)]),
            "nodes": np.bincount(pairs.types, minlength=num_types),
            "radial": _moments_by_type(radial[None], types, num_types),
            "angular": _moments_by_type(pairs.vectors * (radial * inverse), types, num_types),
        }


class EdgeSurveyor(SlotSurveyor):
    """`most_neighbours` has those within `a_rcut` as a second entry."""

    rules: EdgeRules

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"a_rcut": self.rules.options.a_rcut}

    def geometry(self, pairs: Pairs) -> Arrays:
        found, short = super().geometry(pairs), pairs.centre[pairs.distances() < self.rules.options.a_rcut]
        return found | {
            "most_neighbours": np.append(found["most_neighbours"], np.bincount(short).max(initial=0))
        }


def _moments_by_type(values: np.ndarray, types: np.ndarray, num_types: int) -> np.ndarray:
    """(3, types) moments of the (components, pairs) values, pooling the components."""
    count = np.bincount(types, minlength=num_types) * len(values)
    mean = np.bincount(types, values.sum(0), num_types) / np.maximum(count, 1)
    return np.stack([count, mean, np.bincount(types, np.square(values - mean[types]).sum(0), num_types)])


def environment_statistics(survey: Arrays, rules: SlotRules) -> tuple[np.ndarray, np.ndarray]:
    """The (types,) mean and (types, 2) deviations of the environment matrix, with empty slots as zeros."""
    columns = []
    for filled, width in ((survey["radial"], 1), (survey["angular"], 3)):
        zeros = np.zeros_like(filled)
        zeros[0] = (survey["nodes"] * rules.slots.sum() * width - filled[0]).clip(min=0)
        columns.append(merge_moments(filled, zeros))
    std = np.stack([deviation(moments) for moments in columns], 1).clip(min=SMALLEST_DEVIATION)
    std[survey["nodes"] == 0] = DEVIATION_WITHOUT_ATOMS
    if isinstance(options := rules.options, EmbeddingOptions):
        return columns[0][1] * (not options.set_davg_zero), std
    fixed = cast(Dpa3Options, options).fix_stat_std
    return np.zeros(len(std)), np.full_like(std, fixed) if fixed else std


def choose_sel(rules: SlotRules, train: Arrays, everything: Arrays, is_trained: bool) -> int | list[int]:
    """No neighbour may be dropped. `auto` exceeds DeePMD's only where validation needs it to."""

    def needed(survey: Arrays) -> np.ndarray:
        counts = survey["most_neighbours"].astype(int)
        return counts.reshape(-1, len(rules.type_map)).max(0) if rules.blocks_by_type else counts

    def spelled(counts: np.ndarray) -> Any:
        return counts.tolist() if rules.blocks_by_type else int(counts[0])

    given = rules.options.sel
    if isinstance(given, str) and (auto := AUTO_SEL.fullmatch(given)):
        factor = float(auto[1] or 1.1)
        counts = (needed(train) * factor).astype(int)
        counts = counts if rules.options.keep_all_neighbours else np.maximum(counts, needed(everything))
        sel = (counts.clip(min=1) + 3) // 4 * 4
    else:
        sel = rules.slots[: len(rules.type_map)]
    if (sel < needed(everything)).any():
        excess = f"an atom has up to {spelled(needed(everything))} neighbours within {rules.rcut} Å"
        if rules.options.keep_all_neighbours:
            log.warning("sel is %s, and %s. All are used (model.keep_all_neighbours).", spelled(sel), excess)
        elif not is_trained:
            enough = str(spelled(np.maximum(sel, needed(everything)))).replace(" ", "")
            cure = f"Use model.sel={enough} or more, or model.keep_all_neighbours=true."
            raise OptionError("model.sel", given, f"{excess}, and dropping any makes the energy jump. {cure}")
    return spelled(sel)


def choose_edge_sel(options: Dpa3Options, train: Arrays, everything: Arrays) -> dict[str, int]:
    """`sel` and `a_sel`."""
    chosen = {}
    for place, key in enumerate(("sel", "a_sel")):
        given, most = getattr(options, key), int(everything["most_neighbours"][place])
        if isinstance(given, str) and (auto := AUTO_SEL.fullmatch(given)):
            given = (max(int(train["most_neighbours"][place] * float(auto[1] or 1.1)), 1) + 3) // 4 * 4
        if given < most and options.keep_all_neighbours is False:
            log.warning(
                "model.%s is %d, and an atom has up to %d such neighbours. The farthest are dropped, as "
                "DeePMD-kit does, so the energy can jump. model.keep_all_neighbours=true uses all.",
                *(key, given, most),
            )
        chosen[key] = given
    return chosen


def choose_table(rules: SlotRules, train: Arrays, num_frames: int, obstacle: str | None) -> dict[str, Any]:
    """`tabulate` and `tabulate_from`. They follow the data set, not the cut of a batch."""
    options = cast(EmbeddingOptions, rules.options)
    tabulate = options.tabulate
    if tabulate and obstacle:
        raise OptionError("model.tabulate", True, f"the table cannot serve {obstacle}. Leave it unset.")
    if tabulate is None:
        pairs, blocks = train["radial"][0].sum(), rules.num_node_types
        pays = pairs >= blocks * max(
            PAIRS_PER_BLOCK_TO_TABULATE * train["nodes"].sum(), KNOT_COUNTS[0] * num_frames
        )
        tabulate = bool(pays and rules.blocks_by_type and not obstacle)
    # Rounding down keeps the last digits of the distance out of the recipe.
    shortest = math.floor(float(train["min_distance"][0]) * 1e6) / 1e6
    given = options.tabulate_from
    start = shortest if given is None else min(given, shortest)
    return {"tabulate": tabulate, "tabulate_from": start if tabulate else None}
