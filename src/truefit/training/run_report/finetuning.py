"""What `truefit finetune` has noted of a run: its scores and a few answers, before and after."""

import json
from pathlib import Path
from typing import Any

from truefit.training.run_report.files import is_number
from truefit.training.run_report.markup import Html, section, table, tag

_TEXTS = ("prompt", "expected", "before", "after")


def before_and_after(run_dir: Path) -> Html | None:
    """None for another kind of run, and for a file that cannot be read."""
    try:
        record = json.loads((run_dir / "finetune.json").read_bytes())
        before, after = dict(record["before"]), dict(record.get("after", {}))
        answers = [[str(answer.get(name, "")) for name in _TEXTS] for answer in record.get("answers", ())]
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    scores = [(name, _figure(value), _figure(after.get(name))) for name, value in before.items()]
    texts = [[tag("div", text, style="white-space: pre-wrap; overflow-wrap: anywhere") for text in a] for a in answers]
    return section(
        "Fine-tuning",
        table(("Validation", "Before", "After"), scores, numbers=(1, 2)),
        table([name.capitalize() for name in _TEXTS], texts) if texts else None,
    )


def _figure(value: Any) -> str:
    return f"{value:.4g}" if is_number(value) else ""
