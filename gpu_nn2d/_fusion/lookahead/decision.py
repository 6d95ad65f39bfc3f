"""Decides which of the next ops a norm may wait for, and remembers its decisions."""

from types import FrameType

from torch import nn

from ..._ops.prepared import Cache
from ..steps import Decision, Role, is_complete
from . import bytecode
from .callers import Obstructed, Stop, find_caller
from .facts import Facts
from .interpreter import Findings, Interpreter

FAILED = "the look-ahead failed"
_MAX_DECISIONS = 8  # per layer. A detector's head, for one, is called once for each level of a pyramid.

# By the layer's id and mode. The id only narrows the search: the facts alone say whether a decision is safe.
_remembered: Cache[list[tuple[Facts, Decision]]] = Cache()


def decide(layer: nn.Module, frame: FrameType) -> Decision:
    """Return what will happen to the result of `layer`, which `frame` is about to return."""
    if not bytecode.IS_SUPPORTED:
        return Decision(reason="fusion does not know the bytecode of this Python")
    key = id(layer), layer.training
    earlier = _remembered.get(key, ())
    for facts, decision in earlier:
        try:
            if facts.still_hold(frame):
                return decision
        except Exception:  # Something that was read has changed so much that it cannot be read again.
            continue

    try:
        decision, facts = look_ahead(frame)
    except Exception as error:  # Nothing has run yet, so the model can always go on unfused.
        return Decision(reason=f"{FAILED} with {type(error).__name__}")
    if facts.can_be_rechecked:
        _remembered.add(key, [(facts, decision), *earlier][:_MAX_DECISIONS])
    return decision


def look_ahead(frame: FrameType) -> tuple[Decision, Facts]:
    """Follow the value that `frame` returns, up through as many callers as return it in turn."""
    findings, facts = Findings(), Facts(frame)
    try:
        while not is_complete(findings.steps):
            caller = find_caller(frame, facts)
            Interpreter(caller, findings).run()
            frame = caller.frame
        return Decision(findings.steps[: findings.safe_count]), facts
    except Stop as stop:  # What was found before it still counts.
        return _stopped(findings, facts, stop)


def _stopped(findings: Findings, facts: Facts, stop: Stop) -> tuple[Decision, Facts]:
    steps = findings.steps[: findings.safe_count]
    blocked = stop.blocked if isinstance(stop, Obstructed) else None
    is_activated = Role.ACTIVATION in steps  # To end there needs no reason, unless a step was blocked.
    decision = Decision(
        steps, findings.awaits_shortcut, "" if is_activated and not blocked else str(stop), blocked
    )
    may_change = isinstance(stop, Obstructed) and facts.can_be_rechecked
    if not is_activated or may_change or findings.awaits_shortcut:
        return decision, facts

    # Most activations are followed by a convolution, often in another frame. Checking that again at each call
    # would cost host time, and could only show that there is more to fuse, never less. So of all that was
    # read after the last step, only the call sites are kept.
    assert findings.facts is not None
    findings.facts.add_call_sites(facts)
    return decision, findings.facts
