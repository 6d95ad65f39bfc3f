"""Where the commands find the checkout and its stored results."""

from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
RESULTS = CHECKOUT / "perf" / "results"
