"""What joins the ranks' gradients."""

from collections.abc import Callable, Iterable

from torch import Tensor


class Wrapper:
    """This one serves a single process. The others leave the mean of the ranks' gradients."""

    def forward(self, loss: Callable[[], Tensor], is_last: bool) -> Tensor:
        """The loss of one micro-batch, whose backward pass comes next."""
        return loss()

    def end_update(self) -> None:
        """After the last backward pass."""

    def take_filled(self, names: Iterable[str]) -> list[bool]:
        """For each parameter, whether this rank only made up its gradient. Empty if none ever does."""
        return []

    def reshard(self) -> None:
        """After forward passes without a backward one."""
