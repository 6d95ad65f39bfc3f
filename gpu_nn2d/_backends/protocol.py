"""What a GPU backend offers. The functions in `gpu_nn2d._ops` are its only callers."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor


class Kernels(Protocol):
    """Launchers that fill tensors which the caller has allocated.

    The caller guarantees that:

    - image tensors are 4D, not empty, on one device, and float16, bfloat16, float32 or float64;
    - every image tensor to be written is new and dense, in NCHW or channels_last;
    - every image tensor to be read has evenly spaced pixels (`stride(2) == W * stride(3)`, unless H
      or W is 1). Its strides are otherwise free, zero included, and it may start at any address;
    - per-channel tensors are contiguous, of length C, and share one dtype.

    The "accumulator" dtype is float64 for float64 images and float32 for the others.
    """

    def batch_norm_forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        y: Tensor,
        stats: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        counter: Tensor | None,
        training: bool,
        momentum: float | None,
        eps: float,
        activation: str | None,
        slope: float,
        want_mask: bool,
        all_gather: Callable[[Tensor], Tensor] | None,
    ) -> Tensor | None:
        """Write `y = activation(batch_norm(x) + residual)`. `x` is dense, and `y` has its layout.

        `stats` is `[3, C]` in the accumulator dtype, and receives the mean, the inverse standard
        deviation and the number of values per channel. Outside training it may be None, and its last
        row means nothing.

        Training updates the running statistics, if given, and adds one to the int64 `counter`, if
        given. `momentum=None` then stands for one over the new count.

        `activation` is None or a name in `gpu_nn2d._activation`; `slope` belongs to "leaky_relu".

        With `want_mask` (ReLU only) the result is a uint8 tensor whose bit `i % 8` of byte `i // 8` is
        clear where element `i` of `y`, in memory order, is at most zero. A backend that cannot write
        the mask for this shape returns None.

        `all_gather` (training only) takes this process's `[3, C]` count, mean and sum of squared
        deviations, and returns those of all processes as `[processes, 3, C]`. They are merged in that
        order and in float64, so that every backend rounds to the same statistics. A process with no data
        sends zeros, and a joined batch of under two values leaves the running statistics as they were.
        """

    def batch_norm_backward(
        self,
        grad_output: Tensor,
        x: Tensor | None,
        residual: Tensor | None,
        gate: Tensor | None,
        stats: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        grad_input: Tensor | None,
        grad_residual: Tensor | None,
        grad_weight: Tensor | None,
        grad_bias: Tensor | None,
        training: bool,
        activation: str | None,
        slope: float,
        all_reduce: Callable[[Tensor], None] | None,
    ) -> None:
        """Write the gradients that are not None; there is at least one.

        `x`, `grad_input`, `grad_residual` and a floating-point `gate` are dense in one layout.

        The activation's derivative comes from `gate` where there is one: ReLU's mask, or else its
        output. Otherwise it is recomputed from `x`, `stats`, `weight`, `bias` and `residual`, which is
        given only for that purpose. `grad_residual` is asked for only with an activation. `x` is None
        when no result depends on it: outside training, with no parameter gradient and nothing to
        recompute.

        `all_reduce` (training only) is called exactly once. It sums a `[2, C]` accumulator tensor over
        all processes, in place: `sum(dz) / count` and `sum(dz * xhat) / count`, where `dz` is the
        gradient before the activation and `count` is read from `stats`. Parameter gradients stay local.
        """

    def lrn_forward(
        self,
        x: Tensor,
        y: Tensor,
        before: int,
        after: int,
        keep_first: bool,
        coefficient: float,
        beta: float,
        k: float,
    ) -> None:
        """Write `y = x * (k + coefficient * sum(x**2 over the window)) ** -beta`.

        Channel `c` sums channels `c - before .. c + after`; both reaches are below C. With `keep_first`,
        channel 0 stays in every window that has moved past it. `y` has x's dtype, or float32 for half.
        """

    def lrn_backward(
        self,
        grad_output: Tensor,
        x: Tensor,
        grad_input: Tensor,
        before: int,
        after: int,
        keep_first: bool,
        coefficient: float,
        beta: float,
        k: float,
    ) -> None:
        """Write the true gradient of `lrn_forward`, in x's dtype. `grad_output` has y's dtype."""

    def softmax_forward(self, x: Tensor, y: Tensor) -> None:
        """Write the softmax over channels. `y` has x's dtype, or float32 for half."""

    def softmax_backward(self, grad_output: Tensor, y: Tensor, grad_input: Tensor) -> None:
        """Write the gradient, in x's dtype. `grad_output` has y's dtype."""

    def pad_forward(self, x: Tensor, y: Tensor, top: int, left: int) -> None:
        """Write `y[i, j] = x[clamp(i - top), clamp(j - left)]`. `top` and `left` may be negative."""

    def pad_backward(self, grad_output: Tensor, grad_input: Tensor, top: int, left: int) -> None:
        """Write the gradient of `pad_forward`, with zeros where the input was cropped away."""

    def pool_forward(self, x: Tensor, y: Tensor) -> None:
        """Write the adaptive average pool of `x` to y's height and width."""

    def pool_backward(self, grad_output: Tensor, grad_input: Tensor) -> None:
        """Write the gradient of `pool_forward`."""
