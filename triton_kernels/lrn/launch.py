"""Adds LRN's launches to a schedule: one for each pass. The `Kernels` protocol documents the arguments."""

from ..._schedule import Buffer, Schedule, accumulator
from ..matrix import PixelMatrix
from .kernels import long_window
from .plan import plan_backward, plan_forward
from .window import LrnWindow


def lrn_forward(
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
    plan = plan_forward(
        x=PixelMatrix.of(x.shape, x.strides),
        y=PixelMatrix.of(x.shape, y.strides),
        window=LrnWindow(before, after, keep_first, beta_is_three_quarters=beta == 0.75),
        itemsize=x.itemsize,
        gpu=schedule.gpu,
    )
    arguments = plan.leading_arguments(x_pointer=x, y_pointer=y, coefficient=coefficient, beta=beta, k=k)
    schedule.launch(plan, *arguments)


def lrn_backward(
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
    plan = plan_backward(
        grad=PixelMatrix.of(x.shape, grad_output.strides),
        x=PixelMatrix.of(x.shape, x.strides),
        grad_input=PixelMatrix.of(x.shape, grad_input.strides),
        window=LrnWindow(before, after, keep_first, beta_is_three_quarters=beta == 0.75),
        itemsize=x.itemsize,
        gpu=schedule.gpu,
    )
    pointers = dict(grad_pointer=grad_output, x_pointer=x, grad_input_pointer=grad_input)
    if plan.kernel is long_window.backward_kernel:  # The only kernel that needs scratch.
        pointers["ratios_pointer"] = schedule.empty_like(grad_input, accumulator(x.dtype))
    schedule.launch(plan, *plan.leading_arguments(**pointers, coefficient=coefficient, beta=beta, k=k))
