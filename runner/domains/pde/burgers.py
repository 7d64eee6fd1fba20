"""Generates solutions of Burgers' equation, u_t + u u_x = ν u_xx, on the periodic unit interval."""

from functools import lru_cache
from typing import Any

import numpy as np

from runner.contracts import OptionError, derive_key
from runner.domains.pde.data import FieldData
from runner.domains.pde.options import BurgersOptions
from runner.domains.pde.source import Form, Sample
from runner.domains.pde.windows import FrameWindows

_CACHE_BYTES = 1 << 30
_FEWEST_POINTS, _WAVES = 512, 8


def solve(start: np.ndarray, viscosity: float, times: np.ndarray) -> np.ndarray:
    """Returns the solution, shaped (times, points), for an initial state `start` whose mean is zero.

    It uses the Cole–Hopf transform: u = −2ν φ_x / φ, where φ solves the heat equation.
    """
    waves = 2j * np.pi * np.arange(len(start) // 2 + 1)
    integral = np.fft.irfft(np.r_[0, np.fft.rfft(start)[1:] / waves[1:]], len(start))
    spectra = np.fft.rfft(np.exp(-integral / (2 * viscosity))) * np.exp(viscosity * np.outer(times, waves**2))
    return -2 * viscosity * np.fft.irfft(spectra * waves, len(start)) / np.fft.irfft(spectra, len(start))


class _Solutions:
    """Trajectories from random smooth initial states, with the interface of `Records`.

    Each trajectory is solved when it is first read, on a grid of at least `_FEWEST_POINTS` points.
    """

    path = "generated"

    def __init__(self, options: BurgersOptions, split: str, count: int) -> None:
        self._options, self._split, self.count = options, split, count
        self._times = np.linspace(0, 1, options.frames)[:: options.time_subsample]
        self.num_frames, size = len(self._times), options.resolution
        step = float(f"{options.time_subsample / (options.frames - 1):.6g}")
        self.form = Form(
            (size,), 0, 1, 1, input_names=(), output_names=("u",), vectors=[["u"]], time_step=step
        )
        self._solution = lru_cache(_CACHE_BYTES // (8 * size * self.num_frames))(self._solve)

    def _solve(self, index: int) -> np.ndarray:
        options, numbers = self._options, np.arange(1, _WAVES + 1)
        generator = np.random.default_rng(derive_key("burgers", options.seed, self._split, index))
        amplitudes = generator.standard_normal((_WAVES, 2)) @ [1, 1j] * 0.5 / (1 + numbers**2)
        refinement = -(-_FEWEST_POINTS // options.resolution)
        start = np.fft.irfft(np.r_[0, amplitudes / 2], refinement * options.resolution, norm="forward")
        return solve(start, options.viscosity, self._times)[:, ::refinement, None].copy()

    def sample(self, index: int, frames: range) -> Sample:
        """Returns the given frames of one trajectory."""
        y, size = self._solution(index)[frames.start : frames.stop], self._options.resolution
        ticks = {"x": np.arange(size) / size, "t": self._times[frames.start : frames.stop]}
        return Sample(y[0, :, :0], y, f"generated trajectory {index}", ticks=ticks)


class Burgers(FieldData):
    """Generated trajectories of Burgers' equation in one dimension (`data=burgers`)."""

    def __init__(self, **options: Any) -> None:
        self.options = chosen = BurgersOptions.parse(options)
        self.train = _source(chosen, "train", chosen.num_train, chosen.history + chosen.rollout_steps)
        self.val = _source(chosen, "val", chosen.num_val)
        self.test = _source(chosen, "test", chosen.num_test) if chosen.num_test else None


def _source(options: BurgersOptions, split: str, count: int, length: int | None = None) -> FrameWindows:
    solutions = _Solutions(options, split, count)
    if (length or 0) > solutions.num_frames:
        problem = (
            f"together with data.rollout_steps, that is more than the {solutions.num_frames} frames of a "
            "trajectory. Lower one of them, or raise data.frames."
        )
        raise OptionError("data.history", options.history, problem)
    keys = ("resolution", "frames", "viscosity", "seed", "time_subsample")
    return FrameWindows(
        [solutions], range(count), length, ["burgers", split, length, *(getattr(options, k) for k in keys)]
    )
