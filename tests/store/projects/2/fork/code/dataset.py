"""The data. Any map-style dataset will do whose samples are `(input, target)` pairs, or dicts."""

import torch
from torch import Tensor


class Spirals(torch.utils.data.Dataset):
    """Noisy points on interleaved spiral arms, each labelled with its arm."""

    def __init__(self, count: int, num_classes: int, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        self.arms = torch.arange(count) % num_classes
        radius = 0.3 + 2 * torch.rand(count, generator=generator)
        angle = 3 * radius + 2 * torch.pi * self.arms / num_classes
        noise = 0.12 * torch.randn(count, 2, generator=generator)
        self.points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1) + noise

    def __len__(self) -> int:
        return len(self.arms)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.points[index], self.arms[index]
