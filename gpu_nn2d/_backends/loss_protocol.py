"""The part of the `Kernels` protocol that computes a loss."""

from typing import NamedTuple, Protocol

from .._schedule import Buffer, Schedule, Variable


class Targets(NamedTuple):
    """What cross-entropy compares the logits with."""

    labels: Buffer  # an int64 image tensor, `[N, 1, H, W]`
    ignore_index: int
    weight: Buffer | None  # of each class, in the loss's dtype
    smoothing: Variable | None  # a float above 0, up to 1. None without label smoothing.


class LossKernels(Protocol):
    def cross_entropy_forward(
        self, schedule: Schedule, x: Buffer, targets: Targets, loss: Buffer, total_weight: Buffer | None
    ) -> None:
        """Write the loss of the logits `x`, in x's dtype or, for half x, float32.

        Its shape gives the reduction. A contiguous `[N, 1, H, W]` gets each pixel's loss. A scalar gets their
        sum or, if `total_weight` is given, their mean. That is a scalar in the accumulator dtype. It receives
        the mean's divisor: the sum of the labels' weights. Where that is 0, the mean is NaN.

        A label that is neither a class nor `ignore_index` makes the loss NaN, and fails an assertion on the
        device.
        """

    def cross_entropy_backward(
        self,
        schedule: Schedule,
        grad_output: Buffer,
        x: Buffer,
        targets: Targets,
        total_weight: Buffer | None,
        grad_input: Buffer,
    ) -> None:
        """Write the gradient of the logits. The softmax is computed again from `x`.

        `grad_output` has the loss's dtype. It is a scalar, or an image tensor of shape `[N, 1, H, W]`.
        """
