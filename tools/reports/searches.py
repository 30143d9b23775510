"""Searches for pruned networks: their table, loss against MACs, and the channels that each group kept."""

import html
import os
from collections.abc import Sequence

import numpy as np

from framework import RunFolder

from .arms import marks_of
from .charts import COLOURS, WIDTH, Curve, chart, stroke
from .formats import html_table
from .table import Grid, name_splits

HEADINGS = ("Search", "Pruner", "Rounds", "MACs before", "MACs after", "Parameters before", "Parameters after")
ROW, NAMES, COUNTS = 15, 190, 70


def search_table(searches: Sequence[RunFolder]) -> Grid:
    rows = [[*HEADINGS, "Accuracy before", "Accuracy after"]]
    for name, folder in _named(searches).items():
        record = folder.identity()
        row = [
            name + "".join(f" ({mark})" for mark in marks_of(record)),
            record["settings"]["pruner.name"],
            str(len(folder.rounds())),
        ]
        if folder.status() == "finished":
            ends = folder.summary()["before"], folder.summary()["after"]
            row += [str(end[key]) for key in ("macs", "parameters") for end in ends]
            row += [f"{100 * end['accuracy']:.2f}" for end in ends]
        rows.append(row + ["-"] * (len(rows[0]) - len(row)))
    scored = name_splits([folder.summary() for folder in searches if folder.status() == "finished"], "test")
    return Grid(rows, f"Accuracy on {scored} in percent, before the search and after it, without any fine-tuning.")


def render_searches(searches: Sequence[RunFolder]) -> str:
    if not searches:
        return ""
    curves, legend, figures = [], "", ""
    for style, (name, folder) in enumerate(_named(searches).items()):
        points = [(line["macs"], line["loss"]) for line in folder.rounds()]
        if folder.status() == "finished":
            summary = folder.summary()
            points.insert(0, (summary["before"]["macs"], summary["before"]["judging_loss"]))
            figures += _channels(name, summary["channels"], COLOURS[style % len(COLOURS)])
        if points:
            curves.append(Curve(name, style, np.array([(macs / 1e6, *[loss] * 3) for macs, loss in points])))
            legend += f'<li><svg><path d="M0 5H28" {stroke(style)}/></svg>{html.escape(name)}</li>'
    losses = chart("Cross-entropy on the validation images", curves, "millions of MACs", None) if curves else ""
    return (
        f"<h2>Pruning</h2><section>{html_table(search_table(searches))}</section><ul>{legend}</ul>"
        f"<div class=figures>{losses}{figures}</div>"
    )


def _named(searches: Sequence[RunFolder]) -> dict[str, RunFolder]:
    root = os.path.commonpath([folder.path.resolve().parent for folder in searches])
    return {str(folder.path.resolve().relative_to(root)): folder for folder in searches}


def _channels(name: str, groups: dict[str, dict[str, int]], colour: str) -> str:
    """A bar for each group, with what it kept in colour."""
    unit, rows = (WIDTH - NAMES - COUNTS) / max(each["whole"] for each in groups.values()), ""
    for number, (group, each) in enumerate(groups.items()):
        top, bar = number * ROW, f'<rect x="{NAMES}" y="{number * ROW + 2}" height="{ROW - 4}"'
        rows += (
            f'<text x="{NAMES - 6}" y="{top + 12}" text-anchor="end">{html.escape(group)}</text>'
            f'{bar} width="{each["whole"] * unit:.1f}" fill="#e3e3e3"/>'
            f'{bar} width="{each["kept"] * unit:.1f}" fill="{colour}"/>'
            f'<text x="{NAMES + each["whole"] * unit + 6:.1f}" y="{top + 12}">{each["kept"]} of {each["whole"]}</text>'
        )
    title = html.escape(f"Channels kept by {name}")
    picture = f'<svg viewBox="0 0 {WIDTH} {len(groups) * ROW}" role="img" aria-label="{title}">{rows}</svg>'
    return f"<figure><figcaption>{title}</figcaption>{picture}</figure>"
