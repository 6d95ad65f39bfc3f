"""The manual's examples run, and its links lead somewhere."""

import re

import pytest

from tests.support import manual
from tests.support.manual import ROOT, examples

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.offline] * (page.name == "emulator.md"))
        for page in filter(examples, PAGES)
    ],
)
def test_examples_run(page, tmp_path, monkeypatch):
    """The blocks of a page share one namespace, and hold their own assertions."""
    if any("torchvision" in example for example in examples(page)):
        pytest.importorskip("torchvision")
    monkeypatch.chdir(tmp_path)
    namespace = manual.run(page)
    assert {"gpu_nn2d", "perf"} & {
        getattr(value, "__module__", name).split(".")[0] for name, value in namespace.items()
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
