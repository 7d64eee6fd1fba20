"""Fits cubic B-splines to the radial functions of a `MomentForm`, and expands its harmonics in monomials.

A spline has two continuous derivatives, and the exact value and slope at the cut-off. Its knots are evenly
spaced in √r, and so lie closer at short distances, where the functions vary faster.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.interpolate import BSpline, make_interp_spline

from runner.domains.atomistic.fused.simd import LANES
from runner.domains.atomistic.model.moment_form import MomentForm

SHORTEST = 0.4
"""Where the tables start, in Å. The shortest chemical bond has 0.74 Å."""
INTERVAL_COUNTS = (64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
GOAL, LIMIT = 2e-5, 2e-4
"""Bounds on the error of a spline's slope at any distance, relative to the slope there plus the median slope.

A spline grows until it meets the goal. The rounding of its coefficients grows too, and may prevent that. The
best one is then used if it is within the limit.
"""


class Splines(NamedTuple):
    """The splines of all pairs of types, as the loops read them."""

    coefficients: np.ndarray
    """Flat float32, with rows of `width` numbers. An interval reads four consecutive rows."""
    first_row: np.ndarray
    """(types, types)"""
    intervals: np.ndarray
    """(types, types): the number of intervals, or 0 if the pair has no spline."""
    width: int
    channels: int
    """The number of channels, rounded up to whole vectors. A row has them once, or once for each degree."""
    start: float
    """√r at the first knot. `end` is that of the cut-off."""
    end: float


class Monomials(NamedTuple):
    """The products xᵃ yᵇ zᶜ up to some degree, in which the loops sum the moments."""

    parent: np.ndarray
    """(monomials,): each is an earlier one, its parent, times `factor`, which is one of x, y and z."""
    factor: np.ndarray
    degree: np.ndarray
    to_harmonics: np.ndarray
    """(harmonics, monomials) float32"""


class RadialTables:
    """Fits the spline of a pair of types when it is first needed. `form` must compute in float64."""

    def __init__(self, form: MomentForm, num_types: int, rcut: float) -> None:
        self._form = form
        start, end = math.sqrt(max(SHORTEST, form.shortest)), math.sqrt(rcut)
        self._tried = np.zeros((num_types, num_types), dtype=bool)
        _, groups, self.num_channels = self._exact(np.array([end]), 0, 0).shape
        channels = LANES * math.ceil(self.num_channels / LANES)
        first_row, intervals = np.zeros((2, num_types, num_types), dtype=np.int64)
        rows = np.zeros(0, dtype=np.float32)
        self.splines = Splines(rows, first_row, intervals, groups * channels, channels, start, end)

    def cover(self, centre_types: np.ndarray, neighbour_types: np.ndarray) -> bool:
        """Fits the missing splines between these types. Returns whether all of them are accurate enough."""
        splines, wanted = self.splines, np.ix_(centre_types, neighbour_types)
        if splines.start < splines.end and not self._tried[wanted].all():
            parts = [splines.coefficients]
            for pair in itertools.product(centre_types.tolist(), neighbour_types.tolist()):
                if not self._tried[pair] and (rows := self._fit(*pair)) is not None:
                    splines.first_row[pair] = sum(map(len, parts)) // splines.width
                    splines.intervals[pair] = len(rows) - 3
                    parts.append(np.pad(rows, [(0, 0), (0, 0), (0, -self.num_channels % LANES)]).ravel())
            # torch aligns its memory, so that no vector straddles two cache lines.
            self.splines = splines._replace(coefficients=torch.tensor(np.concatenate(parts)).numpy())
            self._tried[wanted] = True
        return bool(splines.intervals[wanted].all())

    def _exact(self, roots: np.ndarray, *pair: int) -> np.ndarray:
        with torch.no_grad():
            return self._form.radial(torch.from_numpy(roots**2), *pair).numpy()

    def _slopes(self, roots: np.ndarray, *pair: int, step: float = 1e-6) -> np.ndarray:
        return (self._exact(roots + step, *pair) - self._exact(roots - step, *pair)) / (2 * step)

    def _fit(self, *pair: int) -> np.ndarray | None:
        """Returns the float32 coefficients of the smallest spline that is accurate enough, or None."""
        start, end = self.splines.start, self.splines.end
        first, last = self._slopes(np.array([start, end]), *pair)
        if not np.isfinite([first, last]).all():
            return None
        best, least = None, LIMIT
        for count in INTERVAL_COUNTS:
            spacing = (end - start) / count
            knots = start + spacing * np.arange(-3, count + 4)
            values = self._exact(knots[3:-3], *pair)
            ends = [(1, first)], [(1, last)]
            spline = make_interp_spline(knots[3:-3], values, t=knots, bc_type=ends, check_finite=False)
            rows = spline.c.astype(np.float32)
            # The slope of a cubic spline is worst at 0.21 and 0.79 of an interval.
            probes = (knots[3:-4, None] + spacing * np.array([0.21, 0.79])).ravel()
            exact = self._slopes(probes, *pair)
            errors = np.linalg.norm(BSpline(knots, rows, 3)(probes, 1) - exact, axis=2)
            sizes = np.linalg.norm(exact, axis=2)
            # The last term admits the rounding noise in the slope of a constant.
            if (error := (errors / (sizes + np.median(sizes, axis=0) + 1e-7)).max()) < least:
                best, least = rows, error
            if least <= GOAL:
                break
        return best


def expand_harmonics(form: MomentForm) -> Monomials:
    """Returns the monomials that the harmonics of a float64 `form` consist of."""
    degrees = range(form.max_degree + 1)
    factors = [each for n in degrees for each in itertools.combinations_with_replacement(range(3), n)]
    directions = np.random.default_rng(0).normal(size=(3, 4 * len(factors)))
    directions /= np.linalg.norm(directions, axis=0)
    monomials = np.stack([directions[list(each)].prod(0) for each in factors])
    harmonics = form.harmonics(torch.from_numpy(directions)).numpy()
    degree = np.array([len(each) for each in factors])
    matrix = np.zeros((len(harmonics), len(factors)))
    for n in degrees:
        rows = slice(n * n, (n + 1) ** 2)
        matrix[rows, degree == n] = np.linalg.lstsq(monomials[degree == n].T, harmonics[rows].T)[0].T
    # The float64 copy of a model has its constants to the precision of float32.
    if not np.allclose(matrix @ monomials, harmonics, atol=1e-5):
        raise ValueError(f"The harmonics of {type(form).__name__} are not homogeneous polynomials.")
    matrix[np.abs(matrix) < 1e-6] = 0
    parent = np.array([factors.index(each[:-1]) for each in factors])
    factor = np.array([factors.index(each[-1:]) for each in factors])
    return Monomials(parent, factor, degree, matrix.astype(np.float32))
