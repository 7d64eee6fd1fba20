"""Keeps small float16 gradients from vanishing, by scaling the loss as far as it will go."""

from dataclasses import dataclass

_GROWTH_INTERVAL = 2000
_SMALLEST_SCALE = 2.0**-14


@dataclass
class LossScaler:
    """The policy of torch's `GradScaler`, fed by the one gradient norm that each update reads anyway."""

    enabled: bool
    scale: float = 1.0
    clean_steps: int = 0

    def __post_init__(self) -> None:
        if self.enabled:
            self.scale = 2.0**16

    def back_off(self) -> bool:
        """Halves the scale after an overflow. False if scaling cannot be what caused it."""
        if not self.enabled or self.scale <= _SMALLEST_SCALE:
            return False
        self.scale, self.clean_steps = self.scale / 2, 0
        return True

    def count_clean_step(self) -> None:
        self.clean_steps += self.enabled
        if self.clean_steps == _GROWTH_INTERVAL:
            self.scale, self.clean_steps = self.scale * 2, 0
