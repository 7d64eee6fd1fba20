"""The base class of the families se_a, dpa1 and dpa3."""

import logging
from typing import Any

import numpy as np

from runner.config.recipes import options_class
from runner.contracts import Arrays, InputError, OptionError, Recipe, deviation, merge_moments
from runner.domains.atomistic.config.deepmd_input import Section
from runner.domains.atomistic.config.models import ModelOptions, revise, revise_section
from runner.domains.atomistic.families.deepmd.inheritance import DeepmdInheritance
from runner.domains.atomistic.families.deepmd.options import AUTO_SEL, DeepmdOptions
from runner.domains.atomistic.families.deepmd.reader import DeepmdReader
from runner.domains.atomistic.families.deepmd.short_range import read_pair_table, spline_coefficients
from runner.domains.atomistic.families.deepmd.slots import SlotRules
from runner.domains.atomistic.families.deepmd.writer import DeepmdWriter
from runner.domains.atomistic.graph import Padding, Tensors
from runner.domains.atomistic.model import (
    Family,
    Pretrained,
    Reach,
    SizedModel,
    SizingFacts,
    WeightAdapter,
    family_of_target,
    parse_options,
)
from runner.domains.atomistic.model.family import ImportedModel, input_statistics, padding_for

log = logging.getLogger(__name__)

SMALLEST_DEVIATION = 0.01
DEVIATION_WITHOUT_ATOMS = 0.1


class DeepmdFamily(Family):
    """Sizes the slots, measures the environment matrix, and exchanges models with DeePMD-kit."""

    has_all_heads = True
    sizes_from_data: tuple[str, ...] = ("type_map", "sel")
    inheritance_class = DeepmdInheritance
    reader_class: type[DeepmdReader]
    writer_class: type[DeepmdWriter]

    def neighbours(self, options: Any) -> SlotRules:
        return SlotRules(options)

    def size(self, options: Any, facts: SizingFacts) -> SizedModel:
        """Chooses `sel`, reads the pair table, and takes the statistics of the model's inputs."""
        sizes, padding = self.choose_slots(self.neighbours(options), facts)
        options = revise(options, **sizes)
        rules = self.neighbours(options)
        mean, std = self.environment_statistics(rules, facts.pooled)
        buffers = {"descriptor.environment.mean": mean, "descriptor.environment.std": std}
        buffers |= input_statistics(facts, options.data_stat_protect)
        if (path := options.short_range.table) is not None:
            table = read_pair_table(path, rules.type_map)
            first, last = table[[0, -1], 0].tolist()
            shortest = facts.all_splits["min_distance"][0]
            if shortest < first:
                raise InputError(
                    f"{path}: starts at {first} Å, but two atoms in the data are {shortest:.4g} Å apart. "
                    "Extend the table to that distance."
                )
            # The recipe keeps the grid in place of the path, and the weights keep the values.
            options = revise_section(options, "short_range", table=None, grid=[first, last, len(table)])
            buffers["short_range.coefficients"] = spline_coefficients(table, len(rules.type_map))
        log.info("Types %s, sel %s, head %s", rules.type_map, options.sel, options.fitting.type)
        return SizedModel(options, buffers, padding)

    def choose_slots(self, rules: Any, facts: SizingFacts) -> tuple[dict[str, Any], Padding | None]:
        """Returns the options that count the slots, and the padding that goes with them."""
        padding = padding_for(rules, facts, facts.train["radial"][0].sum(), rules.blocks_by_type)
        return {"sel": _choose_sel(rules, facts)}, padding

    def environment_statistics(self, rules: Any, survey: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """Returns the (types,) mean and the (types, 2) deviations. Empty slots count as zeros."""
        columns = []
        for filled, width in ((survey["radial"], 1), (survey["angular"], 3)):
            zeros = np.zeros_like(filled)
            zeros[0] = (survey["nodes"] * rules.slots.sum() * width - filled[0]).clip(min=0)
            columns.append(merge_moments(filled, zeros))
        std = np.stack([deviation(moments) for moments in columns], 1).clip(min=SMALLEST_DEVIATION)
        std[survey["nodes"] == 0] = DEVIATION_WITHOUT_ATOMS
        return np.zeros(len(std)) if rules.options.set_davg_zero else columns[0][1], std

    def inherit(
        self, model: Recipe, type_map: list[str], pretrained: Pretrained
    ) -> tuple[Any, WeightAdapter]:
        """Matches the types by name, in any order, and refuses options that would change the predictions."""
        target = pretrained.recipe["_target_"]
        if not pretrained.takes_architecture and target != model["_target_"]:
            if not (target.startswith("runner.") and isinstance(family_of_target(target), DeepmdFamily)):
                problem = f"init_from holds a {target}, which is none of DeePMD's models."
                raise InputError(f"{problem} Give that model, or init.architecture=true.")
            raise InputError(
                "init_from has another descriptor than `model`. Use init.architecture=true to take the "
                "pretrained one."
            )
        if isinstance(family_of_target(model["_target_"]), DeepmdFamily):
            given = parse_options(model)
        else:
            given = DeepmdOptions.parse({key: model[key] for key in model.keys() & ModelOptions.declared()})
        inheritance = self.inheritance_class(self.neighbours, given, type_map, pretrained)
        return inheritance.options, inheritance.adapt_weights

    def reach(self, model: Any) -> Reach:
        return Reach(1, gathers_at_centre=True)

    def from_deepmd(self, target: str, model: Section, tensors: Tensors | None) -> ImportedModel:
        reader = self.reader_class()
        descriptor = model.section("descriptor")
        group = descriptor.choose("type", "missing", self.deepmd_types)
        options, training = reader.options(options_class(target), model, descriptor)
        recipe = {"_target_": target} | reader.presets.get(group, {}) | options
        weights = {} if tensors is None else reader.weights(tensors, self.neighbours(parse_options(recipe)))
        plain_group = next(iter(self.deepmd_types.values()))
        return ImportedModel(group, options, recipe, plain_group, training, weights)

    def to_deepmd(self, model: Any) -> tuple[dict[str, Any], str]:
        options, warning = model.options, ""
        if options.fitting.type == "denoise":
            raise InputError(
                "DeePMD-kit cannot express the denoise head. Fine-tune the model on labels first."
            )
        if options.short_range.blends:
            raise InputError(
                "The blend with a pair energy in model.short_range cannot be written for DeePMD-kit. Use "
                "format=lammps."
            )
        if options.short_range.has_wall:
            warning += (
                "Warning: the file lacks the repulsive wall, which DeePMD-kit cannot express. It predicts "
                "the same unless two atoms are closer than in the training data. format=lammps keeps it.\n"
            )
        if options.keep_all_neighbours is not False:
            warning += (
                f"Warning: DeePMD-kit drops neighbours beyond sel={options.sel}, which this model keeps. "
                "For frames denser than its training data, use format=lammps.\n"
            )
        return self.writer_class(model).document(), warning


def auto_sel(given: object, most_neighbours: Any, at_least: Any = 1) -> Any:
    """Returns the slots for `auto:FACTOR`, rounded up to a multiple of 4, or None if `given` is a count."""
    if not (isinstance(given, str) and (auto := AUTO_SEL.fullmatch(given))):
        return None
    counts = (most_neighbours * float(auto[1] or 1.1)).astype(int)
    return (np.maximum(counts, at_least).clip(min=1) + 3) // 4 * 4


def _choose_sel(rules: SlotRules, facts: SizingFacts) -> int | list[int]:
    """Returns a `sel` that drops no neighbour.

    `auto` exceeds DeePMD-kit's only if held-out frames need it.
    """

    def most_neighbours(survey: Arrays) -> np.ndarray:
        counts = survey["most_neighbours"].astype(int)
        return counts.reshape(-1, len(rules.type_map)).max(0) if rules.blocks_by_type else counts

    def spelled(counts: np.ndarray) -> Any:
        return counts.tolist() if rules.blocks_by_type else int(counts[0])

    given, keeps_all = rules.options.sel, rules.options.keep_all_neighbours
    needed = most_neighbours(facts.all_splits)
    sel = auto_sel(given, most_neighbours(facts.pooled), 1 if keeps_all else needed)
    if sel is None:
        sel = rules.slots[: len(rules.type_map)]
    if (sel < needed).any():
        excess = f"an atom has up to {spelled(needed)} neighbours within {rules.rcut} Å"
        if keeps_all:
            log.warning("sel is %s, and %s. All are used (model.keep_all_neighbours).", spelled(sel), excess)
        elif not facts.is_trained:
            enough = str(spelled(np.maximum(sel, needed))).replace(" ", "")
            cure = f"Use model.sel={enough} or more, or model.keep_all_neighbours=true."
            raise OptionError("model.sel", given, f"{excess}, and dropping any makes the energy jump. {cure}")
    return spelled(sel)
