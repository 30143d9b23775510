"""Each arm's confusion matrix, as inline SVG."""

import collections
import html

from .arms import Arm
from .mistakes import mistakes_figure

SIDE, MARGIN = 400, 120
MAX_NAMED_CLASSES, MAX_NUMBERED_CLASSES, MAX_NAME_LENGTH = 30, 12, 16


def render_confusions(arms: list[Arm]) -> str:
    figures = "".join(_figure(arm) + mistakes_figure(arm) for arm in arms)
    return figures and (
        "<h2>Confusion matrices and mistakes</h2><p>A row is a true class and a column a prediction. A cell is its "
        "share of the row in percent, at the last epoch, over the seeds that have a matrix.</p>"
        f"<div class=figures>{figures}</div>"
    )


def _figure(arm: Arm) -> str:
    counts, sizes = collections.Counter[tuple[int, int]](), collections.Counter[int]()
    for folder in arm.finished.values():
        matrix = folder.summary()["final"].get("confusion")
        for label, guess, count in matrix if isinstance(matrix, list) else ():
            counts[int(label), int(guess)] += count
            sizes[int(label)] += count
    if not counts:
        return ""
    names = [str(name) for name in next(iter(arm.finished.values())).class_names()]
    cell, parts = SIDE / len(names), [f'<rect x="{MARGIN}" width="{SIDE}" height="{SIDE}" fill="none" stroke="#ccc"/>']
    for (label, guess), count in sorted(counts.items()):
        x, y, share = MARGIN + guess * cell, label * cell, count / sizes[label]
        tip = html.escape(f"{names[label]} taken for {names[guess]}: {count} of {sizes[label]}")
        parts.append(
            f'<rect x="{x:.2f}" y="{y:.2f}" width="{cell:.2f}" height="{cell:.2f}" fill="#56b4e9" '
            f'opacity="{share**0.5:.2f}"><title>{tip}</title></rect>'
        )
        if len(names) <= MAX_NUMBERED_CLASSES:
            middle = f'x="{x + cell / 2:.1f}" y="{y + cell / 2 + 4:.1f}"'
            parts.append(f'<text {middle} text-anchor="middle" pointer-events="none">{100 * share:.0f}</text>')
    for number, name in enumerate(names if len(names) <= MAX_NAMED_CLASSES else ()):
        at, text = (number + 0.5) * cell + 4, html.escape(name[:MAX_NAME_LENGTH])
        parts.append(f'<text x="{MARGIN - 6}" y="{at:.1f}" text-anchor="end">{text}</text>')
        parts.append(
            f'<text transform="translate({MARGIN + at:.1f} {SIDE + 6}) rotate(-90)" text-anchor="end">{text}</text>'
        )
    title, box = html.escape(arm.name), SIDE + MARGIN
    picture = f'<svg viewBox="0 0 {box + 1} {box}" role="img" aria-label="{title}">{"".join(parts)}</svg>'
    return f"<figure><figcaption>{title}</figcaption>{picture}</figure>"
