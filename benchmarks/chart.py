"""Bars of time against the plain loop, as an SVG."""

from html import escape
from typing import NamedTuple

_LABELS, _UNIT, _ROW, _GAP = 200, 260, 19, 34  # pixels; a bar of `_UNIT` is the plain loop


class Bar(NamedTuple):
    label: str
    ratio: float
    least: float
    most: float


def draw(groups: dict[str, list[Bar]]) -> str:
    parts, y = [], 0
    for title, bars in groups.items():
        y += _GAP
        parts.append(f'<text x="12" y="{y - 9}" font-weight="600">{escape(title)}</text>')
        top = y
        for bar in bars:
            ratio, least, most = (_LABELS + round(_UNIT * value) for value in bar[1:])
            colour = "#1f6feb" if bar.label.startswith("truefit") else "#b1bac4"
            parts += [
                f'<text x="{_LABELS - 8}" y="{y + 13}" text-anchor="end">{escape(bar.label)}</text>',
                f'<rect x="{_LABELS}" y="{y + 2}" width="{ratio - _LABELS}" height="{_ROW - 5}" fill="{colour}"/>',
                f'<path d="M{least} {y + 9}H{most}" stroke="#1f2328"/>',
                f'<text x="{max(most, _LABELS + _UNIT) + 8}" y="{y + 13}">{bar.ratio:.2f}</text>',
            ]
            y += _ROW
        parts.append(f'<path d="M{_LABELS + _UNIT} {top}V{y}" stroke="#1f2328" stroke-dasharray="2 3"/>')
    width = _LABELS + round(_UNIT * max(bar.most for bars in groups.values() for bar in bars)) + 56
    parts.append(
        f'<text x="12" y="{y + 26}">Time for an update against the plain loop. Lines span the quartiles.</text>'
    )
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{y + 40}" style="font: 13px sans-serif">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"])
