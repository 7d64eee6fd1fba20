"""Learning without labels: displace atoms at random, and predict the way back."""

import dataclasses
from functools import partial
from typing import Any

import numpy as np

from runner.domains.atomistic.config.losses import DenoiseLossOptions
from runner.domains.atomistic.data.frames import Frame
from runner.domains.atomistic.graph import GraphRules
from runner.domains.atomistic.model import output_fields
from runner.domains.atomistic.training.losses.terms import Loss, StoredWidth, Term, smooth_absolute


class DenoiseLoss(Loss):
    heads = ("denoise",)
    moves_atoms = True

    def __init__(self, **options: Any) -> None:
        self.options = DenoiseLossOptions.parse(options)

    def terms(self, rules: GraphRules, stored_width: StoredWidth) -> list[Term]:
        term = Term(
            name="coord",
            metric="coord",
            unit="Å",
            label=output_fields(rules.options.fitting)[1],
            weights=(1.0, 1.0),
            penalty=partial(smooth_absolute, beta=self.options.beta),
            is_main=True,
        )
        return [term]

    def corrupt(self, frame: Frame, key: int) -> Frame:
        generator = np.random.default_rng(key)
        is_moved = generator.random((len(frame.types), 1)) < self.options.corrupt_ratio
        noise = generator.normal(0, self.options.noise_std, frame.coord.shape) * is_moved
        arrays = frame.arrays | {"atom_displacement": np.where(is_moved, -noise, np.nan)}
        return dataclasses.replace(frame, coord=frame.coord + noise, arrays=arrays, key=None)
