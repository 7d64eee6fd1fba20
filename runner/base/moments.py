"""Computes means and standard deviations chunk by chunk, without losing precision when the mean is large.

"Moments" are a float64 array of shape (3, ...). Its three entries are the count, the mean, and the sum of
squared differences from the mean.
"""

import numpy as np


def moments_of(values: np.ndarray, axis: int | tuple[int, ...] = 0) -> np.ndarray:
    """Returns the count, the mean and the sum of squared differences from the mean of `values` along `axis`.

    The result is a float64 array of shape (3, *other axes). NaN values are left out. Where no value remains,
    all three entries are 0.
    """
    values = np.asarray(values, dtype=np.float64)
    present = ~np.isnan(values)
    count = present.sum(axis, keepdims=True)
    mean = values.sum(axis, where=present, keepdims=True) / np.maximum(count, 1)
    squares = np.square(values - mean).sum(axis, where=present, keepdims=True)
    return np.stack([part.squeeze(axis) for part in (count, mean, squares)])


def merge_moments(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the moments of two sets of values together, given the result of `moments_of` for each."""
    count = first[0] + second[0]
    share = second[0] / np.where(count > 0, count, 1)
    shift = second[1] - first[1]
    return np.stack([count, first[1] + shift * share, first[2] + second[2] + shift**2 * first[0] * share])


def deviation(moments: np.ndarray, ddof: int = 0) -> np.ndarray:
    """Returns the standard deviation, given the result of `moments_of` or `merge_moments`.

    The divisor is count − `ddof`, but at least 1, so the result is 0 for fewer than two values.
    """
    return np.sqrt(moments[2] / np.maximum(moments[0] - ddof, 1))
