"""Supports the mixtures of experts of transformers: their plan, their balance loss, and the experts' load.

The balance loss is that of the Switch Transformer, over all layers and tokens of an update together:
experts × Σ (how often a token chooses the expert) × (the expert's mean probability).
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.contracts import OptionError, sum_over_update

Route = tuple[Tensor, Tensor]
"""The output of one router: its logits (tokens, experts), and the experts that ran (tokens, top k)."""
_THEIR_LOSS = "load_balancing_loss_func"


def choose_kernel(model: Any) -> None:
    """Makes fused experts run one by one, if `torch.nn.functional.grouped_mm` cannot take their weights.

    It takes no float64, and only rows and columns of a multiple of 16 bytes.
    """
    stacks = [weight for name, weight in model.named_parameters() if weight.ndim == 3 and "experts" in name]
    is_aligned = all(size * weight.itemsize % 16 == 0 for weight in stacks for size in weight.shape[1:])
    if stacks and (torch.get_default_dtype() == torch.float64 or not is_aligned):
        model.set_experts_implementation("eager")


def plan_of(module: nn.Module, blocks: Sequence[str]) -> tuple[str, ...]:
    """Returns the `expert_plan`: the paths of the experts within the `blocks` of `module`.

    It is empty if a block has several sets of experts. The batch then decides which of them run, as with one
    set for text and one for images, and ranks that exchange tokens must all run the same.
    """
    modules = (module.get_submodule(block).named_modules(prefix=block) for block in blocks)
    found = [[path for path, _ in of_block if path.endswith(".experts")] for of_block in modules]
    return () if any(len(paths) > 1 for paths in found) else tuple(path for paths in found for path in paths)


class Routers:
    """Records which experts the routers of a `CausalLM` choose. It is false for a dense model."""

    def __init__(self, module: Any, may_balance: bool) -> None:
        self._module, model = module, module.model
        config, indices = model.config.get_text_config(), _routers_of(model.get_decoder())
        self._num_routers = len(indices)
        self._top_k = getattr(model, "num_experts_per_tok", None) or getattr(config, "num_experts_per_tok", 1)
        self.weight = 0.0
        """The weight of the balance loss, or 0 if there is none."""
        self.advice = ""
        """Says why the model trains without a balance loss, if it does."""
        forward = inspect.unwrap(type(model).forward)
        if _THEIR_LOSS not in forward.__code__.co_names:
            self.advice = f"transformers has no balance loss for {model.config.model_type}, so none is added."
        elif not may_balance:
            self.advice = "The experts train without their balance loss, since model.balance_loss is false."
        elif not getattr(config, "output_router_logits", False):
            key = f"+model.config.{'' if config is model.config else 'text_config.'}output_router_logits"
            self.advice = f"The experts train without their balance loss. To add it, give {key}=true."
        elif indices:
            self.weight = self._checked_weight(model, forward.__globals__[_THEIR_LOSS])
        # transformers' own loss would go unused, and makes `generate` fail on padded prompts.
        for part in model.modules():
            if getattr(getattr(part, "config", None), "output_router_logits", False):
                part.config.output_router_logits = False
        self._paths = []
        for path in module.repeated_blocks:
            block = module.get_submodule(path)
            if inside := {layer: indices.pop(layer) for layer in block.modules() if layer in indices}:
                block.route_recorder = _RouteRecorder(
                    block, inside, self._top_k, keeps_logits=bool(self.weight)
                )
                self._paths.append(path)

    def __bool__(self) -> bool:
        return self._num_routers > 0

    def _checked_weight(self, model: Any, their_loss: Callable[..., Tensor]) -> float:
        """Returns the weight that the model gives to `their_loss`, after testing that this equals ours."""
        holders = (model, model.config.get_text_config())
        weights = [
            getattr(each, key, None) for each in holders for key in ("router_aux_loss_coef", "aux_loss_coef")
        ]
        size, is_token = self._top_k + 3, torch.arange(7) < 5
        logits = tuple(torch.arange(2.0 * 7 * size).square().sin().view(2, 7, size))
        sums = _balance_sums(logits, is_token, self._top_k)
        try:
            theirs = their_loss(logits, size, self._top_k, is_token[None])
        except (ValueError, TypeError, RuntimeError) as error:
            raise _unsupported("its formula is not the usual one") from error
        if not abs(theirs - size * (sums["chosen"] * sums["probability"]).sum() / 5**2) < 1e-4:
            raise _unsupported("its formula is not the usual one")
        if not (known := [weight for weight in weights if weight is not None]):
            raise _unsupported("its config has no router_aux_loss_coef")
        return float(known[0])

    @contextmanager
    def watching(self) -> Iterator[list[Route]]:
        """Yields a list, which after the context holds the routes of the model's call within it."""
        routes: list[Route] = []
        # They are looked up anew, since a multi-task model may have replaced blocks by shared ones.
        recorders = [self._module.get_submodule(path).route_recorder for path in self._paths]
        for recorder in recorders:
            recorder.is_on = True
        try:
            yield routes
            routes += [route for recorder in recorders for route in recorder.routes]
        finally:
            for recorder in recorders:
                recorder.is_on, recorder.routes = False, []

    def sums(self, routes: Sequence[Route], is_token: Tensor) -> dict[str, Tensor]:
        """Adds `routes` up over the places where `is_token`, of shape (rows, length), is true.

        `load`, of shape (layers, experts), counts the tokens that each expert has run on. With a balance
        loss, the result also has what `balance_sum` needs.
        """
        is_token = is_token.flatten()
        rows = {len(logits if self.weight else chosen) for logits, chosen in routes}
        if len(routes) < self._num_routers or rows != {len(is_token)}:
            if self.weight:
                raise _unsupported("not all of its routers return logits for each token")
            return {"load": is_token.new_zeros(0, 0, dtype=torch.long)}
        load = torch.stack([_counts(chosen, is_token, logits.shape[1]) for logits, chosen in routes])
        logits = [logits for logits, _ in routes]
        return {"load": load} | (_balance_sums(logits, is_token, self._top_k) if self.weight else {})


class _RouteRecorder:
    """Records the routes of one block. It adds them to the block's output, and a hook removes them again.

    A pipeline sends a block's output to the later stages, and runs the hook there too. So the last stage has
    the routes of all layers, with their gradients.
    """

    def __init__(
        self, block: nn.Module, routers: Mapping[nn.Module, int], top_k: int, keeps_logits: bool
    ) -> None:
        self._top_k, self._keeps_logits = top_k, keeps_logits
        self.is_on = False
        self.routes: list[Route] = []
        self._inside: list[Route] | None = None
        for router, index in routers.items():
            router.register_forward_hook(partial(self._note, index))
        block.forward = partial(self._forward, block.forward)
        block.register_forward_hook(self._remove_routes)

    def _forward(self, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        routes: list[Route] = []
        self._inside = routes
        try:
            return forward(*arguments, **keywords), routes
        finally:
            self._inside = None

    def _note(self, index: int, router: nn.Module, inputs: object, output: Any) -> None:
        parts = output if isinstance(output, tuple) else (output,)
        if self._inside is None or (logits := parts[index] if len(parts) > 1 else parts[0]) is None:
            return
        logits = logits.flatten(0, -2)
        # Most routers return their choice, which groups and biases may make other than the largest logits.
        given = [x for x in parts if isinstance(x, Tensor) and x.ndim > 1 and not x.is_floating_point()]
        chosen = given[0].flatten(0, -2) if given else logits.topk(self._top_k).indices
        self._inside.append((logits if self._keeps_logits else logits.new_zeros(0, logits.shape[1]), chosen))

    def _remove_routes(self, block: nn.Module, inputs: object, output: Any) -> Any:
        if self.is_on:
            self.routes = self.routes + output[1]
        return output[0]


def _routers_of(decoder: Any) -> dict[nn.Module, int]:
    """Returns the modules whose outputs transformers takes as `router_logits`, and the index within each."""
    indices = {}
    for part in decoder.modules():
        listed = getattr(part, "can_record_outputs", {}).get("router_logits", [])
        for recorder in listed if isinstance(listed, list) else [listed]:
            # A recorder may be a bare class.
            kind: Any = getattr(recorder, "target_class", recorder)
            name = getattr(recorder, "layer_name", None)
            for path, layer in part.named_modules():
                if isinstance(layer, kind) and (not name or f".{name.strip('.')}." in f".{path}."):
                    indices[layer] = getattr(recorder, "index", 1)
    return indices


def _unsupported(reason: str) -> OptionError:
    problem = f"this model's balance loss cannot be computed, since {reason}. Set it to false."
    return OptionError("model.balance_loss", "true", problem)


def _counts(chosen: Tensor, is_token: Tensor, num_experts: int) -> Tensor:
    """Returns how often each expert occurs in the rows of `chosen` that are tokens."""
    ones = is_token[:, None].expand_as(chosen).long()
    return ones.new_zeros(num_experts).index_add(0, chosen.flatten().long(), ones.flatten())


def _balance_sums(logits: Sequence[Tensor], is_token: Tensor, top_k: int) -> dict[str, Tensor]:
    """Returns the two factors of the balance loss, as (experts,) sums over tokens and means over layers."""
    chosen, probability = [], []
    for layer in logits:
        shares = layer.softmax(-1)
        chosen.append(_counts(shares.topk(top_k).indices, is_token, layer.shape[1]).double())
        shares = shares.to(torch.promote_types(shares.dtype, torch.float32))
        probability.append(shares.where(is_token[:, None], 0).sum(0))
    return {"chosen": torch.stack(chosen).mean(0), "probability": torch.stack(probability).mean(0)}


def balance_sum(sums: Mapping[str, Tensor], is_token: Tensor) -> Tensor:
    """Returns a micro-batch's part of the balance loss, times the number of tokens in the update.

    The counts have no gradient. Once they cover the whole update, the loss is a sum over the tokens.
    """
    totals = sum_over_update(torch.cat([sums["chosen"], is_token.sum()[None]]))
    return len(sums["chosen"]) * (totals[:-1] / totals[-1] * sums["probability"]).sum()


def load_metrics(load: np.ndarray) -> dict[str, float]:
    """Returns the values to log, given how many tokens of an update each (layer, expert) has run on."""
    if not load.size:
        return {}
    shares = load.sum(0) / load.sum()
    return {
        "experts/imbalance": float((load.max(1) / load.mean(1)).max()),
        "experts/idle": float((load == 0).mean()),
        **{f"experts/load/{number}": float(share) for number, share in enumerate(shares)},
    }
