"""The lower part of the page, from the journal: the plan, the checks and the starts."""

from collections import defaultdict
from collections.abc import Iterator

from truefit.core.arguments import counted, format_bytes
from truefit.core.plan import describe
from truefit.memory.footprint import LABELS
from truefit.training.run_report.files import Line, plan_of
from truefit.training.run_report.formatting import duration, moment, outcome_badge
from truefit.training.run_report.history import History, Start
from truefit.training.run_report.markup import Content, Html, badge, section, table, tag

_CHECKS = {
    "split": "A few rows give the same gradients whole and in unequal micro-batches",
    "recomputation": "Each recomputed block gives the same output again",
}


def plan(history: History) -> Html | None:
    if (event := _latest_plan(history)) is None:
        return None
    words = describe(chosen := plan_of(event["plan"]))
    return section(
        "Plan",
        tag("p.lead", words[0].upper() + words[1:]),
        tag("p.note", event["reason"]),
        tag("pre", repr(chosen)),
        *_breakdown(event, history),
        _considered(event),
    )


def stages(history: History) -> Html | None:
    event = _latest_plan(history)
    if event is None or not event["allocation"] or len(totals := event["stage_bytes"] or ()) < 2:
        return None
    boxes = []
    for stage, total in enumerate(totals):
        rows = [(row["module"], format_bytes(row["memory"])) for row in event["allocation"] if row["stage"] == stage]
        boxes.append(table((f"Stage {stage}", format_bytes(total)), rows, numbers=(1,)))
    return section("Stages", tag("div.stages", *boxes), tag("p.note", "Sizes are those of the parameters."))


def checks(history: History) -> Html | None:
    if not history.plans:
        return None
    steps: dict[tuple[str, bool, str], set[int]] = defaultdict(set)
    for check in (check for start in history.starts for check in start.checks):
        steps[check["of"], check["passed"], check["detail"]].add(check["step"])
    rows: list[list[Content]] = [
        [
            badge("Passed", "good") if passed else badge("Not checked", "warning"),
            tag(
                "span",
                _CHECKS.get(of, of),
                tag("small.below", f"{'Method' if passed else 'Why'}: {detail}") if detail else None,
            ),
            ", ".join(map(str, sorted(made))),
        ]
        for (of, passed, detail), made in steps.items()
    ]
    if history.steps:
        rows.append([badge("Passed", "good"), "The loss and the gradients are finite", f"all {history.steps:,}"])
    note = "No batch has been split and no block recomputed, so there was nothing to compare." if not steps else ""
    listed = table(("Result", "Check", "At updates"), rows) if rows else None
    return section("Checks", listed, tag("p.note", note) if note else None)


def starts(history: History) -> Html | None:
    if not history.starts:
        return None
    followers = [*history.starts[1:], None]
    rows = [_start_row(start, after) for start, after in zip(history.starts, followers, strict=True)]
    head = ("Started", "Updates", "Took", "Peak", "Plan", "End")
    return section("Starts", table(head, rows, numbers=(1, 2, 3)))


def _latest_plan(history: History) -> Line | None:
    """A resumed run keeps its plan without working it out again, so the details are in an earlier event."""
    if not (plans := history.plans):
        return None
    same = [event for event in plans if event["plan"] == plans[-1]["plan"]]
    return next((event for event in reversed(same) if event["memory"]), same[0])


def _start_row(start: Start, after: Start | None) -> list[Content]:
    made = f"{start.step + 1:,}–{start.reached:,}" if start.reached > start.step else "none"
    budget = f"of {format_bytes(start.about['budget'])}" if start.about["budget"] else ""
    plans = [tag("span", describe(plan_of(event["plan"]))) for event in start.plans[:1]]
    for event in start.plans[1:]:
        change = f"From update {event['step'] + 1:,}: {describe(plan_of(event['plan']))}. {event['reason']}"
        plans.append(tag("small.below", change))
    lost = start.reached - after.step if after else 0
    repeated = tag("small.below", f"{counted(lost, 'update')} since the checkpoint to make again") if lost > 0 else None
    error = tag("small.below", start.error.partition("\n")[0]) if start.error and after else None
    return [
        tag("time", moment(start.about["time"])),
        made,
        duration(max(start.last_seen - start.about["time"], 0)),
        tag("span", format_bytes(start.peak) if start.peak else "", tag("small.below", budget)),
        tag("span", *plans),
        tag("span", outcome_badge(start.outcome), repeated, error),
    ]


def _breakdown(event: Line, history: History) -> Iterator[Html]:
    chosen, last = plan_of(event["plan"]), next(start for start in reversed(history.starts) if start.plans)
    if event["memory"]:
        title = "Memory expected at the peak"
        parts = [(name, label, event["memory"].get(name, 0)) for name, label in LABELS.items()]
    elif last.peak and not chosen.is_spread:  # nothing was planned, but this much is known
        title, weights, gradients = "Memory at the peak", last.about["weight_bytes"], last.about["gradient_bytes"]
        rest = ("runtime", "all else; with a budget, the planner breaks this down", last.peak - weights - gradients)
        parts = [("weights", "weights", weights), ("gradients", "gradients", gradients), rest]
    else:
        return
    parts = [part for part in parts if part[2] > 0]
    yield tag("h3", title + (", on the fullest device" if chosen.processes > 1 else ""))
    yield tag("div.stack", *(tag(f"div.{name}", style=f"flex-grow:{size}", title=label) for name, label, size in parts))
    rows: list[list[Content]] = [
        [tag(f"span.key.box.{name}", label), format_bytes(size)] for name, label, size in parts
    ]
    total = format_bytes(sum(size for _, _, size in parts))
    yield table(("Part", "Size"), [*rows, [tag("b", "in all"), tag("b", total)]], numbers=(1,))


def _considered(event: Line) -> Html | None:
    def row(option: Line) -> list[Content]:
        seconds, chosen = option["seconds"], option["plan"] == event["plan"]
        return [
            describe(plan_of(option["plan"])),
            format_bytes(option["memory"]) if option["memory"] else "too much",
            "" if seconds is None else f"{'' if option['measured'] else 'about '}{duration(seconds)}",
            badge("Chosen", "good") if chosen else "" if option["fits"] else badge("Does not fit", "plain"),
        ]

    if len(event["considered"]) < 2:
        return None
    rows = table(("Plan", "Memory", "An update", ""), map(row, event["considered"]), numbers=(1, 2))
    return tag("details", tag("summary", f"{len(event['considered'])} of the plans considered"), rows)
