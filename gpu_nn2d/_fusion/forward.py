"""The `forward` of every fusable layer: it runs the batch norm now, or defers it."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _activation
from .._backends.tracing import eager_signature
from .._marks import FUSED
from .._norm_arguments import Epilogue
from .._ops.batch_norm.layers import NormLayer
from .._ops.staged_norm import StagedNorm, check_stages
from .._originals import has_foreign_forward
from .._schedule import Signature
from .._torch_private import saved_tensor_hooks
from . import saved_tensors
from .deferred import AwaitingShortcut, Deferred
from .events import TRACED, Event, observers, report
from .lookahead import decide
from .obstacles import obstacle
from .patterns import Activation

# A batch norm whose arguments have been checked. It takes an epilogue, and runs with it.
PendingNorm = Callable[[Epilogue[Tensor]], Tensor]


class Fusable(NormLayer):
    """A layer that `fuse` can mark. Its `forward` calls `run_or_defer(self, input)`."""

    def _defer(self, input: Tensor, signature: Signature) -> PendingNorm | None:
        """Raise now, from the batch norm's own line, whatever it would raise for these arguments.

        Return None if the arguments are so unusual that only running the batch norm would tell.
        """
        norm = self._check_arguments(input, signature)
        if norm is None or not norm.prepared.can_defer:
            return None
        return functools.partial(saved_tensors.run_like_stock, norm)


def run_by_hand(layer: Fusable, x: Tensor, epilogue: Epilogue[Tensor], excite: Any, pool: Any) -> Tensor:
    """Run the layer with the keyword arguments that its caller gave."""
    if excite is None and pool is None:
        y = layer._normalize(x, epilogue)
    else:
        check_stages(x, epilogue, excite, pool)
        signature = eager_signature(x)
        checked = layer._check_arguments(x, signature) if signature else None
        y = StagedNorm(functools.partial(layer._normalize, x), checked).run(epilogue, excite, pool)
    if not torch.compiler.is_compiling() and observers:
        report(Event(layer, x, y, epilogue.residual, epilogue.activation, ""))
    return y


def run_or_defer(layer: Fusable, x: Tensor) -> Any:
    """Return the layer's result, or a stand-in for it.

    Call it as `return run_or_defer(...)`, and do nothing more with the result. The look-ahead does not read
    the function that holds this call. It starts where that function returns.
    """
    if torch.compiler.is_compiling():
        return layer._normalize(x, Epilogue())
    state = layer.__dict__
    if FUSED not in state:
        return _run(layer, x, reason="fuse has not been called on it")
    if "forward" in state and has_foreign_forward(layer):
        return _run(layer, x, reason="its forward has been replaced on the instance")
    signature = eager_signature(x)
    if signature is None:
        return _run(layer, x, reason=TRACED)
    if reason := obstacle():
        return _run(layer, x, reason=reason)

    returning_frame = sys._getframe(1)  # usually the layer's own `forward`
    can_fuse_add, activates, awaits_shortcut, reason = decide(layer, returning_frame)
    if activates and saved_tensor_hooks() and saved_tensors.must_repeat_no_activation(layer):
        activates, reason = False, "it took no activation in the checkpoint's first pass"
    if activates or can_fuse_add:
        pending = layer._defer(x, signature)
        if pending is not None:
            return Deferred(functools.partial(_run, layer, x, pending), x, activates, reason)
        reason = "no kernel takes its arguments"
    y = _run(layer, x, reason=reason)
    return AwaitingShortcut(y) if awaits_shortcut else y


def _run(
    layer: Fusable,
    x: Tensor,
    pending: PendingNorm | None = None,
    residual: Tensor | None = None,
    activation: Activation = None,
    reason: str = "",
) -> Tensor:
    """Run the batch norm, through `pending` if it was deferred. `reason` says why it has no activation."""
    name, slope, _ = _activation.parse(activation)
    if name is None and saved_tensor_hooks():
        saved_tensors.note_no_activation(layer)
    epilogue = Epilogue(residual, name, slope)
    y = layer._normalize(x, epilogue) if pending is None else pending(epilogue)
    if observers:
        report(Event(layer, x, output=y, residual=residual, activation=name, reason=reason))
    return y
