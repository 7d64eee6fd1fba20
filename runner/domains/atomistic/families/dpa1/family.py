"""The family of DPA-1."""

from typing import Any, ClassVar

from runner.domains.atomistic.config.models import revise
from runner.domains.atomistic.families.deepmd.family import DeepmdFamily
from runner.domains.atomistic.families.dpa1.deepmd_io import Dpa1Reader, Dpa1Writer
from runner.domains.atomistic.model import SizedModel, SizingFacts


class Dpa1Family(DeepmdFamily):
    """The family of `model=dpa1` and `model=dpa1_v2`."""

    deepmd_types: ClassVar = {"se_atten": "dpa1", "dpa1": "dpa1", "se_atten_v2": "dpa1_v2"}
    reader_class = Dpa1Reader
    writer_class = Dpa1Writer

    def size(self, options: Any, facts: SizingFacts) -> SizedModel:
        """Also records that there is no embedding table, whose options DPA-1 shares with se_a."""
        return super().size(revise(options, tabulate=False, tabulate_from=None), facts)
