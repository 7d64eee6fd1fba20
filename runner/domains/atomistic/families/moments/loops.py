"""Computes the invariants of `Products` and their gradient for dynamics, in loops that Numba compiles.

`mixed` is (harmonics × 3, columns): f, g and h before they are bounded, with a column for each channel of
each atom. The loops take `LANES` columns at a time, and need at least so many.
"""

from typing import Any, NamedTuple

import numpy as np

from runner.domains.atomistic.families.moments.harmonics import degrees_of_rows, quadrature, solid_harmonics
from runner.domains.atomistic.fused.simd import (
    LANES,
    compiled,
    inlined,
    inverse_root,
    load,
    repeat,
    spread,
    store,
)
from runner.domains.atomistic.fused.tables import Sparse


class ProductTable(NamedTuple):
    """The means of Y_k Y_i Y_j over the sphere. Few are not 0, so they cost less than a grid does."""

    means: Sparse
    """Has a row for each k, and the terms with i ≤ j. Those with i = j are halved."""
    first: np.ndarray
    """(terms,): i × `LANES`. `second` has j."""
    second: np.ndarray
    degrees: np.ndarray


def product_table(max_degree: int) -> ProductTable:
    """Returns the table for the harmonics up to a degree."""
    points, weights = quadrature(3 * max_degree)
    values = solid_harmonics(points, max_degree)
    i, j = np.triu_indices(len(values))
    means = Sparse.of((values * weights) @ (values[i] * values[j]).T / (1 + (i == j)))
    return ProductTable(
        means, i[means.columns] * LANES, j[means.columns] * LANES, degrees_of_rows(max_degree)
    )


@inlined
def _project(table: ProductTable, k: int, a: np.ndarray, b: np.ndarray) -> Any:
    """Returns the mean of Y_k a b, for two functions with flat (harmonics, LANES) coefficients."""
    total = repeat(0)
    for term in range(table.means.starts[k], table.means.starts[k + 1]):
        i, j = table.first[term], table.second[term]
        total = total + spread(table.means.values, term) * (load(a, i) * load(b, j) + load(a, j) * load(b, i))
    return total


@inlined
def _bound(mixed: np.ndarray, start: int, out: np.ndarray) -> Any:
    """Fills `out` with one function, given every third row from the flat index `start`. Returns its scale."""
    flat, step, total = mixed.ravel(), 3 * mixed.shape[1], repeat(1)
    for k in range(len(mixed) // 3):
        value = load(flat, start + k * step)
        store(out, k * LANES, value)
        total = total + value * value
    scale = inverse_root(total)
    for at in range(0, len(out), LANES):
        store(out, at, load(out, at) * scale)
    return scale


@compiled
def overlaps(mixed: np.ndarray, table: ProductTable) -> tuple[np.ndarray, np.ndarray]:
    """Returns the flat (degrees, 3, columns) invariants, and the products fg, which `pull_back` needs."""
    size, columns, degrees = len(table.degrees), mixed.shape[1], table.degrees[-1] + 1
    out = np.empty(3 * degrees * columns, np.float32)
    saved = np.empty(((columns + LANES - 1) // LANES, size * LANES), np.float32)
    functions = np.empty((3, size * LANES), np.float32)
    f, g, h = functions[0], functions[1], functions[2]
    for block in range(len(saved)):
        start, products = min(block * LANES, columns - LANES), saved[block]  # The last block may overlap.
        for n in range(3):
            _bound(mixed, n * columns + start, functions[n])
        for degree in range(degrees):
            two = three = four = repeat(0)
            for k in range(degree**2, (degree + 1) ** 2):
                fg, last = _project(table, k, f, g) * repeat(2 * degree + 1), load(h, k * LANES)
                two, three, four = two + load(f, k * LANES) * last, three + fg * last, four + fg * fg
                store(products, k * LANES, fg)
            for n, total in enumerate((two, three, four)):
                store(out, (3 * degree + n) * columns + start, total)
    return out, saved


@compiled
def pull_back(
    mixed: np.ndarray, table: ProductTable, saved: np.ndarray, by_overlaps: np.ndarray
) -> np.ndarray:
    """Turns a gradient by the result of `overlaps` into a flat one by `mixed`."""
    size, columns = len(table.degrees), mixed.shape[1]
    out, rows = np.empty(mixed.size, np.float32), np.empty((7, size * LANES), np.float32)
    f, g, h, by_f, by_g, by_h, by_fg = rows[0], rows[1], rows[2], rows[3], rows[4], rows[5], rows[6]
    for block in range(len(saved)):
        start, products = min(block * LANES, columns - LANES), saved[block]
        scales = (
            _bound(mixed, start, f),
            _bound(mixed, columns + start, g),
            _bound(mixed, 2 * columns + start, h),
        )
        for k, degree in enumerate(table.degrees):
            at, first = k * LANES, 3 * degree * columns + start
            two, three = load(by_overlaps, first), load(by_overlaps, first + columns)
            fg, four = load(products, at), load(by_overlaps, first + 2 * columns)
            store(by_f, at, two * load(h, at))
            store(by_h, at, two * load(f, at) + three * fg)
            store(by_fg, at, (three * load(h, at) + four * (fg + fg)) * repeat(2 * degree + 1))
        for k in range(size):
            store(by_f, k * LANES, load(by_f, k * LANES) + _project(table, k, by_fg, g))
            store(by_g, k * LANES, _project(table, k, by_fg, f))
        for n in range(3):  # Back through `_bound`.
            values, gradient, along = rows[n], rows[n + 3], repeat(0)
            for at in range(0, size * LANES, LANES):
                along = along + load(values, at) * load(gradient, at)
            for k in range(size):
                across = load(gradient, k * LANES) - along * load(values, k * LANES)
                store(out, (3 * k + n) * columns + start, across * scales[n])
    return out
