"""A report as a picture: one row for each value in the order of the run, joined by arcs."""

import os
from html import escape
from pathlib import Path

from covary._runtime.files import FileKind, atomic_write
from covary.inspection.records import Leak, Operation, Value, cells, printable

_ROW, _MARGIN, _LETTER = 22, 150, 7.4
_INK, _FAINT, _ALARM, _ALARM_BACK = "#1f2933", "#9aa5b1", "#c81e1e", "#fde8e8"

_KINDS = {
    ".svg": FileKind.starting_with(
        "an earlier drawing", rb'<svg [^>]*font-family="monospace" font-size="12" xml:space'
    ),
    ".dot": FileKind.starting_with("an earlier drawing", rb'digraph \{ node \[shape=box, fontname="monospace"\];'),
}


def draw(
    inputs: list[Value],
    constants: list[Value],
    operations: list[Operation],
    leaks: list[Leak],
    path: str | os.PathLike[str],
) -> None:
    """Write a report's graph as ``.svg`` or ``.dot``, by the ending of the path."""
    path = Path(path)
    write = {".svg": _svg, ".dot": _dot}.get(path.suffix.lower())
    if write is None:
        raise ValueError(f"Cannot draw to {path.name!r}: the name must end in .svg or .dot.")
    with atomic_write(path, _KINDS[path.suffix.lower()]) as draft:
        draft.write_text(write(_in_order(inputs, constants, operations), leaks), encoding="utf-8")


def _in_order(inputs: list[Value], constants: list[Value], operations: list[Operation]) -> list[Value]:
    """Inputs first, and each constant just before its first use."""
    unused, values = {value.name: value for value in constants}, list(inputs)
    for operation in operations:
        unused.pop(operation.name, None)
        values += [*(unused.pop(name) for name in operation.arguments if name in unused), operation]
    return [*values, *unused.values()]


def _lines(value: Value, leaks: list[Leak]) -> list[str]:
    title = f"{value.name} = {value.operator}" if isinstance(value, Operation) else value.name
    problems = [leak.message for leak in leaks if leak.value == value.name]
    return [printable(line) for line in ("  ".join(filter(None, [title, *cells(value)])), *problems)]


def _edges(values: list[Value]) -> list[tuple[int, int]]:
    place = {value.name: i for i, value in enumerate(values)}
    return [(place[a], i) for i, value in enumerate(values) for a in getattr(value, "arguments", ()) if a in place]


def _dot(values: list[Value], leaks: list[Leak]) -> str:
    lines = ['digraph { node [shape=box, fontname="monospace"];']
    for i, value in enumerate(values):
        text = _lines(value, leaks)
        alarm = f', style=filled, color="{_ALARM}", fillcolor="{_ALARM_BACK}"' * (len(text) > 1)
        lines.append(f"{i} [label=<{'<br/>'.join(map(escape, text))}>{alarm}];")
    return "\n".join([*lines, *(f"{start} -> {end};" for start, end in _edges(values)), "}\n"])


def _svg(values: list[Value], leaks: list[Leak]) -> str:
    texts = [_lines(value, leaks) for value in values]
    heights, shapes, bottom = [], [], _ROW
    width = round(_MARGIN + 30 + _LETTER * max((len(line) for text in texts for line in text), default=0))
    for value, text in zip(values, texts, strict=True):
        color = _ALARM if len(text) > 1 else _INK
        if len(text) > 1:
            shapes.append(
                f'<rect x="{_MARGIN + 9}" y="{bottom - _ROW // 2}" width="{width - _MARGIN - 14}" '
                f'height="{_ROW * len(text) - 1}" rx="4" fill="{_ALARM_BACK}"/>'
            )
        fill = color if isinstance(value, Operation) else "white"
        shapes.append(f'<circle cx="{_MARGIN}" cy="{bottom}" r="4" stroke="{color}" fill="{fill}"/>')
        heights.append(bottom)
        for line in text:
            shapes.append(f'<text x="{_MARGIN + 14}" y="{bottom + 4}" fill="{color}">{escape(line)}</text>')
            bottom += _ROW
    arcs = []
    for start, end in _edges(values):
        bulge = _MARGIN - min(30 * (end - start - 1) ** 0.5, _MARGIN * 1.25)
        top, foot, color = heights[start], heights[end], _ALARM if len(texts[start]) > 1 else _FAINT
        arcs.append(
            f'<path d="M{_MARGIN},{top} C{bulge:.0f},{top} {bulge:.0f},{foot} {_MARGIN},{foot}" stroke="{color}"/>'
        )
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom}" font-family="monospace" '
            'font-size="12" xml:space="preserve">',
            '<rect width="100%" height="100%" fill="white"/>',
            '<g fill="none">',
            *arcs,
            "</g>",
            *shapes,
            "</svg>\n",
        ]
    )
