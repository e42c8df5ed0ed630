"""The loss scale that keeps fp16 gradients from vanishing."""

from dataclasses import dataclass

_GROWTH_INTERVAL = 2000
_LOWEST = 2.0**-14


@dataclass
class LossScale:
    """torch's GradScaler schedule, except that the Engine repeats an update that overflows instead of skipping it."""

    value: float = 2.0**16
    good_updates: int = 0

    def lower(self) -> bool:
        """False if the scale is so low that it cannot be the cause."""
        if self.value <= _LOWEST:
            return False
        self.value, self.good_updates = self.value / 2, 0
        return True

    def succeed(self) -> None:
        self.good_updates += 1
        if self.good_updates >= _GROWTH_INTERVAL:
            self.value, self.good_updates = self.value * 2, 0
