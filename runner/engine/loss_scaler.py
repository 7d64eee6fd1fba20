"""Implements dynamic loss scaling, which keeps small float16 gradients from underflowing."""

from dataclasses import dataclass

_GROWTH_INTERVAL = 2000
_SMALLEST_SCALE = 2.0**-14


@dataclass
class LossScaler:
    """Chooses the loss scale by the same policy as torch's `GradScaler`.

    It needs no pass over the gradients, because the gradient norm of each update already shows an overflow.
    """

    enabled: bool
    scale: float = 1.0
    clean_steps: int = 0
    """The number of steps without an overflow since the scale last changed."""

    def __post_init__(self) -> None:
        if self.enabled:
            self.scale = 2.0**16

    def back_off(self) -> bool:
        """Halves the scale after an overflow. Returns False if the scale cannot have been the cause."""
        if not self.enabled or self.scale <= _SMALLEST_SCALE:
            return False
        self.scale /= 2
        self.clean_steps = 0
        return True

    def count_clean_step(self) -> None:
        """Counts a step without an overflow, and doubles the scale after enough such steps in a row."""
        if self.enabled:
            self.clean_steps += 1
        if self.clean_steps == _GROWTH_INTERVAL:
            self.scale *= 2
            self.clean_steps = 0
