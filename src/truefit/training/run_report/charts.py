"""Line charts over a run's steps, as SVG that stretches to any width and keeps the size of its text."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from truefit.training.axis import span, ticks
from truefit.training.run_report.formatting import figure
from truefit.training.run_report.history import Points
from truefit.training.run_report.markup import Html, tag

_MOST_POINTS = 400
_MOST_DOTS = 40
_LOG_FROM = 100  # the highest value over the lowest


@dataclass(frozen=True)
class Series:
    """`style` is a class of style.css. Where points are merged, the line has their mean, or else their `highest`."""

    name: str
    points: Points
    style: str = "first"
    highest: bool = False


@dataclass(frozen=True)
class Timeline:
    """What all charts share: the last step, and the steps at which something happened, by what it was."""

    last: int
    marks: dict[str, set[int]]

    def across(self, step: float) -> float:
        return round(100 * step / max(self.last, 1), 3)


@dataclass(frozen=True)
class _Bin:
    first: int
    last: int
    value: float
    low: float
    high: float

    @property
    def middle(self) -> float:
        return (self.first + self.last) / 2


def chart(
    title: str,
    series: Sequence[Series],
    timeline: Timeline,
    *,
    show: Callable[[float], str] = figure,
    from_zero: bool = False,
    may_be_log: bool = False,
) -> Html | None:
    """None if there is no point to draw."""
    drawn = [(each, _bins(each)) for each in series if each.points]
    if not drawn:
        return None
    low = min(bin.low for _, bins in drawn for bin in bins)
    high = max(bin.high for _, bins in drawn for bin in bins)
    log = may_be_log and low > 0 and high > _LOG_FROM * low
    bottom, top = (math.log10(low), math.log10(high)) if log else span(min(low, 0) if from_zero else low, high)
    room = (top - bottom) / 16
    bottom, top = bottom - (0 if bottom == 0 and not log else room), top + room

    def down(value: float) -> float:
        return round(100 * (top - (math.log10(value) if log else value)) / (top - bottom), 2)

    shapes = []
    for tick in ticks(bottom, top, whole=log, most=7):
        value = 10**tick if log else tick
        shapes.append(tag("line.grid", x1=0, x2="100%", y1=f"{down(value)}%", y2=f"{down(value)}%"))
        shapes.append(tag("text.level", show(value) if value else "0", x=-8, y=f"{down(value)}%"))
    for step in ticks(0, max(timeline.last, 1), whole=True, most=6):
        if step == round(step):
            shapes.append(tag("text.step", f"{step:,.0f}", x=f"{timeline.across(step)}%", y="100%", dy=18))
    for what, steps in timeline.marks.items():
        shapes += [_upright(f"line.mark.{what}", timeline.across(step)) for step in sorted(steps)]
    for each, bins in reversed(drawn):
        shapes += _line(each, bins, timeline, down)
    shapes.append(_upright("line.cursor", 0))

    readings = [
        {"name": each.name, "points": [[timeline.across(bin.middle), _steps(bin), show(bin.value)] for bin in bins]}
        for each, bins in drawn
        if each.style != "limit"
    ]
    keys = [tag(f"span.key.{each.style}", each.name) for each, _ in drawn] if len(drawn) > 1 else []
    caption = tag("figcaption", tag("h2", title), tag("span.note", "log scale") if log else None, *keys)
    picture = tag("svg", *shapes, role="img", aria_label=f"{title} by step, between {show(low)} and {show(high)}")
    plot = tag("div.plot", picture, tag("output"), data_readings=json.dumps(readings, separators=(",", ":")))
    return tag("figure.card", caption, plot)


def _bins(series: Series) -> list[_Bin]:
    """A long run is drawn as a line in a band, which keeps the page small and hides no spike."""
    size, bins = math.ceil(len(series.points) / _MOST_POINTS), []
    for start in range(0, len(series.points), size):
        steps, values = zip(*series.points[start : start + size], strict=True)
        value = max(values) if series.highest else sum(values) / len(values)
        bins.append(_Bin(steps[0], steps[-1], value, min(values), max(values)))
    return bins


def _line(series: Series, bins: list[_Bin], timeline: Timeline, down: Callable[[float], float]) -> Iterator[Html]:
    def through(bins: list[_Bin], level: Callable[[_Bin], float]) -> str:
        return " ".join(f"{timeline.across(bin.middle)},{down(level(bin))}" for bin in bins)

    shapes = [tag(f"polyline.{series.style}", points=through(bins, lambda bin: bin.value))]
    if len(bins) < len(series.points):
        outline = f"{through(bins, lambda bin: bin.high)} {through(bins[::-1], lambda bin: bin.low)}"
        shapes.insert(0, tag(f"polygon.{series.style}", points=outline))
    yield tag("svg", *shapes, viewBox="0 0 100 100", preserveAspectRatio="none")
    if len(bins) <= _MOST_DOTS and series.style != "limit":
        for bin in bins:
            yield tag(f"circle.{series.style}", cx=f"{timeline.across(bin.middle)}%", cy=f"{down(bin.value)}%", r=3)


def _upright(name: str, across: float) -> Html:
    return tag(name, x1=f"{across}%", x2=f"{across}%", y1=0, y2="100%")


def _steps(bin: _Bin) -> str:
    return f"step {bin.first:,}" if bin.first == bin.last else f"steps {bin.first:,}–{bin.last:,}"
