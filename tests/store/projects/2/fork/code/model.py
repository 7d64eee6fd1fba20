"""The model. Any `nn.Module` will do; its arguments are the keys under `model` in the experiment."""

from torch import Tensor, nn


class Classifier(nn.Module):
    """A multi-layer perceptron that maps points (batch, 2) to logits (batch, classes)."""

    def __init__(self, width: int, depth: int, num_classes: int) -> None:
        super().__init__()
        layers: list[nn.Module] = [nn.Linear(2, width), nn.GELU()]
        for _ in range(depth - 1):
            layers += [nn.Linear(width, width), nn.GELU()]
        self.layers = nn.Sequential(*layers, nn.Linear(width, num_classes))

    def forward(self, points: Tensor) -> Tensor:
        return self.layers(points)
