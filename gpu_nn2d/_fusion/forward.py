"""The `forward` of every fusable layer: it runs the norm now, or defers it."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from .._backends.protocol import Backend
from .._backends.tracing import eager_signature
from .._marks import FUSED
from .._norm_arguments import Epilogue
from .._ops.norm.layers import GroupedLayer, NormLayer
from .._ops.staged_norm import Excite, run_stages
from .._originals import has_foreign_forward
from .._torch_private import saved_tensor_hooks
from . import saved_tensors
from .deferred import AwaitingShortcut, Deferred
from .events import TRACED, Event, fused_names, observers, report
from .lookahead import decide
from .obstacles import obstacle
from .steps import Role
from .waiting import WaitingNorm

_BATCH_NORM_ONLY = Role.SQUEEZE_EXCITE, Role.SCALE, Role.MAX_POOL


class Fusable(NormLayer):
    """A layer that `fuse` can mark. Its `forward` calls `run_or_defer(self, input)`."""


def run_or_defer(layer: Fusable, x: Tensor) -> Any:
    """Return the layer's result, or a stand-in for it.

    Call it as `return run_or_defer(...)`, and do nothing more with the result. The look-ahead does not read
    the function that holds this call. It starts where that function returns.
    """
    if torch.compiler.is_compiling():
        return layer._normalize(x, Epilogue())
    state = layer.__dict__
    if FUSED not in state:
        return _run_alone(layer, x, "fuse has not been called on it")
    if "forward" in state and has_foreign_forward(layer):
        return _run_alone(layer, x, "its forward has been replaced on the instance")
    signature = eager_signature(x)
    if signature is None:
        return _run_alone(layer, x, TRACED)
    if reason := obstacle():
        return _run_alone(layer, x, reason)

    decision = decide(layer, sys._getframe(1))  # That frame is usually the layer's own `forward`.
    if decision.steps and isinstance(layer, GroupedLayer):
        decision = decision.before(_BATCH_NORM_ONLY, "only a batch norm can fuse that")
    if decision.steps and saved_tensor_hooks():
        decision = saved_tensors.within_checkpoint(layer, decision)
    if decision.steps:
        # This raises now, from the norm's own line, whatever it would raise for its arguments.
        norm = layer._check_arguments(x, signature)
        if norm is not None and norm.prepared.can_defer:
            return Deferred(WaitingNorm(layer, norm, decision))
        return _run_alone(layer, x, "no kernel takes its arguments", missed=decision.steps[0])
    y = _run_alone(layer, x, decision.reason, missed=decision.blocked)
    return AwaitingShortcut(y) if decision.awaits_shortcut else y


def _run_alone(layer: Fusable, x: Tensor, reason: str, missed: Role | None = None) -> Tensor:
    if saved_tensor_hooks():
        saved_tensors.note_steps(layer, 0)
    y = layer._normalize(x, Epilogue())
    if observers:
        report(Event(layer, x, output=y, residual=None, activation=None, reason=reason, missed=missed))
    return y


def run_by_hand(
    layer: Fusable, x: Tensor, epilogue: Epilogue[Tensor], excite: Excite | None = None, pool: Any = None
) -> Tensor:
    """Run the layer with the keyword arguments that its caller gave."""
    backend: Backend | None = None
    composed: tuple[str, ...] = ()
    if excite is None and pool is None:
        y = layer._normalize(x, epilogue)
    else:
        halves = functools.partial(layer._normalize, x), functools.partial(layer._check_arguments, x)
        y, backend, composed = run_stages(*halves, x, epilogue, excite, pool)
    if not torch.compiler.is_compiling() and observers:
        report(
            Event(
                layer,
                x,
                output=y,
                residual=epilogue.residual,
                activation=epilogue.activation,
                reason="",
                fused=fused_names(epilogue, excites=excite is not None, pools=pool is not None),
                backend=backend,
                composed=composed,
            )
        )
    return y
