"""The types with which kernels annotate their run-time arguments. They are for the reader.

Triton evaluates annotations, and accepts only named tuples and the names of its own language. So each of
these is `tl.tensor` when it runs. A tensor that a launch does not have is passed as None, and Triton then
compiles away the code under `if pointer is not None`.
"""

from typing import TYPE_CHECKING, Any

import triton.language as tl

if TYPE_CHECKING:
    Pointer = Any  # the address of a tensor's first element, or None
    Pointers = Any  # an array of addresses
    Int = Any  # one integer: a size, a stride or a position. In a plan it is a Python int.
    Float = Any  # one floating-point number
    Indices = Any  # an array of integers: positions or offsets
    Mask = Any  # an array of booleans, or a single one
    Tile = Any  # an array of the data's values, in registers
    Tiles = Any  # a tuple of tiles, whose length is known at compile time
    Slice = Any  # an array of values that holds a single channel of each thread's pixels; LRN uses them
    Slices = Any  # a tuple of slices, for consecutive channels
    Fields = Any  # a tuple of any other run-time values
else:
    Pointer = Pointers = Int = Float = Indices = Mask = Tile = Tiles = Slice = Slices = Fields = tl.tensor
