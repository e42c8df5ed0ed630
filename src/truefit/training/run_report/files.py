"""Reading the two logs of a run, which may be growing, cut short or damaged."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeGuard

from truefit.core.errors import ConfigError
from truefit.core.plan import Plan

METRICS, JOURNAL = "metrics.jsonl", "journal.jsonl"
FORMAT = 1  # of the journal

Line = dict[str, Any]
_TAIL = 1 << 20


def is_number(value: Any) -> TypeGuard[float]:
    """Finite, and with room to be added up."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e290


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_time(value: Any) -> bool:
    return is_number(value) and 0 <= value < 1e11


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool)


def _is_plan(value: Any) -> bool:
    with suppress(ConfigError):
        return bool(plan_of(value))
    return False


def plan_of(fields: Any) -> Plan:
    return Plan.from_json(json.dumps(fields))


Test = Callable[[Any], bool]


def _optional(test: Test) -> Test:
    return lambda value: value is None or test(value)


def _list_of(test: Test) -> Test:
    return lambda value: isinstance(value, list) and all(map(test, value))


def _with(**tests: Test) -> Test:
    return lambda value: isinstance(value, dict) and all(key in value and tests[key](value[key]) for key in tests)


_is_event = _with(format=_is_count, event=_is_text, time=_is_time, step=_is_count)
_EVENTS = {
    "start": _with(
        **dict.fromkeys(("model", "optimizer", "device", "torch"), _is_text),
        **dict.fromkeys(("parameters", "trained", "weight_bytes", "gradient_bytes", "processes"), _is_count),
        **dict.fromkeys(("total_steps", "batch_size", "budget"), _optional(_is_count)),
        logged=_optional(_with(step=_is_count, time=_is_time)),
    ),
    "plan": _with(
        plan=_is_plan,
        reason=_is_text,
        memory=_optional(lambda parts: isinstance(parts, dict) and all(map(is_number, parts.values()))),
        allocation=_optional(_list_of(_with(module=_is_text, stage=_is_count, memory=_is_count))),
        stage_bytes=_optional(_list_of(_is_count)),
        considered=_list_of(
            _with(
                plan=_is_plan,
                memory=_optional(is_number),
                seconds=_optional(is_number),
                fits=_is_flag,
                measured=_is_flag,
            )
        ),
    ),
    "check": _with(of=_is_text, passed=_is_flag, detail=_is_text),
    "end": _with(outcome=_is_text, error=_optional(_is_text), peak_memory=_optional(_is_count)),
}


@dataclass
class Logs:
    """Passes over what it cannot use, and says so in `notes`."""

    folder: Path
    notes: list[str] = field(default_factory=list)

    def rows(self) -> Iterator[Line]:
        """Of metrics.jsonl, with rising steps."""
        step = 0
        for row in self._lines(METRICS, lambda row: _is_count(row.get("step"))):
            if row["step"] > step:
                step = row["step"]
                yield row

    def events(self) -> Iterator[Line]:
        """Of journal.jsonl. A kind of event that a later version has added is left out."""

        def is_newer(line: Line) -> bool:
            return _is_count(line.get("format")) and line["format"] > FORMAT

        def is_sound(line: Line) -> bool:
            return is_newer(line) or (_is_event(line) and _EVENTS.get(line["event"], bool)(line))

        lines = list(self._lines(JOURNAL, is_sound))
        if any(map(is_newer, lines)):
            self.notes.append(f"{JOURNAL} has a newer format than {FORMAT}, and is left out. Upgrade truefit.")
        else:
            yield from (line for line in lines if line["event"] in _EVENTS)

    def _lines(self, name: str, is_sound: Test) -> Iterator[Line]:
        damaged = []
        try:
            with (self.folder / name).open("rb") as file:
                for number, text in enumerate(file, 1):
                    if (line := _parse(text)) is not None and is_sound(line):
                        yield line
                    elif text.endswith(b"\n") and text.strip():  # an unfinished last line is being written
                        damaged.append(number)
        except FileNotFoundError:
            return
        except OSError as error:
            raise ConfigError(f"Cannot read {self.folder / name}: {error.strerror}. Put that right first.") from None
        if damaged:
            more = f" and {len(damaged) - 1:,} more" if damaged[1:] else ""
            self.notes.append(f"Left out as unreadable: line {damaged[0]:,}{more} of {name}.")


def last_logged(folder: Path) -> Line | None:
    """The last step in metrics.jsonl, and when that file was last written."""
    with suppress(OSError), (folder / METRICS).open("rb") as file:
        status = os.fstat(file.fileno())
        file.seek(max(status.st_size - _TAIL, 0))
        for text in reversed(file.read(_TAIL).splitlines()):
            if (row := _parse(text)) is not None and _is_count(row.get("step")):
                return {"step": row["step"], "time": round(status.st_mtime, 3)}
    return None


def _parse(text: bytes) -> Line | None:
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return line if isinstance(line, dict) else None
