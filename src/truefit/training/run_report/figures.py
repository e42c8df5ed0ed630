"""The upper part of the page: the headline figures, the charts and the metrics."""

import statistics
from collections.abc import Iterator

from truefit.core.arguments import format_bytes
from truefit.training.run_report.charts import Series, Timeline, chart
from truefit.training.run_report.files import is_number
from truefit.training.run_report.formatting import duration, figure
from truefit.training.run_report.history import History, Points
from truefit.training.run_report.markup import Html, section, table, tag

_MOST_CHARTS = 12  # of terms, and of metrics
_MARKS = {"restart": "resumed", "replan": "plan changed"}


def tiles(history: History) -> Html:
    return tag("div.tiles", *_tiles(history), id="summary")


def charts(history: History) -> Html:
    if not history.steps:
        return tag("p.card.note", "No update has been logged.")
    figures, timeline = history.figures, _timeline(history)
    named = _source_of_loss(history)
    scored = Series(f"validation {named}" if named else "validation", _numbers(history, "loss"), "second")
    losses = [Series("training", figures["loss"]), scored]
    names = [name for name in history.validations if name not in ("loss", named) and _numbers(history, name)]
    memory = [Series("peak since the start", figures["peak_memory"], highest=True), _budget(history)]
    drawn = [
        chart("Loss", losses, timeline, may_be_log=True),
        *(
            chart(f"Training {name}", [Series(name, points)], timeline, may_be_log=True)
            for name, points in list(history.terms.items())[:_MOST_CHARTS]
        ),
        *(
            chart(f"Validation {name}", [Series(name, _numbers(history, name), "second")], timeline)
            for name in names[:_MOST_CHARTS]
        ),
        chart("Gradient norm", [Series("before clipping", figures["grad_norm"])], timeline, may_be_log=True),
        chart("Memory", memory, timeline, show=format_bytes, from_zero=True),
        chart("Learning rate", [Series("rate", figures["lr"])], timeline, from_zero=True),
        chart(
            "Speed: time for an update",
            [Series("time", figures["seconds"])],
            timeline,
            show=duration,
            from_zero=True,
            may_be_log=True,
        ),
    ]
    keys = [tag(f"span.key.{what}", _MARKS[what]) for what, steps in timeline.marks.items() if steps]
    return tag("div", tag("div.charts", *drawn), tag("p.keys", "Along the bottom: updates.", *keys), id="charts")


def metrics(history: History) -> Html | None:
    def row(name: str) -> list[str | Html]:
        values, numbers = history.validations[name], _numbers(history, name)
        extremes = [pick(numbers, key=lambda point: point[1]) for pick in (min, max)] if numbers else []
        cells = [
            tag("span", figure(value), tag("small", f" at {step:,}"))
            for step, value in (values[0], values[-1], *extremes)
        ]
        return [name, *cells, *[""] * (4 - len(cells))]

    if not history.validations:
        return None
    head = ("Metric", "First", "Latest", "Lowest", "Highest")
    return section("Validation", table(head, map(row, _metric_names(history)), numbers=(1, 2, 3, 4)))


def _tiles(history: History) -> Iterator[Html]:
    figures, about = history.figures, history.starts[-1].about if history.starts else {}
    total, epochs = about.get("total_steps"), figures["epoch"]
    detail = [f"of {total:,}" if total else "", f"epoch {epochs[-1][1]:,.0f}" if epochs else ""]
    yield _tile("Updates", f"{history.steps:,}", ", ".join(filter(None, detail)), total and history.steps / total)
    if losses := figures["loss"]:
        yield _tile("Training loss", figure(losses[-1][1]), f"from {figure(losses[0][1])}")
    for name in [name for name in _metric_names(history) if _numbers(history, name)][:2]:
        step, value = history.validations[name][-1]
        yield _tile(f"Validation {name}", figure(value), f"at step {step:,}")
    if figures["seconds"] and (seconds := statistics.median(value for _, value in figures["seconds"])) > 0:
        rate = f"{figure(round(size / seconds, 1))} samples/s" if (size := about.get("batch_size")) else ""
        yield _tile("Median update", duration(seconds), rate)
    peaks = [(start.peak, start.about["budget"]) for start in history.starts if start.peak]
    peaks = peaks or [(peak, None) for _, peak in figures["peak_memory"]]
    if peaks:  # the start that came closest to its budget
        peak, budget = max(peaks, key=lambda pair: (pair[0] / pair[1] if pair[1] else 0, pair[0]))
        against = f"{'over' if peak > budget else 'of'} {format_bytes(budget)}" if budget else ""
        against = against or ("no budget was given" if history.starts else "")
        yield _tile(
            "Peak memory", format_bytes(peak), against, budget and peak / budget, bad=bool(budget and peak > budget)
        )


def _tile(label: str, value: str, detail: str, share: float | None = None, *, bad: bool = False) -> Html:
    meter = tag("div.meter", tag("div", style=f"width:{min(share, 1):.1%}")) if share else None
    parts = tag("span.label", label), tag("strong", value), tag("span.note", detail), meter
    return tag("div.card.tile.over" if bad else "div.card.tile", *parts)


def _timeline(history: History) -> Timeline:
    segments = history.segments()
    restarts = {first for _, first, _ in segments if first}
    changes = {plan["step"] for start, _, last in segments for plan in start.plans[1:] if plan["step"] < last}
    return Timeline(history.steps, {"restart": restarts, "replan": changes})


def _budget(history: History) -> Series:
    segments = [(start.about["budget"], first, last) for start, first, last in history.segments()]
    return Series("budget", [(step, budget) for budget, *steps in segments if budget for step in steps], "limit")


def _source_of_loss(history: History) -> str | None:
    """With named sets, "loss" repeats that of the first."""
    found = history.validations
    return next((name for name in found if name.endswith("/loss") and found[name] == found.get("loss")), None)


def _metric_names(history: History) -> list[str]:
    repeated = "loss" if _source_of_loss(history) else None
    return [name for name in history.validations if name != repeated]


def _numbers(history: History, name: str) -> Points:
    return [(step, value) for step, value in history.validations.get(name, ()) if is_number(value)]
