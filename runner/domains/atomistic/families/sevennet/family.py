"""The family of SevenNet, which is set up like any custom network that brings trained weights."""

from runner.contracts import Recipe
from runner.domains.atomistic.families.own.family import CustomFamily
from runner.domains.atomistic.families.sevennet.model import published_elements
from runner.domains.atomistic.model import parse_options


class SevenNetFamily(CustomFamily):
    """The family of `model=sevennet`."""

    def published_types(self, model: Recipe) -> list[str]:
        return published_elements(parse_options(model).pretrained)
