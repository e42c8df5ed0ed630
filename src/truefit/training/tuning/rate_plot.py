"""A learning-rate curve as an SVG picture."""

import math
from collections.abc import Callable

from truefit.training.axis import span, ticks
from truefit.training.tuning.rate import RateCurve

_WIDTH, _HEIGHT = 720, 420
_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 692, 52, 360
_INK, _GRID, _CURVE, _MARK = "#24292f", "#e3e6ea", "#0b62c4", "#c2410c"


def draw(curve: RateCurve) -> str:
    rates, losses = curve.results["lr"], curve.results["loss"]
    points = [(rate, loss) for rate, loss in zip(rates, losses, strict=True) if math.isfinite(loss)]
    along: Callable[[float], float] = float if curve.mode == "linear" else math.log10
    first, last = span(along(min(rates)), along(max(rates)))
    low, high = _loss_span([loss for _, loss in points])
    ceiling = high + 100 * (high - low)  # far outside the frame, and still a number that viewers can draw

    def x(value: float) -> float:
        return round(_LEFT + (value - first) / (last - first) * (_RIGHT - _LEFT), 1)

    def y(loss: float) -> float:
        return round(_BOTTOM - (min(loss, ceiling) - low) / (high - low) * (_BOTTOM - _TOP), 1)

    shapes = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for tick in ticks(first, last, whole=along is math.log10):
        label = f"{tick:.6g}" if along is float else f"1e{tick:.0f}" if tick == round(tick) else f"{10**tick:.2g}"
        shapes += [_line(x(tick), _TOP, x(tick), _BOTTOM, _GRID), _text(x(tick), _BOTTOM + 20, label)]
    for tick in ticks(low, high):
        shapes += [_line(_LEFT, y(tick), _RIGHT, y(tick), _GRID), _text(_LEFT - 8, y(tick) + 4, f"{tick:.6g}", "end")]
    path = " ".join(f"{x(along(rate))},{y(loss)}" for rate, loss in points)
    frame = f'<rect x="{_LEFT}" y="{_TOP}" width="{_RIGHT - _LEFT}" height="{_BOTTOM - _TOP}"/>'
    shapes.append(f'<clipPath id="frame">{frame}</clipPath>')
    shapes.append(f'<polyline points="{path}" fill="none" stroke="{_CURVE}" stroke-width="2" clip-path="url(#frame)"/>')
    title = "Not enough points to suggest a learning rate"
    if (rate := curve.suggestion()) is not None:
        title, across, level = str(curve), x(along(rate)), y(dict(points)[rate])
        shapes.append(_line(across, level, across, _BOTTOM, _MARK))
        shapes.append(f'<circle cx="{across}" cy="{level}" r="5" fill="{_MARK}"/>')
    middle = (_TOP + _BOTTOM) / 2
    shapes += [
        _line(_LEFT, _BOTTOM, _RIGHT, _BOTTOM, _INK),
        _text(_LEFT, 30, title, "start", 'font-size="16" font-weight="bold"'),
        _text((_LEFT + _RIGHT) / 2, _HEIGHT - 14, "learning rate"),
        _text(18, middle, "smoothed loss", more=f'transform="rotate(-90 18 {middle})"'),
    ]
    size = f'width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([start, f"<title>{title}</title>", *shapes, "</svg>", ""])


def _loss_span(losses: list[float]) -> tuple[float, float]:
    """The rise at the end is cut off, or it would flatten the fall that the picture is for."""
    if not losses:
        return 0.0, 1.0
    low = min(losses)
    fall = max(losses[: losses.index(low) + 1]) - low
    low, high = span(low, min(max(losses), low + 2 * fall) if fall else max(losses))
    return low - (high - low) / 20, high + (high - low) / 20


def _line(x1: float, y1: float, x2: float, y2: float, colour: str) -> str:
    return f'<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}" stroke="{colour}"/>'


def _text(x: float, y: float, words: str, anchor: str = "middle", more: str = "") -> str:
    return f'<text x="{x}" y="{y:.1f}" text-anchor="{anchor}" fill="{_INK}" {more}>{words}</text>'
