"""Figures, times and outcomes as the page writes them."""

from datetime import datetime
from typing import Any

from truefit.training.run_report.files import is_number
from truefit.training.run_report.markup import Html, badge

_OUTCOMES = {
    "finished": ("Finished", "good"),
    "stopped": ("Stopped by a callback", "good"),
    "running": ("Running", "busy"),
    "open": ("Running or killed", "warning"),
    "interrupted": ("Interrupted", "warning"),
    "killed": ("Killed", "bad"),
    "failed": ("Failed", "bad"),
}


def outcome_badge(outcome: str) -> Html:
    return badge(*_OUTCOMES.get(outcome, (outcome, "plain")))


def figure(value: Any) -> str:
    if is_number(value):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
    return "not finite" if value is None else str(value)


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 59.95:
        return f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


def moment(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp).astimezone():%Y-%m-%d %H:%M:%S %Z}"
