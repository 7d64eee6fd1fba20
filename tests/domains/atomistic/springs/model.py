"""An atom's energy is a small net of sums over its pairs."""

import torch
from torch import nn

from runner.domains.atomistic.model import AtomicModel, OutputBias, lengths, switch
from tests.domains.atomistic.springs.options import SpringsOptions


class Springs(AtomicModel):
    options_class = SpringsOptions

    def __init__(self, **options):
        super().__init__(SpringsOptions.parse(options))
        self.stiffness = nn.Embedding(len(self.type_map), self.options.width)
        self.readout = nn.Linear(self.options.width, 1)
        self.fitting = OutputBias(self.rules)
        self.register_buffer("usual_neighbours", torch.ones(1))

    def atomic_outputs(self, graph, vectors, shortcuts):
        distances = lengths(vectors)
        stretch = (distances - self.options.rest_length).square() * switch(distances, 0, self.options.rcut)
        by_pair = stretch[:, None] * self.stiffness(graph.node_type[graph.neighbour])
        sums = by_pair.new_zeros(len(graph.node_type), self.options.width).index_add(0, graph.centre, by_pair)
        return self.readout((10 * sums / self.usual_neighbours).tanh())
