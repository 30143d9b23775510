"""Groups runs by the settings that differ, prints their table, and writes DIR/report.html with the curves.

python -m tools.report DIR... [--baseline=ARM] [--show=METRIC,...] [--format=markdown|csv|latex]
python -m tools.report DIR --row="ce as Cross-entropy" --row="kd as KD" --format=latex --curves=figures
python -m tools.report runs/teacher runs/student student.onnx [--threads=1]

With an exported file among them, the table is of each network's accuracy, size and measured latency.
"""

from pathlib import Path

from absl import flags

from framework import InputError, StillhouseError, load_tensorflow, log
from framework.internal import atomic, local_path, run_command

from .outputs import FOR_RUNTIMES, begins_with
from .reports import formats
from .reports.arms import Arm, choose_baseline, chosen_rows, collect_arms, collect_searches
from .reports.charts import SVG_START
from .reports.curves import CSV_START, curve_files
from .reports.metrics import find_metrics
from .reports.page import PAGE_START, page_of, render_page
from .reports.searches import search_table
from .reports.table import Table, make_table

RENDERERS = {"markdown": formats.markdown, "csv": formats.spreadsheet, "latex": formats.latex}

FLAGS = flags.FlagValues()
flags.DEFINE_string("baseline", None, "The arm to compare with: its name or KEY=VALUE.", flag_values=FLAGS)
flags.DEFINE_multi_string("row", [], 'ARM, or "ARM as NAME". Repeat it for the rows, in order.', flag_values=FLAGS)
flags.DEFINE_list("best_over", [], "Show only each arm's best values of these keys, by validation.", flag_values=FLAGS)
flags.DEFINE_string("curves", None, "A folder for each chart as SVG and as CSV.", flag_values=FLAGS)
flags.DEFINE_list("show", [], "More columns and curves, such as ece or train/kd.", flag_values=FLAGS)
flags.DEFINE_enum("format", "markdown", list(RENDERERS), "markdown, csv or latex.", flag_values=FLAGS)
flags.DEFINE_string("html", None, "Where the page goes. Default: report.html in the first DIR.", flag_values=FLAGS)
flags.DEFINE_integer("threads", 1, "The threads with which latency is measured.", 1, 1024, flag_values=FLAGS)
flags.DEFINE_string("config", None, "The data for exported files. Default: the first run's.", flag_values=FLAGS)


def main(arguments: list[str], overrides: dict[str, str]) -> None:
    roots = [local_path(argument) for argument in arguments]
    if exports := [root for root in roots if root.suffix.lower() in FOR_RUNTIMES]:
        page = local_path(FLAGS.html) if FLAGS.html else exports[0].with_suffix(".html")
        _write(page, _of_deployment(arguments, overrides))
        return
    if not arguments or overrides or FLAGS.config or FLAGS["threads"].present:
        raise InputError("a report takes folders of runs. --config and --threads go with exported files. See --help.")
    arms, searches = collect_arms(roots, FLAGS.best_over), collect_searches(roots)
    arms, table = _with_table(arms) if arms else (arms, None)
    # One table, so that the output stays a file of its format. The page has both.
    print(RENDERERS[FLAGS.format](table or search_table(searches)), end="")
    page = local_path(FLAGS.html) if FLAGS.html else roots[0] / "report.html"
    _write(page, render_page(roots[0].resolve().name, table, arms, searches))
    for name, text in curve_files(arms, table.metrics) if FLAGS.curves and table else ():
        _write(local_path(FLAGS.curves) / name, text, "--curves")


def _with_table(arms: list[Arm]) -> tuple[list[Arm], Table]:
    """The arms that --row chooses. The baseline may go by its old name or by its new one."""
    rows = chosen_rows(arms, FLAGS.row) or [(arm, arm.name) for arm in arms]
    arms = [arm for arm, _ in rows]
    baseline = next((arm for arm, name in rows if name == FLAGS.baseline), None) or choose_baseline(
        arms, FLAGS.baseline
    )
    for arm, name in rows:
        arm.name = name
    return arms, make_table(arms, baseline, find_metrics(arms, FLAGS.show), is_ranked=not FLAGS.row)


def _of_deployment(sources: list[str], overrides: dict[str, str]) -> str:
    """Prints the table, and returns the page. Only this report needs TensorFlow."""
    if given := [name for name in ("baseline", "show", "row", "best_over", "curves") if FLAGS[name].present]:
        raise InputError(f"--{given[0]} is for a table of arms. Leave out that flag, or the exported files.")
    load_tensorflow()
    from .reports.deployment import deployment_table, measure, render_deployment

    networks = measure(sources, FLAGS.config, overrides, FLAGS.threads)
    print(RENDERERS[FLAGS.format](deployment_table(networks, FLAGS.threads, FLAGS.format != "csv")), end="")
    return page_of("Deployment", render_deployment(networks, deployment_table(networks, FLAGS.threads)))


def _write(path: Path, text: str, flag: str = "--html") -> None:
    is_ours = path.is_file() and any(begins_with(each.encode())(path) for each in (PAGE_START, SVG_START, CSV_START))
    if path.is_dir() or (path.is_file() and not is_ours):
        raise InputError(f"{path} exists, and is no report. Choose another place with {flag}.")
    try:
        with atomic(path) as partial:
            partial.write_text(text, encoding="utf-8", errors="replace")
    except StillhouseError as error:
        raise StillhouseError(f"cannot write {path} ({error.__cause__}). Choose another place with {flag}.") from None
    log.info("Wrote %s.", path)


if __name__ == "__main__":
    run_command(main, FLAGS, stoppable=False)
