"""Chooses the axis along which a warp's lanes lie, where Triton cannot prove which elements are adjacent.

Triton spreads the threads of a load or store over the tile's axes in order of their proven contiguity. Ties
go to the last axis. So an access whose adjacent elements lie along another axis swaps that one to the end:

    offsets[channel, partial]    a warp would read 32 partials of one channel, in 32 sectors
    offsets[partial, channel]    it reads 32 adjacent channels, and the loaded tile is swapped back

Triton 3.6 gives ties to the first axis. There, and only there, kernels rank the axes by overstating their
contiguity to `tl.max_contiguous`. That hint must be true in later versions: 3.9 computes addresses from it,
even for single elements, and would read and write the wrong ones.
"""

import triton
import triton.language as tl

from .annotations import Mask, Pointers, Tile

RANK_BY_HINTS = tl.constexpr(triton.__version__.startswith("3.6."))
# The contiguity to claim for an axis that should get threads before those that claim 1.
TIE_WINNER = tl.constexpr(2 if RANK_BY_HINTS else 1)


@triton.jit
def _swapped(tile: Tile, SWAP: tl.constexpr) -> Tile:
    if SWAP is not None and not RANK_BY_HINTS:
        tile = tile.permute(SWAP)
    return tile


@triton.jit
def load(pointers: Pointers, mask: Mask, SWAP: tl.constexpr) -> Tile:
    """`tl.load`, with zeros outside the mask. SWAP is None, or a permutation that exchanges two axes."""
    return _swapped(tl.load(_swapped(pointers, SWAP), _swapped(mask, SWAP), other=0), SWAP)


@triton.jit
def store(pointers: Pointers, tile: Tile, mask: Mask, SWAP: tl.constexpr) -> None:
    """The counterpart of `load`. It converts the tile to the tensor's dtype."""
    tl.store(
        _swapped(pointers, SWAP), _swapped(tile.to(pointers.dtype.element_ty), SWAP), _swapped(mask, SWAP)
    )
