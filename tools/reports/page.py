"""report.html: one file, with no script and nothing to fetch."""

import html
from collections.abc import Sequence

from framework import RunFolder

from .arms import Arm
from .charts import chart, stroke
from .confusion import render_confusions
from .curves import curves_of
from .formats import html_table
from .searches import render_searches
from .table import Table

PAGE_START = (
    '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
)
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff; max-width: 1400px; margin: 2em auto;
  padding: 0 1em; overflow-wrap: anywhere }
section { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
caption { caption-side: bottom; text-align: left; color: #666; padding-top: .6em }
th, td { padding: .35em .7em; text-align: right; white-space: nowrap; border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left; white-space: normal; min-width: 10em }
th, td:last-child { white-space: normal; overflow-wrap: normal }
ul { list-style: none; padding: 0 } li svg { width: 28px; height: 10px; margin-right: .5em } small { color: #666 }
.figures { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(460px, 100%), 1fr)); gap: 1.5em }
figure { margin: 0; max-width: 600px } figcaption { font-weight: 600 } text { font-size: 12px; fill: #555 }
.mistakes { display: grid; grid-template-columns: repeat(4, 1fr); gap: .6em; font-size: 12px; line-height: 1.25 }
.mistakes img { width: 100%; margin-bottom: .2em } .mistakes img, .mistakes small { display: block }
"""


def render_page(title: str, table: Table | None, arms: list[Arm], searches: Sequence[RunFolder] = ()) -> str:
    return page_of(title, f"{_trainings(table, arms) if table else ''}{render_searches(searches)}")


def page_of(title: str, body: str) -> str:
    heading = html.escape(title)
    return f"{PAGE_START}<title>{heading}</title><style>{STYLE}</style><h1>{heading}</h1>{body}</html>\n"


def _trainings(table: Table, arms: list[Arm]) -> str:
    figures = [chart(heading, curves) for heading, curves in curves_of(arms, table.metrics).items()]
    legend = "".join(_legend_entry(style, arm) for style, arm in enumerate(arms) if arm.finished)
    return (
        f"<section>{html_table(table)}</section><h2>Curves</h2>"
        "<p>A line is the mean of the finished seeds, and its band runs from the lowest to the highest.</p>"
        f"<ul>{legend}</ul><div class=figures>{''.join(figures)}</div>{render_confusions(arms)}"
    )


def _legend_entry(style: int, arm: Arm) -> str:
    settings = " ".join(text for text in arm.differences if text not in arm.name)
    swatch = f'<svg><path d="M0 5H28" {stroke(style)}/></svg>'
    return f"<li>{swatch}{html.escape(arm.name)} <small>{html.escape(settings)}</small></li>"
