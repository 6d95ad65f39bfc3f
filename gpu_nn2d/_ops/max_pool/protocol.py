"""What a backend offers if it can fuse a max-pool. The guarantees of `_backends/protocol.py` still hold."""

from collections.abc import Callable
from typing import Protocol

from ..._backends.protocol import Kernels
from ..._norm_arguments import Affine, Gradients, PoolWindow, Running
from ..._schedule import Buffer, Schedule


class MaxPoolKernels(Kernels, Protocol):
    """`winners` is a flat uint8 buffer with a byte for each element of y, in y's memory order.

    The byte names the tap of the window that held the maximum, as `row * window.size + column`. Where the
    maximum is zero, ReLU stops the gradient, and the byte is a larger number than any tap.
    """

    def relu_max_pool_forward(
        self,
        schedule: Schedule,
        x: Buffer,
        y: Buffer,
        affine: Affine[Buffer],
        running: Running[Buffer],
        window: PoolWindow,
        *,
        stats: Buffer | None,
        winners: Buffer | None,
        training: bool,
        eps: float,
        all_gather: Callable[[Buffer], Buffer] | None = None,
    ) -> None:
        """Write `max_pool2d(relu(batch_norm(x)))`, and the `winners` if they are given.

        `y` has the pooled height and width. Otherwise the arguments are those of `batch_norm_forward`.
        """

    def relu_max_pool_backward(
        self,
        schedule: Schedule,
        grad_output: Buffer,
        grads: Gradients[Buffer],
        window: PoolWindow,
        *,
        x: Buffer | None,
        winners: Buffer,
        stats: Buffer,
        weight: Buffer | None,
        training: bool,
        all_reduce: Callable[[Buffer], None] | None = None,
    ) -> None:
        """Write the gradients that are not None: at least one of the input's, the weight's and the bias's.

        `x` and `grads.input` are dense, in the layout that forward had. `x` is None outside training, unless
        a parameter's gradient is asked for. `all_reduce` is as in `batch_norm_backward`.
        """
