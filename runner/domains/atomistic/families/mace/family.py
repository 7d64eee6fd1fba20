"""The family of MACE, which is set up like any custom network."""

from typing import Any

from runner.domains.atomistic.families.own.family import CustomFamily
from runner.domains.atomistic.model import Reach


class MaceFamily(CustomFamily):
    """The family of `model=mace`."""

    def reach(self, model: Any) -> Reach:
        return Reach(model.network.options.num_interactions)
