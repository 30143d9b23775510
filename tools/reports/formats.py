"""The table as Markdown, CSV, LaTeX and HTML. In each, what users named stays plain text."""

import csv
import dataclasses
import html
import io
import re

from .table import Grid, Row, Table

OPTIONAL = ("Best setting", "Trials", "Validation", "Not counted")
OF_TEXT = ("Best setting", "Not counted")

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After the line break that ends a row, a bare [ or * would be read as its argument.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
}


def markdown(table: Table | Grid) -> str:
    def escape(cell: str) -> str:
        return re.sub(r"[\\`*|<>&~$]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[])", r"\\\g<0>", cell)

    headings, *rows = _cells(table)
    rules = [":--" if side == "l" else "--:" for side in _alignment(table)]
    lines = [[*map(escape, headings)], rules, *([*map(escape, row)] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{table.caption}\n"


def latex(table: Table | Grid) -> str:
    cells = _cells(table)
    headings, *rows = (" & ".join(cell.translate(str.maketrans(_LATEX)) for cell in row) + r" \\" for row in cells)
    opening = rf"\begin{{tabular}}{{{_alignment(table)}}}"
    return "\n".join(
        [f"% {table.caption}", opening, r"\hline", headings, r"\hline", *rows, r"\hline", "\\end{tabular}\n"]
    )


def plain(value: object) -> object:
    """A spreadsheet would run text that starts like a formula, so that gets a quote first."""
    if isinstance(value, str):
        return f"'{value}" if re.match(r"\s*[=+\-@]|[\t\r]", value) else value
    return f"{value:.2f}" if isinstance(value, float) else value


def spreadsheet(table: Table | Grid) -> str:
    """One number a column."""
    output = io.StringIO()
    writer = csv.writer(output)
    if isinstance(table, Grid):
        writer.writerows(map(plain, row) for row in table.cells)
        return output.getvalue()
    fields = [field.name for field in dataclasses.fields(Row) if field.name != "shown"]
    extra = [f"{metric.name}_{part}" for metric in table.metrics for part in ("mean", "deviation")]
    writer.writerow(map(plain, [*fields, *extra]))
    for row in table.rows:
        shown = (None if value is None else f"{value:.6g}" for pair in row.shown for value in pair)
        writer.writerow([*(plain(getattr(row, name)) for name in fields), *shown])
    return output.getvalue()


def html_table(table: Table | Grid) -> str:
    headings, *rows = ([*map(html.escape, row)] for row in _cells(table))
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table><caption>{html.escape(table.caption)}</caption><tr>{head}</tr>{body}</table>"


def _cells(table: Table | Grid) -> list[list[str]]:
    """The headings and the rows. Some columns are there only if a row has something in them."""
    if isinstance(table, Grid):
        return table.cells
    rows = [_row_cells(row, table) for row in table.rows]
    headings = [name for name in rows[0] if name not in OPTIONAL or any(row[name] not in ("", "-") for row in rows)]
    return [headings, *([row[name] for name in headings] for row in rows)]


def _alignment(table: Table | Grid) -> str:
    return "l" + "".join("l" if heading in OF_TEXT else "r" for heading in _cells(table)[0][1:])


def _row_cells(row: Row, table: Table) -> dict[str, str]:
    return {
        "Arm": " ".join(row.arm.split()) + (f" ({row.marks})" if row.marks else ""),
        "Best setting": row.best_setting,
        "Trials": "-" if row.trials is None else str(row.trials),
        "Seeds": "-" if row.seeds is None else str(row.seeds),
        "Last epoch": _spread(row.last_mean, row.last_deviation),
        "Best epoch": _spread(row.best_mean, row.best_deviation),
        "Difference [95%]": _difference(row),
        "Validation": _spread(row.validation_mean, row.validation_deviation),
        **{metric.title: _spread(*pair, form=".4g") for metric, pair in zip(table.metrics, row.shown, strict=True)},
        "Parameters": "-" if row.parameters is None else f"{row.parameters:,}",
        "MACs": "-" if row.macs is None else f"{row.macs:,}",
        "Time": _duration(row.train_seconds),
        "Not counted": row.not_counted,
    }


def _spread(mean: float | None, deviation: float | None, form: str = ".2f") -> str:
    if mean is None:
        return "-"
    return f"{mean:{form}}" if deviation is None else f"{mean:{form}} ± {deviation:{form}}"


def _difference(row: Row) -> str:
    if row.has_other_test_images:
        return "other test images"
    if row.difference is None:
        return "baseline" if row.is_baseline else "-"
    interval = "" if row.difference_low is None else f" [{row.difference_low:+.2f}, {row.difference_high:+.2f}]"
    return f"{row.difference:+z.2f}{interval}" + (
        f" ({row.paired_seeds} paired)" if row.paired_seeds != row.seeds else ""
    )


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 120:
        return f"{seconds:.{int(seconds < 10)}f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
