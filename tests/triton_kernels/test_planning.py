"""Launch plans, which need no GPU and no compiler."""

import random

import pytest

pytest.importorskip("triton")

from gpu_nn2d.triton_kernels import unspecialized
from gpu_nn2d.triton_kernels.division import Divisor


def test_the_multiplier_divides_exactly():
    generator = random.Random(0)
    for divisor in (1, 2, 3, 7, 49, 4096, 4225, 2**30 + 1, 2**31 - 1):
        encoded = unspecialized.encode(Divisor.of(divisor))
        multiplier, shift = divmod(encoded.magic >> 2, 64)
        assert multiplier < 2**32
        multiples = [generator.randrange(2**31) // divisor * divisor for _ in range(200)]
        for n in {0, 2**31 - 1, *multiples, *(max(n - 1, 0) for n in multiples)}:
            assert n * multiplier >> (31 + shift) == n // divisor


def test_sizes_never_look_special_to_triton():
    assert all(value != 1 and value % 16 for value in map(unspecialized.encode, range(-64, 65)))
