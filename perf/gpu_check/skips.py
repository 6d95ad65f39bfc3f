"""Lists the tests that pytest skipped, so that a check which passes does not hide what it left out."""

import ast
from collections import Counter, defaultdict
from pathlib import Path
from xml.etree import ElementTree


def skipped_tests(report: Path) -> list[str]:
    """Return a line for each reason for which pytest's XML report says that it skipped tests."""
    try:
        cases = ElementTree.parse(report).iter("testcase")
    except (OSError, ElementTree.ParseError):
        return ["pytest was ended before it wrote its report, so what it skipped is not known."]
    skipped: dict[str, Counter[str]] = defaultdict(Counter)  # by reason and module; a count of 0 means all
    for case in cases:
        for skip in case.iterfind("skipped"):
            if module := case.get("classname"):
                skipped[skip.attrib["message"]][module] += 1
            else:  # A whole file was skipped as it was imported.
                _file, _line, reason = ast.literal_eval(skip.text or "")
                skipped[reason.removeprefix("Skipped: ")][case.attrib["name"]] = 0
    lines = [
        f"- {reason}: " + ", ".join(f"{count or 'all'} in {module}" for module, count in modules.items())
        for reason, modules in skipped.items()
    ]
    return ["Skipped tests:", *lines] if lines else ["No test was skipped."]
