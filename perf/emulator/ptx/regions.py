"""Tells the core which bytes a launch may touch, and reads back what it did to them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from . import native
from .counts import TensorTraffic


def extent(tensor: Tensor) -> int:
    """Return the bytes from the start of a tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def distinct_bytes(tensor: Tensor) -> int:
    """Return the bytes of a tensor's elements, of which an expanded dimension has just one."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.itemsize


@dataclass
class _Region:
    """The memory under one tensor, or under several that overlap, as when x is also the residual."""

    start: int
    end: int
    tensors: list[Tensor]

    def element_bytes(self) -> NDArray[np.uint8] | None:
        """Return a flag for each byte, which is 0 in the gaps of a slice. None if there are no gaps."""
        if any(distinct_bytes(tensor) == self.end - self.start for tensor in self.tensors):
            return None
        flags = np.zeros(self.end - self.start, np.uint8)
        for tensor in self.tensors:
            strides = *(stride * tensor.itemsize for stride in tensor.stride()), 1
            first = flags[tensor.data_ptr() - self.start :]
            np.lib.stride_tricks.as_strided(first, (*tensor.shape, tensor.itemsize), strides)[...] = 1
        return flags


class Regions:
    """The regions under a launch's tensors. `spans` describes them to the core, which fills in its counts."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        regions: list[_Region] = []
        for tensor in sorted(tensors, key=Tensor.data_ptr):
            if not (tensor.is_cpu and tensor.numel()):
                raise ValueError(f"the executor takes CPU tensors that are not empty, not {tensor!r}")
            start = tensor.data_ptr()
            if not regions or start >= regions[-1].end:
                regions.append(_Region(start, start, []))
            regions[-1].end = max(regions[-1].end, start + extent(tensor))
            regions[-1].tensors.append(tensor)

        self._flags = [region.element_bytes() for region in regions]
        index_of = {id(tensor): index for index, region in enumerate(regions) for tensor in region.tensors}
        self._indices = [index_of[id(tensor)] for tensor in tensors]
        self.spans = (native.Span * len(regions))()
        for span, region, flags in zip(self.spans, regions, self._flags, strict=True):
            span.start, span.end = region.start, region.end
            span.origin = region.tensors[0].untyped_storage().data_ptr()
            span.element_bytes = None if flags is None else flags.ctypes.data

    def traffic(self) -> tuple[TensorTraffic, ...]:
        """Return an entry for each tensor, in the order given. Overlapping tensors get equal entries."""

        def by_width(moved: Sequence[int]) -> dict[int, int]:
            return {1 << power: size for power, size in enumerate(moved) if size}

        def of(index: int) -> TensorTraffic:
            span, flags = self.spans[index], self._flags[index]
            return TensorTraffic(
                size=span.end - span.start if flags is None else int(flags.sum()),
                read=span.distinct[0],
                written=span.distinct[1],
                loads=by_width(span.by_width[0]),
                stores=by_width(span.by_width[1]),
                block_sectors=sum(sectors for sectors, _, _ in span.by_block),
                block_bytes=sum(used for _, used, _ in span.by_block),
            )

        return tuple(map(of, self._indices))
