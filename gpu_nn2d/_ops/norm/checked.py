"""A norm between the two halves of its call.

A call has two halves, because under `fuse` the epilogue arrives some lines later than the norm's own
arguments. Each half looks up what it needs under a key, and works it out only if the key is new:

    norm = batch.check(x, ...)         key: the norm's arguments       ->  a `PreparedNorm`
    y = run_checked(norm, epilogue)    key: the epilogue, grad mode    ->  a `PreparedCall` within that
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..._backends.protocol import Backend
from ..._backends.tracing import ORDINARY_TYPES
from ..._norm_arguments import Affine, Epilogue, Running
from ..._schedule import ALIGNMENT
from ..prepared import Cache
from .peers import Peers


@dataclass(slots=True)
class PreparedNorm:
    """What all norms with the same key share, whatever their epilogue."""

    backend: Backend
    # Whether the norm may wait for its epilogue. Not if its arguments are so unusual that only running it
    # shows whether torch raises, because that error has to come from the norm's own line.
    can_defer: bool
    dtype: torch.dtype  # of the result
    layout: torch.memory_format  # of the result
    input_layout: torch.memory_format  # in which kernels read x, and write its gradient
    # One of these two is set. The first prepares the call for a new epilogue. The second runs the norm alone,
    # as torch ops, and the epilogue then follows as separate ops.
    prepare: "Callable[[CheckedNorm, Epilogue[Tensor]], Any] | None" = None
    run_on_torch: "Callable[[CheckedNorm], Tensor] | None" = None
    op: str = "batch_norm"  # its name in the backends' log
    groups: int | None = None  # None for a batch norm
    is_frozen: bool = False  # whether it follows the frozen layers' formula; see `frozen.py`
    calls: dict[Hashable, Any] = field(default_factory=dict)  # prepared calls, by the epilogue's key


@dataclass(slots=True)
class CheckedNorm:
    """One call of a norm: the arguments are checked, and nothing has run."""

    prepared: PreparedNorm
    x: Tensor
    affine: Affine[Tensor]
    running: Running[Tensor]
    training: bool  # whether it normalises with the input's own statistics
    eps: float
    peers: Peers | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.prepared.dtype

    @property
    def processes(self) -> int:
        return self.peers.size if self.peers else 1

    @property
    def always_saves_input(self) -> bool:
        """Whether backward reads x even with no activation to recompute. A frozen batch norm's does not."""
        trains = any(
            each is not None and each.requires_grad for each in (self.affine.weight, self.affine.bias)
        )
        return trains or bool(self.training) or self.prepared.groups is not None

    def can_save_passed(self, epilogue: Epilogue[Tensor]) -> bool:
        """Whether backward can read where a final ReLU let its input through, and need not recompute that.

        The record is in the order of y, and backward reads it beside x. So the two must have one layout.
        """
        ends_in_relu = epilogue.activation == "relu" and epilogue.ends_in_activation
        return ends_in_relu and self.prepared.layout is self.prepared.input_layout


# It holds only the norms that run on kernels. All others are checked at every call.
prepared_norms: Cache[PreparedNorm] = Cache()


def tensor_key(tensor: Tensor | None) -> Hashable:
    """Anything but None or an ordinary tensor gives False. No stored key holds that, so the checks run."""
    if tensor is None:
        return None
    if type(tensor) not in ORDINARY_TYPES or tensor.is_neg():
        return False
    try:
        aligned = not tensor.data_ptr() % ALIGNMENT
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, aligned, tensor.requires_grad
    except RuntimeError:  # It is sparse or nested, or has no storage.
        return False
