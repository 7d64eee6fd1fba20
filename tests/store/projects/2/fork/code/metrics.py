"""The metrics. Each returns one value for each sample, and the run averages those."""

from torch import Tensor


class Accuracy:
    """The share of samples whose most likely class is the right one."""

    higher_is_better = True

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        return (logits.argmax(1) == labels).float()
