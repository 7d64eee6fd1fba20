"""It measures a statistic of its own, and takes an option and a buffer from the data."""

import numpy as np

from runner.domains.atomistic.config.models import revise
from runner.domains.atomistic.graph import GraphRules
from runner.domains.atomistic.model import Family, Reach, SizedModel


class SpringsRules(GraphRules):
    merges = GraphRules.merges | {"shortest": np.minimum}

    def measure(self, pairs):
        return super().measure(pairs) | {"shortest": np.array([pairs.distances().min(initial=self.rcut)])}

    def cache_key(self):
        return super().cache_key() | {"measures": "shortest"}


class SpringsFamily(Family):
    sizes_from_data = ("type_map", "rest_length")

    def neighbours(self, options):
        return SpringsRules(options)

    def size(self, options, facts):
        survey = facts.pooled
        options = revise(options, rest_length=options.rest_length or round(survey["shortest"].item(), 6))
        return SizedModel(options, {"usual_neighbours": survey["pairs"] / survey["nodes"].sum()})

    def reach(self, model):
        return Reach(1, gathers_at_centre=True)
