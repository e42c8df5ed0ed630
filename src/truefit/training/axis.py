"""The range and the ticks of a chart's axis."""

import math


def span(low: float, high: float) -> tuple[float, float]:
    """The same range, or one around it if it is too narrow to divide."""
    if high - low > max(1e-9 * abs(low), 1e-290):
        return low, high
    room = abs(low) / 2 if abs(low) > 1e-280 else 0.5
    return low - room, high + room


def ticks(low: float, high: float, *, whole: bool = False, most: int = 9) -> list[float]:
    """At most so many round values. With `whole`, whole ones if the range holds two."""
    gaps = most - 1
    unit = 10.0 ** math.floor(math.log10((high - low) / gaps))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (unit * factor) <= gaps)
    step = max(step, 1) if whole and high - low >= 2 else step
    return [number * step for number in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]
