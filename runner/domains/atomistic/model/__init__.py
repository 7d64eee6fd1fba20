"""What all models of atoms share: the base class, heads, layers, derivatives and the `Family` contract."""

from runner.domains.atomistic.model.atomic import AtomicModel
from runner.domains.atomistic.model.family import (
    Family,
    Pretrained,
    Reach,
    SizedModel,
    SizingFacts,
    WeightAdapter,
    family_named_by,
    family_of_target,
    parse_options,
)
from runner.domains.atomistic.model.heads import Features, OutputBias, output_fields
from runner.domains.atomistic.model.layers import EmbeddingNet, Linear, embedding_table, lengths, switch

__all__ = [
    "AtomicModel",
    "EmbeddingNet",
    "Family",
    "Features",
    "Linear",
    "OutputBias",
    "Pretrained",
    "Reach",
    "SizedModel",
    "SizingFacts",
    "WeightAdapter",
    "embedding_table",
    "family_named_by",
    "family_of_target",
    "lengths",
    "output_fields",
    "parse_options",
    "switch",
]
