import csv
import io
import json
import subprocess
import sys
import tracemalloc
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import framework
from tests.support import environment, put_file, refused, tiny, tool
from tools.reports.arms import collect_arms
from tools.reports.charts import over_seeds
from tools.reports.intervals import critical_t
from tools.reports.page import render_page
from tools.reports.table import make_table

HOSTILE = "=1+1 | <script>x</script> \\input{a} 5% &_"


def write_run(folder, seed, last=None, best=None, fingerprint="aaaa", validation=None, **settings):
    folder = Path("runs", folder)
    folder.mkdir(parents=True)
    identity = {
        "settings": {"seed": seed, "holdout": 0, "loss.name": "ce"} | settings,
        "fingerprints": {"data": fingerprint},
    }
    line = {"step": 1, "epoch": 1, "split": "train", "loss": 1.0, "teachers_kept": 3}
    (folder / "identity.json").write_text(json.dumps(identity))
    (folder / "config.json").write_text('{"format_version": 1}')
    (folder / "metrics.jsonl").write_text(json.dumps(line) + "\n")
    if last:
        validation = {"loss": 1, "validation_loss": 2, "validation_accuracy": validation} if validation else {}
        summary = {"final": {"accuracy": last} | validation, "best": {"accuracy": best or last}}
        (folder / "summary.json").write_text(
            json.dumps(summary | {"parameters": 1090, "macs": 1080, "train_seconds": 150})
        )
    return folder


def report(*flags):
    return tool("report", "runs", *flags)


def table(*flags):
    return list(csv.DictReader(io.StringIO(report("--format=csv", *flags))))


def test_the_table_against_a_calculation_by_hand():
    for seed, (plain, distilled) in enumerate([(0.90, 0.91), (0.92, 0.94), (0.94, 0.97)]):
        write_run(f"a{seed}", seed, plain, plain + 0.005)
        write_run(f"b{2 - seed}", seed, distilled, **{"loss.name": "kd", "loss.temperature": 4})
    write_run("a5", 0, 0.90)
    write_run("a3", 3)
    (write_run("a4", 4) / "diverged.json").touch()
    write_run("other data", 0, 0.5, fingerprint="bbbb")
    rows = report().splitlines()[2:5]
    # The gains are 1, 2 and 3, so the interval is 2 ± 4.303 / sqrt(3).
    assert rows == [
        "| a | 3 | 92.00 ± 2.00 | 92.00 ± 2.00 | baseline | 1,090 | 1,080 | 2.5 min "
        "| 1 diverged, 1 unfinished (stopped) |",
        "| b | 3 | 94.00 ± 3.00 | 94.00 ± 3.00 | +2.00 [-0.48, +4.48] | 1,090 | 1,080 | 2.5 min |  |",
        "| other data | 1 | 50.00 | 50.00 | -40.00 | 1,090 | 1,080 | 2.5 min |  |",
    ]
    first = next(csv.DictReader(io.StringIO(report("--format=csv", "--baseline=loss.name=kd"))))
    assert (first["difference"], first["difference_low"], first["last_deviation"]) == ("-2.00", "-4.48", "2.00")
    with refused("fits 2 arms"):
        report("--baseline=loss.name=ce")


def test_validation_ranks_the_arms_and_chooses_the_best_epoch():
    write_run("a", 0, 0.9, best=0.95, validation=0.7)
    write_run("b", 0, 0.8, best=0.85, validation=0.75, **{"loss.name": "kd"})
    rows = list(csv.DictReader(io.StringIO(report("--format=csv"))))
    assert [(row["arm"], row["validation_mean"], row["best_mean"]) for row in rows] == [
        ("b", "75.00", "85.00"),
        ("a", "70.00", "95.00"),
    ]
    assert "Accuracy on the test split" in report() and "It ranks the arms" in report()


def test_names_stay_text():
    write_run("a", 0, 0.9)
    entry = {"arm": HOSTILE, "seed": 0, "flags": []}
    Path("runs/sweep.json").write_text(
        json.dumps({"format_version": 1, "runs": [entry | {"folder": "a"}, entry | {"folder": "b"}]})
    )
    assert r"| =1+1 \| \<script\>x\</script\> \\input{a} 5% \&\_ | 1 |" in report()
    assert list(csv.reader(io.StringIO(report("--format=csv"))))[1][0] == f"'{HOSTILE}"
    assert r"\textless{}/script\textgreater{} \textbackslash{}input\{a\} 5\% \&\_ & 1 & " in report("--format=latex")

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attributes: tags.append((tag, attributes)), texts.append
    parser.feed(Path("runs/report.html").read_text())
    assert {HOSTILE, "Teachers kept", "1 unfinished (pending)"} <= set(texts)
    assert not any(tag == "script" or {"src", "href"} & dict(attributes).keys() for tag, attributes in tags)


def test_it_starts_without_tensorflow():
    write_run("a", 0, 0.9)
    words = [sys.executable, "-X", "importtime", "-m", "tools.report", "runs"]
    imports = subprocess.run(words, capture_output=True, text=True, env=environment(), check=True).stderr
    assert "numpy" in imports and "tensorflow" not in imports and "keras" not in imports


def test_students_t_against_the_tables():
    expected = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 9: 2.262, 30: 2.042, 1000: 1.962}
    assert {degrees: critical_t(degrees) for degrees in expected} == pytest.approx(expected, abs=1e-3)


def test_bands_span_the_seeds():
    np.testing.assert_equal(over_seeds([{1: 1, 2: 5, 1.5: 9}, {1: 3, 2: 4}]), [[1, 2, 1, 3], [2, 4.5, 4, 5]])


def test_runs_by_other_code_are_never_averaged_and_other_plugins_are_no_other_code():
    for seed, (loss, version) in enumerate([("ce", "1"), ("ce", "1"), ("kd", "2"), ("kd", "3")]):
        file = write_run(str(seed), seed, 0.9, **{"loss.name": loss}) / "identity.json"
        newer = {"format_version": 3, "code": {f"{loss}.py": version}, "reads": {}, "cached_runs": []}
        newer |= {"at_default": [], "evaluators": {}, "accepted_code_changes": [], "flaws": []}
        file.write_text(json.dumps(json.loads(file.read_text()) | newer))
        rows = list(csv.DictReader(io.StringIO(report("--format=csv"))))
        assert all(("code=#" in row["settings"]) == (seed == 3) for row in rows)
    assert [row["seeds"] for row in rows] == ["2", "1", "1"]


def test_memory_follows_one_arm_and_not_all_runs():
    text = "".join(json.dumps({"step": n, "epoch": n, "split": "train", "loss": 1.0}) + "\n" for n in range(3000))

    def peak(arms):
        for arm in range(arms):
            (write_run(f"{arms}/{arm}", 0, 0.9, weight_decay=arm) / "metrics.jsonl").write_text(text)
        found = collect_arms([Path(f"runs/{arms}")])
        tracemalloc.start()
        render_page("", make_table(found, found[0]), found)
        _, highest = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return highest

    assert peak(8) < 2 * peak(1)


def test_any_logged_name_as_a_column_and_a_curve_and_the_teacher_as_a_row():
    for seed, ece in enumerate([0.02, 0.04]):
        folder = write_run(f"kd{seed}", seed, 0.9, **{"loss.name": "kd"})
        lines = [{"split": "train", "<kd>": 9}, {"split": "train", "<kd>": -2}, {"split": "eval", "ece": ece}]
        text = "".join(json.dumps(line | {"step": n, "epoch": n}) + "\n" for n, line in enumerate(lines))
        (folder / "metrics.jsonl").write_text(text)
        summary = json.loads((folder / "summary.json").read_text())
        summary["final"]["teacher_accuracy"] = 0.955
        (folder / "summary.json").write_text(json.dumps(summary))
    write_run("ce", 0, 0.8)
    headings, _, plain, distilled, teacher, *_ = report("--show=ece,<kd>").splitlines()
    assert r"| ece | train/\<kd\> |" in headings and "| baseline | - | - |" in plain
    assert "| 0.03 ± 0.01414 | -2 ± 0 |" in distilled and teacher.startswith("| teacher | - | 95.50 | - |")
    assert "<figcaption>train/&lt;kd&gt;</figcaption>" in Path("runs/report.html").read_text()
    row = list(csv.DictReader(io.StringIO(report("--show=train/<kd>", "--format=csv"))))[1]
    assert (row["train/<kd>_mean"], row["last_mean"]) == ("-2", "90.00")
    with refused("Did you mean 'ece'"):
        report("--show=ecee")


def test_rows_are_chosen_renamed_and_kept_in_order():
    for name, validation in (("ce", 0.7), ("kd", 0.9), ("dkd", 0.8)):
        write_run(name, 0, validation + 0.05, validation=validation, **{"loss.name": name})
    rows = table("--row=dkd as DKD (ours)", "--row=loss.name=kd", "--baseline=kd")
    assert [(row["arm"], row["difference"]) for row in rows] == [("DKD (ours)", "-10.00"), ("kd", "")]
    assert table("--row=kd", "--row=ce as Plain", "--baseline=Plain")[0]["difference"] == "20.00"
    with refused("--row=kdd fits 0 arms", "Did you mean"):
        report("--row=kdd")


def test_each_method_shows_its_best_setting_by_validation_and_never_by_test():
    scores = {("ce", 0.1): (0.99, 0.7), ("ce", 0.2): (0.8, 0.75), ("kd", 0.1): (0.85, 0.9), ("kd", 0.2): (0.95, 0.6)}
    for (loss, rate), (test, validation) in scores.items():
        write_run(f"{loss}/{rate}", 0, test, validation=validation, **{"loss.name": loss, "rate": rate})
    rows = table("--best_over=rate")
    assert [(row["best_setting"], row["trials"], row["last_mean"]) for row in rows] == [
        ("rate=0.1", "2", "85.00"),
        ("rate=0.2", "2", "80.00"),
    ]
    write_run("ce/0.3", 0, 0.9, rate=0.3)
    with refused("never on the test split"):
        report("--best_over=rate")


def test_under_patience_the_best_validation_epoch_ranks():
    for name, last, best in (("a", 0.7, 0.9), ("b", 0.8, 0.85)):
        file = write_run(name, 0, 0.5, validation=last, patience=3, **{"loss.name": name}) / "summary.json"
        summary = json.loads(file.read_text())
        file.write_text(json.dumps(summary | {"best": summary["final"] | {"validation_accuracy": best}}))
    assert [(row["arm"], row["validation_mean"]) for row in table()] == [("a", "90.00"), ("b", "85.00")]


def test_curves_are_written_as_svg_and_csv_and_replace_nothing_else():
    for seed, loss in enumerate([1.0, 3.0]):
        line = {"step": 1, "epoch": 0.5, "split": "train", "loss": loss}
        (write_run(f"a{seed}", seed, 0.9) / "metrics.jsonl").write_text(json.dumps(line) + "\n")
    for _ in range(2):
        report("--curves=figures", f"--row=a as {HOSTILE}")
    assert list(csv.reader(Path("figures/train_loss.csv").read_text().splitlines()))[1] == [
        f"'{HOSTILE}",
        "0.5",
        "2",
        "1",
        "3",
    ]
    assert HOSTILE in set(ElementTree.parse("figures/train_loss.svg").getroot().itertext())
    put_file("figures/train_loss.svg", "<svg>mine</svg>")
    with refused("is no report", "--curves"):
        report("--curves=figures")
    with refused("is no report", "--html"):
        report("--html=.")


def test_arms_with_other_test_images_are_not_subtracted():
    arrays = dict(np.load(tiny()["dataset"]["path"]))
    np.savez("other.npz", **arrays | {"x_test": 255 - arrays["x_test"]})
    framework.train(tiny(epochs=1), "runs/old")
    framework.train(tiny(epochs=1, dataset={"name": "npz", "path": "other.npz"}), "runs/update")
    assert [row["difference"] for row in table()] == ["", ""] and "| other test images |" in report()


def test_frozen_parameters_count_also_in_an_earlier_releases_summary():
    config = tiny(epochs=1, model={"name": "mlp", "widths": [8]})
    whole = framework.train(config, "runs/whole")["parameters"]
    first = next(layer.name for layer in framework.load_network("runs/whole").layers if layer.trainable_weights)
    summary = framework.train(config | {"freeze": [first]}, "runs/head")
    assert summary.pop("all_parameters") == whole > summary["parameters"]
    Path("runs/head/summary.json").write_text(json.dumps(summary))
    assert [row["parameters"] for row in table()] == [str(whole)] * 2


@pytest.mark.slow
def test_seeds_that_each_start_from_their_own_seed_stay_one_arm():
    for seed in range(2):
        start = tiny(epochs=1, seed=seed)
        framework.train(start, f"runs/first/seed{seed}")
        framework.train(start | {"init_from": f"runs/first/seed{seed}"}, f"runs/longer/seed{seed}")
        taught = {"loss": "kd", "teacher": {"name": "online", "sources": [f"runs/first/seed{seed}"], "scan": False}}
        framework.train(start | taught, f"runs/student/seed{seed}")
        framework.train(start | {"init_from": "runs/first/seed0", "epochs": 2}, f"runs/shared/seed{seed}")
    expected = {"first": "2", "longer": "2", "shared": "2", "student": "2", "teacher": ""}
    assert {row["arm"]: row["seeds"] for row in table()} == expected
    assert table()[-1]["last_mean"] == table()[0]["last_mean"]
    Path("runs").rename("moved")
    assert [len(arm.finished) for arm in collect_arms([Path("moved")])] == [2] * 4


@pytest.mark.slow
def test_seeds_that_start_from_different_arms_are_not_averaged():
    for seed in range(2):
        framework.train(tiny(epochs=1 + seed, seed=seed), f"first/seed{seed}")
        framework.train(tiny(epochs=1, seed=seed, init_from=f"first/seed{seed}"), f"runs/seed{seed}")
    assert [row["seeds"] for row in table()] == ["1", "1"]


def test_a_run_that_starts_from_a_hub_model_is_reported():
    framework.train(tiny(epochs=1), "runs/a")
    file = Path("runs/a/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"init_from": "hf://timm/resnet18.a1_in1k"}))
    assert [row["arm"] for row in table()] == ["a"]
