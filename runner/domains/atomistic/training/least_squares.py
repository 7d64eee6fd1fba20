"""Fits the output bias of each type to surveyed labels, by least squares."""

import numpy as np

from runner.contracts import Arrays, OptionError, deviation
from runner.domains.atomistic.graph import GraphRules
from runner.domains.atomistic.model import output_fields

RANK_TOLERANCE = 1e-10
"""This lies far above the rounding of many merges, and far below any singular value of a table of counts."""


def output_statistics(survey: Arrays, rules: GraphRules, pins: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """Returns each type's bias and the spread of what it leaves, both as (types, width).

    With `pins`, the biases that the options give are kept, and only the others are fitted.
    """
    fitting = rules.options.fitting
    shape = (len(rules.type_map), output_fields(fitting)[0].width)
    bias, spread, is_known = _guess(survey, shape), np.ones(shape), np.zeros(shape[0], dtype=bool)
    if "atom_labels" in survey:
        moments = survey["atom_labels"]
        is_known = moments[0, :, 0] > 0
        bias[is_known], spread[is_known] = moments[1, is_known], deviation(moments)[is_known]
    has_atom_labels = is_known.copy()
    pinned = rules.options.pinned_bias if pins else {}
    for name, values in pinned.items():
        if np.size(values) not in (1, shape[1]):
            raise OptionError(f"model.preset_out_bias.{name}", values, f"needs {shape[1]} value(s).")
        index = rules.type_index("preset_out_bias", name)
        bias[index], is_known[index] = values, True
    if "frame_fit" in survey and fitting.distinguish_types:
        bias[~is_known], spread[~has_atom_labels] = _fit_bias(survey, bias, is_known)
    elif "frame_fit" in survey:
        bias[~is_known], spread[:] = survey["frame_labels"][1], deviation(survey["frame_labels"])
    # Labels that the bias explains exactly leave nothing to scale by.
    return bias, np.where(spread > RANK_TOLERANCE * np.abs(bias).max(0), spread, 1.0)


def refit_bias(survey: Arrays, rules: GraphRules, bias: np.ndarray, is_free: np.ndarray) -> np.ndarray:
    """Returns the (types, width) `bias`, with those types fitted anew that are free and have labels."""
    bias, is_free = bias.copy(), is_free.copy()
    if "atom_labels" in survey:
        labelled = is_free & (survey["atom_labels"][0, :, 0] > 0)
        bias[labelled], is_free[labelled] = survey["atom_labels"][1, labelled], False
    if "frame_fit" in survey and rules.options.fitting.distinguish_types:
        is_free &= survey["frame_fit"][:, : len(bias)].any(0)
        bias[is_free] = _fit_bias(survey, bias, ~is_free)[0]
    elif "frame_fit" in survey:
        bias[is_free] = survey["frame_labels"][1]
    return bias


def unexplained(survey: Arrays, bias: np.ndarray) -> float:
    """Returns the root mean square over frames of what the (types, width) `bias` leaves of their labels."""
    counts, ones, labels = np.split(survey["frame_fit"], [len(bias), len(bias) + 1], axis=1)
    return float(np.linalg.norm(labels - counts @ bias) / np.linalg.norm(ones))


def _guess(survey: Arrays, shape: tuple[int, ...]) -> np.ndarray:
    """Returns each type's mean atomic energy as (types, width), or zeros if the survey has none."""
    return survey["atom_energies"][1].copy() if "atom_energies" in survey else np.zeros(shape)


def _fit_bias(survey: Arrays, bias: np.ndarray, is_known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the least-squares bias of the other types nearest to the guess, and the residual's deviation.

    Frames of one composition leave open how their energy is shared among the types.
    """
    counts, ones, labels = np.split(survey["frame_fit"], [len(bias), len(bias) + 1], axis=1)
    guess = _guess(survey, bias.shape)[~is_known]
    remainder = labels - counts[:, is_known] @ bias[is_known] - counts[:, ~is_known] @ guess
    fitted = np.linalg.lstsq(counts[:, ~is_known], remainder, rcond=RANK_TOLERANCE)[0]
    residual = remainder - counts[:, ~is_known] @ fitted
    num_frames = np.square(ones).sum()
    centred = residual - ones * (ones.T @ residual) / num_frames
    return guess + fitted, np.sqrt(np.square(centred).sum(0) / num_frames)
