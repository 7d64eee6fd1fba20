"""The family of se_a: slots and nets for each type, and the choice of the embedding table."""

import math
import re
from typing import Any, ClassVar

from runner.contracts import OptionError
from runner.domains.atomistic.config.models import revise
from runner.domains.atomistic.families.deepmd.family import DeepmdFamily
from runner.domains.atomistic.families.deepmd.inheritance import DeepmdInheritance
from runner.domains.atomistic.families.deepmd.slots import SlotRules
from runner.domains.atomistic.families.se_a.deepmd_io import SeAReader, SeAWriter
from runner.domains.atomistic.families.se_a.moments import SeAMoments
from runner.domains.atomistic.families.se_a.table import KNOT_COUNTS
from runner.domains.atomistic.graph import Tensors
from runner.domains.atomistic.model import SizedModel, SizingFacts

PAIRS_PER_BLOCK_TO_TABULATE = 4
"""With fewer neighbours of each type, an atom's share of the table is more work than its pairs."""


class SeAInheritance(DeepmdInheritance):
    """Moves the slots and the nets of each type to its place in the new type map."""

    def with_new_types(self, options: Any) -> Any:
        if dropped := [name for name in self.before.type_map if name not in self.type_map]:
            problem = (
                f"the pretrained se_a has neighbour slots for {dropped}, which affect its energy even when "
                "empty. Keep those types, or leave the type map null."
            )
            raise OptionError("model.type_map", self.type_map, problem)
        # A new type gets no slots of its own, which leaves the divisor as it was.
        return revise(super().with_new_types(options), sel=self.moved(self.before.slots, 0))

    def adapt_weights(self, weights: Tensors, model: Any) -> Tensors:
        nodes = self.new_indices(with_companions=True)
        # This matches each number in a tensor's name that is a type which its net serves.
        served = r"(?<=^fitting\.nets\.)\d+|(?<=^descriptor\.nets\.0\.)\d+"
        if not self.saved.type_one_side:
            served = r"(?<=^fitting\.nets\.)\d+|(?<=^descriptor\.nets\.)\d+\.\d+"

        def renumber(match: re.Match) -> str:
            return ".".join(str(nodes.get(int(old), old)) for old in match[0].split("."))

        result = super().adapt_weights({re.sub(served, renumber, n): t for n, t in weights.items()}, model)
        for name, tensor in model.state_dict().items():
            match = re.search(served, name)
            if match and not set(map(int, match[0].split("."))) <= set(nodes.values()):
                result[name] = tensor.clone()  # The net of a new type starts fresh.
        return result


class SeAFamily(DeepmdFamily):
    """The family of `model=se_a`."""

    deepmd_types: ClassVar = {"se_e2_a": "se_a", "se_a": "se_a"}
    inheritance_class = SeAInheritance
    reader_class = SeAReader
    writer_class = SeAWriter
    moment_form = SeAMoments

    def neighbours(self, options: Any) -> SlotRules:
        return SlotRules(options, blocks_by_type=True)

    def size(self, options: Any, facts: SizingFacts) -> SizedModel:
        """Also decides on the embedding table, from the whole data set and never from a single batch."""
        if not _uses_table(options, facts):
            return super().size(revise(options, tabulate=False, tabulate_from=None), facts)
        # Rounding down keeps the last digits of the distance out of the recipe.
        start = math.floor(facts.train["min_distance"][0] * 1e6) / 1e6
        if options.tabulate_from is not None:
            start = min(options.tabulate_from, start)
        sized = super().size(revise(options, tabulate=True, tabulate_from=start), facts)
        return sized._replace(check=lambda model, graph: model(graph, check_table=True))


def _uses_table(options: Any, facts: SizingFacts) -> bool:
    """Returns `model.tabulate`, or, if that is null, whether the table can serve and saves work."""
    obstacles = {
        "a shared descriptor, since the table is sized on one task's frames": facts.shares_descriptor,
        "noisy frames, whose distances have no lower bound": facts.moves_atoms,
        "a Hessian loss": facts.trains_hessians,
    }
    for obstacle, applies in obstacles.items():
        if applies and options.tabulate:
            raise OptionError("model.tabulate", True, f"no table can be used with {obstacle}. Leave it null.")
    if options.tabulate is not None:
        return options.tabulate
    nodes = facts.train["nodes"]
    pairs_per_block = max(PAIRS_PER_BLOCK_TO_TABULATE * nodes.sum(), KNOT_COUNTS[0] * facts.num_frames)
    return facts.train["radial"][0].sum() >= len(nodes) * pairs_per_block and not any(obstacles.values())
