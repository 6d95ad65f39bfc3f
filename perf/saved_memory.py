"""`python -m perf.saved_memory` is another name for `python -m perf saved-memory`, with the same options."""

import sys

from .__main__ import main

if __name__ == "__main__":
    sys.exit(main(["saved-memory", *sys.argv[1:]]))
