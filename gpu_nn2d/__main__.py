"""`python -m gpu_nn2d`: the self-check."""

import sys

from ._self_check import main

if __name__ == "__main__":
    sys.exit(main())
