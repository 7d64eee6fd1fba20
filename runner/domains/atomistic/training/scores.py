"""A model's errors: over all frames, by element and by `config_type`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from runner.contracts import Arrays
from runner.domains.atomistic.data.frames import Sample
from runner.domains.atomistic.training.batch import Comparison
from runner.domains.atomistic.training.losses.energy import ATOM_ENERGY, ENERGY
from runner.domains.atomistic.training.setup import Setup

MOST_CONFIG_TYPES = 200
"""More of them are the names of single frames, and get no scores."""
UNNAMED = "Default"


class Scorer:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        sets = [frames for source in setup.spec.scored for frames in source.sets]
        names = {kind.config_type or UNNAMED for frames in sets for kind in frames.kinds()[0]}
        self.config_types = sorted(names) if names != {UNNAMED} and len(names) <= MOST_CONFIG_TYPES else []

    def groups(self, samples: Sequence[Sample]) -> dict[str, Tensor]:
        """What `sums` needs among a batch's labels."""
        names = [sample.config_type() or UNNAMED for sample in samples] if self.config_types else []
        places = [self.config_types.index(name) if name in self.config_types else 0 for name in names]
        return {"config_type": torch.tensor(places)} if places else {}

    def sums(self, comparison: Comparison) -> dict[str, Tensor]:
        baseline, batch, sums = comparison.baseline(), comparison.batch, {}
        graph = batch.graph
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

    def scores(self, sums: Arrays) -> dict[str, float]:
        """Each RMSE and its baseline come first, as the console and `compare` show only the first few."""
        scores, details, by_group = {}, {}, dict[str, float]()
        for term in self.setup.val.terms:
            if count := sums[term.name][0]:
                squares, absolute, trivial, cost = (sums[term.name][1:] / count).tolist()
                scores[f"rmse_{term.metric}"] = squares**0.5
                details[f"mae_{term.metric}"] = absolute
                if self.setup.has_bias_labels or term.label not in (ENERGY, ATOM_ENERGY):
                    scores[f"baseline/rmse_{term.metric}"] = trivial**0.5
                if any(term.weights):
                    details[f"loss/{term.name}"] = cost
                    # With the prefactors of the end, so that the steps of a run compare.
                    details["loss"] = details.get("loss", 0) + term.weight(0) * cost
            for kind, names in (("element", self.setup.rules.type_map), ("config_type", self.config_types)):
                rows = zip(names, sums.get(f"{kind}/{term.name}", ()), strict=False)
                by_group |= {f"{kind}/{n}/rmse_{term.metric}": float(s / c) ** 0.5 for n, (c, s) in rows if c}
        return scores | details | by_group
