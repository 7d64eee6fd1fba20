"""From a model's config and the data to a complete recipe, and the statistics that the model starts from."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.config.recipes import build
from runner.contracts import Arrays, Forward, InputError, OptionError, Recipe, Statistics
from runner.domains.atomistic import sizing
from runner.domains.atomistic.batch import fields_of
from runner.domains.atomistic.data.frames import WEIGHTS, Field, FrameReader
from runner.domains.atomistic.data.source import FrameSource
from runner.domains.atomistic.losses.energy import ENERGY
from runner.domains.atomistic.losses.terms import Loss, Term
from runner.domains.atomistic.neighbours import NeighbourFinder
from runner.domains.atomistic.padding import Padding
from runner.domains.atomistic.survey import (
    EXTREMES,
    Surveyor,
    merge_surveys,
    output_statistics,
)
from runner.domains.atomistic.type_rules import TypeRules
from runner.domains.atomistic.vacuum import choose_vacuum_energies

log = logging.getLogger(__name__)

POTENTIAL = "runner.domains.atomistic.Potential"


class SplitTerms:
    """The terms that training or validation evaluates, and the reader of their labels."""

    def __init__(
        self, terms: Sequence[Term], rules: TypeRules, loss: Loss, also: Sequence[Field] = ()
    ) -> None:
        self.terms = terms
        labels = [field for field in (*fields_of(terms), *also) if field in WEIGHTS or not loss.moves_atoms]
        self.reader = FrameReader(rules.type_map, [*rules.inputs(), *labels], rules.has_output)

    def labelled(self, survey: Arrays, loss: Loss) -> list[Term]:
        counts = zip(self.terms, survey["labelled_frames"], strict=True)
        return [term for term, count in counts if count or loss.moves_atoms]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a task is given."""

    model: Recipe
    loss: Loss
    train: Sequence[FrameSource]
    scored: Sequence[FrameSource]
    """The validation and test data."""
    cache_mb: float
    origin: Recipe | None = None
    """The model that it starts from."""
    takes_architecture: bool = False
    is_trained: bool = False
    """Whether the model's sizes are settled, whatever the frames."""


def choose_type_map(plans: Sequence[Plan]) -> list[str]:
    """The one that is given, or else the types of the origins followed by those new in the data."""
    if given := [list(map(str, plan.model["type_map"])) for plan in plans if plan.model.get("type_map")]:
        for other in given:
            if other != given[0]:
                raise OptionError("model.type_map", other, f"another task has {given[0]}. Give all the same.")
        return given[0]
    contents = sizing.Contents([source for plan in plans for source in plan.train])
    inherited = [name for plan in plans if plan.origin for name in plan.origin.get("type_map") or ()]
    if not inherited:
        return contents.type_map()
    if bare := [frames for frames in contents.sets if frames.names is None]:
        log.warning("%s has no type_map.raw. Its types are taken to be %s.", bare[0].path, inherited)
    return list(
        dict.fromkeys([*inherited, *(name for frames in contents.sets for name in frames.names or ())])
    )


class Setup:
    """All about a task that depends on both its model and its data. `finish` completes it.

    This one is for any network from a graph to atomic energies, which it puts into a `Potential`.
    """

    recipe: Recipe
    surveyor_class = Surveyor
    inspect_every_steps: int | None = None
    padding: Padding | None = None
    has_measured_divisor = False

    def __init__(self, plan: Plan, type_map: list[str], statistics: Statistics) -> None:
        self.plan = plan
        loss, train, val = plan.loss, plan.train, plan.scored
        contents = sizing.Contents(train)
        self.rules = rules = self.first_rules(type_map, contents, statistics)
        self.options = rules.options
        sets = [frames for source in (*train, *val) for frames in source.sets]
        sizing.check_array_names(sets, self.options.fitting.property_name)
        self.finder = NeighbourFinder(rules, plan.cache_mb)
        terms = loss.terms(rules, contents.width)
        # No other label of a potential gives its bias and baseline, so energies are read even without weight.
        for_bias = [ENERGY] if self.options.fitting.type == "ener" else []
        weights = [field for field in WEIGHTS if field.name in contents.array_names]
        self.train = SplitTerms([t for t in terms if any(t.weights)], rules, loss, [*for_bias, *weights])
        self.val = SplitTerms([term for term in terms if any(term.weights) or term.is_main], rules, loss)

        train_surveys, val_surveys = self._survey(train, val, statistics)
        self.survey = merge_surveys(train_surveys)
        self.pooled = self.survey
        """The survey that the input statistics come from: of all tasks that share them."""
        self.extremes = merge_surveys(train_surveys + val_surveys, EXTREMES)
        sizing.check_type_names(sets, rules.type_map, bool(plan.model.get("type_map") or plan.origin))
        self.train.terms = _trainable(self.train.terms, self.train.labelled(self.survey, loss), contents)
        self.val.terms = self.val.labelled(merge_surveys(val_surveys), loss) if val else []
        if val and not self.val.terms:
            log.warning("%s: the validation data has no label to score.", val[0].sets[0].path)
        for source in train if weights else ():
            names = {
                s
                for own in source.sets
                for s, name in own.stored_names.items()
                if Field(str(name), False, 1) in weights
            }
            log.info("The loss is weighted by %s", ", ".join(sorted(names)))
        for split, sources, kind in ((self.train, train, "training"), (self.val, val, "held-out")):
            for source in sources if split.terms and not loss.moves_atoms else ():
                _warn_of_unlabelled(source, split.terms, kind)

    def first_rules(
        self, type_map: list[str], contents: sizing.Contents, statistics: Statistics
    ) -> TypeRules:
        """With all that is known before the survey."""
        plan, model = self.plan, self.plan.model
        if "ener" not in plan.loss.heads or plan.loss.needs_spin:
            raise InputError(
                f"{type(plan.loss).__name__} needs model=se_a, dpa1 or dpa3. Yours can take loss=ener."
            )
        if plan.origin and plan.origin["_target_"] != POTENTIAL:
            raise InputError(f"init_from holds a {plan.origin['_target_']}, not a potential of your own.")
        if plan.origin and type_map[: len(saved := plan.origin["type_map"])] != saved:
            raise OptionError(
                "model.type_map", type_map, f"must begin with {saved}, as the saved weights do."
            )
        if (model.get("num_types") or len(type_map)) < len(type_map):
            raise OptionError("model.num_types", model["num_types"], f"the types are {type_map}. Use null.")
        sizes = {"num_types": len(type_map), "type_map": type_map}
        network = model | {key: size for key, size in sizes.items() if model.get(key, 0) is None}
        self.recipe = {"_target_": POTENTIAL, "network": network, "type_map": type_map}
        rules = build(self.recipe).rules  # Only the built network knows its cut-off.
        if vacuum_energies := choose_vacuum_energies(rules, None, plan.train, plan.origin):
            self.recipe["vacuum_energies"] = vacuum_energies
        return TypeRules(sizing.revise(rules.options, "model", vacuum_energies=vacuum_energies))

    def finish(self, shares_descriptor: bool = False) -> None:
        if (network := self.recipe["network"]).get("avg_num_neighbors", 0) is None:
            measured = round(max(float(self.survey["pairs"][0] / self.survey["nodes"].sum()), 1), 6)
            saved = self.plan.origin["network"].get("avg_num_neighbors") if self.plan.origin else None
            network["avg_num_neighbors"] = saved or measured
            self.has_measured_divisor = not saved
            log.info("model.avg_num_neighbors is %g", saved or measured)
        log.info("Types %s, cut-off %g Å", self.rules.type_map, self.rules.rcut)

    def _survey(
        self, train: Sequence[FrameSource], val: Sequence[FrameSource], statistics: Statistics
    ) -> tuple[list[Arrays], list[Arrays]]:
        requests = [
            self.surveyor_class(split.reader, self.finder, split.terms).statistic(name, source)
            for name, split, sources in (("atoms", self.train, train), ("validation_atoms", self.val, val))
            for source in sources
        ]
        surveys = statistics(requests)
        return surveys[: len(train)], surveys[len(train) :]

    @property
    def has_bias_labels(self) -> bool:
        return bool({"frame_fit", "atom_labels"} & self.survey.keys())

    @cached_property
    def baseline_bias(self) -> Tensor | None:
        """The fit to the training labels. A model's own may differ by whatever its net adds on average."""
        if not self.has_bias_labels:
            return None
        return torch.from_numpy(output_statistics(self.survey, self.rules, pins=False)[0])

    def observed(self) -> np.ndarray:
        """(types,) whether the training data has each."""
        return self.survey["nodes"][: len(self.rules.type_map)] > 0

    def initialise(self, model: Any) -> None:
        values = (*output_statistics(self.survey, self.rules), self.observed())
        for name, value in zip(("bias", "spread", "observed"), values, strict=True):
            model.fitting.get_buffer(name).copy_(torch.from_numpy(value))

    def reindex(self, weights: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
        """The origin's weights for the model's types, of which new ones keep their values in `model`."""
        own = model.fitting.state_dict(prefix="fitting.")
        return weights | {name: torch.cat([weights[name], own[name][len(weights[name]) :]]) for name in own}

    def inspect(self, model: Forward, to_device: Callable[[Any], Any]) -> dict[str, float]:
        return {}


class TrainedSetup(Setup):
    """For a trained model without its training data. The scored frames stand in for that."""

    def __init__(self, plan: Plan, rules: TypeRules, statistics: Statistics | None) -> None:
        self.plan, self.rules, self.options, self.survey = plan, rules, rules.options, {}
        if self.options.fitting.type not in plan.loss.heads:
            raise InputError(
                f"{type(plan.loss).__name__} does not score the {self.options.fitting.type} head."
            )
        self.finder, contents = NeighbourFinder(rules, plan.cache_mb), sizing.Contents(plan.scored)
        terms = [t for t in plan.loss.terms(rules, contents.width) if any(t.weights) or t.is_main]
        self.train = self.val = SplitTerms(terms if statistics else [], rules, plan.loss)
        if statistics:
            self.survey = merge_surveys(self._survey([], plan.scored, statistics)[1])
            self.val.terms = self.val.labelled(self.survey, plan.loss)
            if not self.val.terms:
                raise InputError(contents.missing("label to score").replace("the training data", "it"))
            for source in () if plan.loss.moves_atoms else plan.scored:
                _warn_of_unlabelled(source, self.val.terms, "held-out")


def _warn_of_unlabelled(source: FrameSource, terms: Sequence[Term], kind: str) -> None:
    labels = dict.fromkeys(term.label.name for term in terms)
    if (bare := source.of_kind(lambda own: not labels.keys() & set(own.arrays))).any():
        count = f"{bare.sum()} of {len(source)} {kind} frames have no {' or '.join(labels)}"
        log.warning("%s, and count for nothing: %s.", count, source.name(bare))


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
