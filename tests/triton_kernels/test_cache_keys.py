"""Later processes must find the kernels that an earlier one left in Triton's disk cache."""

import subprocess
import sys

import pytest

pytest.importorskip("triton")

_PRINT_KEYS = """
import sys
from gpu_nn2d.triton_kernels import pad
from gpu_nn2d.triton_kernels.batch_norm.kernels import backward, forward
from gpu_nn2d.triton_kernels.softmax import kernels as softmax

kernels = [pad.kernels.backward_kernel]
kernels += [softmax.forward_kernel, forward.normalize_kernel, backward.gradient_kernel]
print(sorted(kernel.cache_key for kernel in kernels[:: int(sys.argv[1])]))
"""


def test_keys_do_not_depend_on_the_order_of_first_use():
    forwards, backwards = (
        subprocess.check_output([sys.executable, "-c", _PRINT_KEYS, step], text=True) for step in ("1", "-1")
    )
    assert forwards == backwards
