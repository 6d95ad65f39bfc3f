"""The states of a process in which no batch norm may be deferred, whatever its caller does next."""

import bdb
import sys

import torch
from torch.nn.modules.module import _has_any_global_hook
from torch.utils._device import DeviceContext

from .._backends import checkpointing
from . import bytecode

TRACED = "the call is traced or transformed, or its input is a tensor subclass"
_DEBUGGED = "a debugger is attached"

_MONITORING = getattr(sys, "monitoring", None)  # from Python 3.12


def obstacle() -> str:
    """Return why no batch norm may be deferred now, or ""."""
    if not bytecode.IS_SUPPORTED:
        return "fusion does not know the bytecode of this Python"
    # Between graph breaks, `torch.compile` would trace the frames that handle the stand-in.
    if torch._C._dynamo.eval_frame.get_eval_frame_callback() not in (None, False):
        return TRACED
    if _has_any_global_hook():
        return "a hook is set on all modules"
    if not torch._C._is_torch_function_enabled():
        return "__torch_function__ is disabled"
    for depth in range(torch._C._len_torch_function_stack()):  # `torch.device` pushes a harmless mode
        if type(torch._C._get_function_stack_at(depth)) is not DeviceContext:
            return "a TorchFunctionMode is active"
    if torch._C._len_torch_dispatch_stack() and checkpointing.is_selective():
        return "selective checkpointing needs the same ops in both of its passes"
    # pdb, and the debuggers of VS Code and PyCharm. Coverage tools and profilers trace too, but never stop.
    tracer = sys.gettrace()
    if tracer and (isinstance(getattr(tracer, "__self__", None), bdb.Bdb) or "pydevd" in sys.modules):
        return _DEBUGGED
    if _MONITORING and _MONITORING.get_tool(_MONITORING.DEBUGGER_ID):
        return _DEBUGGED
    return ""
