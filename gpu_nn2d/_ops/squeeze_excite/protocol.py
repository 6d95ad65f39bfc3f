"""What a backend offers for squeeze-excite. Only Triton does."""

from collections.abc import Callable
from typing import Protocol

from ..._backends.protocol import Kernels
from ..._norm_arguments import Affine, Epilogue, Gradients, Running, Saved
from ..._schedule import Buffer, Schedule

HANDOVER_FIELDS = 5  # see `excite_backward`


class SqueezeExciteKernels(Kernels, Protocol):
    """The guarantees of `Kernels` hold, and arguments that batch norm has too mean what they do there.

    There is at most one activation, which is not "prelu". With `epilogue.activation_first`:

        a = activation(batch_norm(x))      v = a * gate * image_scale + residual      y = v

    and otherwise `a = batch_norm(x)` and `y = activation(v)`. Squeeze's epilogue holds only an activation
    that comes first. The gate, the means and their gradients are contiguous `[N, C, 1, 1]` in x's dtype.
    x is dense, and every image that is written has its layout and dtype.
    """

    def squeeze_forward(
        self,
        schedule: Schedule,
        x: Buffer,
        means: Buffer,
        affine: Affine[Buffer],
        running: Running[Buffer],
        epilogue: Epilogue[Buffer],
        *,
        stats: Buffer,
        training: bool,
        eps: float,
        all_gather: Callable[[Buffer], Buffer] | None = None,
    ) -> None:
        """Write `stats`, and the mean of each plane of `a`. Training also updates `running`."""

    def excite_forward(
        self,
        schedule: Schedule,
        x: Buffer,
        y: Buffer,
        affine: Affine[Buffer],
        epilogue: Epilogue[Buffer],
        *,
        stats: Buffer,
        gate: Buffer,
        want_mask: bool,
    ) -> Buffer | None:
        """Write y. With `want_mask`, return ReLU's bit mask if this shape allows one."""

    def excite_backward(
        self,
        schedule: Schedule,
        grad_output: Buffer | None,
        saved: Saved[Buffer],
        affine: Affine[Buffer],
        epilogue: Epilogue[Buffer],
        *,
        gate: Buffer | None,
        grad_v: Buffer | None,
        grad_gate: Buffer | None,
        handover: Buffer | None,
    ) -> None:
        """Write those of the last three that are given. An absent `grad_output` is 0, and an absent gate 1.

        `grad_v` is asked for only with an activation that comes last. `saved.passed` is None or ReLU's bit
        mask, and the residual is given only to recompute that activation without a mask.

        `handover` is contiguous `[HANDOVER_FIELDS, N, C]` in the accumulator dtype. Its first field is
        `gate * image_scale`. The others are the backend's own sums of each plane, for `squeeze_backward`.
        """

    def squeeze_backward(
        self,
        schedule: Schedule,
        grads: Gradients[Buffer],
        saved: Saved[Buffer],
        affine: Affine[Buffer],
        epilogue: Epilogue[Buffer],
        *,
        grad_means: Buffer | None,
        grad_v: Buffer | None,
        handover: Buffer,
        training: bool,
        all_reduce: Callable[[Buffer], None] | None = None,
    ) -> None:
        """Write the gradients of the input, the weight and the bias that are not None.

        The gradient of `a` is `grad_v * handover[0] + grad_means / (H * W)`, where an absent term is 0.
        """
