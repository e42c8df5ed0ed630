"""Putting the user's own text into a message, so that it cannot steer the terminal."""

import difflib
import re
import sys
from collections.abc import Collection, Iterable
from itertools import islice

_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_LONGEST_QUOTE = 60
_LONGEST_CAUSE = 400
_MOST_LISTED = 10


def shown(text: object) -> str:
    """With each control character as its escape."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def printable(text: str) -> str:
    """For text that is the result: it keeps its lines, tabs and joiners."""
    return _CONTROL.sub(lambda found: shown(found[0]), text)


def quoted(text: str) -> str:
    return repr(text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "…")


def listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(map(quoted, islice(names, _MOST_LISTED))) + more


def cause_of(error: BaseException) -> str:
    """Another library's message, as a clause."""
    first = (str(error).strip().splitlines() or [type(error).__name__])[0]
    return shown(first[:_LONGEST_CAUSE]).rstrip(". ")


def nearest(word: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word[:_LONGEST_QUOTE], list(known), 1, 0.75)), None)


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
