"""Draws performance.py's figure: a panel for each setup, and in it a line for each collective."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape

Lines = Mapping[str, Sequence[float | None]]

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00")
TICKS = (0.125, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8, 16, 32)
COLUMNS, WIDTH, HEIGHT, HEADER = 2, 440, 270, 62
LEFT, RIGHT, TOP, BOTTOM = 48, 420, 32, 236


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(words)}</text>'


def panel(
    title: str, lines: Lines, labels: Sequence[str], low: float, high: float
) -> Iterator[str]:
    def x_of(index: int) -> float:
        return LEFT + (RIGHT - LEFT) * (index + 0.5) / len(labels)

    def y_of(value: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * math.log(value / low) / math.log(high / low)

    yield text(LEFT, TOP - 12, title, 'font-weight="bold"')
    for tick in (tick for tick in TICKS if low <= tick <= high):
        colour = "#222" if tick == 1 else "#ddd"
        yield f'<path d="M{LEFT} {y_of(tick):.1f}H{RIGHT}" stroke="{colour}"/>'
        yield text(LEFT - 6, y_of(tick) + 4, f"{tick:g}", 'text-anchor="end"')
    for index, label in enumerate(labels):
        yield text(x_of(index), BOTTOM + 18, label, 'text-anchor="middle"')
    for colour, values in zip(COLOURS, lines.values(), strict=True):
        points = [(x_of(index), y_of(value)) for index, value in enumerate(values) if value]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>'
        yield from (f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"/>' for x, y in points)


def figure(heading: str, panels: Mapping[str, Lines], labels: Sequence[str]) -> str:
    """All panels have the same lines, and share one logarithmic scale."""
    values = [v for lines in panels.values() for line in lines.values() for v in line if v]
    low, high = min(1, *values) / 1.1, max(2, *values) * 1.1
    width, height = COLUMNS * WIDTH, HEADER + HEIGHT * math.ceil(len(panels) / COLUMNS)
    parts = [
        (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13" fill="#222">'
        ),
        f'<rect width="{width}" height="{height}" fill="white"/>',
        text(LEFT, 24, heading, 'font-size="15"'),
    ]
    for index, (colour, name) in enumerate(zip(COLOURS, next(iter(panels.values())), strict=True)):
        x = LEFT + 140 * index
        parts += [
            f'<path d="M{x} 44h20" stroke="{colour}" stroke-width="3"/>',
            text(x + 26, 48, name),
        ]
    for index, (title, lines) in enumerate(panels.items()):
        row, column = divmod(index, COLUMNS)
        parts.append(f'<g transform="translate({column * WIDTH} {HEADER + row * HEIGHT})">')
        parts += [*panel(title, lines, labels, low, high), "</g>"]
    return "\n".join([*parts, "</svg>\n"])
