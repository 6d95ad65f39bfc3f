"""Reads and writes a JSON file of results that has a format number, and a line for each model."""

import json
from collections.abc import Iterable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from .errors import UsageError


def read(path: Path, kind: Any, newest_format: int) -> list[Any]:
    """Return the lines as instances of the dataclass `kind`.

    A later release may have added other fields, and an earlier one may lack those that have a default.
    """
    names = {field.name for field in fields(kind)}
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > newest_format:
            raise UsageError(f"{path} has format {stored['format']}, which needs a newer gpu_nn2d")
        return [kind(**{name: row[name] for name in names if name in row}) for row in stored["models"]]
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged: {error!r}") from error


def write(path: Path, models: Iterable[Any], format: int) -> None:
    """Write one model to a line, so that a diff shows which models changed."""
    lines = ",\n".join(json.dumps(asdict(model)) for model in models)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{{\n"format": {format},\n"models": [\n{lines}\n]\n}}\n', encoding="utf-8")
