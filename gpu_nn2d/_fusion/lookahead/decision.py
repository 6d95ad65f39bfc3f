"""Decides whether a batch norm may wait for an add or an activation, and remembers its decisions."""

from types import FrameType
from typing import NamedTuple

from torch import nn

from ..._ops.prepared import Cache
from . import bytecode
from .callers import Stop, find_caller
from .facts import Facts
from .interpreter import Findings, Interpreter

FAILED = "the look-ahead failed"
_MAX_DECISIONS = 8  # per layer. A detector's head, for one, is called once for each level of a pyramid.


class Decision(NamedTuple):
    """What is certain to be done next with a batch norm's result, while nothing else reads that result."""

    # An add comes next, and the batch norm may wait for it even if no activation follows.
    can_fuse_add: bool = False
    # An activation comes next, or an add and then an activation. The batch norm may wait for both.
    activates: bool = False
    # Other calls come next, and then `result += shortcut`. The batch norm has to run now.
    awaits_shortcut: bool = False
    reason: str = ""  # why `activates` is False


# By the layer's id. The id only narrows the search: the facts alone say whether a decision applies.
_remembered: Cache[list[tuple[Facts, Decision]]] = Cache()


def decide(layer: nn.Module, frame: FrameType) -> Decision:
    """Return what will happen to the result of `layer`, which `frame` is about to return."""
    if not bytecode.IS_SUPPORTED:
        return Decision(reason="fusion does not know the bytecode of this Python")
    earlier = _remembered.get(id(layer), ())
    for facts, decision in earlier:
        try:
            if facts.still_hold(frame):
                return decision
        except Exception:  # Something that was read has changed so much that it cannot be read again.
            continue

    facts = Facts(frame)
    try:
        decision = look_ahead(frame, facts)
    except Exception as error:  # Nothing has run yet, so the model can always go on unfused.
        return Decision(reason=f"{FAILED} with {type(error).__name__}")
    if facts.can_be_rechecked:
        _remembered.add(id(layer), [(facts, decision), *earlier][:_MAX_DECISIONS])
    return decision


def look_ahead(frame: FrameType, facts: Facts) -> Decision:
    """Follow the value that `frame` returns, up through as many callers as return it in turn."""
    findings, reason = Findings(), ""
    try:
        while not findings.activates:
            caller = find_caller(frame, facts)
            Interpreter(caller, findings).run()
            frame = caller.frame
    except Stop as stop:  # What was found before it still counts.
        reason = str(stop)
    return Decision(findings.can_fuse_add, findings.activates, findings.awaits_shortcut, reason)
