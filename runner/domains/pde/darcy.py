"""Generates Darcy flow in random two-phase media: −∇·(a∇u) = 1 on the unit square, with u = 0 around it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.fft import idctn
from scipy.linalg import solveh_banded

from runner.contracts import derive_key, fingerprint
from runner.domains.pde.data import FieldData
from runner.domains.pde.options import DarcyOptions
from runner.domains.pde.source import FieldSource, Form, Sample

_CACHE_BYTES = 1 << 30


def gaussian_field(size: int, generator: np.random.Generator) -> np.ndarray:
    """Draws a (size, size) field with a covariance proportional to (−Δ + 9)⁻², under Neumann conditions."""
    squares = np.arange(size) ** 2
    spectrum = (
        3 * size * generator.standard_normal((size, size)) / (np.pi**2 * (squares[:, None] + squares) + 9)
    )
    spectrum[0, 0] = 0
    return idctn(spectrum, norm="ortho")


def solve(coefficient: np.ndarray, forcing: np.ndarray | float = 1.0) -> np.ndarray:
    """Returns u on the nodes of `coefficient`, by five-point differences and a banded Cholesky solver."""
    inner = len(coefficient) - 2
    down = (coefficient[1:, 1:-1] + coefficient[:-1, 1:-1]) / 2
    right = (coefficient[1:-1, 1:] + coefficient[1:-1, :-1]) / 2
    bands = np.zeros((inner + 1, inner, inner))
    bands[0] = down[1:] + down[:-1] + right[:, 1:] + right[:, :-1]
    bands[1, :, :-1] = -right[:, 1:-1]
    bands[inner, :-1] = -down[1:-1]
    load = np.broadcast_to(forcing, coefficient.shape)[1:-1, 1:-1] / (inner + 1) ** 2
    return np.pad(
        solveh_banded(bands.reshape(inner + 1, -1), load.ravel(), lower=True).reshape(inner, inner), 1
    )


class DarcySource(FieldSource):
    """Solves each sample when it is first read, and remembers up to 1 GiB of them."""

    def __init__(self, options: DarcyOptions, split: str, count: int) -> None:
        self._identity = ("darcy", options.resolution, options.seed, split)
        self._count, self._size = count, options.resolution
        self._sample = lru_cache(_CACHE_BYTES // (16 * self._size**2))(self._generate)
        self.form = Form((self._size, self._size), 1, 1, 2)

    def __len__(self) -> int:
        return self._count

    def read(self, ids: Sequence[int]) -> list[Sample]:
        return [self._sample(index) for index in ids]

    def fingerprint(self) -> str:
        # The first medium shows a change in the generator itself.
        return fingerprint([*self._identity, self._count, self._coefficient(0).tobytes().hex()])

    def _coefficient(self, index: int) -> np.ndarray:
        generator = np.random.default_rng(derive_key(*self._identity, index))
        return np.where(gaussian_field(self._size, generator) >= 0, 12.0, 3.0)

    def _generate(self, index: int) -> Sample:
        coefficient = self._coefficient(index)
        return Sample(coefficient[..., None], solve(coefficient)[..., None], f"generated sample {index}")


class Darcy(FieldData):
    """Generated pairs of a medium's permeability and its pressure field (`data=darcy`)."""

    def __init__(self, **options: Any) -> None:
        self.options = chosen = DarcyOptions.parse(options)
        self.train = DarcySource(chosen, "train", chosen.num_train)
        self.val = DarcySource(chosen, "val", chosen.num_val)
        self.test = DarcySource(chosen, "test", chosen.num_test) if chosen.num_test else None
