"""The max-pool's kernels. `../arguments.py` defines patches and halos.

    forward.py      forward_kernel, which normalises, activates and pools
    backward.py     gradient_kernel, which is either sweep of backward

Their parts. The first three hide the layout, so that each kernel is written once for NCHW and channels_last.

    region.py       which channels and patches a program and each of its threads own
    addressing.py   where a patch lies in a tensor
    memory.py       loading and storing its rows
    winners.py      the maximum of one window, and its winner

A *tile* in registers is `[threads, TILE.channel_vector]`: one position of every thread's patch. A patch is a
tuple of such tiles, in row-major order. So no value moves between threads, and all indices into a patch are
known at compile time. `n // V * V` tells the compiler that V divides `n`, as `../../tiles.py` explains.
"""

from .backward import gradient_kernel
from .forward import forward_kernel

__all__ = ["forward_kernel", "gradient_kernel"]
