"""The energy of se_a as a function of moments, for dynamics.

A pair's row of the environment matrix is (s, a · direction), where s and a depend only on its distance. The
descriptor's sums Σ Rᵀ G(s) are therefore moments of degree 0 and 1, with the radial functions s G and a G.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.domains.atomistic.families.deepmd.model import contract
from runner.domains.atomistic.model import switch
from runner.domains.atomistic.model.moment_form import Centres, MomentForm


class SeAMoments(MomentForm):
    """Counts every slot as empty, and lets each pair add what it changes in one slot."""

    max_degree = 1

    def __init__(self, model: Any) -> None:
        self.model = model
        options, rules = model.options, model.rules
        self.joint = model.descriptor.environment.start
        if options.short_range.blends:
            # A soft minimum is at least the shortest distance, so beyond sw_rmax nothing is blended in.
            self.shortest = max(options.short_range.switch_range[1], (options.short_range.grid or [0])[0])
        if options.keep_all_neighbours is False:
            self.most_neighbours = rules.slots
        far, types = model.unit.new_full((1,), rules.rcut), range(len(rules.type_map))
        with torch.no_grad():
            by_type = [
                sum(int(slots) * self._slot(far, centre, other) for other, slots in enumerate(rules.slots))
                for centre in types
            ]
        self._without_neighbours = functional.pad(torch.cat(by_type), (0, 0, 0, 2))  # type: ignore[arg-type]

    def _slot(self, distances: Tensor, centre_type: int, neighbour_type: int) -> Tensor:
        """Returns the (distances, 2, M) functions s G and a G, divided by the number of slots."""
        descriptor = self.model.descriptor
        environment = descriptor.environment
        inverse = 1 / (distances + environment.protection)
        weighted = switch(distances, environment.start, environment.end) * inverse
        rows = torch.stack([weighted - environment.mean[centre_type], weighted * inverse * distances], 1)
        rows = rows / environment.std[centre_type]
        net = descriptor.nets[0 if descriptor.one_side else centre_type][neighbour_type]
        return rows[:, :, None] * net(rows[:, :1])[:, None] / descriptor.num_slots

    def radial(self, distances: Tensor, centre_type: int, neighbour_type: int) -> Tensor:
        rules, pair = self.model.rules, (centre_type, neighbour_type)
        filled = self._slot(distances, *pair) * float(not rules.silenced[pair])
        empty = self._slot(distances.new_full((1,), rules.rcut), *pair)
        return (filled - empty) * float(not rules.emptied[pair])

    def harmonics(self, directions: Tensor) -> Tensor:
        return functional.pad(directions, (0, 0, 1, 0), value=1.0)

    def energies(self, moments: Tensor, centres: Centres) -> Tensor:
        moments = moments + self._without_neighbours.index_select(0, centres.node_type)
        return self.model.fitting(contract(moments, self.model.descriptor.axis_neuron), centres)
