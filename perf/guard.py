"""`python -m perf.guard` is another name for `python -m perf host resnet50`, with the same options."""

import sys

from .__main__ import main

if __name__ == "__main__":
    sys.exit(main(["host", "resnet50", *sys.argv[1:]]))
