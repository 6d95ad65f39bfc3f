"""Runs one training step on meta tensors, and lists the bytes of each torch op and of each launch of ours."""

import sys
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import gpu_nn2d

from ..audit.traffic import launch_bytes, op_bytes
from ..common import like_cuda
from ..emulator import launches
from . import layouts

# The ops that are bound by arithmetic, and that gpu_nn2d leaves to cuDNN and cuBLAS. They are not counted.
_MATRIX_OPS = frozenset({"convolution", "convolution_backward", "mm", "addmm", "bmm", "baddbmm"})
_ATTENTION_PREFIX = "_scaled_dot_product"
# A site is a line of the model, so frames in these folders are skipped.
_NOT_THE_MODEL = (
    *(str(Path(package.__file__ or "").parent) + "/" for package in (torch, gpu_nn2d)),
    __file__,
    like_cuda.__file__,
    launches.__file__,
    "<",
)


class Move(NamedTuple):
    """One torch op, or one launch of ours."""

    op: str  # such as "relu_", or the kernel "batch_norm.normalize"
    site: str  # the line of the model that caused it, also in the backward pass
    bytes: int
    is_ours: bool = False


class _Counter(TorchDispatchMode):
    """Collects the moves. It also gives results their layout on CUDA, and answers a model's sanity checks."""

    def __init__(self, layout: str) -> None:
        super().__init__()
        self.moves: list[Move] = []
        self._layout = layout
        self._sites: dict[int, str] = {}  # by the sequence number of the autograd node that was made there

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if name == "_local_scalar_dense" and args[0].is_meta and args[0].dtype == torch.bool:
            return True  # as for `torch.isfinite(x).all()`, in a step that goes well
        result = op(*args, **(kwargs or {}))
        site = self._site()
        if not any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in tree_leaves(result)):
            return result  # A GPU would not run it.
        if demand := layouts.demand(name, args, self._layout):
            for tensor in demand.copied():
                self.moves.append(Move(f"copy for {name}", site, launch_bytes([tensor]) + tensor.nbytes))
            result = tree_map_only(Tensor, demand.result, result)
        is_counted = name not in _MATRIX_OPS and not name.startswith(_ATTENTION_PREFIX)
        if is_counted and (moved := op_bytes(op, args, result)):
            self.moves.append(Move(name, site, moved))
        return result

    def launched(self, launch: launches.CaughtLaunch) -> None:
        self.moves.append(Move(launch.kernel, self._site(), launch_bytes(launch.tensors), is_ours=True))

    def _site(self) -> str:
        if node := torch._C._current_autograd_node():
            return self._sites.get(node._sequence_nr(), "a parameter's gradient")
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_MODEL):
            frame = frame.f_back
        assert frame is not None
        site = f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}"
        # An op's node is made before the op runs, so it is the newest.
        self._sites.setdefault(torch.autograd._get_sequence_nr() - 1, site)
        return site


def step(model: nn.Module, shape: tuple[int, ...], layout: str) -> list[Move]:
    """Return the moves of a forward and a backward pass, with no optimizer, and no loss but the model's own.

    `model` must be on the meta device. Its layers of ours make Triton's plans for an H100.
    """
    memory_format = layouts.memory_format(layout, len(shape))
    model.train().to(memory_format=memory_format).zero_grad()
    images = torch.empty(shape, device="meta", memory_format=memory_format)
    counter = _Counter(layout)
    with launches.diverted("triton", counter.launched), counter:
        with like_cuda.autocast():
            results = tree_leaves(model(images))
        outputs = [result for result in results if isinstance(result, Tensor) and result.requires_grad]
        torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])
    return counter.moves
