"""Writes the report's files: one main page, and a folder with its pictures and its pages of details."""

import textwrap
from collections.abc import Iterable
from pathlib import Path

from matplotlib.figure import Figure

NAME = "performance-report"  # of the main page, and of the folder
_LINE_WIDTH = 110


class Output:
    """A page is given as a list of Markdown blocks."""

    def __init__(self, parent: Path) -> None:
        self._main_page, self._folder = parent / f"{NAME}.md", parent / NAME
        self._folder.mkdir(parents=True, exist_ok=True)

    def picture(self, name: str, figure: Figure, on_main_page: bool = True) -> str:
        """Save a picture. Return the Markdown that shows it on the main page, or on a page of details."""
        file = f"{name}.png"
        figure.savefig(self._folder / file, dpi=100, metadata={"Software": None})
        return f"![{figure.get_suptitle()}]({f'{NAME}/{file}' if on_main_page else file})"

    def details(self, name: str, title: str, blocks: Iterable[str]) -> str:
        """Write a page of details, and return its address from the main page."""
        origin = f"Part of the [performance report](../{NAME}.md), and written by `python -m perf report`."
        _write(self._folder / f"{name}.md", [f"# {title}", origin, *blocks])
        return f"{NAME}/{name}.md"

    def main_page(self, blocks: Iterable[str]) -> Path:
        _write(self._main_page, blocks)
        return self._main_page


def _write(path: Path, blocks: Iterable[str]) -> None:
    path.write_text("\n\n".join(map(_wrapped, blocks)) + "\n", encoding="utf-8")


def _wrapped(block: str) -> str:
    """Break a long paragraph into lines. Tables, lists, headings and pictures stay as they are."""
    if "\n" in block or block.startswith(("|", "-", "#", "!")):
        return block
    return textwrap.fill(block, _LINE_WIDTH, break_long_words=False, break_on_hyphens=False)
