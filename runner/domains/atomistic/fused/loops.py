"""The loops over pairs, compiled by Numba. None of them makes an array of pairs × channels.

They release the GIL, and sum in the order of the pairs, so the number of threads changes no result. They
take four pairs at a time, which keeps most operands in registers.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from runner.domains.atomistic.fused.simd import (
    LANES,
    add_dot,
    add_each,
    compiled,
    inlined,
    load,
    load_four,
    multiply_four,
    repeat,
    spread,
    spread_four,
    store,
    store_columns,
)
from runner.domains.atomistic.fused.tables import Monomials, Sparse, Splines, WallTerms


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


@inlined
def _scratch(given: Neighbours, chunk: np.ndarray, basis: Monomials) -> Any:
    """Returns the arrays that `_prepare` fills, with room for the pairs of any centre, and that room."""
    most = 1
    for atom in chunk:
        most = max(most, given.starts[atom + 1] - given.starts[atom])
    room = (most + LANES - 1) // LANES * LANES
    powers = np.ones(max(len(basis.parent), 4) * room, np.float32)
    return (np.zeros(room, np.int64), np.zeros(8 * room, np.float32), powers), room


@inlined
def _prepare(given: Neighbours, atom: int, splines: Splines, basis: Monomials, scratch: Any) -> int:
    """Finds what each pair of one centre needs, and returns the number of pairs.

    That is the index of its first spline coefficient, the flat (8, room) four B-splines and their slopes in
    1/Å, and the flat (monomials, room) powers of its direction, whose rows 1 to 3 are the direction itself.
    """
    firsts, weights, powers = scratch
    own, room, start = np.uint64(given.centre_type[atom]), len(firsts), given.starts[atom]
    count = given.starts[atom + 1] - start
    for n in range(0, 3 * room, LANES):  # The places after the last pair count for nothing.
        store(weights, n, repeat(0))
    for n in range(count):
        pair = np.uint64(start + n)
        distance, kind = given.distances[pair], (own, np.uint64(given.neighbour_type[pair]))
        root, inverse, intervals = math.sqrt(distance), 1 / distance, splines.intervals[kind]
        position = intervals - max(splines.end - root, 0.0) * splines.density[kind]
        interval = min(int(position), intervals - 1)
        firsts[n] = (splines.first_row[kind] + interval) * splines.width
        if root < splines.end:
            weights[n], weights[np.uint64(room + n)] = position - interval, 1 / 6
            weights[np.uint64(2 * room + n)] = splines.density[kind] * root * inverse / 4
        for a in range(3):
            powers[np.uint64((a + 1) * room + n)] = given.vectors[pair, a] * inverse
    for n in range(0, count, LANES):
        t, sixth, half, _ = load_four(weights, n, room)
        s, three, four, six = repeat(1) - t, repeat(3), repeat(4), repeat(6)
        values = s * s * s, four + t * t * (three * t - six), four + s * s * (three * s - six), t * t * t
        slopes = (t - repeat(1)) * s, t * (three * t - four), s * (four - three * s), t * t
        for k in range(4):
            store(weights, k * room + n, values[k] * sixth)
            store(weights, (k + 4) * room + n, slopes[k] * half)
        for k in range(4, len(basis.parent)):
            parent, factor = basis.parent[np.uint64(k)] * room, basis.factor[np.uint64(k)] * room
            store(powers, k * room + n, load(powers, parent + n) * load(powers, factor + n))
    return count


@inlined
def _blend(splines: Splines, scratch: Any, n: int, column: int, row: int) -> Any:
    """Returns a vector of the radial functions of pair `n` if `row` is 0, or of their slopes if it is 4."""
    firsts, weights, _ = scratch
    rows = load_four(splines.coefficients, firsts[np.uint64(n)] + column, splines.width)
    return add_dot(repeat(0), rows, spread_four(weights, row * len(firsts) + n, len(firsts)))


@inlined
def _blend_four(splines: Splines, scratch: Any, n: int, column: int, row: int) -> Any:
    return (
        _blend(splines, scratch, n, column, row),
        _blend(splines, scratch, n + 1, column, row),
        _blend(splines, scratch, n + 2, column, row),
        _blend(splines, scratch, n + 3, column, row),
    )


@inlined
def _multiply(matrix: Sparse, rows: Any, step: int, out: Any, out_step: int, channels: int) -> None:
    """Sets `out` to matrix @ rows. Both are flat, and a row of `channels` starts at each of their steps."""
    for c in range(0, channels, LANES):
        for i in range(len(matrix.starts) - 1):
            total = repeat(0)
            for term in range(matrix.starts[i], matrix.starts[i + 1]):
                total = total + spread(matrix.values, term) * load(rows, matrix.columns[term] * step + c)
            store(out, i * out_step + c, total)


@compiled
def sum_moments(given: Neighbours, chunk: np.ndarray, splines: Splines, basis: Monomials) -> np.ndarray:
    """Returns the (harmonics, chunk, channels) moments. No pair may lie below the splines' start."""
    channels, groups = splines.channels, basis.groups
    scratch, room = _scratch(given, chunk, basis)
    powers, sums = scratch[2], np.empty(len(basis.parent) * channels, np.float32)
    out = np.empty(len(basis.parent) * len(chunk) * channels, np.float32)
    for row, atom in enumerate(chunk):
        sums[:] = 0
        for n in range(0, _prepare(given, atom, splines, basis, scratch), 4):
            for group in range(len(groups) - 1):
                for c in range(0, channels, LANES):
                    radial = _blend_four(splines, scratch, n, group * channels + c, 0)
                    for k in range(groups[group], groups[group + 1]):
                        at = k * channels + c
                        store(sums, at, add_dot(load(sums, at), radial, spread_four(powers, k * room + n, 1)))
        _multiply(basis.to_harmonics, sums, channels, out[row * channels :], len(chunk) * channels, channels)
    return out.reshape(-1, len(chunk), channels)


@compiled
def pull_back(
    given: Neighbours, chunk: np.ndarray, splines: Splines, basis: Monomials, by_moments: Any, out: Any
) -> None:
    """Turns a flat gradient by the result of `sum_moments` into the (pairs, 3) `out`, by the vectors."""
    channels, groups, zeros = splines.channels, basis.groups, (repeat(0), repeat(0), repeat(0), repeat(0))
    scratch, room = _scratch(given, chunk, basis)
    powers, size = scratch[2], len(basis.parent)
    radial, by_distance = np.zeros(channels * room, np.float32), np.zeros(LANES * room, np.float32)
    width = splines.width
    rows = np.empty(8 * width, np.float32)
    # Four monomials are taken at a time, so there are spare rows.
    by_sums, by_powers = np.zeros((size + 3) * channels, np.float32), np.zeros((size + 3) * room, np.float32)
    for row, atom in enumerate(chunk):
        count = _prepare(given, atom, splines, basis, scratch)
        _multiply(
            basis.transposed, by_moments[row * channels :], len(chunk) * channels, by_sums, channels, channels
        )
        for n in range(0, count, 4):
            for j in range(4):
                first = scratch[0][np.uint64(n + j)]
                of_values, of_slopes = (
                    spread_four(scratch[1], n + j, room),
                    spread_four(scratch[1], 4 * room + n + j, room),
                )
                for c in range(0, width, LANES):
                    coefficients = load_four(splines.coefficients, first + c, width)
                    store(rows, 8 * c + j * LANES, add_dot(repeat(0), coefficients, of_values))
                    store(rows, 8 * c + (j + 4) * LANES, add_dot(repeat(0), coefficients, of_slopes))
            totals = zeros
            for group in range(len(groups) - 1):
                for c in range(0, channels, LANES):
                    by_radial, column = zeros, group * channels + c
                    for k in range(groups[group], groups[group + 1]):
                        gradient = load_four(by_sums, k * channels + c, 0)
                        by_radial = add_each(by_radial, gradient, spread_four(powers, k * room + n, 1))
                    totals = add_each(totals, by_radial, load_four(rows, 8 * column + 4 * LANES, LANES))
            store_columns(by_distance, n, room, totals)
            for c in range(0, channels, LANES):  # Only the last group depends on the direction.
                store_columns(radial, c * room + n, room, load_four(rows, 8 * (width - channels + c), LANES))
        for n in range(0, count, LANES):  # From here on, the lanes are pairs and not channels.
            total = repeat(0)
            for c in range(LANES):
                total = total + load(by_distance, c * room + n)
            store(by_powers, n, total)  # The first power is a constant, so its row is free.
            for k in range(1, size, 4):
                totals = multiply_four(by_sums, k * channels, channels, channels, radial, n, room)
                for j in range(4):
                    store(by_powers, (k + j) * room + n, totals[j])
        _to_vectors(given, given.starts[atom], count, basis, powers, by_powers, room, out)


@inlined
def _to_vectors(
    given: Neighbours, start: int, count: int, basis: Monomials, powers: Any, by: Any, room: int, out: Any
) -> None:
    """Writes one centre's rows of `out`. `by` has the gradients by the distance, and by the other powers."""
    for n in range(0, count, LANES):
        for k in range(len(basis.parent) - 1, 3, -1):  # Back through the products of `_prepare`.
            parent, factor = basis.parent[np.uint64(k)] * room, basis.factor[np.uint64(k)] * room
            gradient = load(by, k * room + n)
            store(by, parent + n, load(by, parent + n) + gradient * load(powers, factor + n))
            store(by, factor + n, load(by, factor + n) + gradient * load(powers, parent + n))
    for n in range(count):
        pair, rows = (
            np.uint64(start + n),
            (np.uint64(room + n), np.uint64(2 * room + n), np.uint64(3 * room + n)),
        )
        inverse = 1 / given.distances[pair]
        # A direction does not change along itself, so that part of its gradient is taken out.
        outwards = (
            by[rows[0]] * powers[rows[0]] + by[rows[1]] * powers[rows[1]] + by[rows[2]] * powers[rows[2]]
        )
        for a in range(3):
            out[pair, a] = by[rows[a]] * inverse + (by[n] - outwards * inverse) * powers[rows[a]]


@compiled
def add_wall(given: Neighbours, wall: WallTerms, energies: np.ndarray, gradients: np.ndarray) -> None:
    """Adds half of each pair's `Wall.pair_energies` to its centre, and the slope of that to its gradient."""
    for atom in range(len(energies)):
        own = given.centre_type[atom]
        for pair in range(np.uint64(given.starts[atom]), np.uint64(given.starts[atom + 1])):
            distance, other = given.distances[pair], given.neighbour_type[pair]
            radius = wall.radii[own, other]
            if distance < radius:
                energy = slope = 0.0
                for share, decay in wall.screening:
                    rate = decay * wall.inverse_lengths[own, other]
                    term = share * wall.strengths[own, other] * math.exp(-rate * distance) / (2 * distance)
                    energy, slope = energy + term, slope - term * (rate + 1 / distance)
                span = radius * (1 - wall.full_strength)
                u = min((radius - distance) / span, 1.0)
                switch = u * u * u * (10 + u * (6 * u - 15))
                energies[atom] += energy * switch
                slope = slope * switch - energy * 30 * (u * (1 - u)) ** 2 / span
                for a in range(3):
                    gradients[pair, a] += slope / distance * given.vectors[pair, a]


@compiled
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
