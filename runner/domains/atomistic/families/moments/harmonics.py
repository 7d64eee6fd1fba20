"""Real spherical harmonics, with their gradients and their products.

The harmonics of degree l fill the rows l² to (l + 1)² − 1, and are scaled so that their squares sum to 1.
Those of degree 1 are x, y and z.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor, nn


def solid_harmonics(points: np.ndarray, max_degree: int) -> np.ndarray:
    """Returns the (harmonics, points) polynomials rˡ Y_lm at (3, points), by their textbook recurrence."""
    x, y, z = points
    squared = x * x + y * y + z * z
    rows = [{0: np.ones_like(x)}]
    for n in range(max_degree):
        last, before = rows[n], rows[n - 1] if n else {}
        row = {
            m: ((2 * n + 1) * z * last[m] - math.sqrt(n * n - m * m) * squared * before.get(m, 0))
            / math.sqrt((n + 1) ** 2 - m * m)
            for m in last
        }
        scale = math.sqrt((2 * n + 1) / (2 * n + 2)) if n else 1
        cosine, sine = last[n], last[-n] if n else 0
        rows.append(row | {n + 1: scale * (x * cosine - y * sine), -n - 1: scale * (y * cosine + x * sine)})
    return np.stack([row[m] for row in rows for m in sorted(row, key=lambda m: (-abs(m), -m))])


def degrees_of_rows(max_degree: int) -> np.ndarray:
    """Returns the (harmonics,) degree of each row."""
    degrees = np.arange(max_degree + 1)
    return degrees.repeat(2 * degrees + 1)


def quadrature(degree: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns (3, points) directions and their weights, which average polynomials up to `degree` exactly."""
    heights, weights = np.polynomial.legendre.leggauss(degree // 2 + 1)
    angles = np.linspace(0, 2 * np.pi, degree + 1, endpoint=False)
    z, angle = (grid.ravel() for grid in np.meshgrid(heights, angles, indexing="ij"))
    radius = np.sqrt(1 - z * z)
    points = np.stack([radius * np.cos(angle), radius * np.sin(angle), z])
    return points, weights.repeat(len(angles)) / (2 * len(angles))


@functools.cache
def derivative_table(max_degree: int) -> np.ndarray:
    """Returns the (harmonics, 3, max_degree²) numbers D, with ∂(rˡ Y_k)/∂x_a = Σ_j D[k, a, j] rˡ⁻¹ Y_j."""
    points, weights = quadrature(2 * max_degree)
    # A step along the imaginary axis differentiates a polynomial to the last digit.
    steps = 1e-30j * np.eye(3)[:, :, None]
    slopes = np.stack([solid_harmonics(points + step, max_degree).imag / 1e-30 for step in steps], 1)
    lower = solid_harmonics(points, max_degree - 1) * (2 * degrees_of_rows(max_degree - 1)[:, None] + 1)
    table = (slopes * weights) @ lower.T
    return np.where(np.abs(table) < 1e-12, 0, table)


class Harmonics(nn.Module):
    """Evaluates the harmonics up to `max_degree`, and multiplies functions that are expanded in them."""

    derivatives: Tensor
    to_grid: Tensor
    from_grid: Tensor
    degree_sums: Tensor
    """(degrees, harmonics): 1 where a row has that degree."""

    def __init__(self, max_degree: int) -> None:
        super().__init__()
        self.max_degree = max_degree
        degrees = degrees_of_rows(max_degree)
        points, weights = quadrature(3 * max_degree)
        on_grid = solid_harmonics(points, max_degree)
        constants = {
            "derivatives": derivative_table(max_degree),
            "to_grid": on_grid.T,
            "from_grid": on_grid * weights * (2 * degrees[:, None] + 1),
            "degree_sums": degrees == np.arange(max_degree + 1)[:, None],
        }
        for name, values in constants.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.get_default_dtype()), False)

    def forward(self, directions: Tensor) -> Tensor:
        """Returns the (harmonics, pairs) values, given (3, pairs) directions."""
        rows = [torch.ones_like(directions[:1])]
        for n in range(1, self.max_degree + 1):
            # Euler's theorem: a polynomial of degree n is the direction times its gradient, over n.
            table = self.derivatives[n * n : (n + 1) ** 2, :, (n - 1) ** 2 : n * n].flatten(1) / n
            rows.append(table @ (directions[:, None] * rows[-1]).flatten(0, 1))
        return torch.cat(rows)

    def pull_back(self, gradient: Tensor, values: Tensor) -> Tensor:
        """Turns a (harmonics, pairs) gradient by the `values` of `forward` into one by its directions."""
        by_lower = (self.derivatives.flatten(1).T @ gradient).unflatten(0, (3, -1))
        return (by_lower * values[: self.max_degree**2]).sum(1)

    def product(self, first: Tensor, second: Tensor) -> Tensor:
        """Multiplies functions on the sphere, given and returned as (harmonics, functions) coefficients."""
        return self.from_grid @ ((self.to_grid @ first) * (self.to_grid @ second))
