"""Turns moments into energies and their gradient for dynamics, in one loop that Numba compiles.

It computes `Products` and a head with SiLU. The lanes of a vector are the atoms of a block, whose numbers all
stay in the cache. A row of an array of the block is one vector, and such arrays are flat.
"""

from typing import Any, NamedTuple

import numpy as np

from runner.domains.atomistic.families.moments.harmonics import degrees_of_rows, quadrature, solid_harmonics
from runner.domains.atomistic.families.moments.model import SCALAR_SCALE
from runner.domains.atomistic.fused.simd import (
    LANES,
    compiled,
    inlined,
    inverse_root,
    load,
    load_four,
    multiply_four,
    repeat,
    spread,
    store,
    store_columns,
)
from runner.domains.atomistic.fused.tables import Sparse
from runner.domains.atomistic.model.layers import FittingNet


class ProductTable(NamedTuple):
    """The constants of `Products`."""

    mixing: np.ndarray
    """(degrees, 3 × channels rounded up to fours, radial functions)"""
    unmixing: np.ndarray
    """The same, with the last two axes swapped."""
    width: int
    """The number of radial functions before they were padded to whole vectors."""
    channels: int
    means: Sparse
    """The means of Y_k Y_i Y_j over the sphere, with a row for each k, i ≤ j, and half the value if i = j.

    Few are not 0, so they cost less than a grid does.
    """
    first: np.ndarray
    """(terms,): i × `LANES`. `second` has j."""
    second: np.ndarray
    degrees: np.ndarray
    scalar_scale: float = SCALAR_SCALE


def product_table(weights: np.ndarray) -> ProductTable:
    """Returns the table, given the (degrees, radial functions, 3 × channels) weights that mix the moments."""
    max_degree, (_, width, rows) = len(weights) - 1, weights.shape
    points, shares = quadrature(3 * max_degree)
    values = solid_harmonics(points, max_degree)
    i, j = np.triu_indices(len(values))
    means = Sparse.of((values * shares) @ (values[i] * values[j]).T / (1 + (i == j)))
    padded = np.pad(weights, [(0, 0), (0, -width % LANES), (0, -rows % 4)])
    ends = i[means.columns] * LANES, j[means.columns] * LANES
    return ProductTable(
        padded.swapaxes(1, 2).copy(), padded, width, rows // 3, means, *ends, degrees_of_rows(max_degree)
    )


class NetTable(NamedTuple):
    """The layers of a `FittingNet`, padded with zeros to one size. The last of them gives the energy."""

    widths: np.ndarray
    weights: np.ndarray
    """(layers, size, size), from inputs to outputs. `transposed` has the last two axes swapped."""
    transposed: np.ndarray
    biases: np.ndarray
    """(layers, size × LANES), as is each layer's `dt`."""
    dt: np.ndarray
    has_skip: np.ndarray


def net_table(net: FittingNet) -> NetTable:
    """Returns the table of a net with one output."""
    layers: list[Any] = list(net)
    widths = np.array([each.in_features for each in layers] + [1])
    size = widths.max() + LANES
    weights = np.zeros((len(layers), size, size), np.float32)
    biases, dt = np.ones((2, len(layers), size), np.float32)
    for n, layer in enumerate(layers):
        rows = slice(layer.out_features)
        weights[n, rows, : layer.in_features], biases[n, rows] = layer.weight.detach(), layer.bias.detach()
        if getattr(layer, "dt", None) is not None:
            dt[n, rows] = layer.dt.detach()
    has_skip = np.array([getattr(each, "has_skip", False) for each in layers])
    return NetTable(
        widths, weights, weights.swapaxes(1, 2).copy(), biases.repeat(LANES, 1), dt.repeat(LANES, 1), has_skip
    )


@inlined
def _apply(
    matrix: np.ndarray, num_rows: int, num_columns: int, rows: Any, step: int, out: Any, out_step: int
) -> None:
    """Sets `out` to matrix @ rows, in whole fours of rows. The steps are those between the rows of each."""
    flat, stride = matrix.ravel(), matrix.shape[1]
    for row in range(0, num_rows, 4):
        totals = multiply_four(flat, row * stride, stride, num_columns, rows, 0, step)
        for j in range(4):
            store(out, (row + j) * out_step, totals[j])


@inlined
def _project(table: ProductTable, k: int, functions: np.ndarray, a: int, b: int, c: int) -> Any:
    """Returns the means of Y_k a b and of Y_k a c, given where the rows of these three functions start."""
    with_b = with_c = repeat(0)
    for term in range(table.means.starts[k], table.means.starts[k + 1]):
        i, j, mean = table.first[term], table.second[term], spread(table.means.values, term)
        a_i, a_j = load(functions, a + i), load(functions, a + j)
        with_b = with_b + mean * (a_i * load(functions, b + j) + a_j * load(functions, b + i))
        with_c = with_c + mean * (a_i * load(functions, c + j) + a_j * load(functions, c + i))
    return with_b, with_c


@inlined
def _overlaps(table: ProductTable, functions: np.ndarray, scales: np.ndarray, out: np.ndarray) -> None:
    """Bounds f, g and h in the (4, channels, harmonics) `functions`, adds fg, and writes the invariants."""
    length, channels = len(table.degrees) * LANES, table.channels
    for n in range(3 * channels):
        total = repeat(1)
        for at in range(n * length, (n + 1) * length, LANES):
            total = total + load(functions, at) * load(functions, at)
        store(scales, n * LANES, inverse_root(total))
        for at in range(n * length, (n + 1) * length, LANES):
            store(functions, at, load(functions, at) * load(scales, n * LANES))
    for c in range(channels):
        f, step = c * length, channels * length
        for degree in range(len(table.mixing)):
            two = three = four = repeat(0)
            for k in range(degree**2, (degree + 1) ** 2):
                at = f + k * LANES
                fg = _project(table, k, functions, f, f + step, f)[0] * repeat(2 * degree + 1)
                h = load(functions, at + 2 * step)
                two, three, four = two + load(functions, at) * h, three + fg * h, four + fg * fg
                store(functions, at + 3 * step, fg)
            for n, total in enumerate((two, three, four)):
                store(out, ((3 * degree + n) * channels + c) * LANES, total)


@inlined
def _pull_back(table: ProductTable, functions: Any, scales: Any, by_overlaps: Any, out: np.ndarray) -> None:
    """Turns a gradient by the invariants of `_overlaps` into one by f, g and h before their bound."""
    length, channels = len(table.degrees) * LANES, table.channels
    for c in range(channels):
        f, step = c * length, channels * length
        for k, degree in enumerate(table.degrees):
            at, first = f + k * LANES, (3 * degree * channels + c) * LANES
            two, three = load(by_overlaps, first), load(by_overlaps, first + channels * LANES)
            four = load(by_overlaps, first + 2 * channels * LANES)
            own, _, h, fg = load_four(functions, at, step)
            store(out, at, two * h)
            store(out, at + 2 * step, two * own + three * fg)
            # The gradient by fg takes the place of fg.
            store(functions, at + 3 * step, (three * h + four * (fg + fg)) * repeat(2 * degree + 1))
        for k in range(len(table.degrees)):
            by_f, by_g = _project(table, k, functions, f + 3 * step, f + step, f)
            store(out, f + k * LANES, load(out, f + k * LANES) + by_f)
            store(out, f + k * LANES + step, by_g)
    for n in range(3 * channels):
        along = repeat(0)
        for at in range(n * length, (n + 1) * length, LANES):
            along = along + load(functions, at) * load(out, at)
        for at in range(n * length, (n + 1) * length, LANES):
            store(out, at, (load(out, at) - along * load(functions, at)) * load(scales, n * LANES))


@inlined
def _sigmoid(z: float) -> float:
    """Has an error below 1e-9. LLVM vectorises this form of exp(−z), and not the library's."""
    x = min(z, 40.0) * (-1 / 256)
    power = 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24))))
    for _ in range(8):
        power *= power
    return 1 / (1 + power)


@inlined
def _head(net: NetTable, values: np.ndarray, slopes: np.ndarray) -> Any:
    """Returns the energies for the features in `values[0]`, which it replaces by the gradient."""
    widths, last = net.widths, len(net.weights) - 1
    for n in range(last + 1):
        inputs, outputs, slope, bias, dt = values[n], values[n + 1], slopes[n], net.biases[n], net.dt[n]
        _apply(net.weights[n], widths[n + 1], widths[n], inputs, LANES, outputs, LANES)
        for at in range(widths[n + 1] * LANES if n < last else 0):
            z = outputs[at] + bias[at]
            gate = np.float32(_sigmoid(z))
            outputs[at], slope[at] = z * gate * dt[at], (gate + z * (gate - gate * gate)) * dt[at]
        for at in range(0, widths[n + 1] * LANES * net.has_skip[n], LANES):
            store(outputs, at, load(outputs, at) + load(inputs, at % (widths[n] * LANES)))
    energies = load(values[-1], 0) + load(net.biases[last], 0)
    values[-1, :LANES] = slopes[last, :LANES] = 1
    for n in range(last, -1, -1):
        by_inputs, by_outputs, slope = values[n], values[n + 1], slopes[n]
        for at in range(widths[n + 1] * LANES):
            slope[at] *= by_outputs[at]
        _apply(net.transposed[n], widths[n], widths[n + 1], slope, LANES, by_inputs, LANES)
        for at in range(0, widths[n + 1] * LANES * net.has_skip[n], LANES):
            source = at % (widths[n] * LANES)
            store(by_inputs, source, load(by_inputs, source) + load(by_outputs, at))
    return energies


@compiled
def differentiate(moments: np.ndarray, others: np.ndarray, table: ProductTable, net: NetTable) -> np.ndarray:
    """Returns the (atoms,) energies, and replaces the (atoms, harmonics, width) moments by the gradient.

    The atoms and the width must fill whole vectors. The (atoms, any) `others` are the last inputs of the net.
    """
    (count, size, width), flat = moments.shape, moments.reshape(-1)
    length, rows, products = size * LANES, table.mixing.shape[1], table.width * LANES
    functions = np.zeros((rows + table.channels) * length, np.float32)
    by_mixed = np.zeros_like(functions)
    turned, scales = np.empty(width * LANES, np.float32), np.empty(rows * LANES, np.float32)
    values, slopes = np.zeros((len(net.widths), net.biases.shape[1]), np.float32), np.zeros_like(net.biases)
    features, energies, scale = values[0], np.empty(count, np.float32), np.float32(table.scalar_scale)
    for start in range(0, count, LANES):
        for k in range(size - 1, -1, -1):  # This leaves the moments of degree 0 in `turned`.
            for n in range(0, LANES, 4):
                for c in range(0, width, LANES):
                    four = load_four(flat, ((start + n) * size + k) * width + c, size * width)
                    store_columns(turned, c * LANES + n, LANES, four)
            _apply(table.mixing[table.degrees[k]], rows, width, turned, LANES, functions[k * LANES :], length)
        for at in range(products):
            features[at] = scale * turned[at]
        _overlaps(table, functions, scales, features[products:])
        for j in range(others.shape[1]):
            for n in range(LANES):
                features[(net.widths[0] - others.shape[1] + j) * LANES + n] = others[start + n, j]
        store(energies, start, _head(net, values, slopes))
        _pull_back(table, functions, scales, features[products:], by_mixed)
        for k, degree in enumerate(table.degrees):
            _apply(table.unmixing[degree], width, rows, by_mixed[k * LANES :], length, turned, LANES)
            for at in range(0 if k else products):
                turned[at] += scale * features[at]
            for c in range(0, width, 4):
                four = load_four(turned, c * LANES, LANES)
                store_columns(flat, (start * size + k) * width + c, size * width, four)
    return energies
