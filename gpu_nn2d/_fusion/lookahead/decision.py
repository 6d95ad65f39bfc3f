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
    """What is certain to be done next with a batch norm's result.

    Each flag also promises that nothing else reads the result, so that it need never be stored.
    """

    adds: bool = False  # Something is added to it.
    activates: bool = False  # An activation is applied to it, perhaps after an add.
    awaits_shortcut: bool = False  # Other calls come first, and then `result += shortcut`.
    reason: str = ""  # why `activates` is False


class _Remembered(NamedTuple):
    facts: Facts
    decision: Decision


# By the layer's id. The id only narrows the search: the facts alone say whether a decision applies.
_remembered: Cache[list[_Remembered]] = Cache()


def decide(layer: nn.Module, frame: FrameType) -> Decision:
    """Return what will happen to the result of `layer`, which `frame` is about to return."""
    if not bytecode.IS_SUPPORTED:
        return Decision(reason="fusion does not know the bytecode of this Python")
    earlier = _remembered.get(id(layer), ())
    for remembered in earlier:
        try:
            if remembered.facts.still_hold(frame):
                return remembered.decision
        except Exception:  # Something that was read has changed so much that it cannot be read again.
            continue

    facts = Facts(frame)
    try:
        decision = look_ahead(frame, facts)
    except Exception as error:  # Nothing has run yet, so the model can always go on unfused.
        return Decision(reason=f"{FAILED} with {type(error).__name__}")
    if facts.can_be_rechecked:
        _remembered.add(id(layer), [_Remembered(facts, decision), *earlier][:_MAX_DECISIONS])
    return decision


def look_ahead(frame: FrameType, facts: Facts) -> Decision:
    """Follow the value that `frame` returns, up through as many callers as return it in turn."""
    findings, reason = Findings(), ""
    try:
        while not findings.activates:
            caller = find_caller(frame, facts)
            Interpreter(caller, findings).run()
            frame = caller.frame
    except Stop as stop:
        reason = str(stop)
    return Decision(findings.adds, findings.activates, findings.awaits_shortcut, reason)
