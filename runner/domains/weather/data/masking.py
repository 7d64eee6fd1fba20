"""Hides parts of a training input, so that the model learns to do without them."""

import math

import numpy as np

from runner.domains.weather.form import Variables
from runner.domains.weather.options.data import MaskingOptions


def draw_mask(
    seed: int, options: MaskingOptions, variables: Variables, shape: tuple[int, ...], patch_size: int
) -> np.ndarray:
    """Returns (F, H, W) booleans that are true where the input is hidden.

    A sample loses areas, levels, whole variables or nothing.
    """
    generator = np.random.default_rng(seed)
    mask = np.zeros((len(variables.fields), *shape), bool)
    shares = np.cumsum([options.spatial, options.vertical, options.variable])
    kind = ("spatial", "vertical", "variable", None)[np.searchsorted(shares, generator.random(), "right")]
    for name, span in variables.spans.items():
        fields = mask[span]
        is_picked = generator.random() < options.prob_mask_var
        takes_part = is_picked or options.version > 1
        if kind == "spatial" and options.version == 3:
            fields[:] = _rectangles(generator, options, shape)
        elif kind == "spatial" and takes_part:
            rows, columns = (np.arange(length) // patch_size for length in shape)
            patches = (
                generator.random((len(fields), rows[-1] + 1, columns[-1] + 1)) < options.prob_mask_spatial
            )
            fields[:] = patches[:, rows[:, None], columns]
        elif kind == "vertical" and takes_part and name in variables.atmos:
            fields[generator.random(len(fields)) < options.prob_mask_vertical] = True
        elif kind == "variable" and is_picked:
            fields[:] = True
    return mask


def _rectangles(
    generator: np.random.Generator, options: MaskingOptions, shape: tuple[int, ...]
) -> np.ndarray:
    """Returns an (H, W) mask of rectangles with random proportions, which may overlap."""
    share, (height, width) = options.contiguous_spatial_mask_ratio, shape
    count = math.floor(options.prob_mask_spatial / share + 1e-9)
    mask = np.zeros(shape, bool)
    for area in [share] * count + [options.prob_mask_spatial - count * share]:
        if area < 1e-9:
            continue
        rows = max(1, round(height * area ** generator.uniform(0.25, 0.75)))
        columns = min(width, max(1, round(area * height * width / rows)))
        top, left = generator.integers([height - rows + 1, width - columns + 1])
        mask[top : top + rows, left : left + columns] = True
    return mask
