"""The options of `model=se_a`."""

from runner.domains.atomistic.families.deepmd.options import EmbeddingOptions


class SeAOptions(EmbeddingOptions):
    """The options of DeePMD-kit's se_e2_a, all of which DPA-1 has too."""

    family_class = "runner.domains.atomistic.families.se_a.family.SeAFamily"
