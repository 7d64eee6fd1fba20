"""A dataset and a model that know nothing of the runner."""

import torch
from torch import nn


class Spirals(torch.utils.data.Dataset):
    """Points on two interleaved arms, labelled with their arm."""

    def __init__(self, count, seed):
        generator = torch.Generator().manual_seed(seed)
        self.arm = torch.arange(count) % 2
        radius = 0.5 + 2 * torch.rand(count, generator=generator)
        angle = 1.5 * radius + torch.pi * self.arm
        self.points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1)

    def __len__(self):
        return len(self.arm)

    def __getitem__(self, index):
        return self.points[index], self.arm[index]


class Classifier(nn.Sequential):
    def __init__(self, width):
        super().__init__(
            nn.Linear(2, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 2)
        )
