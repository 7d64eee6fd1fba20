"""Rank histograms and power spectra, which show faults of a forecast that its RMSE does not."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.domains.weather.directions import difference, ensemble_mean
from runner.domains.weather.grid import Grid

SMALL_SCALE_CELLS = 8
"""Waves up to this length count as small scales. That includes the pattern of the usual patches."""
SHOWN_MEMBERS = 5


class Example(NamedTuple):
    """What the plots show of one forecast, as NumPy arrays. An entry is None where it does not apply."""

    time: int
    truth: Any = None
    """The last step's truth, (F, H, W). `forecast` is the ensemble mean, and `members` the first members."""
    forecast: Any = None
    members: Any = None
    ranks: Any = None
    """The result of `rank_shares` for all ranks, (steps, F, E + 1)."""
    power: Any = None
    """With `true_power`, the result of `power_spectra`, (steps, F, W // 2)."""
    true_power: Any = None


def cell_weights(target: Tensor, area: Tensor) -> Tensor:
    """Returns weights like `target`, (..., H, W), that add up to 1 over each field's cells with a value."""
    weights = area * ~target.isnan()
    totals = weights.sum((-2, -1), keepdim=True)
    return weights / totals.masked_fill(totals == 0, 1)


def rank_shares(
    members: Tensor, target: Tensor, area: Tensor, ranks: list[int], turns: Tensor | None = None
) -> Tensor:
    """Returns the share of the area in which the truth has each of `ranks`, as (B, steps, F, ranks).

    `members` is (B, steps, E, F, H, W), and `target` (B, steps, F, H, W). The rank is the number of members
    below the truth. A truth that equals some members, as on a dry day, is divided among its possible ranks.
    """
    weights, target = cell_weights(target, area), target[:, :, None]
    if turns is not None:
        centre = ensemble_mean(members, turns)[:, :, None]
        members, target = (difference(each, centre, turns) for each in (members, target))
    lowest, highest = (members < target).sum(2), (members <= target).sum(2)
    weights = weights / (highest - lowest + 1)
    return torch.stack([(weights * ((lowest <= r) & (r <= highest))).sum((-2, -1)) for r in ranks], -1)


def has_spectrum(grid: Grid) -> bool:
    """Tells whether a grid's rows are long enough for a spectrum. Stations have no rows."""
    return not grid.is_stations and grid.shape[1] >= SMALL_SCALE_CELLS


def power_spectra(
    members: Tensor,
    target: Tensor,
    climatology: Tensor,
    area: Tensor,
    grid: Grid,
    turns: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the members' mean power and the truth's, for 1 to W // 2 waves along a row.

    The shapes are those of `rank_shares`, and the results are (B, steps, F, W // 2). They describe the
    departures from the climatology, since a model gets the details of that for free. Each sums to the
    variance along a row, averaged over the rows by area.
    """
    weights, width = cell_weights(target, area)[:, :, None], grid.shape[1]
    rows, is_known = weights.sum(-1, keepdim=True), weights > 0
    places = torch.arange(width, dtype=target.dtype, device=target.device) + 0.5
    # A region's row does not close, and the jump between its ends would leak into all wavelengths.
    window = torch.ones_like(places) if grid.is_periodic else torch.sin(torch.pi * places / width).square()
    window = window * is_known
    counts = is_known.sum(-1, keepdim=True).clamp(min=1)
    norms = width * window.square().sum(-1, keepdim=True)

    def power(fields: Tensor) -> Tensor:
        departures = difference(fields, climatology[:, :, None], turns).masked_fill(~is_known, 0)
        departures = departures - departures.sum(-1, keepdim=True) / counts
        both_signs = torch.fft.fft(departures * window).abs().square()[..., 1:]
        squares = (both_signs + both_signs.flip(-1))[..., : width // 2]
        if width % 2 == 0:
            squares[..., -1] /= 2  # The shortest wave is its own mirror image.
        return (squares * rows / norms.masked_fill(norms == 0, 1)).sum(-2).mean(2)

    return power(members), power(target[:, :, None])


def small_scales(spectrum: Tensor, grid: Grid) -> Tensor:
    """Sums a result of `power_spectra` over the waves of up to `SMALL_SCALE_CELLS`."""
    return spectrum[..., (grid.shape[1] - 1) // SMALL_SCALE_CELLS :].sum(-1)
