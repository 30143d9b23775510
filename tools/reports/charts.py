"""Curves with bands over seeds, as inline SVG."""

import collections
import html
import math
from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 520, 330, 52, 14, 12, 40
MAX_POINTS, LINE = 400, 18
SVG_START = '<svg xmlns="http://www.w3.org/2000/svg" class="stillhouse"'
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#444444")
DASHES = ("none", "6 3", "2 3")


@dataclass(frozen=True)
class Curve:
    name: str
    style: int
    # Rows of epoch, mean, lowest and highest.
    points: np.ndarray


def stroke(style: int) -> str:
    colour, dash = COLOURS[style % len(COLOURS)], DASHES[style // len(COLOURS) % len(DASHES)]
    return f'stroke="{colour}" stroke-dasharray="{dash}" stroke-width="2"'


def over_seeds(runs: list[dict[float, float]]) -> np.ndarray:
    """The rows of a Curve from each seed's values by epoch, at the epochs that the most seeds have logged."""
    by_epoch = collections.defaultdict(list)
    for run in runs:
        for epoch, value in run.items():
            by_epoch[epoch].append(value)
    most = max(map(len, by_epoch.values()), default=0)
    return np.array([(at, sum(ys) / most, min(ys), max(ys)) for at, ys in sorted(by_epoch.items()) if len(ys) == most])


def thinned(rows: np.ndarray) -> np.ndarray:
    """Averaged over stretches, if there are too many to draw."""
    if len(rows) <= MAX_POINTS:
        return rows
    return np.array([stretch.mean(0) for stretch in np.array_split(rows, MAX_POINTS)])


def chart(title: str, curves: list[Curve], across: str = "epoch", start: float | None = 0) -> str:
    """For a page. The axis `across` begins at `start`, or else near the first value."""
    title, drawing = html.escape(title), _drawing(curves, across, start)
    picture = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{title}">{drawing}</svg>'
    return f"<figure><figcaption>{title}</figcaption>{picture}</figure>"


def chart_file(title: str, curves: list[Curve]) -> str:
    """An SVG file that stands alone, with the title along its axis and a legend below."""
    height = HEIGHT + LINE * (len(curves) + 1)
    parts = [
        f'<text transform="translate(-6 {HEIGHT / 2}) rotate(-90)" text-anchor="middle">{html.escape(title)}</text>'
    ]
    for place, curve in enumerate(curves, 1):
        y = HEIGHT + LINE * place
        parts.append(f'<path d="M{LEFT} {y - 4}h28" {stroke(curve.style)}/>')
        parts.append(f'<text x="{LEFT + 36}" y="{y}">{html.escape(" ".join(curve.name.split()))}</text>')
    return (
        f'{SVG_START} width="{WIDTH + LINE}" height="{height}" viewBox="{-LINE} 0 {WIDTH + LINE} {height}" '
        f'font-family="sans-serif" font-size="12">{_drawing(curves, "epoch", 0)}{"".join(parts)}</svg>\n'
    )


def _drawing(curves: list[Curve], across: str, start: float | None) -> str:
    points = np.concatenate([curve.points for curve in curves])
    x_ticks, y_ticks = (
        _ticks(points[:, 0].min() if start is None else start, points[:, 0].max()),
        _ticks(points[:, 2].min(), points[:, 3].max()),
    )

    def place(x: float, y: float) -> tuple[float, float]:
        left = np.interp(x, x_ticks[[0, -1]], [LEFT, WIDTH - RIGHT])
        return round(float(left), 1), round(float(np.interp(y, y_ticks[[0, -1]], [HEIGHT - BOTTOM, TOP])), 1)

    def outline(rows: np.ndarray) -> str:
        return " ".join("{},{}".format(*place(x, y)) for x, y in rows)

    parts = [f'<text x="{(LEFT + WIDTH) / 2}" y="{HEIGHT - 4}" text-anchor="middle">{across}</text>']
    for tick in y_ticks:
        _, y = place(0, tick)
        parts.append(f'<path d="M{LEFT} {y}H{WIDTH - RIGHT}" stroke="#e3e3e3"/>')
        parts.append(f'<text x="{LEFT - 8}" y="{y + 4}" text-anchor="end">{tick:g}</text>')
    parts += [f'<text x="{place(x, 0)[0]}" y="{HEIGHT - 22}" text-anchor="middle">{x:g}</text>' for x in x_ticks]
    for curve in curves:
        colour, (last_x, last_y) = COLOURS[curve.style % len(COLOURS)], place(*curve.points[-1, :2])
        band = np.concatenate([curve.points[:, [0, 2]], curve.points[::-1, [0, 3]]])
        parts.append(
            f'<g><title>{html.escape(curve.name)}</title><polygon points="{outline(band)}" fill="{colour}" '
            f'opacity="0.15"/><polyline points="{outline(curve.points[:, :2])}" fill="none" {stroke(curve.style)}/>'
            f'<circle cx="{last_x}" cy="{last_y}" r="3" fill="{colour}"/></g>'
        )
    return "".join(parts)


def _ticks(low: float, high: float) -> np.ndarray:
    """About six round numbers that span the range."""
    if high - low < 1e-9:
        low, high = low - 1, high + 1
    unit = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 6.001)
    return np.arange(math.floor(low / step), math.ceil(high / step) + 1) * step
