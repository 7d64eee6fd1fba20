"""The loops over pairs, compiled by Numba. None of them makes an array of pairs × channels.

They release the GIL, and sum in the order of the pairs, so the number of threads changes no result.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from runner.domains.atomistic.fused.simd import LANES, load, repeat, store, sum_lanes
from runner.domains.atomistic.fused.tables import Monomials, Splines


class Neighbours(NamedTuple):
    """The pairs of some centres, in the order of the centres. All arrays are contiguous."""

    centre_type: np.ndarray
    """(centres,) int64"""
    starts: np.ndarray
    """(centres + 1,) int64: where each centre's pairs start."""
    neighbour_type: np.ndarray
    """(pairs,) int64"""
    vectors: np.ndarray
    """(pairs, 3) float64, from centre to neighbour, in Å."""
    distances: np.ndarray


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a loop at its first call. The code is cached on disk, unless no folder can be written."""
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
    uncached = numba.njit(function, **options)
    try:
        cached = numba.njit(function, cache=True, **options)
    except RuntimeError:
        return uncached

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        try:
            return (uncached if uncached.signatures else cached)(*arguments)
        except OSError:  # The disk is full, or another rank has just replaced a file on NFS.
            return uncached(*arguments)

    return call


_helper = numba.njit(error_model="numpy", forceinline=True)


@_helper
def _scratch(given: Neighbours, chunk: np.ndarray, basis: Monomials) -> Any:
    """Returns the arrays that `_prepare` fills, with room for the pairs of any centre, and that room."""
    most = 1
    for atom in chunk:
        most = max(most, given.starts[atom + 1] - given.starts[atom])
    room = (most + LANES - 1) // LANES * LANES
    powers = np.ones(max(len(basis.parent), 4) * room, np.float32)
    return (np.empty(room, np.int64), np.empty((room, 8), np.float32), powers), room


@_helper
def _prepare(given: Neighbours, atom: int, splines: Splines, basis: Monomials, scratch: Any) -> None:
    """Finds what each pair of one centre needs, in loops that are long enough to keep the processor busy.

    That is the index of its first spline coefficient, the four B-splines and their slopes in 1/Å, and the
    flat (monomials, room) powers of its direction, whose rows 1 to 3 are the direction itself.
    """
    firsts, weights, powers = scratch
    own, room, count = given.centre_type[atom], len(firsts), given.starts[atom + 1] - given.starts[atom]
    for n in range(count):
        pair = given.starts[atom] + n
        distance, other = given.distances[pair], given.neighbour_type[pair]
        root, inverse, intervals = math.sqrt(distance), 1 / distance, splines.intervals[own, other]
        scale = splines.density[own, other]
        position = intervals - max(splines.end - root, 0) * scale
        interval = min(int(position), intervals - 1)
        firsts[n] = (splines.first_row[own, other] + interval) * splines.width
        t = position - interval
        s, sixth = 1 - t, 1 / 6 if root < splines.end else 0  # A pair beyond the cut-off counts for nothing.
        half = 1.5 * sixth * scale * root * inverse
        weights[n, 0], weights[n, 1] = s * s * s * sixth, (4 + t * t * (3 * t - 6)) * sixth
        weights[n, 3], weights[n, 2] = t * t * t * sixth, (4 + s * s * (3 * s - 6)) * sixth
        weights[n, 4], weights[n, 5] = -s * s * half, t * (3 * t - 4) * half
        weights[n, 7], weights[n, 6] = t * t * half, s * (4 - 3 * s) * half
        for a in range(3):
            powers[(a + 1) * room + n] = given.vectors[pair, a] * inverse
    for k in range(4, len(basis.parent)):
        parent, factor = basis.parent[k] * room, basis.factor[k] * room
        for n in range(0, count, LANES):
            store(powers, k * room + n, load(powers, parent + n) * load(powers, factor + n))


@_helper
def _blend(splines: Splines, first: int, weights: np.ndarray, n: int, at: int, out: np.ndarray) -> None:
    """Sums the four rows that start at the index `first`, times `weights[n, at : at + 4]`, into `out`."""
    table, width = splines.coefficients, splines.width
    w0, w1 = repeat(weights[n, at]), repeat(weights[n, at + 1])
    w2, w3 = repeat(weights[n, at + 2]), repeat(weights[n, at + 3])
    for c in range(first, first + width, LANES):
        early = w0 * load(table, c) + w1 * load(table, c + width)
        store(out, c - first, early + w2 * load(table, c + 2 * width) + w3 * load(table, c + 3 * width))


@_helper
def _add_rows(matrix: np.ndarray, rows: np.ndarray, out: np.ndarray, channels: int) -> None:
    """Adds matrix @ rows to `out`. Both are flat, and have `channels` columns."""
    for i in range(matrix.shape[0]):
        for j in range(matrix.shape[1]):
            if matrix[i, j]:
                for c in range(0, channels, LANES):
                    at = i * channels + c
                    store(out, at, load(out, at) + repeat(matrix[i, j]) * load(rows, j * channels + c))


@_compiled
def sum_moments(given: Neighbours, chunk: np.ndarray, splines: Splines, basis: Monomials, out: Any) -> None:
    """Adds the moments of the centres `chunk` to the (chunk, harmonics × channels) array `out`.

    No pair may lie below the splines' start.
    """
    width, channels, size = splines.width, splines.channels, len(basis.parent)
    columns = basis.degree * channels % width  # These are all 0 if the degrees share their functions.
    scratch, room = _scratch(given, chunk, basis)
    firsts, weights, powers = scratch
    radial, sums = np.empty(width, np.float32), np.empty(size * channels, np.float32)
    for row, atom in enumerate(chunk):
        _prepare(given, atom, splines, basis, scratch)
        count = given.starts[atom + 1] - given.starts[atom]
        sums[:] = 0
        for n in range(count):
            _blend(splines, firsts[n], weights, n, 0, radial)
            for k in range(size):
                # An unsigned index spares Numba its test for a negative one.
                power, column = repeat(powers[np.uint64(k * room + n)]), columns[k]
                for c in range(0, channels, LANES):
                    at = k * channels + c
                    store(sums, at, load(sums, at) + power * load(radial, column + c))
        _add_rows(basis.to_harmonics, sums, out[row], channels)


@_compiled
def pull_back(
    given: Neighbours, chunk: np.ndarray, splines: Splines, basis: Monomials, by_moments: Any, out: Any
) -> None:
    """Turns a gradient by the result of `sum_moments` into one by the vectors, in the (pairs, 3) `out`."""
    width, channels, size = splines.width, splines.channels, len(basis.parent)
    columns = basis.degree * channels % width  # These are all 0 if the degrees share their functions.
    scratch, room = _scratch(given, chunk, basis)
    firsts, weights, powers = scratch
    by_sums, by_powers = np.empty(size * channels, np.float32), np.empty_like(powers)
    radial, slopes = np.empty(width, np.float32), np.empty(width, np.float32)
    along = np.empty(room, np.float32)
    for row, atom in enumerate(chunk):
        _prepare(given, atom, splines, basis, scratch)
        count = given.starts[atom + 1] - given.starts[atom]
        by_sums[:], by_powers[:] = 0, 0
        _add_rows(basis.to_harmonics.T, by_moments[row], by_sums, channels)
        for n in range(count):
            _blend(splines, firsts[n], weights, n, 0, radial)
            _blend(splines, firsts[n], weights, n, 4, slopes)
            by_distance = repeat(0)
            for k in range(size):
                with_values, with_slopes, column = repeat(0), repeat(0), columns[k]
                for c in range(0, channels, LANES):
                    gradient = load(by_sums, k * channels + c)
                    with_values = with_values + gradient * load(radial, column + c)
                    with_slopes = with_slopes + gradient * load(slopes, column + c)
                at = np.uint64(k * room + n)
                by_powers[at] = sum_lanes(with_values)
                by_distance = by_distance + with_slopes * repeat(powers[at])
            along[n] = sum_lanes(by_distance)
        for k in range(size - 1, 3, -1):  # Back through the products of `_prepare`.
            parent, factor = basis.parent[k] * room, basis.factor[k] * room
            for n in range(0, count, LANES):
                gradient = load(by_powers, k * room + n)
                store(
                    by_powers, parent + n, load(by_powers, parent + n) + gradient * load(powers, factor + n)
                )
                store(
                    by_powers, factor + n, load(by_powers, factor + n) + gradient * load(powers, parent + n)
                )
        for n in range(count):
            pair, outwards = given.starts[atom] + n, 0.0
            inverse = 1 / given.distances[pair]
            for a in range(1, 4):
                outwards += by_powers[a * room + n] * powers[a * room + n]
            # A direction does not change along itself, so that part of its gradient is taken out.
            for a in range(1, 4):
                across = by_powers[a * room + n] - outwards * powers[a * room + n]
                out[pair, a - 1] = across * inverse + along[n] * powers[a * room + n]


@_compiled
def sum_forces(
    centre: np.ndarray, neighbour: np.ndarray, vectors: np.ndarray, gradients: np.ndarray, num_atoms: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the (atoms, 3) forces and the (3, 3) virial, given the (pairs, 3) gradients by `vectors`."""
    forces, virial = np.zeros((num_atoms, 3)), np.zeros((3, 3))
    for pair in range(len(centre)):
        for a in range(3):
            gradient = gradients[pair, a]
            forces[centre[pair], a] += gradient
            forces[neighbour[pair], a] -= gradient
            for b in range(3):
                virial[a, b] -= gradient * vectors[pair, b]
    return forces, virial
