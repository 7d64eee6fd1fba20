"""Runs a model of transformers on one slice of a micro-batch's tokens, and tests that this is exact.

The slice is taken from the arguments of the decoder, so a vision-language model has merged its images by
then. From there on, only `attention` sees the other slices.
"""

import copy
import inspect
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from threading import Barrier, BrokenBarrierError
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.base.variables import holding
from runner.contracts import Exchange, InputError
from runner.domains.language import attention, packing, published
from runner.domains.language.batches import TokenSlice

_FOR_EACH_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "per_layer_inputs", "visual_pos_masks")
"""The arguments of a decoder that have the shape (rows, width, ...)."""
_KNOWN = {*_FOR_EACH_TOKEN, "position_ids", "deepstack_visual_embeds", "cache", "past_key_values", "labels"}
_KNOWN |= {"use_cache", "output_attentions", "output_hidden_states", "return_dict", "logits_to_keep"}
_LENGTHS = (9, 6)
"""The samples of the test. They are longer than the windows of a miniature."""


def prepare(model: Any, entries: Mapping[str, Any], vision: bool) -> None:
    """Makes `model`, whose config has these `entries`, accept slices. Refuses one that would be wrong."""
    decoder = model.get_decoder()
    unknown = sorted(set(_argument_names(decoder)) - _KNOWN) if vision else []
    if getattr(decoder.config, "layerdrop", 0):
        raise _refusal("its ranks would skip different layers", "Give model.dropout=0, or set it to 1.")
    if unknown:  # The miniature gets no images, and so would not show what these do.
        raise _refusal(f"its decoder takes {', '.join(unknown)}, which cannot be sliced")
    with torch.random.fork_rng([]), torch.no_grad(), published.quiet():
        torch.default_generator.manual_seed(0)
        try:
            is_exact = _slices_exactly(packing.miniature(entries, vision))
        except Exception as error:  # Any code of transformers may object to the slices or the small sizes.
            raise _refusal(f"a test with a small copy of it fails with {repr(error)[:200]}") from error
    if not is_exact:
        raise _refusal("it also mixes tokens outside transformers' attention function")
    # They differ in a multi-task model, if the decoder is another task's.
    for config in (decoder.config, model.config.get_text_config()):
        attention.register(config)


def _refusal(reason: str, cure: str = "Set it to 1.") -> InputError:
    return InputError(f"training.context_parallel: this model cannot be split by tokens: {reason}. {cure}")


def _argument_names(decoder: nn.Module) -> list[str]:
    parameters = list(inspect.signature(type(decoder).forward).parameters.values())[1:]
    return [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]


@contextmanager
def sliced(model: Any, own: TokenSlice, exchange: Exchange, input_ids: Tensor) -> Iterator[dict[str, Tensor]]:
    """Makes the decoder of `model` run on one row with its `own` tokens. Yields further arguments for it."""
    hook = partial(_take_slice, own, input_ids.shape)
    with (
        model.get_decoder().register_forward_pre_hook(hook, with_kwargs=True),
        holding(attention.current_slice, (own, exchange)),
    ):
        # Without a mask, transformers would take each jump in the positions for the start of a sample.
        yield {"attention_mask": torch.ones_like(input_ids)}


def _take_slice(
    own: TokenSlice, shape: torch.Size, decoder: nn.Module, arguments: tuple, keywords: dict[str, Any]
) -> tuple[tuple, dict[str, Any]]:
    given = dict(zip(_argument_names(decoder), arguments, strict=False)) | keywords
    if (is_image := given.get("visual_pos_masks")) is not None:  # Qwen3-VL adds images to later layers too.
        rows = (is_image.flatten().cumsum(0) - 1)[own.tokens][is_image.flatten()[own.tokens]]
        given["deepstack_visual_embeds"] = [features[rows] for features in given["deepstack_visual_embeds"]]
    for name in _FOR_EACH_TOKEN:
        if isinstance(whole := given.get(name), Tensor):
            if whole.shape[:2] != shape:
                raise _refusal(f"its decoder's argument {name} does not have one entry for each token")
            given[name] = whole.flatten(0, 1).index_select(0, own.tokens)[None]
    if (positions := given.get("position_ids")) is None:
        positions = torch.arange(shape[1], device=own.tokens.device)
    positions = positions.expand(*positions.shape[:-2], *shape)  # Qwen-VL has several for each token.
    return (), given | {"position_ids": positions.flatten(-2).index_select(-1, own.tokens).unsqueeze(-2)}


def _slices_exactly(model: Any) -> bool:
    """Returns whether two threads, each with a slice of two samples, get the logits of the whole samples."""
    ids, lengths = torch.arange(5, 5 + 2 * max(_LENGTHS)).view(2, -1), np.array(_LENGTHS)
    # As in `Routers`, transformers' own balance loss is not used.
    model.config.output_router_logits = model.config.get_text_config().output_router_logits = False
    expected = model(input_ids=ids, use_cache=False).logits
    attention.register(model.get_decoder().config)
    barrier, posted = Barrier(2), {}

    def exchange(index: int, parts: Tensor) -> Tensor:
        posted[index] = parts
        barrier.wait()
        received = torch.stack([posted[other][index] for other in range(2)])
        barrier.wait()
        return received

    @torch.no_grad()
    def agrees(index: int, model: Any) -> bool:
        own = TokenSlice.of(np.array([0, ids.shape[1]]), lengths, ids.shape[1], index, 2)
        try:
            with sliced(model, own, partial(exchange, index), ids) as more:
                logits = model(input_ids=ids, use_cache=False, **more).logits
            barrier.wait()
        except BrokenBarrierError:  # The other thread has the cause.
            return False
        except BaseException:
            barrier.abort()
            raise
        size = own.num_tokens
        return packing.agree(logits[0, :size], expected.flatten(0, 1)[own.tokens[:size]])

    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(agrees, range(2), [model, copy.deepcopy(model)]))
    return all(results) and packing.agree(model(input_ids=ids, use_cache=False).logits, expected)
