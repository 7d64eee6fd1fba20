"""Finds the parameters whose kind of layer, and not their name or shape, decides how Muon updates them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Literal

from torch import Tensor, nn

Role = Literal["embedding", "experts", "bias"]
"""An embedding or an output head, a stack of one matrix for each expert, or a stack of their biases."""


def _embeddings_and_heads(modules: list[nn.Module]) -> Iterator[object]:
    """Yields the modules that turn tokens into vectors, or vectors into the logits of tokens."""
    tables = [module for module in modules if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    yield from tables
    for module in modules:
        # In a class such as transformers' ViTEmbeddings, the table of positions is a bare parameter.
        if type(module).__name__.endswith("Embeddings"):
            yield module
        for getter in ("get_input_embeddings", "get_output_embeddings"):
            with suppress(AttributeError, NotImplementedError):
                yield getattr(module, getter)()
    linear = [module for module in modules if isinstance(module, nn.Linear)]
    if linear and any(linear[-1].out_features == table.num_embeddings for table in tables):
        yield linear[-1]


def roles_in(model: nn.Module, aliases: Mapping[str, str], tensors: Mapping[str, Tensor]) -> dict[str, Role]:
    """Returns the role of each parameter that has one, by name.

    `aliases` maps each path of a parameter to its name, and `tensors` has its shape, since a sharded model
    may lack the parameter itself. Nothing has a role in a module with the attribute `route_by_layer = False`.
    """
    declining = (module for module in model.modules() if getattr(module, "route_by_layer", True) is False)
    exempt = {inner for outer in declining for inner in outer.modules()}
    found = _embeddings_and_heads([module for module in model.modules() if module not in exempt])
    embeddings = {inner for outer in found if isinstance(outer, nn.Module) for inner in outer.modules()}
    roles: dict[str, Role] = {}
    for path, name in aliases.items():
        parent, _, leaf = path.rpartition(".")
        if (layer := model.get_submodule(parent)) in exempt:
            continue
        if layer in embeddings:
            roles[name] = "embedding"
        elif "expert" in f"{path} {type(layer).__name__}".lower():
            if "bias" in leaf:
                roles[name] = "bias"
            elif tensors[name].ndim == 3 and not isinstance(layer, nn.Conv1d | nn.ConvTranspose1d):
                roles[name] = "experts"
    return roles
