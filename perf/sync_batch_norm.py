"""`torchrun ... -m perf.sync_batch_norm` is another name for `torchrun ... -m perf sync-batch-norm`."""

import sys

from .__main__ import main

if __name__ == "__main__":
    sys.exit(main(["sync-batch-norm"]))
