"""What a GPU backend offers. The functions in `gpu_nn2d._ops` are its only callers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from .._norm_arguments import Affine, Epilogue, Gradients, Running, Saved
from .._schedule import BoundStep, Buffer, Schedule, Upcoming
from .loss_protocol import LossKernels


class Kernels(LossKernels, Protocol):
    """Each op's functions add its launches to a schedule, with any scratch that they need.

    The caller declares the inputs and the outputs, and guarantees that:

    - image tensors are 4D, not empty, and float16, bfloat16, float32 or float64;
    - every image tensor to be written is new and dense, in NCHW or channels_last;
    - every image tensor to be read has evenly spaced pixels (`strides[2] == W * strides[3]`, unless H
      or W is 1). Its strides are otherwise free, zero included, and it may start at any address;
    - per-channel tensors are contiguous, of length C, and share one dtype.

    The "accumulator" dtype is float64 for float64 images and float32 for the others.
    """

    def bind(self, schedule: Schedule, upcoming: Upcoming) -> Sequence[Sequence[BoundStep]]:
        """Compile the kernels of `schedule.launches`, and return the steps that run each launch.

        If any of them is new, the kernels of the `upcoming` schedule are compiled at the same time.
        """

    def batch_norm_forward(
        self,
        schedule: Schedule,
        x: Buffer,
        y: Buffer,
        affine: Affine[Buffer],
        running: Running[Buffer],
        epilogue: Epilogue[Buffer],
        *,
        stats: Buffer | None,
        training: bool,
        eps: float,
        want_mask: bool = False,
        all_gather: Callable[[Buffer], Buffer] | None = None,
    ) -> Buffer | None:
        """Write the batch norm of `x`, with the epilogue applied. `x` is dense, and `y` has its layout.

        `y` has x's dtype or, outside training, float32 for half x. The residual and the image scale have
        y's dtype. The image scale has shape `[N]`, and the slopes `[C]` and the dtype of the other
        per-channel tensors. Each has a stride of 1, or of 0 where one value serves all. `activation_first`
        is set only if there is an activation, and a residual or an image scale as well.

        `stats` is `[3, C]` in the accumulator dtype, and receives the mean, the inverse standard
        deviation and the number of values per channel. Outside training it may be None, and its last
        row means nothing. Training updates whichever of `running`'s tensors are given.

        With `want_mask` (only if ReLU comes last) the result is a uint8 buffer whose bit `i % 8` of byte
        `i // 8` is clear where element `i` of `y`, in memory order, is at most zero. It may have spare bytes
        at its end. A backend that cannot write the mask for this shape returns None.

        `all_gather` (training only) takes this process's `[3, C]` count, mean and sum of squared
        deviations, and schedules the collective that gives those of all processes, as a contiguous
        `[processes, 3, C]`. They are merged in that order and in float64, so that every backend rounds to
        the same statistics. A process with no data sends zeros, and if all of them together have
        under two values per channel, the running statistics stay as they were.
        """

    def batch_norm_backward(
        self,
        schedule: Schedule,
        grad_output: Buffer,
        grads: Gradients[Buffer],
        saved: Saved[Buffer],
        affine: Affine[Buffer],
        epilogue: Epilogue[Buffer],
        *,
        training: bool,
        all_reduce: Callable[[Buffer], None] | None = None,
    ) -> None:
        """Write the gradients that are not None; there is at least one, or else an `all_reduce`.

        `saved.x`, `grads.input`, `grads.residual` and a floating-point `saved.passed` are dense in one
        layout. The first two have x's dtype, and the other images y's. Where those differ, no per-channel
        gradient is asked for.

        The activation's derivative comes from `saved.passed` where that is given. Otherwise it is recomputed
        from x, the statistics, `affine` and the residual, which is given only for that purpose. The
        residual's gradient is asked for only with an activation that comes last. x is None when no result
        depends on it: outside training, with no per-channel gradient and nothing to recompute.
        `grads.slopes` is contiguous `[C]`, even if one slope serves all channels.

        `all_reduce` (training only) is called exactly once. It schedules the sum of a `[2, C]` accumulator
        buffer over all processes, in place: `sum(dz) / count` and `sum(dz * xhat) / count`, where `dz` is
        the gradient of the norm's own result and `count` is in the statistics. The gradients of the
        parameters and of the slopes stay local.
        """

    def group_norm_forward(
        self,
        schedule: Schedule,
        x: Buffer,
        y: Buffer,
        affine: Affine[Buffer],
        running: Running[Buffer],
        epilogue: Epilogue[Buffer],
        *,
        stats: Buffer | None,
        groups: int,
        training: bool,
        eps: float,
        want_mask: bool = False,
    ) -> Buffer | None:
        """Write the group norm of `x`, with the epilogue applied. With `groups == C` it is an instance norm.

        `x` is dense. `y` has its layout or else is NCHW, and has its dtype or, for half x, float32. The
        epilogue is as for batch norm, but has no image scale.

        `stats` is `[2, N, groups]` in the accumulator dtype, and receives the mean and the inverse standard
        deviation of each group of each image. It is None if no backward pass will follow.

        Only an instance norm has running statistics, and `running` has no counter. Training blends in the
        mean over the images of each plane's mean and unbiased variance. `training` is False only with running
        statistics, which then take the place of every image's own, in `stats` too.

        `want_mask` and the result are as for batch norm. It is asked for only if `y` has x's layout.
        """

    def group_norm_backward(
        self,
        schedule: Schedule,
        grad_output: Buffer,
        grads: Gradients[Buffer],
        saved: Saved[Buffer],
        affine: Affine[Buffer],
        epilogue: Epilogue[Buffer],
        *,
        training: bool,
    ) -> None:
        """As `batch_norm_backward`, with the statistics of `group_norm_forward`, whose shape has the groups.

        `saved.x` is always given. Per-channel gradients may also be asked for where y was wider than x.
        """

    def lrn_forward(
        self,
        schedule: Schedule,
        x: Buffer,
        y: Buffer,
        before: int,
        after: int,
        keep_first: bool,
        coefficient: float,
        beta: float,
        k: float,
    ) -> None:
        """Write `y = x * (k + coefficient * sum(x**2 over the window)) ** -beta`.

        Channel `c` sums channels `c - before .. c + after`; `before` and `after` are below C. With
        `keep_first`, channel 0 stays in every window that has moved past it, as in stock's CrossMapLRN2d.
        `y` has x's dtype, or float32 for half.
        """

    def lrn_backward(
        self,
        schedule: Schedule,
        grad_output: Buffer,
        x: Buffer,
        grad_input: Buffer,
        before: int,
        after: int,
        keep_first: bool,
        coefficient: float,
        beta: float,
        k: float,
    ) -> None:
        """Write the true gradient of `lrn_forward`, in x's dtype. `grad_output` has y's dtype."""

    def softmax_forward(self, schedule: Schedule, x: Buffer, y: Buffer) -> None:
        """Write the softmax over channels. `y` has x's dtype, or float32 for half."""

    def softmax_backward(
        self, schedule: Schedule, grad_output: Buffer, y: Buffer, grad_input: Buffer
    ) -> None:
        """Write the gradient, in x's dtype. `grad_output` has y's dtype."""

    def pad_forward(
        self, schedule: Schedule, x: Buffer, y: Buffer, top: int, left: int, reflect: bool
    ) -> None:
        """Write `y[i, j] = x[fold(i - top), fold(j - left)]`. `top` and `left` may be negative.

        `fold` brings an index into x. It clamps it or, with `reflect`, mirrors it once about the first or
        the last element: -2 becomes 2.
        """

    def pad_backward(
        self, schedule: Schedule, grad_output: Buffer, grad_input: Buffer, top: int, left: int, reflect: bool
    ) -> None:
        """Write the gradient of `pad_forward`, with zeros where the input was cropped away."""

    def pool_forward(self, schedule: Schedule, x: Buffer, y: Buffer) -> None:
        """Write the adaptive average pool of `x` to y's height and width."""

    def pool_backward(self, schedule: Schedule, grad_output: Buffer, grad_input: Buffer) -> None:
        """Write the gradient of `pool_forward`."""


class Backend(NamedTuple):
    name: str
    kernels: Kernels | None  # None: torch ops
    reason: str = ""  # why there are no kernels
