"""Batch norm with the stages that are not elementwise: squeeze-excite and max-pooling.

Triton has kernels for both, in `squeeze_excite/` and `max_pool/`. Wherever those do not apply, a stage is
*composed*: the batch norm runs with as much of its epilogue as comes before the stage, and other ops follow.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._backends.protocol import Backend
from .._backends.tracing import eager_signature, is_traced
from .._norm_arguments import Epilogue, PoolWindow
from .._schedule import Signature
from . import squeeze_excite
from .arguments import check_tensor
from .max_pool import relu_max_pool
from .max_pool.window import fits
from .norm.checked import CheckedNorm
from .norm.checks import check_epilogue, is_like
from .norm.forward import apply_unfused, kernels_take, run_checked
from .pool import adaptive_avg_pool2d

# Takes the mean of each plane, as `[N, C, 1, 1]`, and returns the gate by which to multiply that plane.
Excite = Callable[[Tensor], Tensor]

_POOLS = (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d)  # Exact types, because a subclass may compute anything.


class StagedResult(NamedTuple):
    output: Tensor
    backend: Backend | None  # None if the call is traced
    composed: tuple[str, ...]  # as in `StagedNorm`


class StagedNorm:
    """One call of a batch norm that has yet to run.

    `normalize(epilogue)` runs it without a stage. `checked` is None if no stage's kernels may be used.
    """

    __slots__ = ("_activated", "_checked", "_normalize", "_squeezed", "composed")

    def __init__(self, normalize: Callable[[Epilogue[Tensor]], Tensor], checked: CheckedNorm | None) -> None:
        self._normalize = normalize
        self._checked = checked if checked is not None and has_stage_kernels(checked) else None
        # After `squeeze`, one of these two is set.
        self._squeezed: squeeze_excite.Squeezed | None = None
        self._activated: Tensor | None = None
        self.composed: tuple[str, ...] = ()  # the stages that have run as separate ops, for `explain`

    def run(self, epilogue: Epilogue[Tensor], excite: Excite | None, pool: Any) -> Tensor:
        """Run everything that `functional.batch_norm` takes. `run_stages` has checked the arguments."""
        if excite is not None:
            first, rest = split_at_gate(epilogue)
            means = self.squeeze(first)
            gate = excite(means)
            check_tensor(gate, "the result of excite")
            if not isinstance(means, torch.fx.Proxy) and gate.dim() != means.dim():
                raise ValueError(
                    f"excite must return a gate like its {tuple(means.shape)} input, not {tuple(gate.shape)}"
                )
            y = self.excite(gate, rest)
        elif (window := window_of_module(pool)) is not None:
            return self.max_pool(epilogue, window)
        else:
            y = self._normalize(epilogue)
        if pool is None:
            return y
        self.composed += ("max_pool",)
        return type(pool).forward(pool, y)

    def squeeze(self, first: Epilogue[Tensor]) -> Tensor:
        """Run the norm and the activation in `first`, if any. Return the mean of each plane of the result."""
        if self._checked is not None and first.slopes is None:
            self._squeezed = squeeze_excite.squeeze(self._checked, first.activation, first.slope)
            if self._squeezed is not None:
                return self._squeezed.means
        self.composed += ("squeeze_excite",)
        z = self._activated = self._normalize(first)
        if isinstance(z, torch.fx.Proxy):  # Its rank is not known.
            return z.flatten(2).mean(2).reshape(z.shape[:2] + (1,) * (z.dim() - 2))
        if z.dim() == 4:
            return adaptive_avg_pool2d(z, 1)
        return z.mean(tuple(range(2, z.dim())), keepdim=True)

    def excite(self, gate: Tensor, rest: Epilogue[Tensor]) -> Tensor:
        """After `squeeze`, multiply its result by `gate`, and apply `rest` of the epilogue."""
        norm, squeezed = self._checked, self._squeezed
        if norm is None or squeezed is None or not is_like(gate, (squeezed.means.shape,), norm.dtype, norm.x):
            return apply_unfused(self.before_gate() * gate, rest)
        if rest.slopes is None and kernels_take(norm, rest):
            return squeeze_excite.excite(squeezed, gate, rest)
        return apply_unfused(squeeze_excite.excite(squeezed, gate, Epilogue()), rest)

    def before_gate(self) -> Tensor:
        """In place of `excite`, return the tensor whose means `squeeze` took."""
        if self._squeezed is not None:
            self.composed += ("squeeze_excite",)
            return squeeze_excite.excite(self._squeezed, torch.ones_like(self._squeezed.means), Epilogue())
        assert self._activated is not None
        return self._activated

    def max_pool(self, epilogue: Epilogue[Tensor], window: PoolWindow) -> Tensor:
        if self._checked is not None and is_plain_relu(epilogue):
            return relu_max_pool(self._checked, window)
        self.composed += ("max_pool",)
        z = self._normalize(epilogue)
        return F.max_pool2d(z, window.size, stride=2, padding=window.padding, ceil_mode=window.ceil_mode)


def run_stages(
    normalize: Callable[[Epilogue[Tensor]], Tensor],
    check: Callable[[Signature], CheckedNorm | None],
    x: Tensor,
    epilogue: Epilogue[Tensor],
    excite: Excite | None,
    pool: Any,
) -> StagedResult:
    """Run a call with `excite=` or `pool=`. `check` is the norm's first half, and `normalize` both halves."""
    _check_types(x, excite, pool)
    signature = eager_signature(x)
    if signature or not (isinstance(x, torch.fx.Proxy) or is_traced()):
        _check_shapes(x, epilogue, excite, pool)
    checked = check(signature) if signature else None
    staged = StagedNorm(functools.partial(run_checked, checked) if checked else normalize, checked)
    y = staged.run(epilogue, excite, pool)
    return StagedResult(y, checked.prepared.backend if checked else None, staged.composed)


def has_stage_kernels(norm: CheckedNorm) -> bool:
    return norm.prepared.backend.name == "triton" and norm.x.dim() == 4


def split_at_gate(epilogue: Epilogue[Tensor]) -> tuple[Epilogue[Tensor], Epilogue[Tensor]]:
    """Return the part of an epilogue that comes before a squeeze-excite gate, and the part after it."""
    if not epilogue.activation_first:
        return Epilogue(), epilogue
    first = Epilogue(activation=epilogue.activation, slope=epilogue.slope, slopes=epilogue.slopes)
    return first, Epilogue(residual=epilogue.residual, image_scale=epilogue.image_scale)


def is_plain_relu(epilogue: Epilogue[Tensor]) -> bool:
    """Whether this is the one epilogue that the max-pool's kernels apply."""
    return epilogue.activation == "relu" and epilogue.residual is None and epilogue.image_scale is None


def window_of(
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
    return_indices: Any = False,
) -> PoolWindow | None:
    """Take `F.max_pool2d`'s arguments after its input. Return None if no kernel pools like that."""
    size, margin = _square(kernel_size), _square(padding)
    if size not in (2, 3) or margin not in (0, 1) or type(ceil_mode) is not bool or return_indices:
        return None
    if (size if stride is None else _square(stride)) != 2 or _square(dilation) != 1:
        return None
    return PoolWindow(size, margin, ceil_mode)


def window_of_module(pool: Any) -> PoolWindow | None:
    if type(pool) is not nn.MaxPool2d:
        return None
    return window_of(pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode)


def _square(value: Any) -> int:
    """Return `n` for `n` and for `(n, n)`, and -1 for anything else."""
    if type(value) in (tuple, list) and len(value) == 2 and type(value[1]) is int and value[0] == value[1]:
        value = value[0]
    return value if type(value) is int else -1


def _check_types(x: Tensor, excite: Any, pool: Any) -> None:
    if excite is not None and not callable(excite):
        raise TypeError(f"excite must be a function of the planes' means, not {type(excite).__name__}")
    if pool is not None and type(pool) not in _POOLS:
        raise TypeError(f"pool must be an instance of nn.MaxPool2d, or of its 1D or 3D form, not {pool!r}")
    if pool is not None and pool.return_indices:
        raise ValueError("pool must not have return_indices=True")
    check_tensor(x, "input")


def _check_shapes(x: Tensor, epilogue: Epilogue[Tensor], excite: Any, pool: Any) -> None:
    """Raise now what a later stage would raise only after the running statistics have changed."""
    if excite is not None and x.dim() < 3:
        raise ValueError(f"excite needs an input with planes to average, but its shape is {tuple(x.shape)}")
    check_epilogue(x, epilogue)
    if pool is not None:
        window = window_of_module(pool)
        if window is None or not fits(window, x.shape):
            type(pool).forward(pool, torch.empty(x.shape, device="meta"))
