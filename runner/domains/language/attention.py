"""The attention of a rank that holds a slice of the tokens, as a function that transformers can call.

An all-to-all trades this rank's tokens of all heads for all tokens of some heads (as in Ulysses). The model's
own attention then runs on each sample by itself, and a second all-to-all trades the result back.
"""

import math
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from runner.base.errors import import_extra
from runner.contracts import Exchange, InputError
from runner.domains.language.batches import TokenSlice
from runner.domains.language.published import transformers

masking = import_extra("transformers.masking_utils", "language")

current_slice: ContextVar[tuple[TokenSlice, Exchange] | None] = ContextVar("current_slice", default=None)
"""The slice of the forward pass. The masks carry it on to attention, also when a block is recomputed."""

_QUERIES = 512
"""Attention that needs a mask, or explicit scores, takes this many queries at a time."""
_DESCRIBED_BY = ("mask_function", "dtype", "device", "use_vmap")

Kernel = Callable[..., tuple[Tensor, Any]]


def register(config: Any) -> None:
    """Makes the layers with this config accept slices. Without a slice, they compute what they did before."""
    original = config._attn_implementation.removeprefix("sliced_")  # Several tasks may share a config.
    name, fused = f"sliced_{original}", transformers.AttentionInterface().get(original)
    transformers.AttentionInterface.register(name, partial(_attention, fused))
    transformers.AttentionMaskInterface.register(name, partial(_mask, original))
    config._attn_implementation_internal = name  # Unlike the public name, it leaves inner configs alone.


def _mask(original: str, **description: Any) -> Any:
    make = masking.ALL_MASK_ATTENTION_FUNCTIONS[original]
    return _Mask(make, description, *current) if (current := current_slice.get()) else make(**description)


class _Mask:
    """Stands in for the mask of a kind of layer, and computes parts of it on demand.

    `description` has the arguments for `make`, a mask function of transformers. It knows nothing of packing,
    so its indices count from a sample's first token.
    """

    def __init__(
        self, make: Callable[..., Tensor], description: dict[str, Any], own: TokenSlice, exchange: Exchange
    ) -> None:
        self.own, self.exchange = own, exchange
        self._make, self._description = make, description
        self._keys: dict[tuple[int, int], slice] = {}

    def is_causal(self, length: int) -> bool:
        """Returns whether each token of a sample of this length sees just itself and all earlier ones."""
        window = self._description.get("local_size") or math.inf
        return bool(self._description.get("allow_is_causal_skip")) and length < window

    def part(self, sample: int, queries: slice, keys: slice, make: Any = None) -> Tensor:
        """Returns the mask (1, 1, queries, keys) within one sample."""
        options = {key: value for key, value in self._description.items() if key in _DESCRIBED_BY}
        # A vision-language model may have described the whole rows, with the places of their images.
        row = self.own.rows[sample] if self._description["batch_size"] > 1 else 0
        function = options.pop("mask_function")
        return (make or self._make)(
            batch_size=1,
            q_length=queries.stop - queries.start,
            q_offset=queries.start,
            kv_length=keys.stop - keys.start,
            kv_offset=keys.start,
            mask_function=lambda first, *indices: function(first + row, *indices),
            allow_is_causal_skip=False,
            **options,
        )

    def keys_seen(self, sample: int, queries: slice) -> slice:
        """Returns the keys that these queries can see. Only the first layer waits for the device here."""
        keys = slice(0, self.own.lengths[sample])
        if queries == keys:
            return keys
        if (sample, queries.start) not in self._keys:
            seen = self.part(sample, queries, keys, masking.sdpa_mask)[0, 0].any(0).cpu().nonzero()
            self._keys[sample, queries.start] = slice(int(seen[0]), int(seen[-1]) + 1)
        return self._keys[sample, queries.start]


def _attention(
    fused: Kernel | None,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, Any]:
    """Maps (rows, heads, tokens, width) to (rows, tokens, heads, width), as transformers' functions do.

    A model without a `fused` kernel, such as one with soft-capping or sinks, defines its own function.
    """
    kernel = fused or sys.modules[type(module).__module__].eager_attention_forward
    if not isinstance(attention_mask, _Mask):
        if not torch.compiler.is_compiling() and current_slice.get():  # It would see its own slice alone.
            raise InputError(
                "training.context_parallel: this model makes an attention mask of its own, so its tokens "
                "cannot be split. Set it to 1."
            )
        return kernel(module, query, key, value, attention_mask, **options)
    return _across_slices(kernel, fused is not None, module, (query, key, value), attention_mask, options)


@torch.compiler.disable
def _across_slices(
    kernel: Kernel,
    is_fused: bool,
    module: nn.Module,
    inputs: tuple[Tensor, Tensor, Tensor],
    mask: _Mask,
    options: dict[str, Any],
) -> tuple[Tensor, None]:
    """Returns the attention of this rank's tokens, of shape (1, tokens, heads, width)."""
    own, (_, num_heads, num_tokens, _) = mask.own, inputs[0].shape
    # If the ranks do not divide the heads, the last head fills up their shares.
    share = -(-num_heads // own.size)
    heads = torch.arange(own.size * share, device=inputs[0].device).clamp(max=num_heads - 1)
    cut = partial(_of_heads, heads.view(own.size, share)[own.rank], num_heads)
    attend = partial(kernel, _LayerView(module, cut), **{name: cut(x) for name, x in options.items()})
    lengths = [*own.lengths, own.size * num_tokens - sum(own.lengths)]
    queries, keys, values = (each.split(lengths, 2) for each in _whole_samples(inputs, heads, mask))
    results = []
    for sample, length in enumerate(own.lengths):
        of_sample = queries[sample], keys[sample], values[sample]
        if is_fused and mask.is_causal(length):
            results.append(attend(*of_sample, None)[0])
        else:
            results += _attend_in_chunks(
                attend, *of_sample, mask, sample, is_random=bool(options.get("dropout"))
            )
    results.append(results[0].new_zeros(1, lengths[-1], *results[0].shape[2:]))
    received = mask.exchange(torch.cat(results, 1).view(num_tokens, own.size, share, -1).transpose(0, 1))
    return received.transpose(0, 1).flatten(1, 2)[None, :, :num_heads].contiguous(), None


def _whole_samples(inputs: tuple[Tensor, Tensor, Tensor], heads: Tensor, mask: _Mask) -> list[Tensor]:
    """Returns the queries, keys and values of all tokens, each of shape (1, this rank's heads, all, width).

    `heads` lists the query heads of all ranks. A key or value is sent only once for the neighbouring heads of
    a rank that share it.
    """
    count, num_heads, share = mask.own.size, inputs[0].shape[1], len(heads) // mask.own.size
    parts, repeats = [], []
    for tensor in inputs:
        group = num_heads // tensor.shape[1]
        repeats.append(math.gcd(group, share))
        # Under autocast, the rotation has left the queries and keys in single precision.
        chosen = tensor[0].to(inputs[2].dtype).index_select(0, heads[:: repeats[-1]] // group)
        parts.append(chosen.unflatten(0, (count, -1)).transpose(1, 2).flatten(2))
    received = mask.exchange(torch.cat(parts, 2)).split([part.shape[2] for part in parts], 2)
    # The ranks hold the tokens in turn. Not every fused kernel takes fewer keys than queries.
    wholes = []
    for part, times, tensor in zip(received, repeats, inputs, strict=True):
        whole = part.transpose(0, 1).unflatten(2, (-1, 1, tensor.shape[3])).expand(-1, -1, -1, times, -1)
        wholes.append(whole.reshape(1, -1, share, tensor.shape[3]).transpose(1, 2))
    return wholes


def _of_heads(heads: Tensor, num_heads: int, value: Any) -> Any:
    """Selects `heads` from a value that has an entry for each head, such as the sinks. Others stay whole."""
    return value[heads] if isinstance(value, Tensor) and value.shape == (num_heads,) else value


class _LayerView:
    """Shows an attention layer to a kernel as if it had only this rank's heads, each with its own keys."""

    num_key_value_groups = 1

    def __init__(self, module: nn.Module, cut: Callable[[Any], Any]) -> None:
        self._module = module
        # FSDP2 swaps the parameters of a module between passes.
        vars(self).update({name: cut(x) for name, x in (module._parameters | module._buffers).items()})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _attend_in_chunks(
    attend: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: _Mask, sample: int, is_random: bool
) -> list[Tensor]:
    """Attends within one sample, a few queries at a time. The backward pass recomputes masks and scores."""

    def run(queries: slice, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys = mask.keys_seen(sample, queries)
        return attend(query, key[:, :, keys], value[:, :, keys], mask.part(sample, queries, keys))[0]

    results = []
    for number, part in enumerate(query.split(_QUERIES, 2)):
        queries = slice(number * _QUERIES, number * _QUERIES + part.shape[2])
        results.append(
            checkpoint(run, queries, part, key, value, use_reentrant=False, preserve_rng_state=is_random)
        )
    return results
