"""A norm that has been checked but not run, and the steps that it has collected since.

`Deferred` passes on the arguments of each op that it receives. A `take_*` method keeps them and returns True,
or returns False if they are not what the kernels take. The norm must then run without that step.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from .._activation import Activation
from .._backends.tracing import is_ordinary
from .._norm_arguments import Epilogue, PoolWindow
from .._ops.layout import is_ordered
from .._ops.max_pool.window import fits
from .._ops.norm.checked import CheckedNorm
from .._ops.norm.checks import is_image_scale, is_like
from .._ops.norm.forward import kernels_take_slopes
from .._ops.staged_norm import StagedNorm, has_stage_kernels, is_plain_relu, split_at_gate
from .._torch_private import saved_tensor_hooks
from . import saved_tensors
from .events import Event, fused_names, observers, report
from .steps import Decision, Role


class WaitingNorm:
    __slots__ = (
        "_epilogue",
        "_gate",
        "_layer",
        "_staged",
        "_taken",
        "_window",
        "decision",
        "expects",
        "norm",
    )

    def __init__(self, layer: nn.Module, norm: CheckedNorm, decision: Decision) -> None:
        self.norm, self.decision = norm, decision
        self.expects: Role | None = decision.steps[0]  # None once every step has arrived
        self._layer = layer
        self._taken = 0  # how many steps have arrived
        self._epilogue: Epilogue[Tensor] = Epilogue()
        self._staged: StagedNorm | None = None  # It is set once a squeeze-excite module has its means.
        self._gate: Tensor | None = None
        self._window: PoolWindow | None = None

    def take_activation(self, activation: Activation | None) -> bool:
        if self.expects is not Role.ACTIVATION or activation is None:
            return False
        if activation.slopes is not None and not _prelu_keeps_dtype(self.norm, activation.slopes):
            return False
        epilogue = self._epilogue
        epilogue.activation, epilogue.slope, epilogue.slopes = activation
        epilogue.activation_first = self._taken == 0
        return self._advance()

    def take_residual(self, residual: Any, is_left_operand: bool) -> bool:
        """The sum must have the norm's own shape, dtype and layout."""
        x = self.norm.x
        if self.expects is not Role.ADD or not is_like(residual, (x.shape,), self.norm.prepared.dtype, x):
            return False
        # A sum takes the layout of its left operand.
        if is_left_operand and not is_ordered(residual, self.norm.prepared.layout):
            return False
        self._epilogue.residual = residual
        return self._advance()

    def take_factor(self, factor: Any) -> bool:
        """Take drop path's noise, or a squeeze-excite gate."""
        x, dtype = self.norm.x, self.norm.prepared.dtype
        if self.expects is Role.SCALE and is_image_scale(factor, dtype, x):
            self._epilogue.image_scale = factor
            return self._advance()
        is_squeezed = self.expects is Role.SQUEEZE_EXCITE and self._staged is not None
        if is_squeezed and is_like(factor, ((*x.shape[:2], 1, 1),), dtype, x):
            self._gate = factor
            return self._advance()
        return False

    def take_window(self, window: PoolWindow | None) -> bool:
        x = self.norm.x
        if self.expects is not Role.MAX_POOL or window is None or not is_plain_relu(self._epilogue):
            return False
        if not fits(window, x.shape):  # Stock may raise.
            return False
        self._window = window
        return self._advance()

    def squeeze(self) -> Tensor | None:
        """Return the mean of each plane, for a squeeze-excite module. This updates the running statistics."""
        if self.expects is not Role.SQUEEZE_EXCITE or self._staged is not None or self.norm.x.dim() != 4:
            return None
        self._staged = self._stage(recomputes=True)
        return self._staged.squeeze(split_at_gate(self._epilogue)[0])

    def _advance(self) -> bool:
        steps = self.decision.steps
        self._taken += 1
        self.expects = steps[self._taken] if self._taken < len(steps) else None
        return True

    def _stage(self, recomputes: bool) -> StagedNorm:
        norm = self.norm
        for_kernels = saved_tensors.with_copies(norm, recomputes) if has_stage_kernels(norm) else None
        return StagedNorm(functools.partial(saved_tensors.run_like_stock, norm), for_kernels)

    def run(self, refusal: str = "") -> Tensor:
        """Return the result of the steps so far. `refusal` says why the step that is expected is not one."""
        if saved_tensor_hooks():
            saved_tensors.note_steps(self._layer, self._taken)
        epilogue, staged = self._epilogue, self._staged
        if self._window is not None:
            staged = self._stage(recomputes=False)
            y = staged.max_pool(epilogue, self._window)
        elif staged is None:
            y = saved_tensors.run_like_stock(self.norm, epilogue)
        elif self._gate is None:
            y = staged.before_gate()
        else:
            y = saved_tensors.excite_like_stock(self.norm, staged, self._gate, split_at_gate(epilogue)[1])
        if observers:
            self._report(y, staged, refusal)
        return y

    def _report(self, y: Tensor, staged: StagedNorm | None, refusal: str) -> None:
        fused = fused_names(self._epilogue, excites=self._gate is not None, pools=self._window is not None)
        report(
            Event(
                self._layer,
                self.norm.x,
                output=y,
                residual=self._epilogue.residual,
                activation=self._epilogue.activation,
                reason=refusal or self.decision.reason,
                fused=fused,
                missed=self.expects or self.decision.blocked,
                backend=self.norm.prepared.backend,
                composed=tuple(name for name in fused if staged is not None and name in staged.composed),
            )
        )


def _prelu_keeps_dtype(norm: CheckedNorm, slopes: Tensor) -> bool:
    """Stock PReLU runs in autocast's dtype. Outside autocast, it refuses a weight of another dtype."""
    if not is_ordinary(slopes) or not kernels_take_slopes(norm, slopes):
        return False
    device, dtype = norm.x.device.type, norm.dtype
    if dtype is not torch.float64 and torch.amp.is_autocast_available(device):  # noqa: SIM102
        if torch.is_autocast_enabled(device):
            return dtype is torch.get_autocast_dtype(device)
    return slopes.dtype is dtype
