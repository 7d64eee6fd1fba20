"""The contract between the shared code and a family of potentials.

A family is a folder with three modules. `options.py` has a subclass of `ModelOptions`, whose `family_class`
names the family. `model.py` has a subclass of `AtomicModel`, which is the `_target_`. `family.py` has a
subclass of `Family`, which overrides the members whose defaults do not fit.

A run calls `configure`, or `inherit` if it has `init_from`. It then surveys the data under the rules from
`neighbours`, calls `size`, and builds the model from `recipe`.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from runner.config.binding import with_unbound_options
from runner.config.recipes import arguments_of, built_in_targets, locate, options_class
from runner.contracts import Arrays, Forward, InputError, OptionError, Recipe, deviation
from runner.domains.atomistic.config.deepmd_input import Section
from runner.domains.atomistic.config.models import parse_section
from runner.domains.atomistic.graph import CompactGraph, GraphRules, Padding, Tensors
from runner.domains.atomistic.model.moment_form import MomentForm

log = logging.getLogger(__name__)


class Pretrained(NamedTuple):
    """The model that `init_from` names, as `Family.inherit` gets it."""

    recipe: Recipe
    """Its recipe. The file may come from anywhere, so a `_target_` in it must not be imported unchecked."""
    takes_architecture: bool
    """Whether its options replace the config's, as `init.architecture` asks. It is then of this family."""
    heads: Sequence[str]
    """The heads that the new run's loss can train."""


WeightAdapter = Callable[[Tensors, Any], Tensors]
"""Maps the pretrained weights and the newly initialised model to the weights that are loaded into it."""


class SizingFacts(NamedTuple):
    """What `Family.size` may depend on. The three surveys have the keys of `GraphRules.measure`."""

    train: Arrays
    """The survey of this task's training frames."""
    pooled: Arrays
    """The same survey, but merged over all tasks if they share the module `descriptor`.

    It also has the moments of `fparam` and `aparam`. Any size or statistic of a module that can be shared
    must come from here.
    """
    all_splits: Arrays
    """Like `pooled`, but with the validation and test frames too."""
    num_frames: int
    """The number of this task's training frames."""
    shares_descriptor: bool
    moves_atoms: bool
    """Whether the loss displaces atoms, so that training sees distances that no survey has."""
    trains_hessians: bool
    is_trained: bool
    """Whether the model has been trained already, so that no frame may be refused for its sizes."""
    starts_from_state_dict: bool
    """Whether `init_from` names bare weights, which come without their options."""


class SizedModel(NamedTuple):
    """What `Family.size` returns."""

    options: Any
    """The complete options, from which the model can be built without any data."""
    buffers: Arrays
    """The first values of the model's buffers, by name. The shared code fills in the output bias."""
    padding: Padding | None = None
    """Brings batches to a few shapes for CUDA graphs, if the rules' `index_pairs` adds its pairs."""
    check: Callable[[Forward, CompactGraph], Tensors] | None = None
    """Is called at regular steps with the model and a few training frames, and returns scalars to log."""


class Reach(NamedTuple):
    """How far an atom's energy looks, which tells LAMMPS which atoms to list."""

    hops: int | None = None
    """The number of cut-offs. None lets the export measure it."""
    gathers_at_centre: bool = False
    """Whether a node reads only the pairs whose centre it is. One hop can then be evaluated in chunks."""


class ImportedModel(NamedTuple):
    """What `Family.from_deepmd` returns."""

    group: str
    """The choice of the config group `model`."""
    options: dict[str, Any]
    """The options to give on top of that choice."""
    recipe: Recipe
    """The same model without its config group."""
    plain_group: str
    """The choice of `model` that has this `_target_` with only its defaults."""
    training: dict[str, Any]
    """The keys of `training` that DeePMD-kit keeps with the model."""
    weights: Tensors
    shared_paths: Mapping[tuple[str, str], list[str]] | None = None
    """The modules that tasks share, by DeePMD-kit's part and level, if they are not the usual ones."""


class Family:
    """Supplies all that the shared code needs to know of one kind of model. It keeps no state.

    The defaults fit a potential that predicts energies from all pairs within its cut-off, and that takes no
    size from the data except its type map.
    """

    has_all_heads = False
    """Whether the model honours `fitting`, `spin` and `atom_exclude_types`. If not, they are refused."""
    brings_weights = False
    """Whether a newly built model may have trained weights. Its first bias is then fitted to its errors."""
    sizes_from_data: tuple[str, ...] = ("type_map",)
    """The options that the data decides. A saved model keeps its values when it is resumed or evaluated."""
    deepmd_types: ClassVar[Mapping[str, str]] = {}
    """The types of DeePMD-kit's descriptors that `from_deepmd` reads, each with its choice of `model`.

    The first choice is the one that has only the model's defaults.
    """
    moment_form: Callable[[Any], MomentForm] | None = None
    """Is called with a potential without spin, and writes its energy in the form that makes dynamics fast."""

    def configure(self, model: Recipe, type_map: list[str]) -> Any:
        """Returns the options for the config `model` and a type map, before the data is surveyed."""
        return parse_options(model | {"type_map": type_map})

    def neighbours(self, options: Any) -> GraphRules:
        """Returns the rules by which the host selects, orders and surveys the pairs for such a model."""
        return GraphRules(options)

    def size(self, options: Any, facts: SizingFacts) -> SizedModel:
        """Fills in the options and the buffers that depend on the surveyed data."""
        log.info("Types %s, cut-off %g Å", options.type_map, options.rcut)
        return SizedModel(options, {})

    def recipe(self, target: str, options: Any) -> Recipe:
        """Returns the recipe that builds the model, whose class is `target`, from complete options."""
        return {"_target_": target, **options.as_dict()}

    def inherit(
        self, model: Recipe, type_map: list[str], pretrained: Pretrained
    ) -> tuple[Any, WeightAdapter]:
        """Takes the place of `configure` under `init_from`, and also returns how to adapt the saved weights.

        With `init.architecture`, the pretrained model's family is asked, and `model` may be of any other.
        By default the `sizes_from_data` stay as saved, and new types can be appended to the output bias. Any
        other table by type then needs `init.fresh`.
        """
        saved = pretrained.recipe
        if pretrained.takes_architecture:
            model = with_unbound_options(saved, model) | {"vacuum_energies": model.get("vacuum_energies")}
        if saved["_target_"] != model["_target_"]:
            raise InputError(
                f"init_from holds a {saved['_target_']}, and `model` is another kind of model. Give that "
                "model, or init.architecture=true."
            )
        refuse_reordered_types(type_map, saved)
        sizes = {key: saved[key] for key in self.sizes_from_data if model.get(key) is None}
        return self.configure(model | sizes, type_map), extend_output_bias

    def published_types(self, model: Recipe) -> list[str]:
        """Returns the types that a newly built `model` was trained on. They are added to the type map."""
        return []

    def own_bias(self, model: Any) -> torch.Tensor | None:
        """Returns the (types, 1) bias in eV with which a built model gives its network's own energies.

        It is used for trained weights that come without an output bias. None leaves the fit to the labels.
        """
        return None

    def from_published(self, target: str, content: Any) -> tuple[Recipe, Tensors] | None:
        """Converts what `torch.load` gave for `init_from`, if it is a file of this model's own package.

        The result is the recipe and the weights that `inherit` gets. `target` is this family's `_target_`.
        """
        return None

    def reach(self, model: Any) -> Reach:
        """Returns how far the energy of an atom looks in a built model."""
        return Reach()

    def from_deepmd(self, target: str, model: Section, tensors: Tensors | None) -> ImportedModel:
        """Converts the section `model` of a DeePMD-kit input, and the tensors of its checkpoint if given.

        It is called only for the `deepmd_types`. `target` is the `_target_` of this family's model.
        """
        raise NotImplementedError

    def to_deepmd(self, model: Any) -> tuple[dict[str, Any], str]:
        """Returns the content of a `.dp` file, with tensors as its arrays, and a warning or else ""."""
        raise InputError(f"DeePMD-kit cannot express {type(model).__name__}. Use format=lammps.")


def family_named_by(options: object) -> Any:
    """Returns the `Family` that an options class or its instance names, or None if it names none."""
    name = getattr(options, "family_class", None)
    return name and locate(name)()


def family_of_target(target: str) -> Any:
    """Returns the `Family` that the options of a `_target_` name, or None. It imports a user's target."""
    return family_named_by(options_class(target))


def read_published(content: Any) -> tuple[Recipe, Tensors] | None:
    """Returns the recipe and the weights in another package's file, if a built-in family can read it."""
    for target, declared in built_in_targets():
        if (family := family_named_by(declared)) and (found := family.from_published(target, content)):
            return found
    return None


def input_statistics(facts: SizingFacts, least_deviation: float) -> Arrays:
    """Returns the buffers with which a `Head` standardises `fparam` and `aparam`, as far as it takes them."""
    buffers = {}
    for name in facts.train.keys() & {"fparam", "aparam"}:
        moments = facts.pooled[name]
        buffers[f"fitting.inputs.{name}.mean"] = moments[1]
        buffers[f"fitting.inputs.{name}.std"] = deviation(moments).clip(min=least_deviation)
    return buffers


def padding_for(rules: GraphRules, facts: SizingFacts, num_pairs: float, has_net_by_type: bool) -> Padding:
    """Returns the padding for training frames with `num_pairs` in all, and the surveyed `most_neighbours`."""
    kinds, has_output = np.arange(rules.num_node_types), rules.has_output
    if not has_net_by_type:
        # The first type with an output, and the first without, stand for all.
        kinds = np.where(has_output, has_output.argmax(), has_output.argmin())
    nodes = np.bincount(kinds, facts.train["nodes"], len(kinds)) / facts.num_frames
    widths = facts.train["most_neighbours"].astype(np.int64)
    return Padding(kinds, nodes, num_pairs / facts.num_frames, widths)


def parse_options(recipe: Recipe) -> Any:
    """Returns the checked options of a model's recipe, whose `_target_` must declare them."""
    return parse_section(options_class(recipe["_target_"]), arguments_of(recipe), "model")


def refuse_reordered_types(type_map: list[str], pretrained: Recipe) -> None:
    """Raises an `OptionError` unless the type map begins with that of the pretrained model."""
    saved = pretrained["type_map"]
    if type_map[: len(saved)] != saved:
        raise OptionError(
            "model.type_map",
            type_map,
            f"must begin with {saved}, which is the type map of the pretrained model.",
        )


def extend_output_bias(weights: Tensors, model: Any) -> Tensors:
    """Returns the pretrained weights, with the model's own rows of the output bias for appended types."""
    fresh = model.state_dict()
    names = ("fitting.bias", "fitting.spread", "fitting.observed")
    return weights | {name: torch.cat([weights[name], fresh[name][len(weights[name]) :]]) for name in names}
