"""From a model's config and the data to a complete recipe, and the statistics that the model starts from."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.base.recipes import arguments_of
from runner.contracts import Arrays, InputError, OptionError, Recipe, Statistics, deviation
from runner.domains.atomistic import sizing
from runner.domains.atomistic.batch import fields_of
from runner.domains.atomistic.data.frames import HESSIAN, Field, FrameReader
from runner.domains.atomistic.data.source import FrameSource
from runner.domains.atomistic.inheritance import inherit
from runner.domains.atomistic.losses.energy import ENERGY
from runner.domains.atomistic.losses.terms import Loss, Term
from runner.domains.atomistic.model.potential import Potential
from runner.domains.atomistic.model.short_range import PairTable, read_pair_table
from runner.domains.atomistic.neighbours import NeighbourFinder
from runner.domains.atomistic.options.models import Dpa1Options, ModelOptions, SeAOptions
from runner.domains.atomistic.survey import (
    EXTREMES,
    Surveyor,
    environment_statistics,
    merge_surveys,
    output_statistics,
)
from runner.domains.atomistic.type_rules import TypeRules

log = logging.getLogger(__name__)

MODELS: dict[str, type[ModelOptions]] = {
    "runner.domains.atomistic.SeA": SeAOptions,
    "runner.domains.atomistic.Dpa1": Dpa1Options,
}


class SplitTerms:
    """The terms that training or validation evaluates, and the reader of their labels."""

    def __init__(
        self, terms: Sequence[Term], rules: TypeRules, loss: Loss, also: Sequence[Field] = ()
    ) -> None:
        self.terms = terms
        labels = [] if loss.moves_atoms else [*fields_of(terms), *also]
        self.reader = FrameReader(rules.type_map, [*rules.inputs(), *labels], rules.has_output)

    def labelled(self, survey: Arrays, loss: Loss) -> list[Term]:
        counts = zip(self.terms, survey["labelled_frames"], strict=True)
        return [term for term, count in counts if count or loss.moves_atoms]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a task is given."""

    options: ModelOptions
    loss: Loss
    train: Sequence[FrameSource]
    scored: Sequence[FrameSource]
    """The validation and test data."""
    cache_mb: float
    origin: ModelOptions | None = None
    """Of the model that it starts from."""
    takes_architecture: bool = False


def choose_type_map(plans: Sequence[Plan]) -> list[str]:
    """The one that is given, or else the types of the origins followed by those new in the data."""
    if given := [plan.options.type_map for plan in plans if plan.options.type_map]:
        for other in given:
            if other != given[0]:
                raise OptionError("model.type_map", other, f"another task has {given[0]}. Give all the same.")
        return given[0]
    contents = sizing.Contents([source for plan in plans for source in plan.train])
    inherited = [name for plan in plans if plan.origin for name in plan.origin.type_map or ()]
    if not inherited:
        return contents.type_map()
    if bare := [frames for frames in contents.sets if frames.names is None]:
        log.warning("%s has no type_map.raw. Its types are taken to be %s.", bare[0].path, inherited)
    return list(
        dict.fromkeys([*inherited, *(name for frames in contents.sets for name in frames.names or ())])
    )


class Setup:
    """Everything about a task that depends on both its model and its data. `finish` completes it."""

    recipe: Recipe
    rules: TypeRules

    def __init__(self, plan: Plan, type_map: list[str], statistics: Statistics) -> None:
        self.plan = plan
        loss, train, val = plan.loss, plan.train, plan.scored
        contents = sizing.Contents(train)
        if plan.origin is None:
            options = sizing.revise(plan.options, "model", type_map=type_map)
        else:
            options = inherit(plan.options, plan.origin, type_map, loss.heads, plan.takes_architecture)
        self.options: ModelOptions = sizing.complete_head(options, loss, contents, statistics)
        sets = [frames for source in (*train, *val) for frames in source.sets]
        sizing.check_array_names(sets, self.options.fitting.property_name)
        rules = TypeRules(self.options)
        self.finder = NeighbourFinder(rules, plan.cache_mb)
        terms = loss.terms(rules, contents.width)
        # No other label of a potential gives its bias and baseline, so energies are read even without weight.
        for_bias = [ENERGY] if self.options.fitting.type == "ener" else []
        self.train = SplitTerms([term for term in terms if any(term.weights)], rules, loss, for_bias)
        self.val = SplitTerms([term for term in terms if any(term.weights) or term.is_main], rules, loss)

        train_surveys, val_surveys = self._survey(train, val, statistics)
        self.survey = merge_surveys(train_surveys)
        self.pooled = self.survey
        """The survey that the input statistics come from: of all tasks that share them."""
        self.extremes = merge_surveys(train_surveys + val_surveys, EXTREMES)
        sizing.check_type_names(sets, rules.type_map, bool(plan.options.type_map or plan.origin))
        self.train.terms = _trainable(self.train.terms, self.train.labelled(self.survey, loss), contents)
        self.val.terms = self.val.labelled(merge_surveys(val_surveys), loss) if val else []
        if val and not self.val.terms:
            log.warning("%s: the validation data has no label to score.", val[0].sets[0].path)

        self.pair_table: np.ndarray | None = None

    def finish(self, shares_descriptor: bool = False) -> None:
        """Chooses the sizes that tasks may have in common, from `pooled` and `extremes`."""
        rules, num_frames = TypeRules(self.options), sum(map(len, self.plan.train))
        changes = {
            "sel": sizing.choose_sel(rules, self.pooled, self.extremes),
            "short_range": self._read_pair_table(rules, self.extremes),
            **sizing.choose_table(rules, self.survey, num_frames, self._table_obstacle(shares_descriptor)),
        }
        self.options = options = sizing.revise(self.options, "model", **changes)
        self.rules = self.finder.rules = TypeRules(options)
        self.recipe = options.as_recipe()
        log.info("Types %s, sel %s, head %s", rules.type_map, options.sel, options.fitting.type)
        for field in rules.inputs():
            log.info("The model takes %s (%d wide) from the data", field.name, field.width)

    def _survey(
        self, train: Sequence[FrameSource], val: Sequence[FrameSource], statistics: Statistics
    ) -> tuple[list[Arrays], list[Arrays]]:
        requests = [
            Surveyor(split.reader, self.finder, split.terms).statistic(name, source)
            for name, split, sources in (("atoms", self.train, train), ("validation_atoms", self.val, val))
            for source in sources
        ]
        surveys = statistics(requests)
        return surveys[: len(train)], surveys[len(train) :]

    def _table_obstacle(self, shares_descriptor: bool) -> str | None:
        if shares_descriptor:
            return "a shared descriptor, as it is sized on one task's frames"
        if self.plan.loss.moves_atoms:
            return "noisy frames, whose distances have no lower bound"
        return "a Hessian loss" if any(term.label == HESSIAN for term in self.train.terms) else None

    def _read_pair_table(self, rules: TypeRules, everything: Arrays) -> Any:
        """Returns the short-range options with the table's grid in place of its path."""
        options = rules.options.short_range
        if options.table is None:
            return options
        self.pair_table = table = read_pair_table(options.table, rules.type_map)
        if (shortest := everything["min_distance"][0]) < table[0, 0]:
            raise InputError(
                f"{options.table}: starts at {table[0, 0]} Å, but the data reaches {shortest:.4g} Å."
            )
        grid = [float(table[0, 0]), float(table[-1, 0]), len(table)]
        return sizing.revise(options, "model.short_range", table=None, grid=grid)

    @property
    def has_bias_labels(self) -> bool:
        return bool({"frame_fit", "atom_labels"} & self.survey.keys())

    @cached_property
    def baseline_bias(self) -> Tensor | None:
        """The fit to the training labels. A model's own may differ by whatever its net adds on average."""
        if not self.has_bias_labels:
            return None
        return torch.from_numpy(output_statistics(self.survey, self.rules)[0])

    def observed(self) -> np.ndarray:
        """(types,) whether the training data has each."""
        return self.survey["nodes"][: len(self.rules.type_map)] > 0

    def initialise(self, model: Potential) -> None:
        environment, head = model.descriptor.environment, model.fitting
        buffers: list[Tensor] = [environment.mean, environment.std, head.bias, head.spread, head.observed]
        values = [
            *environment_statistics(self.pooled, self.rules),
            *output_statistics(self.survey, self.rules),
            self.observed(),
        ]
        for name, standardise in head.inputs.items():
            buffers += [standardise.get_buffer("mean"), standardise.get_buffer("std")]
            values += [
                self.pooled[name][1],
                deviation(self.pooled[name]).clip(min=self.options.data_stat_protect),
            ]
        for buffer, value in zip(buffers, values, strict=True):
            buffer.copy_(torch.from_numpy(value))
        if isinstance(model.short_range, PairTable) and self.pair_table is not None:
            model.short_range.fill(self.pair_table)


def parse_model(recipe: Recipe) -> ModelOptions:
    target = recipe.get("_target_")
    if target not in MODELS:
        raise OptionError("model._target_", target, "not a model for atoms. Use model=se_a or model=dpa1.")
    try:
        return MODELS[target].parse(arguments_of(recipe))
    except OptionError as error:
        raise error.within("model") from None


def _trainable(wanted: Sequence[Term], labelled: list[Term], contents: sizing.Contents) -> list[Term]:
    """Terms without any label are dropped with a warning, but a potential is not left without forces."""
    if not wanted:
        raise InputError("loss: every term has weight 0. Give one a positive prefactor.")
    for term in wanted:
        if term in labelled:
            continue
        problem = contents.missing(" with ".join(f"'{field.name}'" for field in fields_of([term])))
        if not labelled or term.name in ("f", "fr"):
            raise InputError(f"{problem} To train without the term '{term.name}', set its prefactors to 0.")
        log.warning("%s The loss term '%s' is left out.", problem, term.name)
    return labelled
