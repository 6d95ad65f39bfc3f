"""Launch plans, which need no GPU and no compiler."""

import random

import pytest
import torch

pytest.importorskip("triton")

from gpu_nn2d._gpu import H100
from gpu_nn2d._norm_arguments import Epilogue
from gpu_nn2d._schedule import Buffer
from gpu_nn2d.triton_kernels import unspecialized
from gpu_nn2d.triton_kernels.division import Divisor
from gpu_nn2d.triton_kernels.matrix import PixelMatrix
from gpu_nn2d.triton_kernels.planes.tiling import Loop, plane_tiling
from gpu_nn2d.triton_kernels.planning import MAX_REGISTERS
from gpu_nn2d.triton_kernels.squeeze_excite.plan import plan_means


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


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_max_offset_covers_the_last_element_of_any_slice(layout):
    whole = torch.empty(12, 10, 3, 5, device="meta", memory_format=layout)
    for x in (whole, whole[::2], whole[::5, ::3], whole[:, :4], whole[:1], whole[::3, :, :1, :1]):
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        assert PixelMatrix.of(x.shape, x.stride()).max_offset > last


def test_squeeze_excite_limits_the_registers_only_of_aligned_loads():
    like = torch.empty(128, 144, 56, 56, device="meta", memory_format=torch.channels_last)
    x = Buffer(0, tuple(like.shape), like.stride(), torch.bfloat16)
    aligned, unaligned = (
        plan_means(each, Epilogue(activation="silu"), H100).launch for each in (x, x._replace(aligned=False))
    )
    assert aligned.registers < unaligned.registers == MAX_REGISTERS


def test_planes_take_64_bit_offsets_for_an_input_that_skips_images():
    whole = torch.empty(3000, 64, 128, 128, device="meta", memory_format=torch.channels_last)
    x, skipping = (
        Buffer(0, tuple(each.shape), each.stride(), each.dtype) for each in (whole[:1500], whole[::2])
    )
    loop = Loop(sums=0, half_dtype_steps=2, min_steps=1, min_efficiency=0.5)
    assert not plane_tiling(x, loop, H100).tile.int64_offsets
    assert plane_tiling(x, loop, H100, skipping).tile.int64_offsets
