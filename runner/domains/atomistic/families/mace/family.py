"""The family of MACE, which is set up like any custom network, and reads MACE's own model files."""

from typing import Any

import numpy as np
import torch

from runner.config.binding import with_unbound_options
from runner.contracts import InputError, OptionError, Recipe
from runner.domains.atomistic.families.mace.model_file import convert_module
from runner.domains.atomistic.families.own.family import CustomFamily
from runner.domains.atomistic.graph import Tensors
from runner.domains.atomistic.model import Pretrained, Reach, SizedModel, SizingFacts, WeightAdapter

MACE = "runner.domains.atomistic.Mace"
PREFIX = "network.model."
"""The path of the `ScaleShiftMACE` within a `Potential`."""


class MaceFamily(CustomFamily):
    """The family of `model=mace`."""

    brings_weights = False

    def from_published(self, target: str, content: Any) -> tuple[Recipe, Tensors] | None:
        """Returns the recipe of the bare network, by which `inherit` knows a file of MACE's own."""
        if not type(content).__module__.startswith("mace."):
            return None
        options, weights = convert_module(content)
        return {"_target_": target, **options.as_dict()}, {PREFIX + n: t for n, t in weights.items()}

    def inherit(
        self, model: Recipe, type_map: list[str], pretrained: Pretrained
    ) -> tuple[Any, WeightAdapter]:
        """Takes every option but `head` from a file of MACE's own. A run's model keeps its head."""
        saved, head = pretrained.recipe, model.get("head")
        if saved["_target_"] == MACE:
            if unknown := [name for name in type_map if name not in saved["elements"]]:
                problem = f"has no weights for {', '.join(unknown)}, only for {', '.join(saved['elements'])}"
                raise InputError(
                    f"The MACE in init_from {problem}. Leave out the frames with other elements."
                )
            if model["_target_"] == MACE:
                saved = with_unbound_options(saved, model)
            return self.configure(saved | {"type_map": type_map, "head": head}, type_map), _with_e0s_as_bias
        if trained := saved.get("network", {}).get("head"):
            if head not in (None, trained):
                problem = (
                    f"the model in init_from was trained with the head {trained}. To use another head, "
                    "start from MACE's own model file."
                )
                raise OptionError("model.head", head, problem)
            model = model | {"head": trained}
        return super().inherit(model, type_map, pretrained)

    def size(self, options: Any, facts: SizingFacts) -> SizedModel:
        sized = super().size(options, facts)
        if facts.starts_from_state_dict:  # MACE keeps weights only for the elements that it was trained on.
            sized.buffers["fitting.observed"] = np.ones(len(options.type_map), dtype=np.int64)
        return sized

    def own_bias(self, model: Any) -> torch.Tensor:
        return model.network.e0s()[:, None]

    def reach(self, model: Any) -> Reach:
        return Reach(model.network.options.num_interactions)


def _with_e0s_as_bias(weights: Tensors, model: Any) -> Tensors:
    """Adds the output bias to the weights of a file of MACE's own. It knows all types of the map."""
    columns = [model.network.options.elements.index(name) for name in model.type_map]
    e0s = weights[f"{PREFIX}atomic_energies_fn.atomic_energies"][model.network.head, columns]
    return weights | {
        "fitting.bias": e0s[:, None],
        "fitting.spread": model.fitting.spread,
        "fitting.observed": torch.ones_like(model.fitting.observed),
    }
