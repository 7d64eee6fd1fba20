"""The family of the moments network."""

from typing import Any, ClassVar

from runner.contracts import InputError, Recipe
from runner.domains.atomistic.config.models import ModelOptions, parse_section
from runner.domains.atomistic.families.moments.form import NetworkMoments
from runner.domains.atomistic.families.moments.options import MomentsOptions
from runner.domains.atomistic.families.moments.slots import MomentRules
from runner.domains.atomistic.graph import Tensors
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
from runner.domains.atomistic.model.family import input_statistics, padding_for
from runner.domains.atomistic.model.inheritance import Inheritance

LEAST_INPUT_DEVIATION = 0.01
SHORTEST = "descriptor.radial.shortest"


class MomentsInheritance(Inheritance):
    """Also moves the radial biases of each type and pair of types, and joins the shortest distances."""

    type_axes: ClassVar = Inheritance.type_axes | {
        r"descriptor\.radial\.(centre|neighbour)_bias": 1,
        r"descriptor\.radial\.(pair_bias|shortest)": 2,
    }

    def adapt_weights(self, weights: Tensors, model: Any) -> Tensors:
        result = super().adapt_weights(weights, model)
        if (own := model.get_buffer(SHORTEST)).shape == result[SHORTEST].shape:
            result[SHORTEST] = own.minimum(result[SHORTEST].to(own))
        return result


class MomentsFamily(Family):
    """The family of `model=moments`."""

    has_all_heads = True
    moment_form = NetworkMoments

    def neighbours(self, options: Any) -> MomentRules:
        return MomentRules(options)

    def size(self, options: Any, facts: SizingFacts) -> SizedModel:
        padding = padding_for(self.neighbours(options), facts, facts.train["pairs"][0], has_net_by_type=False)
        buffers = input_statistics(facts, LEAST_INPUT_DEVIATION) | {SHORTEST: facts.pooled["shortest"]}
        return super().size(options, facts)._replace(buffers=buffers, padding=padding)

    def inherit(
        self, model: Recipe, type_map: list[str], pretrained: Pretrained
    ) -> tuple[Any, WeightAdapter]:
        """Matches the types by name, in any order, and refuses options that would change the predictions."""
        if (target := pretrained.recipe["_target_"]) == model["_target_"]:
            given = parse_options(model)
        elif pretrained.takes_architecture:
            # Another family's `short_range` may have other keys. The set-up decides `zbl`.
            if family_of_target(model["_target_"]) and parse_options(model).short_range.blends:
                raise InputError(
                    "model.short_range: init_from holds a moments network, which has a wall and takes no "
                    "blend with a pair energy. Leave out those keys."
                )
            common = model.keys() & ModelOptions.declared().keys() - {"short_range"}
            given = parse_section(MomentsOptions, {key: model[key] for key in common}, "model")
        else:
            raise InputError(
                f"init_from holds a {target}, and `model` is another kind of model. "
                "Give that model, or init.architecture=true."
            )
        inheritance = MomentsInheritance(self.neighbours, given, type_map, pretrained)
        return inheritance.options, inheritance.adapt_weights

    def reach(self, model: Any) -> Reach:
        return Reach(1, gathers_at_centre=True)

    def to_deepmd(self, model: Any) -> tuple[dict[str, Any], str]:
        raise InputError(
            "DeePMD-kit cannot express model=moments. Use format=lammps, or train with model=se_a."
        )
