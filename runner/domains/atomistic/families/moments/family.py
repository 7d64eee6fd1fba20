"""The family of the moments network."""

import logging
from typing import Any

import numpy as np

from runner.contracts import deviation
from runner.domains.atomistic.families.moments.form import NetworkMoments
from runner.domains.atomistic.families.moments.slots import MomentRules
from runner.domains.atomistic.model import Family, Reach, SizedModel, SizingFacts

log = logging.getLogger(__name__)


class MomentsFamily(Family):
    """The family of `model=moments`."""

    has_all_heads = True
    moment_form = NetworkMoments

    def neighbours(self, options: Any) -> MomentRules:
        return MomentRules(options)

    def reach(self, model: Any) -> Reach:
        return Reach(1, gathers_at_centre=True)
