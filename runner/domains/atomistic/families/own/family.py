"""The family of every network whose options name no other. It puts the network into a `Potential`."""

import logging
from typing import Any

import torch

from runner.config.recipes import build
from runner.contracts import InputError, OptionError, Recipe
from runner.domains.atomistic.config.models import LimitOptions, revise
from runner.domains.atomistic.model import Family, Pretrained, Reach, SizedModel, SizingFacts, WeightAdapter
from runner.domains.atomistic.model.family import extend_output_bias, refuse_reordered_types

log = logging.getLogger(__name__)

POTENTIAL = "runner.domains.atomistic.Potential"


class CustomFamily(Family):
    """Fills in the network's arguments `num_types`, `type_map` and `avg_num_neighbors`, if null.

    If the network has the arguments `short_range` or `training_range`, the wrapper follows them.
    """

    brings_weights = True

    def configure(self, model: Recipe, type_map: list[str]) -> Any:
        if (model.get("num_types") or len(type_map)) < len(type_map):
            raise OptionError(
                "model.num_types",
                model["num_types"],
                f"the data has more types than that: {type_map}. Use null, which counts them.",
            )
        sizes = {"num_types": len(type_map), "type_map": type_map}
        network = model | {key: size for key, size in sizes.items() if _is_null(model, key)}
        # Only the built network knows its cut-off.
        limits = {key: model[key] for key in LimitOptions.declared() if key in model}
        potential = build({"_target_": POTENTIAL, "network": network, "type_map": type_map, **limits})
        return revise(potential.options, network=network)

    def size(self, options: Any, facts: SizingFacts) -> SizedModel:
        if _is_null(options.network, "avg_num_neighbors"):
            if facts.starts_from_state_dict:
                problem = (
                    "the state dict in init_from does not hold this number. Give the value that the model "
                    "was trained with."
                )
                raise OptionError("model.avg_num_neighbors", None, problem)
            mean = round(max(float(facts.train["pairs"][0] / facts.train["nodes"].sum()), 1), 6)
            log.info("model.avg_num_neighbors is %g", mean)
            options = revise(options, network=options.network | {"avg_num_neighbors": mean})
        return super().size(options, facts)

    def recipe(self, target: str, options: Any) -> Recipe:
        recipe = {"_target_": POTENTIAL, "network": options.network, "type_map": options.type_map}
        if options.vacuum_energies:
            recipe["vacuum_energies"] = options.vacuum_energies
        if options.short_range.has_wall:
            recipe["short_range"] = {"zbl": True}
        if options.training_range:
            recipe["training_range"] = True
        return recipe

    def inherit(
        self, model: Recipe, type_map: list[str], pretrained: Pretrained
    ) -> tuple[Any, WeightAdapter]:
        """Keeps the saved order of types and `avg_num_neighbors`. `model` describes the network."""
        saved = pretrained.recipe
        if saved["_target_"] != POTENTIAL:
            raise InputError(
                f"init_from holds a {saved['_target_']}, but `model` is a custom potential. Give that "
                "model, or init.architecture=true."
            )
        refuse_reordered_types(type_map, saved)
        if _is_null(model, "avg_num_neighbors"):
            model = model | {"avg_num_neighbors": saved["network"].get("avg_num_neighbors") or None}
        return self.configure(model, type_map), extend_output_bias

    def own_bias(self, model: Any) -> torch.Tensor:
        return torch.zeros_like(model.fitting.bias)

    def reach(self, model: Any) -> Reach:
        """Takes the network's attribute `num_hops`, if it has one. It may gather at either end of a pair."""
        return Reach(getattr(model.network, "num_hops", None))

    def to_deepmd(self, model: Any) -> tuple[dict[str, Any], str]:
        return super().to_deepmd(model.network)  # The refusal then names the network.


def _is_null(network: Recipe, key: str) -> bool:
    """Returns whether the network has this argument and leaves it to the data."""
    return key in network and network[key] is None
