"""Tables and progress, for the terminal and for Markdown."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")


def table(header: Sequence[str], rows: Iterable[Sequence[object]], aligned: bool = False) -> str:
    """Return a Markdown table, padded for a terminal if `aligned`. None shows as a dash."""
    cells = [
        ["-" if cell is None else str(cell).replace("|", "/") for cell in row] for row in (header, *rows)
    ]
    widths = [max(map(len, column)) if aligned else 1 for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def figure(value: float | None, template: str) -> str | None:
    """Format a value. None stays None, which `table` shows as a dash."""
    return None if value is None else template.format(value)


def progress(items: Sequence[_Item], label: Callable[[_Item], str]) -> Iterator[_Item]:
    """Yield the items, and show a bar on a terminal that has tqdm, or otherwise about 20 lines."""
    try:
        from tqdm import tqdm
    except ImportError:
        tqdm = None
    if tqdm is not None and sys.stderr.isatty():
        for item in (bar := tqdm(items)):
            bar.set_description(label(item))
            yield item
        return
    for index, item in enumerate(items):
        if index % max(1, len(items) // 20) == 0:
            print(f"[{index + 1}/{len(items)}] {label(item)}", file=sys.stderr, flush=True)
        yield item
