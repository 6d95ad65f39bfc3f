"""Makes a forward pass on meta tensors run the ops that it would run on a GPU under bfloat16 autocast.

`torch.autocast` ignores meta tensors. Fake CUDA tensors obey it, but gpu_nn2d takes those for a trace, and
runs no kernels on them. So the step runs on meta tensors, and fake ones only answer questions: for each op
that CUDA's autocast handles, a kernel of ours asks them which dtype the op runs in, and casts to that.

These kernels sit in the dispatcher, under the autocast key of a device that torch keeps free. A
`TorchFunctionMode` would be shorter, but `fuse` does not fuse under one. A `TorchDispatchMode` runs below
autograd, so its casts would be missing from the backward pass.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.library import _scoped_library, fallthrough_kernel
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

DTYPE = torch.bfloat16

_KEY = torch._C.DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]
_KEYS = torch._C.DispatchKeySet(_KEY)
_CAST_DTYPES = (torch.float16, torch.bfloat16, torch.float32)  # Autocast leaves all others alone.
_aten = torch.ops.aten

# The answers of the fake tensors, by the op and the dtypes of its arguments.
_result_dtypes: dict[Hashable, torch.dtype] = {}


def _result_dtype(op: Any, args: Any, kwargs: Any) -> torch.dtype:
    """Return the dtype that this call gives on a GPU, under the autocast that is in force."""
    leaves = tree_leaves((args, kwargs))
    key = op, *(getattr(leaf, "dtype", leaf) for leaf in leaves if isinstance(leaf, Tensor | torch.dtype))
    if key not in _result_dtypes:
        with _disable_current_modes(), FakeTensorMode(), torch.no_grad():
            fake_args, fake_kwargs = tree_map_only(Tensor, _fake_like, (args, kwargs))
            _result_dtypes[key] = tree_leaves(op(*fake_args, **fake_kwargs))[0].dtype
    return _result_dtypes[key]


def _fake_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda" if tensor.is_meta else tensor.device)


def _autocast(op: Any, cast_parameters: dict[Hashable, Tensor], *args: Any, **kwargs: Any) -> Any:
    """Run `op` in the dtype that CUDA's autocast chooses: half, float32 or its inputs' widest."""

    def cast(tensor: Tensor) -> Tensor:
        if not tensor.is_meta or tensor.dtype not in _CAST_DTYPES or dtype not in _CAST_DTYPES:
            return tensor
        if not (isinstance(tensor, nn.Parameter) and tensor.requires_grad):
            return tensor.to(dtype)
        if (id(tensor), dtype) not in cast_parameters:  # Autocast casts a shared weight only once.
            cast_parameters[id(tensor), dtype] = tensor.to(dtype)
        return cast_parameters[id(tensor), dtype]

    with torch._C._ExcludeDispatchKeyGuard(_KEYS):
        if torch.is_autocast_enabled("cuda"):  # A model may switch it off for some of its code.
            dtype = _result_dtype(op, args, kwargs)
            if op.overloadpacket is _aten.sum:  # Its kernel reads half and writes float32, with no cast.
                kwargs["dtype"] = dtype
            else:
                args, kwargs = tree_map_only(Tensor, cast, (args, kwargs))
        return _ON_CUDA.get(op, op)(*args, **kwargs)


def _attention(query: Tensor, key: Tensor, value: Tensor, *options: Any, **keywords: Any) -> Tensor:
    """A GPU has one kernel for attention. On meta tensors, torch would store the matrix of all scores.

    The mask and the other options change neither the result's shape nor its layout.
    """
    output: Tensor = _aten._scaled_dot_product_efficient_attention(query, key, value, None, True)[0]
    return output


def _dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """A GPU has one kernel for dropout too, which keeps a mask of one byte for each element."""
    return torch.native_dropout(input, p, train)[0] if train and p else input


_ON_CUDA: dict[Any, Callable[..., Tensor]] = {_aten.scaled_dot_product_attention.default: _attention}


def _autocast_ops() -> Iterator[Any]:
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"):
        namespace, _, name = name.partition("::")
        packet, _, overload = name.partition(".")
        if namespace == "aten":
            yield getattr(getattr(_aten, packet), overload or "default")


@contextmanager
def autocast() -> Iterator[None]:
    """Stand in for `torch.autocast("cuda", torch.bfloat16)`."""
    with ExitStack() as stack:
        everything, aten = (stack.enter_context(_scoped_library(name, "IMPL")) for name in ("_", "aten"))
        everything.fallback(fallthrough_kernel, _KEY.name)
        cast_parameters: dict[Hashable, Tensor] = {}
        for op in _autocast_ops():
            aten.impl(op, functools.partial(_autocast, op, cast_parameters), _KEY.name)
        aten.impl(_aten.dropout.default, _dropout, _KEY.name)

        # `torch.autocast` would switch itself off on a machine with no GPU.
        stack.callback(torch.set_autocast_dtype, "cuda", torch.get_autocast_dtype("cuda"))
        torch.set_autocast_dtype("cuda", DTYPE)
        for device in "cuda", "privateuseone":
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            torch.set_autocast_enabled(device, True)
        stack.enter_context(torch._C._IncludeDispatchKeyGuard(_KEY))
        yield
