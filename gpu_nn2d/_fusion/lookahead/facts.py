"""Records all that one look-ahead has read. While all of that is unchanged, another would decide the same.

For `out = self.bn(x); out = self.relu(out)` the facts are:

    the frames above the norm run these functions, and wait at these instructions
    the variable `self` is this module
    `attribute(self, "bn")` is this module, and calling it runs the frame below
    `attribute(self, "relu")` is this module, and `role_of` says that it is an activation

Checking them takes a fifth of the time of the look-ahead. A new hook changes what `role_of` says, and a
swapped child changes what `attribute` gives, so either fails the check.

Facts must not keep a model or a tensor alive. So they store a *fingerprint* of each value that was read:

    a tensor            its type, since each call has other tensors
    a list or a tuple   its items' fingerprints
    a bound method      the ids of its function and its object, since each access makes a new method object
    anything else       its id

An id may be reused once its object is freed. So facts keep the scalars that they have read alive, and hold a
weak reference to every other object whose id they store. When one of those dies, the facts no longer hold.
"""

import copy
import sys
import weakref
from collections.abc import Callable
from types import CodeType, FrameType, MethodDescriptorType, MethodType
from typing import Any

from torch import Tensor

from ..deferred import AwaitingShortcut

UNKNOWN: Any = object()  # a value that cannot be read without running the model's code
SCALARS = frozenset({bool, int, float, str, type(None)})

# Before Python 3.13, `f_locals` copies the variables into a dict that the frame then keeps. Unless that is
# cleared, it holds every tensor in it until the function returns. A module's `f_locals` are its real
# variables, and must never be cleared: `FunctionAnalysis` lets the look-ahead into functions only.
_LOCALS_ARE_A_SNAPSHOT = sys.version_info < (3, 13)
_MAX_ITEMS = 64  # A longer list is slower to compare than the look-ahead is to repeat.
_MAX_DEPTH = 1  # of lists within a list, as in a list of (name, module) pairs
_TENSOR_TYPES = (Tensor, AwaitingShortcut)

_Fingerprinter = Callable[[Any], object]

# `still_hold` runs at every call of a fused layer, and plain tuples unpack three times as fast as named ones.

# A variable's or a global's name, how to fingerprint its value, and the fingerprint.
_NameFact = tuple[str, _Fingerprinter, object]
# A frame's code, the instruction at which it waits, its variables and its globals.
_FrameFact = tuple[CodeType, int, list[_NameFact], list[_NameFact]]
# A function, a weak reference to its first argument, its other arguments, and its result as above.
_ReadFact = tuple[Callable[..., Any], Callable[[], Any], tuple[Any, ...], _Fingerprinter, object]


class Facts:
    def __init__(self, frame: FrameType) -> None:
        self.can_be_rechecked = True  # False once the look-ahead has relied on something with no fingerprint
        self._code = frame.f_code
        self._frames: list[_FrameFact] = []
        self._reads: dict[object, _ReadFact] = {}
        self._kept_alive: list[Any] = []
        self._weak_references: dict[int, Any] = {}
        self._dead_references: list[Any] = []

    def copy(self) -> "Facts":
        """Return the facts so far, which later reads will not change."""
        other = copy.copy(self)
        other._frames = [
            (code, at, [*variables], [*globals]) for code, at, variables, globals in self._frames
        ]
        other._reads = self._reads.copy()
        return other

    def add_call_sites(self, later: "Facts") -> None:
        """Also require the further frames of `later` to wait where they did. That is cheap to check."""
        self._frames += [(code, at, [], []) for code, at, _, _ in later._frames[len(self._frames) :]]

    def caller_of(self, frame: FrameType) -> FrameType | None:
        """Return `frame.f_back`. The variables and globals that are recorded next belong to that frame."""
        caller = frame.f_back
        if caller is None:
            self.can_be_rechecked = False
        else:
            self._frames.append((caller.f_code, caller.f_lasti, [], []))
        return caller

    def record_variable(self, name: str, value: Any) -> None:
        _, _, variables, _ = self._frames[-1]
        variables.append((name, *self._take_fingerprint(value)))

    def record_global(self, name: str, value: Any) -> None:
        _, _, _, globals = self._frames[-1]
        globals.append((name, *self._take_fingerprint(value)))

    def read(self, function: Callable[..., Any], owner: Any, *arguments: Any) -> Any:
        """Return `function(owner, *arguments)`, which must have no side effects, and record the answer.

        `owner` is the object that the question is about. To ask again, facts need that very object, so they
        record nothing for a tensor, a list or another value that is not tracked by id. That is safe if the
        answer follows from the owner's own fingerprint: a list's covers `items[0]`. It is not safe for
        `x.wanted`, an attribute set on a tensor, since a tensor's fingerprint is only its type. For such a
        read, the caller must set `can_be_rechecked` to False, as `Scope._ask` does.
        """
        value = function(owner, *arguments)
        if not (self.can_be_rechecked and is_tracked_by_id(owner)):
            return value
        if not all(type(argument) in SCALARS or type(argument) is CodeType for argument in arguments):
            self.can_be_rechecked = False
            return value
        fact = function, self._weak_reference(owner), arguments, *self._take_fingerprint(value)
        self._reads[function, id(owner), arguments] = fact
        return value

    def still_hold(self, frame: Any) -> bool:
        """Whether a look-ahead from `frame` would read the same again."""
        if frame.f_code is not self._code or self._dead_references:
            return False
        for code, instruction, variables, globals in self._frames:
            frame = frame.f_back
            if frame is None or frame.f_code is not code or frame.f_lasti != instruction:
                return False
            if variables:
                values, same = frame.f_locals, True
                for name, fingerprint, expected in variables:
                    same = same and fingerprint(values.get(name, UNKNOWN)) == expected
                if _LOCALS_ARE_A_SNAPSHOT:
                    values.clear()
                if not same:
                    return False
            if globals:
                for name, fingerprint, expected in globals:
                    if fingerprint(global_of(frame, name)) != expected:
                        return False
        for function, owner, arguments, fingerprint, expected in self._reads.values():
            if fingerprint(function(owner(), *arguments)) != expected:
                return False
        return True

    def _take_fingerprint(self, value: Any) -> tuple[_Fingerprinter, object]:
        """Return the fastest function that identifies this value as `_fingerprint` does, and its result."""
        self._protect_ids(value)
        if not self.can_be_rechecked:
            return id, None
        if issubclass(type(value), _TENSOR_TYPES):
            return type, type(value)
        fingerprint: _Fingerprinter = _fingerprint if type(value) in (MethodType, list, tuple) else id
        if type(value) is list and all(map(is_tracked_by_id, value)):  # such as a `Sequential`'s children
            fingerprint = _item_ids
        return fingerprint, fingerprint(value)

    def _protect_ids(self, value: Any, depth: int = 0) -> None:
        """Make sure that no id in this value's fingerprint passes to another object unnoticed."""
        cls = type(value)
        if cls in SCALARS or value is UNKNOWN:
            self._kept_alive.append(value)
        elif cls is MethodType:
            self._weak_reference(value.__func__)
            self._weak_reference(value.__self__)
        elif cls is list or cls is tuple:
            if len(value) > _MAX_ITEMS or depth > _MAX_DEPTH:
                self.can_be_rechecked = False
                return
            for item in value:
                self._protect_ids(item, depth + 1)
        elif is_tracked_by_id(value):
            self._weak_reference(value)

    def _weak_reference(self, value: Any) -> Any:
        if type(value) is MethodDescriptorType:  # `Tensor.relu` allows no weak reference, and is never freed.
            self._kept_alive.append(value)
            return lambda: value
        try:
            reference = weakref.ref(value, self._dead_references.append)
        except TypeError:  # A dict, for one, allows none.
            self.can_be_rechecked = False
            return None
        return self._weak_references.setdefault(id(value), reference)


def is_tracked_by_id(value: Any) -> bool:
    """Whether facts hold this very object by a weak reference, and so can ask it the same questions again."""
    cls = type(value)
    return not (
        cls in SCALARS
        or cls in (MethodType, list, tuple)
        or value is UNKNOWN
        or issubclass(cls, _TENSOR_TYPES)
    )


def _fingerprint(value: Any, depth: int = 0) -> object:
    cls = type(value)
    if cls is MethodType:
        return id(value.__func__), id(value.__self__)
    if (cls is list or cls is tuple) and len(value) <= _MAX_ITEMS and depth <= _MAX_DEPTH:
        return cls, *[_fingerprint(item, depth + 1) for item in value]
    return cls if issubclass(cls, _TENSOR_TYPES) else id(value)


def _item_ids(value: Any) -> object:
    return type(value) is list and tuple(map(id, value))


def variables_of(frame: FrameType) -> dict[str, Any]:
    variables = frame.f_locals
    copy = variables.copy()
    if _LOCALS_ARE_A_SNAPSHOT:
        variables.clear()
    return copy


def global_of(frame: FrameType, name: str) -> Any:
    value = frame.f_globals.get(name, UNKNOWN)
    return frame.f_builtins.get(name, UNKNOWN) if value is UNKNOWN else value
