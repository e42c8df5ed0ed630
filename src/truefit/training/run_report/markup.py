"""Building HTML in which text stays text: whatever is not `Html` is escaped."""

import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Html:
    source: str


Content = Html | str | None


def tag(name: str, /, *children: Content, **attributes: str | float | None) -> Html:
    """`name` may end in classes, as "p.note" does. An underscore in an attribute's name stands for a hyphen."""
    name, *classes = name.split(".")
    attributes = {"class": " ".join(classes) or None, **attributes}
    written = "".join(
        f' {key.replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    inside = "".join(child.source if isinstance(child, Html) else html.escape(child or "") for child in children)
    return Html(f"<{name}{written}>" if name in ("meta", "link") else f"<{name}{written}>{inside}</{name}>")


def table(head: Sequence[str], rows: Iterable[Sequence[Content]], *, numbers: Sequence[int] = ()) -> Html:
    """The columns in `numbers` are set to the right."""

    def row(kind: str, cells: Sequence[Content]) -> Html:
        return tag("tr", *(tag(f"{kind}.number" if n in numbers else kind, cell) for n, cell in enumerate(cells)))

    body = tag("tbody", *(row("td", cells) for cells in rows))
    return tag("div.table", tag("table", tag("thead", row("th", head)), body))


def section(title: str, *children: Content) -> Html:
    return tag("section.card", tag("h2", title), *children, id=title.lower())


def badge(words: str, tone: str) -> Html:
    """`tone` is "good", "busy", "warning", "bad" or "plain"."""
    return tag(f"span.badge.{tone}", words)
