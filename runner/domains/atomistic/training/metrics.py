"""Computes the validation metrics: over all frames, by element and by `config_type`."""

from collections.abc import Sequence

import torch

from runner.contracts import Arrays
from runner.domains.atomistic.data import Sample
from runner.domains.atomistic.graph import Tensors
from runner.domains.atomistic.training.batch import Comparison
from runner.domains.atomistic.training.losses.energy import ATOM_ENERGY, ENERGY
from runner.domains.atomistic.training.setup import Setup

MOST_CONFIG_TYPES = 200
"""With more values of `config_type` than this, they name single frames, and get no metrics."""
UNNAMED = "Default"


class Scorer:
    """Turns a model's outputs into sums that add over batches, and those sums into metrics."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        sets = [frames for source in setup.spec.scored for frames in source.sets]
        names = {kind.config_type or UNNAMED for frames in sets for kind in frames.kinds()[0]}
        self.config_types = sorted(names) if names != {UNNAMED} and len(names) <= MOST_CONFIG_TYPES else []

    def groups(self, samples: Sequence[Sample]) -> Tensors:
        """Returns each sample's `config_type` as an index, which `sums` needs among a batch's labels."""
        if not self.config_types:
            return {}
        names = [sample.config_type() or UNNAMED for sample in samples]
        places = [self.config_types.index(name) if name in self.config_types else 0 for name in names]
        return {"config_type": torch.tensor(places)}

    def sums(self, comparison: Comparison) -> Tensors:
        """Returns each term's count, squared and absolute errors, baseline and loss, also by group."""
        baseline = comparison.baseline()
        batch = comparison.batch
        graph = batch.graph
        sums = {}
        for term in self.setup.val.terms:
            error = comparison.error(term)
            parts = [
                error.new_tensor(len(batch.rows[term.name])),
                comparison.moment(term, error, "rmse"),
                comparison.moment(term, error, "mae"),
                baseline.moment(term, baseline.error(term), "rmse"),
                comparison.cost(term, error),
            ]
            sums[term.name] = torch.stack(parts)
            if term.is_main and term.per_atom:
                types = graph.node_type.index_select(0, graph.atom_node)
                count = len(self.setup.rules.type_map)
                sums[f"element/{term.name}"] = comparison.by_group(term, error, types, count)
            if term.is_main and (groups := batch.labels.get("config_type")) is not None:
                groups = groups.index_select(0, graph.atom_frame) if term.per_atom else groups
                sums[f"config_type/{term.name}"] = comparison.by_group(
                    term, error, groups, len(self.config_types)
                )
        return sums

    def metrics(self, sums: Arrays) -> dict[str, float]:
        """Returns the metrics. Each RMSE and its baseline lead, as the console shows only the first few."""
        leading, details, by_group = {}, {}, {}
        for term in self.setup.val.terms:
            if count := sums[term.name][0]:
                squares, absolute, trivial, cost = (sums[term.name][1:] / count).tolist()
                leading[f"rmse_{term.metric}"] = squares**0.5
                details[f"mae_{term.metric}"] = absolute
                if self.setup.has_bias_labels or term.label not in (ENERGY, ATOM_ENERGY):
                    leading[f"baseline/rmse_{term.metric}"] = trivial**0.5
                if any(term.weights):
                    details[f"loss/{term.name}"] = cost
                    # With the prefactors of the end, so that the steps of a run compare.
                    details["loss"] = details.get("loss", 0) + term.weight(0) * cost
            for kind, names in (("element", self.setup.rules.type_map), ("config_type", self.config_types)):
                for name, (count, total) in zip(names, sums.get(f"{kind}/{term.name}", ()), strict=False):
                    if count:
                        by_group[f"{kind}/{name}/rmse_{term.metric}"] = float(total / count) ** 0.5
        return leading | details | by_group
