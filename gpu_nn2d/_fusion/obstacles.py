"""The states of a process in which no norm may be deferred, whatever its caller does next."""

import bdb
import sys

from .. import _torch_private as private
from .._backends import checkpointing
from .events import TRACED

_DEBUGGED = "a debugger is attached"

_MONITORING = getattr(sys, "monitoring", None)  # from Python 3.12


def obstacle() -> str:
    """Return why no norm may be deferred now, or ""."""
    # Between graph breaks, `torch.compile` would trace the frames that handle the stand-in.
    if private.get_eval_frame_callback() not in (None, False):
        return TRACED
    if private.has_any_global_hook():
        return "a hook is set on all modules"
    if not private.is_torch_function_enabled():
        return "__torch_function__ is disabled"
    for depth in range(private.function_mode_count()):  # The mode of `torch.device` is harmless.
        if type(private.function_mode_at(depth)) is not private.DeviceMode:
            return "a TorchFunctionMode is active"
    if private.dispatch_mode_count() and checkpointing.is_selective():
        return "selective checkpointing needs the same ops in both of its passes"
    # pdb, and the debuggers of VS Code and PyCharm. Coverage tools and profilers trace too, but never stop.
    tracer = sys.gettrace()
    if tracer and (isinstance(getattr(tracer, "__self__", None), bdb.Bdb) or "pydevd" in sys.modules):
        return _DEBUGGED
    if _MONITORING and _MONITORING.get_tool(_MONITORING.DEBUGGER_ID):
        return _DEBUGGED
    return ""
