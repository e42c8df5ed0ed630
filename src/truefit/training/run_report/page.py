"""The page as a whole, and writing it."""

import base64
import hashlib
import os
import time
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

from truefit.core.arguments import counted
from truefit.core.errors import ConfigError
from truefit.training.run_report import figures, finetuning, record
from truefit.training.run_report.files import JOURNAL
from truefit.training.run_report.formatting import moment, outcome_badge
from truefit.training.run_report.history import History, read_history
from truefit.training.run_report.markup import Html, tag


def write_report(run_dir: Path) -> Path:
    """Writes `report.html` into the folder of a run, whether that is live, killed or finished, and returns its path."""
    try:
        history = read_history(run_dir)
    except OSError as error:
        raise ConfigError(f"Cannot read {run_dir}: {error.strerror}. Name a run's folder that you may read.") from None
    target, draft = run_dir / "report.html", run_dir / f".report-{os.getpid()}.html"
    try:
        draft.write_text(_page(history, run_dir), encoding="utf-8", errors="backslashreplace")
        draft.replace(target)  # so that a browser which reloads never gets half a page
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise ConfigError(f"Cannot write {target}: {error.strerror}. Make room, or report on a copy.") from None
    return target


def _page(history: History, run_dir: Path) -> str:
    style, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("style.css", "pointer.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # The browser itself then fetches nothing, and runs no script but this one.
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),
        tag("title", f"{history.name} · truefit"),
        tag("style", Html(style)),
    )
    notes = history.notes
    if not history.starts and not notes:
        notes = [f"No start is on record in {JOURNAL}, so the plan, the budget, the checks and restarts are not known."]
    error = history.starts[-1].error if history.starts else None
    saved = f"Checkpoints kept: {', '.join(f'step-{step}' for step in history.checkpoints) or 'none'}."
    main = tag(
        "main",
        _header(history),
        tag("pre.notice.bad", error) if error else None,
        *(tag("p.notice.warning", note) for note in notes),
        figures.tiles(history),
        figures.charts(history),
        tag("div.columns", record.plan(history), tag("div", record.checks(history), figures.metrics(history))),
        finetuning.before_and_after(run_dir),
        record.stages(history),
        record.starts(history),
        tag("footer.note", f"{saved} Written by truefit report on {moment(time.time())}."),
    )
    return "<!DOCTYPE html>\n" + tag("html", head, tag("body", main, tag("script", Html(script))), lang="en").source


def _header(history: History) -> Html:
    if not history.starts:
        return tag("header", tag("h1", history.name), outcome_badge("running") if history.running else None)
    last = history.starts[-1]
    about, restarts = last.about, len(history.starts) - 1
    trained = f", {about['trained']:,} trained" if about["trained"] != about["parameters"] else ""
    facts = [
        about["model"],
        counted(about["parameters"], "parameter") + trained,
        about["optimizer"],
        f"batches of {about['batch_size']:,}" if about["batch_size"] else "",
        about["device"] if about["processes"] == 1 else f"{about['processes']} processes on {about['device']}",
        f"torch {about['torch']}",
        counted(restarts, "restart") if restarts else "",
    ]
    listed = tag("p.facts", *(tag("span", fact) for fact in facts if fact))
    return tag("header", tag("h1", history.name), outcome_badge(last.outcome), listed)
