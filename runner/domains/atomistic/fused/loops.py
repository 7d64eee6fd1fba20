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
    powers = np.ones(len(basis.parent) * room, np.float32)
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
def _blend(splines: Splines, scratch: Any, n: int, column: int) -> Any:
    """Returns the vector of the radial functions of pair `n` that starts at `column`."""
    firsts, weights, _ = scratch
    rows = load_four(splines.coefficients, firsts[np.uint64(n)] + column, splines.width)
    return add_dot(repeat(0), rows, spread_four(weights, n, len(firsts)))


@inlined
def _multiply(matrix: Sparse, rows: np.ndarray, out: np.ndarray, channels: int) -> None:
    """Sets `out` to matrix @ rows. Both are flat, and have `channels` columns."""
    for c in range(0, channels, LANES):
        for i in range(len(matrix.starts) - 1):
            total = repeat(0)
            for term in range(matrix.starts[i], matrix.starts[i + 1]):
                total = total + spread(matrix.values, term) * load(rows, matrix.columns[term] * channels + c)
            store(out, i * channels + c, total)


@compiled
def sum_moments(given: Neighbours, chunk: np.ndarray, splines: Splines, basis: Monomials) -> np.ndarray:
    """Returns the (chunk, harmonics, channels) moments. No pair may lie below the splines' start."""
    channels, groups, size = splines.channels, basis.groups, len(basis.parent)
    scratch, room = _scratch(given, chunk, basis)
    powers, sums = scratch[2], np.empty(size * channels, np.float32)
    out = np.empty((len(chunk), size * channels), np.float32)
    for row, atom in enumerate(chunk):
        sums[:] = 0
        for n in range(0, _prepare(given, atom, splines, basis, scratch), 4):
            for group in range(len(groups) - 1):
                for c in range(0, channels, LANES):
                    column = group * channels + c
                    radial = (
                        _blend(splines, scratch, n, column),
                        _blend(splines, scratch, n + 1, column),
                        _blend(splines, scratch, n + 2, column),
                        _blend(splines, scratch, n + 3, column),
                    )
                    for k in range(groups[group], groups[group + 1]):
                        at = k * channels + c
                        store(sums, at, add_dot(load(sums, at), radial, spread_four(powers, k * room + n, 1)))
        _multiply(basis.to_harmonics, sums, out[row], channels)
    return out.reshape(len(chunk), size, channels)


@inlined
def _look_up(splines: Splines, scratch: Any, n: int, out: np.ndarray) -> None:
    """Fills the flat (vectors of a row, 2, 4, LANES) `out` with the functions and slopes of four pairs."""
    (firsts, weights, _), room, width = scratch, len(scratch[0]), splines.width
    for j in range(4):
        first, of_values = firsts[np.uint64(n + j)], spread_four(weights, n + j, room)
        of_slopes = spread_four(weights, 4 * room + n + j, room)
        for c in range(0, width, LANES):
            coefficients = load_four(splines.coefficients, first + c, width)
            store(out, 8 * c + j * LANES, add_dot(repeat(0), coefficients, of_values))
            store(out, 8 * c + (j + 4) * LANES, add_dot(repeat(0), coefficients, of_slopes))


@compiled
def pull_back(
    given: Neighbours, chunk: np.ndarray, splines: Splines, basis: Monomials, by_moments: Any, out: Any
) -> None:
    """Turns a (chunk, harmonics × channels) gradient by the moments into the (pairs, 3) `out`, by vectors."""
    channels, groups, size = splines.channels, basis.groups, len(basis.parent)
    scratch, room = _scratch(given, chunk, basis)
    powers, rows = scratch[2], np.empty(8 * splines.width, np.float32)
    radial, by_distance = np.zeros(channels * room, np.float32), np.zeros(LANES * room, np.float32)
    # Four monomials are taken at a time, so there are spare rows.
    by_sums, by_powers = np.zeros((size + 3) * channels, np.float32), np.zeros((size + 3) * room, np.float32)
    for row, atom in enumerate(chunk):
        count = _prepare(given, atom, splines, basis, scratch)
        _multiply(basis.transposed, by_moments[row], by_sums, channels)
        for n in range(0, count, 4):
            _look_up(splines, scratch, n, rows)
            totals = zeros = repeat(0), repeat(0), repeat(0), repeat(0)
            for group in range(len(groups) - 1):
                for c in range(0, channels, LANES):
                    by_radial, column = zeros, group * channels + c
                    for k in range(groups[group], groups[group + 1]):
                        gradient = load_four(by_sums, k * channels + c, 0)
                        by_radial = add_each(by_radial, gradient, spread_four(powers, k * room + n, 1))
                    totals = add_each(totals, by_radial, load_four(rows, 8 * column + 4 * LANES, LANES))
            store_columns(by_distance, n, room, totals)
            for c in range(0, channels, LANES):  # Only the last group depends on the direction.
                values = load_four(rows, 8 * (splines.width - channels + c), LANES)
                store_columns(radial, c * room + n, room, values)
        for n in range(0, count, LANES):  # From here on, the lanes are pairs and not channels.
            total = repeat(0)
            for c in range(LANES):
                total = total + load(by_distance, c * room + n)
            store(by_powers, n, total)  # The first power is a constant, so its row is free.
            for k in range(1, size, 4):
                totals = multiply_four(by_sums, k * channels, channels, channels, radial, n, room)
                for j in range(4):
                    store(by_powers, (k + j) * room + n, totals[j])
            for k in range(size - 1, 3, -1):  # Back through the products of `_prepare`.
                parent, factor = basis.parent[np.uint64(k)] * room + n, basis.factor[np.uint64(k)] * room + n
                by_product = load(by_powers, k * room + n)
                store(by_powers, parent, load(by_powers, parent) + by_product * load(powers, factor))
                store(by_powers, factor, load(by_powers, factor) + by_product * load(powers, parent))
        for n in range(count):
            pair, outwards = np.uint64(given.starts[atom] + n), np.float32(0)
            inverse = 1 / given.distances[pair]
            places = np.uint64(room + n), np.uint64(2 * room + n), np.uint64(3 * room + n)
            for at in places:
                outwards += by_powers[at] * powers[at]
            # A direction does not change along itself, so that part of its gradient is taken out.
            for a, at in enumerate(places):
                out[pair, a] = by_powers[at] * inverse + (by_powers[n] - outwards * inverse) * powers[at]


@compiled
def add_wall(given: Neighbours, wall: WallTerms, energies: np.ndarray, gradients: np.ndarray) -> None:
    """Adds half of each pair's `Wall.pair_energies` to its centre, and the slope of that to its gradient."""
    reach = wall.radii.max()
    for atom in range(len(energies)):
        for pair in range(np.uint64(given.starts[atom]), np.uint64(given.starts[atom + 1])):
            distance = given.distances[pair]
            if distance >= reach:
                continue
            own, other = given.centre_type[atom], given.neighbour_type[pair]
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
