"""A small message-passing network, after SchNet (Schütt et al., 2017). It knows nothing of the runner."""

import torch
from torch import nn


def mlp(inputs, width, outputs):
    return nn.Sequential(nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, outputs))


class MessagePassing(nn.Module):
    def __init__(self, num_types, rcut=4.5, width=16, layers=2, num_basis=12):
        super().__init__()
        self.rcut, self.spacing = rcut, rcut / num_basis
        self.register_buffer("peaks", torch.linspace(0, rcut, num_basis))
        self.embedding = nn.Embedding(num_types, width)
        self.filters = nn.ModuleList(nn.Linear(num_basis, width) for _ in range(layers))
        self.updates = nn.ModuleList(mlp(width, width, width) for _ in range(layers))
        self.readout = mlp(width, width, 1)

    def forward(self, graph):
        """(atoms,) energies in eV."""
        distances = graph.vectors.norm(dim=1, keepdim=True)
        basis = torch.exp(-(((distances - self.peaks) / self.spacing) ** 2))
        # Messages fade out at the cut-off, or the energy would jump when an atom crosses it.
        fade = torch.cos(torch.pi / 2 * distances / self.rcut) ** 2
        features = self.embedding(graph.types)
        for filter_, update in zip(self.filters, self.updates, strict=True):
            messages = features.index_select(0, graph.neighbour) * filter_(basis) * fade
            features = features + update(torch.zeros_like(features).index_add(0, graph.centre, messages))
        return self.readout(features)[:, 0]
