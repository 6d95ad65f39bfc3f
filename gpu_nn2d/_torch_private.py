"""Every `torch._C` name that gpu_nn2d uses, and its other private imports, with why no public call serves.

Look here first when a new torch breaks the package. A few private attributes of Python objects cannot be
imported, and are read where they are needed: forward AD's level and the export flag in
`_backends/tracing.py`, the state of a checkpoint in `_backends/checkpointing.py`, a `Function`'s backward
class in `_ops/autograd.py`, and a module's dicts of children, parameters and hooks.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import _has_any_global_hook
from torch.utils import _device, _python_dispatch, _pytree, checkpoint

# Is the call traced or transformed?

# `torch.jit.is_tracing()` wraps this in two more Python calls, and every pass of every op asks.
is_jit_tracing = torch._C._is_tracing
# Nothing public tells whether the call is inside `vmap`, `grad` or another `torch.func` transform.
are_functorch_transforms_active = torch._C._are_functorch_transforms_active
# `autograd.grad(is_grads_batched=True)` uses an older vmap, whose tensors have no public test.
is_legacy_batched_tensor = torch._C._functorch.is_legacy_batchedtensor
# The public way to learn that a tensor has no storage is to catch the error from `data_ptr()`.
has_storage = torch._C._has_storage
# Returns a callback while `torch.compile` may trace the next frame, and otherwise None or False. That
# includes the code between two graphs, where `torch.compiler.is_compiling()` is False.
get_eval_frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback

# Which modes are active? torch documents how to write a mode, but not how to list the active ones.

dispatch_mode_count = torch._C._len_torch_dispatch_stack
dispatch_mode_at = torch._C._get_dispatch_stack_at
# The modes with which `torch.export` and `make_fx` trace. Each has a slot of its own, found by its key.
get_tracing_mode = torch._C._get_dispatch_mode
TRACING_MODE_KEYS = (
    torch._C._TorchDispatchModeKey.FAKE,
    torch._C._TorchDispatchModeKey.PROXY,
    torch._C._TorchDispatchModeKey.FUNCTIONAL,
)
function_mode_count = torch._C._len_torch_function_stack
function_mode_at = torch._C._get_function_stack_at
DeviceMode = _device.DeviceContext  # the function mode that `with torch.device(...)` pushes
# Stand-ins rely on `__torch_function__`, which a subclass's own handler switches off. No public call tells.
is_torch_function_enabled = torch._C._is_torch_function_enabled
# One call for all devices, where `torch.is_autocast_enabled` takes a string for each.
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
# Hides a call from all dispatch modes. Selective checkpointing counts the ops of its two passes.
without_dispatch_modes = _python_dispatch._disable_current_modes

# Autograd.

# Returns the pack and unpack hooks in force, or None. The public API can set such hooks, but not read them.
saved_tensor_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, False)
# Inside it, in-place ops leave version counters alone. Stock's kernels update the running statistics in that
# way, so that an earlier call which has saved them can still run its backward pass. `no_grad` bumps them.
without_version_bumps = torch._C._AutoDispatchBelowADInplaceOrView
# Checkpointing raises it to end its second pass early. It has no public name or base class of its own.
StopRecomputationError = checkpoint._StopRecomputationError

# Modules. The look-ahead steps over the frames of the first two, so it has to recognise them.

MODULE_CALL = nn.Module._wrapped_call_impl  # `Module.__call__`, even if that has since been patched
MODULE_CALL_IMPL = nn.Module._call_impl  # runs the hooks and `forward`
has_any_global_hook = _has_any_global_hook  # Such hooks can be registered in public, but not listed.

# torch's documentation of custom modes uses these, but they have no public path.

TorchDispatchMode = _python_dispatch.TorchDispatchMode
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only


class CudaCalls(NamedTuple):
    """What Inductor's generated code calls around a launch. The public forms take 1 to 3 us more each."""

    current_device: Callable[[], int]
    current_stream: Callable[[int], int]  # from a device's index to the stream's raw handle
    # Takes shape, strides and dtype. `torch.empty` would also fill the memory, in a launch of its own, under
    # `torch.use_deterministic_algorithms`. Dispatch modes do not see this call.
    empty_strided: Callable[..., Any]


def cuda_calls() -> CudaCalls:
    """A torch that is built without CUDA lacks these, so they are not looked up at import."""
    return CudaCalls(
        current_device=torch._C._cuda_getDevice,
        current_stream=torch._C._cuda_getCurrentRawStream,
        empty_strided=torch._C._dynamo.guards._empty_strided_cuda,  # type: ignore[attr-defined]
    )
