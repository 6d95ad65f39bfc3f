import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest

from perf.__main__ import main
from perf.bench import comparison, results, tables
from perf.common.paths import CHECKOUT, RESULTS


class Report(NamedTuple):
    page: str
    details: dict[str, str]  # the pages that the main page links to, by name
    pictures: list[Path]  # on all pages


def report(folder, output):
    """Write a report, and check that its links lead to its own pictures, pages and headings."""
    pytest.importorskip("matplotlib")
    assert main(["report", "--results", str(folder), "--output", str(output)]) == 0
    main_page = output / "performance-report.md"
    page = main_page.read_text()
    linked = [output / link for link in re.findall(r"\]\(([^)]+\.md)\)", page)]
    assert set(linked) == set(output.glob("performance-report/*.md"))
    headings = {title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", page, re.MULTILINE)}
    assert set(re.findall(r"\]\(#([^)]+)\)", page)) <= headings
    pictures = [
        path.parent / link
        for path in (main_page, *linked)
        for link in re.findall(r"!\[.*\]\((.+)\)", path.read_text())
    ]
    assert all(picture.read_bytes().startswith(b"\x89PNG") for picture in pictures)
    return Report(page, {path.stem: path.read_text() for path in linked}, pictures)


def test_comparisons_use_the_faster_stock_form_and_the_floors_bytes(stored):
    win, loss = comparison.compare(results.read_folder(stored), "layer")
    assert (win.speedup("triton"), win.speedup("triton", "compile"), win.speedup("cupy")) == (4, None, None)
    assert (win.copy_fraction("triton", "forward"), win.copy_fraction("triton", "backward")) == (1, 0.75)
    assert (loss.stock, loss.speedup("triton")) == ("functional", 0.5)


def test_rows_of_older_code_are_never_mixed_with_newer_ones(stored):
    rows = results.read_folder(stored)[:4]
    (case,) = comparison.compare([*rows, *(replace(row, source="new") for row in rows[:2])], "layer")
    assert case.contenders == ["triton"]


def test_wins_losses_and_failures_are_all_shown(stored, tmp_path):
    page, _, pictures = report(stored, tmp_path)
    assert len(pictures) == 5
    for expected in (
        "from 64 MB | **missed**: lowest 75% (2 timed) | unmeasured",
        "for softmax, geometric mean | met: 4.00x",
        "for LRN, geometric mean | **missed**: 0.50x",
        "partial sums | **missed** in 1 (2 measured)",
        "default backend | met: lowest 1.50x",
        "| made_up_loss nhwc float16 | triton | **0.50x** | - | 2.00x | **700** |",
        "compile: Error: made up, with a comma",
        "in 1 of 2 timed passes",
        "| forward | warps*2 | 1.25x |",
    ):
        assert expected in page
    assert "Nothing has been timed" not in page


def test_without_gpu_rows_it_shows_the_audit_and_says_so(stored, tmp_path):
    path = stored / "synthetic.csv"
    rehearsed = [replace(row, gpu="none", status="rehearsed") for row in results.read(path)]
    path.unlink()
    results.append(path, rehearsed)
    page, details, pictures = report(stored, tmp_path)
    assert "Nothing has been timed on a GPU" in page and "made_up_win" not in page
    assert "**missed**: highest 41" in page and "a made-up reason" not in page
    assert "41 (missed)" in details["audit"] and "a made-up reason" in details["audit"]
    assert "In 1 older passes, widths and instructions are **modelled**" in details["audit"]
    assert "none comes from a GPU" in details["audit"] and "made_up_win" not in "".join(details.values())
    assert len(pictures) == 2


def test_host_times_are_shown_as_cpu_times_and_a_groups_worst_case_decides(stored, tmp_path):
    page = report(stored, tmp_path).page
    for expected in (
        "Timed on a CPU, not on a GPU",
        "| made_up_net | 1.3 | 1.25 | - |",
        "| fused BN | 1.2 | - | 1.00, highest 2.00 (missed) |",
        "| made_up_net | triton | torch 0 | 2 | 3.0 | 5.0 |",
    ):
        assert expected in page


def test_a_steps_traffic_is_judged_in_the_form_that_its_target_names(stored, tmp_path):
    page = report(stored, tmp_path).page
    for expected in (
        "| made_up_net | 1x1x1x1 nhwc | 4.0 | 25.0% | the same | - | - |",
        "| 1.0 | 10.0% | 90.0% | - | 33%: **missed** |",
        "| 1.0 | 10.0% | 90.0% | - | 70% with `keep_dtype`: met |",
        "- Counted of DETR: a made-up part.",
        "`fuse` removes 10% to 25%, or 25% to 90% with `keep_dtype`. |",
        "step | **missed** by ResNet-50 | - |",
    ):
        assert expected in page


def test_an_empty_folder_is_an_error(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    assert main(["report", "--results", str(tmp_path), "--output", str(tmp_path)]) == 2
    assert "no GPU rows and no audit" in capsys.readouterr().err


def test_each_batch_is_a_case_of_its_own_and_small_ones_stay_out_of_the_target(stored):
    pytest.importorskip("matplotlib")
    from perf.report import targets

    steps = [row for row in results.read_folder(stored) if row.kind == "model"]
    small = [replace(row, shape="16x3x224x224", wall_us=1000.0) for row in steps]
    cases = comparison.compare([*steps, *small], "model")
    assert [case.speedup("fused", column="wall_us") for case in cases] == [1.5, 1]
    assert "met: lowest 1.50x (1 timed)" in targets.gpu_table(targets.on_gpu([], cases))


def test_any_measurement_may_be_empty(stored, tmp_path):
    """Each column is missing from some rows, so that the others still reach every table and plot."""
    path = stored / "synthetic.csv"
    rows = results.read(path)
    names = [name for name in vars(rows[0]) if name.endswith(("_us", "_bytes"))]
    path.unlink()
    for name in names:
        holes = [replace(row, **{name: None}) if row.contender == "triton" else row for row in rows]
        results.append(path, [replace(row, workload=f"{row.workload}_{name}") for row in holes])
    assert "| made_up_win_device_us nchw bfloat16 " in tables.summary(results.read(path))
    (page,) = (text for name, text in report(stored, tmp_path).details.items() if name.endswith("-passes"))
    assert "| 100.0 | ? to 101.0 |" in page and "| 100.0 | 99.0 to ? |" in page


def test_the_overview_comes_first_and_says_how_each_figure_is_known(stored, tmp_path):
    (stored / "synthetic.csv").unlink()
    overview, _, _ = report(stored, tmp_path).page.partition("\n## ")
    for expected in (
        "| Speed on a GPU | **not measured** | Unknown.",
        "| modelled from shapes | Softmax: 50% less than eager. |",
        "| counted from shapes | After `fuse`: made_up_net -25.0%. |",
        "| timed on a CPU | A fused training step takes 1.25 times stock's CPU time.",
        "| timed on a CPU | With empty caches, the first step of made_up_net takes 3.0 s on triton",
        "Missed by some cases: access width, kernel variants, traffic of whole steps, host time of fused BN.",
    ):
        assert expected in overview


@pytest.mark.parametrize("kept", ["synthetic.csv", "audit.json", "host.json", "memory.json", "traffic.json"])
def test_any_one_file_makes_a_report_that_names_what_is_missing(stored, tmp_path, kept):
    for path in stored.iterdir():
        if path.name != kept:
            path.unlink()
    page = report(stored, tmp_path).page
    assert page.count("**not measured**") == (4 if kept == "host.json" else 5)
    assert ("Nothing has been timed on a GPU" in page) == (kept != "synthetic.csv")


def test_the_manuals_report_is_what_the_stored_results_give(tmp_path):
    """If this fails, run `python -m perf report`."""
    page, details, _ = report(RESULTS, tmp_path)
    assert page == (CHECKOUT / "docs/performance-report.md").read_text()
    for name, text in details.items():
        assert text == (CHECKOUT / f"docs/performance-report/{name}.md").read_text()
