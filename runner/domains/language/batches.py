"""Arranges samples of unequal length in rows, padded or packed, and builds the model's inputs from them."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from runner.contracts import Batch, InputError
from runner.domains.language.chat import Chat
from runner.domains.language.files import Sample


class TokenSlice(NamedTuple):
    """The tokens of a micro-batch that one of `size` ranks holds, under context parallelism.

    The ranks take the samples' tokens in turn, without the padding. So each gets about equally many labels,
    wherever those lie in a sample.
    """

    rank: int
    size: int
    lengths: tuple[int, ...]
    """The number of tokens in each sample."""
    rows: tuple[int, ...]
    """The row in which each sample lies."""
    tokens: Tensor
    """Where this rank's tokens are in the flattened rows. Padding follows, to one length on all ranks."""

    @classmethod
    def of(cls, starts: np.ndarray, lengths: np.ndarray, width: int, rank: int, size: int) -> "TokenSlice":
        """Returns a slice of the samples that begin at `starts` in the flattened rows of this `width`."""
        everyone = np.concatenate([start + np.arange(n) for start, n in zip(starts, lengths, strict=True)])
        tokens = np.full(-(-len(everyone) // size), everyone[-1])
        tokens[: len(everyone[rank::size])] = everyone[rank::size]
        rows = tuple((starts // width).tolist())
        return cls(rank, size, tuple(lengths.tolist()), rows, torch.from_numpy(tokens))

    @property
    def num_tokens(self) -> int:
        """The number of `tokens` that are no padding."""
        return len(range(self.rank, sum(self.lengths), self.size))


def joined(
    samples: Sequence[Sample],
    chat: Chat,
    dtype: torch.dtype,
    packed_width: int | None,
    marks: Collection[str] = (),
    slice_index: int = 0,
    num_slices: int = 1,
) -> Batch:
    """Joins samples into a batch with the model's `inputs`, and the (labels,) tensor `labels`.

    Samples share rows of at most `packed_width` tokens, or with None get a row each. Padding follows its
    row's samples, so causal attention needs no mask for it.

    `marks` names further inputs with an entry for each token: `lengths` has the length of the token's sample,
    or 0 for padding, and `is_token` is false for padding.

    With several slices, the labels, `places` and marks are those of the input `own`, a `TokenSlice`. The
    entry `label_indices` tells which of the samples' labels the batch has.
    """
    lengths = [len(sample.tokens) for sample in samples]
    if has_images := any(sample.images for sample in samples):  # The processor keeps the samples' order.
        starts, num_rows, width = np.arange(len(lengths)) * max(lengths), len(lengths), max(lengths)
    else:
        starts, num_rows, width = lay_out(lengths, packed_width)
    # Token 0 might be an image's placeholder, which a labelled token never is.
    ids = np.full(num_rows * width, samples[0].labels[-1] if has_images else 0, np.int64)
    is_start, sizes, places = np.zeros(len(ids), bool), np.zeros(len(ids), np.int64), []
    for start, sample in zip(starts, samples, strict=True):
        length = len(sample.tokens)
        ids[start : start + length] = sample.tokens
        sizes[start : start + length] = length
        is_start[start : start + length + 1 : length] = True
        places.append(start + np.flatnonzero(sample.labelled) - 1)
    arrays = {"input_ids": ids.reshape(num_rows, width), "places": np.concatenate(places)}
    labels, kept, own = ids[arrays["places"] + 1], np.arange(len(arrays["places"])), {}
    marked = sizes.reshape(num_rows, width)
    if num_slices > 1:
        own["own"] = part = TokenSlice.of(starts, np.array(lengths), width, slice_index, num_slices)
        marked = sizes[None, part.tokens.numpy()] * (np.arange(len(part.tokens)) < part.num_tokens)
        within = np.full(len(ids), -1)
        within[part.tokens.numpy()[: part.num_tokens]] = np.arange(part.num_tokens)
        kept = np.flatnonzero(within[arrays["places"]] >= 0)
        arrays["places"] = within[arrays["places"][kept]]
    arrays |= {name: x for name, x in {"lengths": marked, "is_token": marked > 0}.items() if name in marks}
    if num_rows < len(samples):
        counter = np.arange(len(ids))
        positions = counter - np.maximum.accumulate(counter * is_start)
        arrays["position_ids"] = positions.reshape(num_rows, width)
    inputs = {name: torch.from_numpy(values) for name, values in arrays.items()}
    if has_images:
        inputs = _image_tensors(samples, chat, dtype, width) | inputs
    return {"inputs": inputs | own, "labels": torch.from_numpy(labels[kept]), "label_indices": kept}


def _image_tensors(
    samples: Sequence[Sample], chat: Chat, dtype: torch.dtype, width: int
) -> dict[str, Tensor]:
    """Returns what the processor makes of the images. Tensors with an entry for each token get `width`."""
    tensors = chat.with_images([sample.text for sample in samples], [sample.images for sample in samples])
    rows = tensors.pop("input_ids")
    for sample, row in zip(samples, rows.numpy(), strict=True):
        if sample.images and not np.array_equal(row[: len(sample.tokens)], sample.tokens):
            raise InputError(
                f"The model's processor gives {sample.images[0]} other tokens in a batch than alone. Use "
                "training.micro_batch_size=1."
            )
    for name, tensor in tensors.items():
        if tensor.is_floating_point():
            tensors[name] = tensor.to(dtype)
        elif tensor.shape[:2] == rows.shape and not name.startswith(("pixel", "image", "aspect")):
            tensors[name] = nn.functional.pad(tensor, [0, 0] * (tensor.ndim - 2) + [0, width - rows.shape[1]])
    return tensors


def lay_out(lengths: Sequence[int], packed_width: int | None) -> tuple[np.ndarray, int, int]:
    """Returns where each sample starts in the flattened rows, the number of rows, and their width.

    Packed rows are about as wide as the longest sample: in one long row, attention would cost much more.
    """
    layouts = [_assign_rows(lengths, len(lengths))]
    if packed_width:
        full = sum(lengths) // max(lengths)
        packed = (_assign_rows(lengths, count) for count in (min(full + 1, len(lengths)), full))
        layouts += [layout for layout in packed if layout[2] <= packed_width]
    return min(layouts, key=lambda layout: layout[1] * layout[2])


def _assign_rows(lengths: Sequence[int], num_rows: int) -> tuple[np.ndarray, int, int]:
    """Assigns the longest samples first, each to the row with the fewest tokens so far."""
    filled, rows, columns = np.zeros(num_rows, int), np.zeros(len(lengths), int), np.zeros(len(lengths), int)
    for place in np.argsort(np.negative(lengths), kind="stable"):
        row = rows[place] = filled.argmin()
        columns[place] = filled[row]
        filled[row] += lengths[place]
    return rows * filled.max() + columns, num_rows, int(filled.max())


def in_few_shapes(inputs: Mapping[str, Tensor], max_width: int) -> dict[str, Tensor]:
    """Pads the rows and the places to one of a few sizes. The logits of the added places come last."""
    width, places = inputs["input_ids"].shape[1], inputs["places"]
    wider = min(_rounded_up(width), max_width)
    # In packed rows, each added token has the position 0.
    rows = {name: nn.functional.pad(x, (0, wider - width)) for name, x in inputs.items() if name != "places"}
    places = places + places // width * (wider - width)
    return rows | {"places": nn.functional.pad(places, (0, _rounded_up(len(places)) - len(places)))}


def _rounded_up(size: int) -> int:
    """Returns the first of the sizes 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on that is at least `size`."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power
