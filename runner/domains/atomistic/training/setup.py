"""Works out a task's complete model and its first statistics, from the model's config and the data."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.config.binding import unwrap_network, with_unbound_options
from runner.contracts import Arrays, Forward, InputError, Recipe, Statistic, Statistics
from runner.domains.atomistic.config.models import ENERGY_HEAD, FittingOptions, ModelOptions, revise
from runner.domains.atomistic.data import HESSIAN, WEIGHTS, Field, FrameSource
from runner.domains.atomistic.data.charges import refuse_mixed_states
from runner.domains.atomistic.families.own.family import CustomFamily
from runner.domains.atomistic.graph import GraphRules, NeighbourFinder, build_graph
from runner.domains.atomistic.model import Family, Pretrained, SizedModel, SizingFacts, family_of_target
from runner.domains.atomistic.training.batch import fields_of
from runner.domains.atomistic.training.least_squares import output_statistics
from runner.domains.atomistic.training.limits import choose_limits, limit_buffers
from runner.domains.atomistic.training.losses.energy import ENERGY
from runner.domains.atomistic.training.losses.terms import Loss, Term
from runner.domains.atomistic.training.sizing import (
    DataContents,
    check_array_names,
    check_type_names,
    complete_head,
)
from runner.domains.atomistic.training.survey import MERGES, Surveyor, merge_surveys
from runner.domains.atomistic.training.vacuum import choose_vacuum_energies

log = logging.getLogger(__name__)

CHECK_EVERY_STEPS = 100
"""The period of a family's `SizedModel.check`."""
CHECK_ATOMS = 200
"""About this many atoms of each training source go into that check."""


class SplitTerms:
    """The loss terms that training or validation evaluates, and the reader of their labels."""

    def __init__(
        self, terms: Sequence[Term], rules: GraphRules, loss: Loss, also: Sequence[Field] = ()
    ) -> None:
        self.terms, self.loss = terms, loss
        labels = [field for field in (*fields_of(terms), *also) if field in WEIGHTS or not loss.moves_atoms]
        self.reader = rules.reader([*rules.inputs(), *labels])

    def labelled(self, survey: Arrays) -> list[Term]:
        """Returns the terms for which some surveyed frame has labels, or for which the loss makes them."""
        counts = zip(self.terms, survey["labelled_frames"], strict=True)
        return [term for term, count in counts if count or self.loss.moves_atoms]

    def warn_of_unlabelled(self, sources: Sequence[FrameSource], split: str) -> None:
        """Names the frames that have a label for none of the terms."""
        if not self.terms or self.loss.moves_atoms:
            return
        labels = dict.fromkeys(term.label.name for term in self.terms)
        for source in sources:
            bare = source.of_kind(lambda kind: not labels.keys() & set(kind.arrays))
            if bare.any():
                count = f"{bare.sum()} of {len(source)} {split} frames have no {' or '.join(labels)}"
                log.warning("%s, and count for nothing: %s.", count, source.name(bare))


@dataclass(kw_only=True)
class TaskSpec:
    """The inputs of a task's set-up. The engine's calls before `prepare` fill in the fields with defaults."""

    loss: Loss
    train: Sequence[FrameSource]
    scored: Sequence[FrameSource]
    """The validation and test data."""
    cache_mb: float
    pretrained: Pretrained | None = None
    saved: Recipe | None = None
    """The recipe of the run's own model, if that is resumed or evaluated."""
    starts_from_state_dict: bool = False
    starts_from_deepmd: bool = False

    @property
    def is_trained(self) -> bool:
        """Whether the model's sizes are settled, whatever the frames."""
        return self.saved is not None

    @property
    def reads_data_as_before(self) -> bool:
        """Whether doubtful data is read as the run's earlier start read it, or as DeePMD-kit would."""
        return self.is_trained or self.starts_from_deepmd


def family_for(model: Recipe) -> Family:
    """Returns the family that a model's options name. A module that names none is a custom network."""
    return family_of_target(model["_target_"]) or CustomFamily()


class Setup:
    """Holds everything about a task that depends on both its model and its data.

    The constructor surveys the data. Several tasks may then pool their surveys, before `finish` lets the
    model's family choose its sizes.
    """

    recipe: Recipe
    sized: SizedModel

    def __init__(self, spec: TaskSpec, model: Recipe, type_map: list[str], statistics: Statistics) -> None:
        self.spec, loss = spec, spec.loss
        contents = DataContents(spec.train)
        self._configure(model, type_map, contents, statistics)
        rules = self.rules
        sets = DataContents([*spec.train, *spec.scored]).sets
        check_array_names(sets, self.options.fitting.property_name)
        if not (spec.is_trained or any(field.name == "charge_spin" for field in rules.inputs())):
            refuse_mixed_states([*spec.train, *spec.scored], statistics)
        self.finder = NeighbourFinder(rules, spec.cache_mb)
        terms = loss.terms(rules, contents.width)
        # No other label of a potential gives its bias and baseline, so energies are read even without weight.
        for_bias = [ENERGY] if self.options.fitting.type == "ener" else []
        weights = [field for field in WEIGHTS if field.name in contents.array_names]
        self.train = SplitTerms([t for t in terms if any(t.weights)], rules, loss, [*for_bias, *weights])
        self.val = SplitTerms([term for term in terms if term.is_scored], rules, loss)

        with_range = self.options.short_range.has_wall or self.options.training_range
        surveys = statistics(
            self._requests("atoms", self.train, spec.train, with_range)
            + self._requests("validation_atoms", self.val, spec.scored)
        )
        self.survey = self.pooled = merge_surveys(surveys[: len(spec.train)], MERGES | rules.merges)
        self.all_splits = merge_surveys(surveys, rules.merges)
        self._types_of_all_splits = self.all_splits["nodes"][: len(type_map)] > 0
        check_type_names(sets, type_map, bool(model.get("type_map") or spec.pretrained))
        self.train.terms = _trainable(self.train.terms, self.train.labelled(self.survey), contents)
        self.val.terms = self.val.labelled(merge_surveys(surveys[len(spec.train) :])) if spec.scored else []
        if spec.scored and not self.val.terms:
            log.warning("%s: the validation data has no label to evaluate.", spec.scored[0].sets[0].path)
        if weights:
            log.info("The loss is weighted by %s", ", ".join(contents.stored_names(weights)))
        self.train.warn_of_unlabelled(spec.train, "training")
        self.val.warn_of_unlabelled(spec.scored, "held-out")

    def _configure(
        self, model: Recipe, type_map: list[str], contents: DataContents, statistics: Statistics
    ) -> None:
        """Chooses the family, and sets the options and rules as far as they are known before the survey."""
        loss, pretrained = self.spec.loss, self.spec.pretrained
        architecture = given = model
        # The engine takes the architecture only from built-in classes, so no foreign code is imported here.
        if pretrained and pretrained.takes_architecture:
            if family_of_target(pretrained.recipe["_target_"]):
                architecture = pretrained.recipe
            else:
                # The pretrained model is a wrapper. Its network's options replace those of the same network.
                network = unwrap_network(pretrained.recipe)[0]
                if network["_target_"] == model["_target_"]:
                    model = with_unbound_options(network, model) | {"type_map": model.get("type_map")}
                pretrained = pretrained._replace(takes_architecture=False)
        self.target = architecture["_target_"]
        self.family = family = family_for(architecture)
        if not family.has_all_heads and ("ener" not in loss.heads or loss.needs_spin):
            problem = (
                f"{type(loss).__name__} needs a model with other heads than the energy, such as model=moments"
            )
            raise InputError(f"{problem}. Yours can take loss=ener.")
        if pretrained:
            options, self.adapt_weights = family.inherit(model, type_map, pretrained)
        else:
            options = family.configure(model, type_map)
        if family.has_all_heads:
            options = complete_head(options, loss, contents, statistics)
            _refuse_ignored_inputs(model, options, contents, self.spec)
        elif (
            options.spin.use_spin
            or options.atom_exclude_types
            or options.fitting not in (FittingOptions(), ENERGY_HEAD)
        ):
            raise InputError(
                "model: this kind of model predicts only an energy for every atom. Unset fitting, spin and "
                "atom_exclude_types."
            )
        else:
            options = revise(options, fitting=ENERGY_HEAD)
        self.published_types = family.published_types(architecture)
        saved = pretrained.recipe if pretrained else {"type_map": self.published_types}
        rules = family.neighbours(options)
        is_taken = bool(pretrained and pretrained.takes_architecture)
        options = choose_limits(rules, given, self.spec.saved, saved, self.spec.starts_from_deepmd, is_taken)
        vacuum_energies = choose_vacuum_energies(rules, self.spec.train, saved)
        self.options = revise(options, vacuum_energies=vacuum_energies)
        self.rules = family.neighbours(self.options)

    def _requests(
        self, name: str, split: SplitTerms, sources: Sequence[FrameSource], with_range: bool = False
    ) -> list[Statistic]:
        surveyor = Surveyor(split.reader, self.finder, split.terms, with_range)
        return [surveyor.statistic(name, each) for each in sources]

    def finish(self, shares_descriptor: bool) -> None:
        """Lets the family choose the sizes that depend on the surveys, and sets `recipe`."""
        spec = self.spec
        facts = SizingFacts(
            train=self.survey,
            pooled=self.pooled,
            all_splits=self.all_splits,
            num_frames=sum(map(len, spec.train)),
            shares_descriptor=shares_descriptor,
            moves_atoms=spec.loss.moves_atoms,
            trains_hessians=HESSIAN in fields_of(self.train.terms),
            is_trained=spec.is_trained,
            starts_from_state_dict=spec.starts_from_state_dict,
        )
        self.sized = self.family.size(self.options, facts)
        self.options = self.sized.options
        self.rules = self.finder.rules = self.family.neighbours(self.options)
        self.recipe = self.family.recipe(self.target, self.options)
        for field in self.rules.inputs():
            log.info("The model takes %s (%d wide) from the data", field.name, field.width)

    @property
    def has_bias_labels(self) -> bool:
        """Whether the surveyed frames have labels to which an output bias can be fitted."""
        return "frame_fit" in self.survey or "atom_labels" in self.survey

    @cached_property
    def baseline_bias(self) -> Tensor | None:
        """The fit to the training labels. A model's bias may differ by whatever its net adds on average."""
        if not self.has_bias_labels:
            return None
        return torch.from_numpy(output_statistics(self.survey, self.rules, pins=False)[0])

    def observed(self) -> np.ndarray:
        """Returns the (types,) mask of those that occur in the training data."""
        return self.survey["nodes"][: len(self.rules.type_map)] > 0

    def initialise(self, model: nn.Module) -> None:
        """Writes the output bias, the data's range and the family's statistics into a new model."""
        bias, spread = output_statistics(self.survey, self.rules)
        known = self.observed() | np.isin(self.rules.type_map, self.published_types)
        buffers = {"fitting.bias": bias, "fitting.spread": spread, "fitting.observed": known}
        knows_all_data = not (self.spec.starts_from_state_dict or self.published_types)
        buffers |= limit_buffers(self.rules, self.survey, knows_all_data)
        for name, values in (buffers | self.sized.buffers).items():
            model.get_buffer(name).copy_(torch.from_numpy(values))

    def refuse_unseen_types(self, model: Forward, to_device: Callable[[Any], Any]) -> None:
        """Raises an `InputError` if any frames have a type that the model does not count as trained on."""
        # A fork keeps its parent's statistics, so its own training data may have such a type too.
        suspect = self._types_of_all_splits & (self.spec.is_trained | ~self.observed())
        if not (types := np.flatnonzero(suspect).tolist()):
            return
        # Only the model knows which types its pretrained weights have seen.
        frame = self.train.reader.read(self.spec.train[0].read([0])[0])
        graph = build_graph([frame], self.finder, torch.float32)._replace(present_types=tuple(types))
        try:
            model(to_device(graph), ())
        except InputError as error:
            problem = "The validation or test data has a type that data.train lacks."
            if self.spec.is_trained:
                problem = "The data has a type that the run began without. Start a new run with init_from."
            raise InputError(f"{problem} {error}") from None

    def check(self, model: Forward, to_device: Callable[[Any], Any]) -> dict[str, float]:
        """Runs the family's check of the model, if it has one, on evenly spaced training frames."""
        if not self.sized.check:
            return {}
        frames = [
            self.train.reader.read(sample)
            for source in self.spec.train
            for sample in source.evenly_spaced(int(CHECK_ATOMS // source.sizes().mean()))
        ]
        graph = to_device(build_graph(frames, self.finder, torch.float32))
        return {name: float(value) for name, value in self.sized.check(model, graph).items()}


class TrainedSetup(Setup):
    """The set-up of a trained model without its training data. The held-out frames take its place.

    Without `statistics`, the frames are only predicted, and need no labels.
    """

    def __init__(self, spec: TaskSpec, rules: GraphRules, statistics: Statistics | None) -> None:
        self.spec, self.rules, self.options = spec, rules, rules.options
        self.sized, self.survey = SizedModel(rules.options, {}), {}
        loss, head = spec.loss, rules.options.fitting.type
        if head not in loss.heads:
            raise InputError(
                f"{type(loss).__name__} does not score the {head} head. Choose the loss that the model was "
                "trained with."
            )
        self.finder = NeighbourFinder(rules, spec.cache_mb)
        contents = DataContents(spec.scored)
        terms = [term for term in loss.terms(rules, contents.width) if term.is_scored]
        self.train = self.val = SplitTerms(terms if statistics else [], rules, loss)
        if statistics:
            self.survey = merge_surveys(statistics(self._requests("validation_atoms", self.val, spec.scored)))
            self.val.terms = self.val.labelled(self.survey)
            if not self.val.terms:
                raise InputError(contents.missing("label to score", "it"))
            self.val.warn_of_unlabelled(spec.scored, "held-out")


def _refuse_ignored_inputs(
    model: Recipe, options: ModelOptions, contents: DataContents, spec: TaskSpec
) -> None:
    """Refuses data with `fparam` or `aparam` if only the pretrained model keeps that from being read."""
    for name in ("fparam", "aparam"):
        key = f"numb_{name}"
        is_left_to_data = model.get("fitting", {}).get(key) is None
        if is_left_to_data and name in contents.array_names and not getattr(options.fitting, key):
            cure = f"give model.fitting.{key} and init.fresh=[fitting], without init.architecture"
            if not spec.reads_data_as_before:
                raise InputError(
                    f"The data has {name}, but the model of init_from takes none. To ignore it, give "
                    f"model.fitting.{key}=0. To use it, {cure}."
                )
            log.warning("The data's %s is ignored, as init_from took none. To use it, %s.", name, cure)


def _trainable(wanted: Sequence[Term], labelled: list[Term], contents: DataContents) -> list[Term]:
    """Drops the terms without any label, with a warning. A potential is never left without its forces."""
    if not wanted:
        raise InputError("loss: every term has weight 0. Give one a positive prefactor.")
    for term in wanted:
        if term in labelled or (labelled and term.is_optional):
            continue
        problem = contents.missing(" with ".join(f"'{field.name}'" for field in fields_of([term])))
        if not labelled or term.name in ("f", "fr"):
            raise InputError(f"{problem} To train without the term '{term.name}', set its prefactors to 0.")
        log.warning("%s The loss term '%s' is left out.", problem, term.name)
    return labelled
