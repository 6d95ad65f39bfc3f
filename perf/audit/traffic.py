"""Models the bytes that launches and torch ops move, from the tensors that they are given."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..emulator.ptx.regions import distinct_bytes
from ..workloads import Workload, layers

# Ops that only allocate or rename memory, though their schemas do not mark them as views.
_OPS_WITHOUT_TRAFFIC = ("empty", "new_empty", "resize", "_unsafe_view", "lift_fresh", "unsafe_split")
# The position of the argument that an op takes only for its shape, or only to overwrite it.
_UNREAD_ARGUMENT = {
    **dict.fromkeys(("copy_", "zero_", "fill_", "bernoulli_", "uniform_", "normal_"), 0),
    **dict.fromkeys(("zeros_like", "ones_like", "full_like", "rand_like", "randn_like"), 0),
    **dict.fromkeys(("new_zeros", "new_ones", "new_full"), 0),
    **dict.fromkeys(("avg_pool2d_backward", "avg_pool3d_backward", "_adaptive_avg_pool2d_backward"), 1),
    **dict.fromkeys(("replication_pad2d_backward", "reflection_pad2d_backward"), 1),
    **dict.fromkeys(("max_pool2d_with_indices_backward", "nll_loss2d_backward"), 1),
}
# On CUDA, a launch of its own zero-fills the result of each of these, and a second adds to all of it.
_ZERO_FILLED = (
    "max_pool2d_with_indices_backward",
    "replication_pad2d_backward",
    "reflection_pad2d_backward",
    "upsample_bilinear2d_backward",
)
# These pick elements out of their first argument, so they read no more of it than they write.
_GATHERS = ("embedding", "gather", "index", "index_select")


class TorchOp(NamedTuple):
    name: str
    bytes: int


class EagerCost(NamedTuple):
    """One pass of a stock layer."""

    bytes: int
    ops: int


def launch_bytes(tensors: Iterable[Tensor]) -> int:
    """Return the modelled bytes of a launch: each distinct tensor is read or written once, in full."""
    return sum(map(distinct_bytes, {id(tensor): tensor for tensor in tensors}.values()))


def op_bytes(op: Any, args: Sequence[Any], result: Any) -> int | None:
    """Return the distinct bytes that an ATen op reads, plus those that it writes.

    A broadcast counts its storage. `relu_(x)` moves 2X, as does `x * x`. An op that never touches memory,
    such as a view, gives None.
    """
    name = op.overloadpacket.__name__
    if op.is_view or torch.Tag.inplace_view in op.tags or name.startswith(_OPS_WITHOUT_TRAFFIC):
        return None
    if not any(isinstance(leaf, Tensor) for leaf in tree_leaves((args, result))):  # as for `promote_types`
        return None
    written = _tensor_bytes(result)
    read = _tensor_bytes([value for index, value in enumerate(args) if index != _UNREAD_ARGUMENT.get(name)])
    if name in _GATHERS:
        read -= max(_tensor_bytes(args[0]) - written, 0)
    if name in _ZERO_FILLED:
        written *= 2
    # The loss reads the score of only one class at each pixel. Its backward zero-fills the gradient, and then
    # writes that one element.
    if name == "nll_loss2d_forward":
        read -= args[0].nbytes - args[0].nbytes // args[0].shape[1]
    elif name == "nll_loss2d_backward":
        written += result.nbytes // result.shape[1]
    return (2 if _reads_twice(name, args) else 1) * read + written


def _reads_twice(name: str, args: Sequence[Any]) -> bool:
    """A norm reads its inputs twice in each direction: once for its sums, and once to apply them.

    Batch norm does so in training, which is the sixth argument of its forward op and the eighth of its
    backward. Stock's instance norm is a batch norm of one image with N * C channels.
    """
    if name.startswith("native_batch_norm"):
        return bool(args[7 if name.endswith("backward") else 5])
    return name.startswith("native_group_norm")


def _tensor_bytes(tree: Any) -> int:
    return launch_bytes(leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))


class TorchOps(TorchDispatchMode):
    """Collects the name and bytes of each torch op that touches memory."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[TorchOp] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if (moved := op_bytes(op, args, result)) is not None:
            self.ops.append(TorchOp(op.overloadpacket.__name__, moved))
        return result


def eager(workload: Workload, dtype: str) -> list[EagerCost]:
    """Return the cost of the stock layer's forward pass, and then of its backward pass.

    These are lower bounds: copies and further passes inside an op are mostly not seen.
    """
    if workload.layer != "CrossMapLRN2d":
        return _eager(workload, dtype)
    # Its backward loops over images and channels in Python, which is too slow to trace at full size. Both
    # figures are linear in the batch size, so they are extrapolated from batches of no image and of one.
    images, *image_shape = workload.shape
    empty, single = (_eager(replace(workload, shape=(count, *image_shape)), dtype) for count in (0, 1))
    return [
        EagerCost(
            bytes=base.bytes + images * (one.bytes - base.bytes), ops=base.ops + images * (one.ops - base.ops)
        )
        for base, one in zip(empty, single, strict=True)
    ]


def _eager(workload: Workload, dtype: str) -> list[EagerCost]:
    function, parameters = layers.stock(workload, "meta")
    inputs = layers.empty_inputs(workload, "nchw", dtype, "meta")
    with TorchOps() as forward:
        output = function(*inputs)
    with TorchOps() as backward:
        torch.autograd.grad(output, (*inputs, *parameters), torch.empty_like(output))
    return [EagerCost(sum(op.bytes for op in mode.ops), len(mode.ops)) for mode in (forward, backward)]
