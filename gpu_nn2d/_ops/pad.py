"""ReplicationPad2d and ReflectionPad2d, which differ only in the pixel that each position copies."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.choice import KERNEL_DTYPES, backend_for, record_torch_fallback, setting
from .._backends.log import record
from .._backends.protocol import Backend, Kernels
from .._backends.torch_ops import pad as torch_ops
from .._backends.tracing import eager_signature, is_compiled
from .._schedule import Schedule, Shape, Signature, signature_of
from .arguments import check_tensor, is_integer, plain_integer
from .autograd import backward_runner, direct_apply
from .buffers import as_batch
from .layout import NCHW, empty, layout_for, layout_of, to_layout
from .prepared import Cache
from .runner import Runner, runner


class _Context(NamedTuple):
    """What backward needs to know of the forward pass."""

    backend: Backend
    shape: Shape  # of the input
    layout: torch.memory_format
    top: int
    left: int
    reflect: bool


class _PreparedCall(NamedTuple):
    context: _Context
    forward: Runner


_calls: Cache[_PreparedCall] = Cache()


def replication_pad2d(input: Tensor, padding: int | Sequence[int], *, keep_layout: bool = False) -> Tensor:
    """Pad by repeating the border. `padding` is one width or `(left, right, top, bottom)`; negatives crop.

    The result is NCHW, as stock's is on CUDA, unless `keep_layout` asks for the input's layout.
    """
    return _pad(input, padding, keep_layout, False)


def reflection_pad2d(input: Tensor, padding: int | Sequence[int], *, keep_layout: bool = False) -> Tensor:
    """Pad with the image's mirror about its border pixels: `a b c` padded by 2 is `c b a b c b a`.

    The arguments and the result's layout are as in `replication_pad2d`, but each width must be less than the
    size that it pads. Negative widths crop the padded image, so a mirror may show what was cropped away.
    """
    return _pad(input, padding, keep_layout, True)


def _pad(input: Tensor, padding: int | Sequence[int], keep_layout: bool, reflect: bool) -> Tensor:
    widths = _widths(padding)
    signature = eager_signature(input)
    if signature:
        layout = None if keep_layout else NCHW
        key = signature, widths, layout, setting.name, reflect
        call = _calls.get(key)
        if call is None and widths is not None and _has_kernel(input):
            call = _calls.add(key, _prepare(input, widths, layout, setting.name, reflect))
        if call is not None:
            record("pad", call.context.backend)
            return _apply(input, call) if input.requires_grad else call.forward(input)
        record_torch_fallback("pad", "no kernel for this rank, dtype or padding")
    else:
        check_tensor(input, "input")
        if widths is not None and not isinstance(input, torch.fx.Proxy) and _has_kernel(input):
            if not torch.jit.is_tracing():  # `jit.trace` cannot branch
                _check_sizes(input.shape, widths, reflect)
            layout = layout_of(input) if keep_layout else NCHW
            if is_compiled(input):
                return _pad_op(input, widths, layout != NCHW, setting.name, reflect)
            return _torch_forward(input, widths, layout, reflect)
    return F.pad(input, widths or padding, _mode(reflect))  # type: ignore[arg-type]


def _mode(reflect: bool) -> str:
    return "reflect" if reflect else "replicate"


def _widths(padding: Any) -> Shape | None:
    """Return `(left, right, top, bottom)`, or None where stock must give the result or the error."""
    if type(padding) is tuple and len(padding) == 4:  # the usual case, quickly
        left, right, top, bottom = padding
        if type(left) is type(right) is type(top) is type(bottom) is int:
            return padding
    widths = (padding,) * 4 if is_integer(padding) else padding
    if isinstance(widths, (tuple, list)) and len(widths) == 4 and all(map(is_integer, widths)):
        return tuple(map(plain_integer, widths))
    return None


def _has_kernel(x: Tensor) -> bool:
    return x.dim() in (3, 4) and x.dtype in KERNEL_DTYPES


def _check_sizes(shape: Sequence[int], padding: Sequence[int], reflect: bool) -> None:
    if reflect:
        for dim, before, after in (len(shape) - 1, *padding[:2]), (len(shape) - 2, *padding[2:]):
            if before >= shape[dim] or after >= shape[dim]:
                raise RuntimeError(
                    "Padding size should be less than the corresponding input dimension, but got: "
                    f"padding ({before}, {after}) at dimension {dim} of input {list(shape)}"
                )
    height, width = _output_shape(shape, padding)[-2:]
    if height >= 1 and width >= 1:
        return
    if reflect and height >= 0 and width >= 0 and height + width >= 1:
        return  # Stock decides if one size may be 0: torch 2.14 gives an empty tensor, and 2.16 raises.
    raise RuntimeError(
        f"padding {tuple(padding)} leaves an output of {height}x{width} from input of shape {tuple(shape)}; "
        + (
            "one size must be at least 1, and neither negative"
            if reflect
            else "both sizes must be at least 1"
        )
    )


def _output_shape(shape: Sequence[int], padding: Sequence[int]) -> tuple[int, ...]:
    left, right, top, bottom = padding
    *leading, height, width = shape
    return (*leading, height + top + bottom, width + left + right)


def _torch_forward(x: Tensor, padding: Sequence[int], layout: torch.memory_format, reflect: bool) -> Tensor:
    return to_layout(F.pad(x, padding, _mode(reflect)), layout)


def _prepare(
    x: Tensor, padding: Shape, layout: torch.memory_format | None, backend_name: str, reflect: bool
) -> _PreparedCall:
    """`layout` is the output's, with None for that of the input."""
    _check_sizes(x.shape, padding, reflect)
    left, _, top, _ = padding
    output_shape = _output_shape(x.shape, padding)
    backend = backend_for(x if all(output_shape) else x[..., :0], backend_name)  # Nothing empty has a kernel.
    context = _Context(backend, tuple(x.shape), layout_of(x), top, left, reflect)
    kernels, layout = context.backend.kernels, context.layout if layout is None else layout
    if kernels is None:
        forward = functools.partial(_torch_forward, padding=padding, layout=layout, reflect=reflect)
        return _PreparedCall(context, forward)
    schedule = Schedule(x.device)
    source = schedule.input(signature_of(x))
    y = schedule.empty(output_shape, x.dtype, layout)
    kernels.pad_forward(schedule, as_batch(schedule, source), as_batch(schedule, y), top, left, reflect)
    schedule.results = (y,)
    like_y = schedule.signature_of(y)
    return _PreparedCall(context, runner(schedule, kernels, lambda: _plan_backward(kernels, context, like_y)))


def _plan_backward(kernels: Kernels, context: _Context, grad_output: Signature) -> Schedule:
    schedule = Schedule.on_device_of(grad_output)
    grad = schedule.input(grad_output)
    grad_input = schedule.empty(context.shape, grad.dtype, context.layout)
    images = as_batch(schedule, grad), as_batch(schedule, grad_input)
    kernels.pad_backward(schedule, *images, context.top, context.left, context.reflect)
    schedule.results = (grad_input,)
    return schedule


def _backward(grad_output: Tensor, context: _Context) -> Tensor:
    run = backward_runner("pad_backward", _plan_backward, context, grad_output)
    if run is None:
        height, width = context.shape[-2:]
        grad_input = torch_ops.backward(
            grad_output, height, width, context.top, context.left, context.reflect
        )
        return to_layout(grad_input.to(grad_output.dtype), context.layout)
    return run(grad_output)


class _Pad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: _PreparedCall) -> Tensor:
        ctx.context = call.context
        return call.forward(x)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return _backward(grad_output, ctx.context), None


_apply = direct_apply(_Pad)


# What `torch.compile` sees. Eager calls avoid these, which cost 30 us more on the host.


@torch.library.custom_op("gpu_nn2d::pad", mutates_args=())
def _pad_op(
    x: Tensor, padding: Sequence[int], channels_last: bool, backend: str, reflect: bool = False
) -> Tensor:
    settings = tuple(padding), layout_for(channels_last), backend, reflect
    key = signature_of(x), *settings
    call = _calls.get(key) or _calls.add(key, _prepare(x, *settings))
    record("pad", call.context.backend)
    return call.forward(x)


@_pad_op.register_fake
def _(x: Tensor, padding: Sequence[int], channels_last: bool, backend: str, reflect: bool = False) -> Tensor:
    return empty(x, _output_shape(x.shape, padding), layout_for(channels_last))


@torch.library.custom_op("gpu_nn2d::pad_backward", mutates_args=())
def _pad_backward_op(
    grad_output: Tensor,
    shape: Sequence[int],
    padding: Sequence[int],
    channels_last: bool,
    backend: str,
    reflect: bool = False,
) -> Tensor:
    left, _, top, _ = padding
    layout = layout_for(channels_last)
    context = _Context(backend_for(grad_output, backend), tuple(shape), layout, top, left, reflect)
    return _backward(grad_output, context)


@_pad_backward_op.register_fake
def _(
    grad_output: Tensor,
    shape: Sequence[int],
    padding: Sequence[int],
    channels_last: bool,
    backend: str,
    reflect: bool = False,
) -> Tensor:
    return empty(grad_output, tuple(shape), layout_for(channels_last))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, padding, _, backend, reflect = inputs
    ctx.call = x.shape, padding, layout_of(x) != NCHW, backend, reflect


_pad_op.register_autograd(
    lambda ctx, grad_output: (_pad_backward_op(grad_output, *ctx.call), None, None, None, None),
    setup_context=_save,
)
