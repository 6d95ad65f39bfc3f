"""Finds the frame to which a value is about to be returned, and the call on which that frame waits."""

from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

from ..._torch_private import MODULE_CALL, MODULE_CALL_IMPL
from ..events import LEAVES_THE_MODEL, cannot_follow
from ..steps import Role
from .analysis import CallSite, FunctionAnalysis, analysis_of
from .facts import Facts
from .scope import Scope

# A module that has hooks runs its `forward` from a function that is nested in `_call_impl`.
_HOOK_RUNNERS = [constant for constant in MODULE_CALL_IMPL.__code__.co_consts if type(constant) is CodeType]


class Stop(Exception):
    """The normal end of a look-ahead that could have fused more. The steps that it has found still count.

    The message says why it could go no further, and `explain` shows it.
    """


class Obstructed(Stop):
    """A hook, a patch or an odd child is in the way of a known module, and may be gone at the next call."""

    def __init__(self, message: str, blocked: Role | None = None) -> None:
        super().__init__(message)
        self.blocked = blocked  # the step that it keeps from being fused, if that is known


class Caller(NamedTuple):
    frame: FrameType
    function: FunctionAnalysis
    site: CallSite
    scope: Scope


def find_caller(frame: FrameType, facts: Facts) -> Caller:
    """Return the frame that gets the value which `frame` returns. It may be any Python code, torch's too.

    `module(x)` puts two of torch's frames between the caller and `forward`. They return the value untouched,
    so they are skipped:

        Block.forward -> Module._wrapped_call_impl -> Module._call_impl -> BatchNorm2d.forward
    """
    caller = facts.caller_of(frame)
    through_module = False
    if caller is not None and caller.f_code is MODULE_CALL_IMPL.__code__:
        through_module = True
        wrapper = facts.caller_of(caller)
        caller = facts.caller_of(wrapper) if wrapper and wrapper.f_code is MODULE_CALL.__code__ else None
    if caller is None:  # No Python code that we know gets the value.
        raise Stop(LEAVES_THE_MODEL)

    function = analysis_of(caller.f_code)
    site = function.call_sites.get(caller.f_lasti)
    if site is None:  # as for any call with `*args`, which is how the hook runners call `forward`
        if caller.f_code in _HOOK_RUNNERS:
            raise Obstructed("a hook is set on it, or on a module that returns its result")
        raise Stop(cannot_follow(caller.f_code))

    # C code has no frame. In `list(map(bn, xs))` the frame above the norm waits on `list`, and will
    # not get the norm's result. So check that what the caller called is what runs in `frame`.
    scope = Scope(caller, facts)
    if not facts.read(_runs_code, scope.evaluate(site.callee), frame.f_code, through_module):
        raise Stop(f"it is called indirectly, in {caller.f_code.co_name}")
    return Caller(caller, function, site, scope)


def _runs_code(callee: Any, code: CodeType, through_module: bool) -> bool:
    """Whether calling `callee` runs `code`: directly or, with `through_module`, as a module's `forward`."""
    if through_module:
        cls = type(callee)
        forward = getattr(cls, "forward", None)
        callee = callee.__dict__.get("forward", forward) if cls.__call__ is MODULE_CALL else None
    return type(callee) in (MethodType, FunctionType) and callee.__code__ is code
