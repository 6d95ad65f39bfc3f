"""Runs a model once, and reports what each layer did. Pickled reports hold this package's name."""

from .report import Explanation, Row
from .run import explain

__all__ = ["Explanation", "Row", "explain"]
