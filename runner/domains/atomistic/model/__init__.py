"""What all models of atoms share: the base class, heads, layers, derivatives and the `Family` contract."""

from runner.domains.atomistic.model.atomic import AtomicModel
from runner.domains.atomistic.model.family import Family, Reach, SizedModel, SizingFacts
from runner.domains.atomistic.model.heads import Features, OutputBias, output_fields
from runner.domains.atomistic.model.layers import EmbeddingNet, Linear, lengths, switch

__all__ = [
    "AtomicModel",
    "EmbeddingNet",
    "Family",
    "Features",
    "Linear",
    "OutputBias",
    "Reach",
    "SizedModel",
    "SizingFacts",
    "lengths",
    "output_fields",
    "switch",
]
