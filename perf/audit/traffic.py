"""Models the bytes that launches and torch ops move, from the tensors that they are given."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..emulator.ptx.regions import distinct_bytes
from ..workloads import Workload, layers

# Ops that only allocate or rename memory, though their schemas do not mark them as views.
_OPS_WITHOUT_TRAFFIC = ("empty", "new_empty", "resize", "_unsafe_view", "lift_fresh")
# The positions of the arguments that an op takes only for their shape, or only to overwrite them.
_UNREAD_ARGUMENTS = {
    "replication_pad2d_backward": (1,),
    "_adaptive_avg_pool2d_backward": (1,),
    "avg_pool3d_backward": (1,),
    "copy_": (0,),
    "zero_": (0,),
    "fill_": (0,),
}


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


class TorchOps(TorchDispatchMode):
    """Collects the name and bytes of each torch op that touches memory."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[TorchOp] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if not (op.is_view or name.startswith(_OPS_WITHOUT_TRAFFIC)):
            unread = _UNREAD_ARGUMENTS.get(name, ())
            read = [argument for index, argument in enumerate(args) if index not in unread]
            # In training, batch norm reads its inputs twice in each direction: once for its sums, and once to
            # apply them. `training` is the sixth argument of the forward op, and the eighth of the backward.
            training_index = 7 if name.endswith("backward") else 5
            reads_twice = name.startswith("native_batch_norm") and args[training_index]
            moved = tree_leaves((read, read if reads_twice else (), result))
            if tensors := [leaf for leaf in moved if isinstance(leaf, Tensor)]:
                self.ops.append(TorchOp(name, sum(map(distinct_bytes, tensors))))
        return result


def eager(workload: Workload, dtype: str) -> list[EagerCost]:
    """Return the cost of the stock layer's forward pass, and then of its backward pass.

    These are lower bounds: copies, zero-fills and further passes inside an op cannot be seen.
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
