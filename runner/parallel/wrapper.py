"""What joins the ranks' gradients."""

from collections.abc import Callable

from torch import Tensor


class Wrapper:
    """This one serves a single process. The others leave the mean of the ranks' gradients."""

    def forward(self, loss: Callable[[], Tensor], is_last: bool) -> Tensor:
        """The loss of one micro-batch. In a pipeline, others may follow before its backward pass."""
        return loss()

    def before_backward(self, is_last: bool) -> None:
        pass

    def end_update(self) -> None:
        """After the last backward pass."""

    def take_used(self) -> set[str] | None:
        """The parameters whose gradient this rank did not just make up. None if it never makes one up."""
        return None

    def reshard(self) -> None:
        """After forward passes without a backward one."""
