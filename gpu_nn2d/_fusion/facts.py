"""What one look-ahead has read. While all of that still holds, another would come to the same decision.

For `out = self.bn(x); out = self.relu(out)` the facts are:

    the frames above the batch norm run these functions, and wait at these instructions
    the variable `self` is this module
    `attribute(self, "bn")` is this module, and calling it runs the frame below
    `attribute(self, "relu")` is this module, and `role_of` says that it is an activation

Checking them takes a fifth of the time of the look-ahead. A new hook changes what `role_of` says, and a
swapped child what `attribute` gives, so either fails the check.

Facts keep nothing of a model alive. They hold its objects by `id` and by weak reference.
"""

import sys
import weakref
from collections.abc import Callable
from types import CodeType, FrameType, MethodType
from typing import Any

from torch import Tensor

from .deferred import Unshared

UNKNOWN: Any = object()  # a value that cannot be read without running code
SCALARS = frozenset({bool, int, float, str, type(None)})

_LOCALS_ARE_A_SNAPSHOT = sys.version_info < (3, 13)
_MOST_ITEMS = 64  # A longer list is slower to compare than to read anew.

Summary = Callable[[Any], object]


# These are plain tuples, which unpack three times as fast as named ones.
# A variable's or a global's name, and the summary of its value.
_Name = tuple[str, Summary, object]
# A frame's code, its instruction, its variables and its globals.
_Frame = tuple[CodeType, int, list[_Name], list[_Name]]
# A function, a weak reference to its first argument, its other arguments, and the summary of its value.
_Reading = tuple[Callable[..., Any], Callable[[], Any], tuple[Any, ...], Summary, object]


class Facts:
    """A look-ahead reads through this object, which notes the answers."""

    def __init__(self, frame: FrameType) -> None:
        self.is_complete = True  # False: the look-ahead has used something that cannot be checked again
        self._code = frame.f_code
        self._frames: list[_Frame] = []
        self._readings: dict[object, _Reading] = {}
        # An id may be reused once its object has been freed. So each is kept or else watched.
        self._kept: list[Any] = []
        self._watched: dict[int, Any] = {}
        self._freed: list[Any] = []

    def caller_of(self, frame: FrameType) -> FrameType | None:
        """Return `frame.f_back`. Variables and globals that are noted next belong to that frame."""
        caller = frame.f_back
        if caller is None:
            self.is_complete = False
        else:
            self._frames.append((caller.f_code, caller.f_lasti, [], []))
        return caller

    def read(self, function: Callable[..., Any], owner: Any, *arguments: Any) -> Any:
        """Return `function(owner, *arguments)`, which must have no effects.

        If `owner` is not followed, nothing is noted: the answer has to follow from what was noted when the
        owner itself was read, such as a list's items. A caller whose answer needs more, such as a tensor's
        identity, must clear `is_complete`.
        """
        value = function(owner, *arguments)
        if not is_followed(owner):
            return value
        if not all(type(each) in SCALARS or type(each) is CodeType for each in arguments):
            self.is_complete = False
            return value
        reading = function, self._watch(owner), arguments, *self._describe(value)
        self._readings[function, id(owner), arguments] = reading
        return value

    def note_variable(self, name: str, value: Any) -> None:
        _, _, variables, _ = self._frames[-1]
        variables.append((name, *self._describe(value)))

    def note_global(self, name: str, value: Any) -> None:
        _, _, _, globals = self._frames[-1]
        globals.append((name, *self._describe(value)))

    def hold(self, frame: Any) -> bool:
        """Whether a look-ahead from `frame` would read the same again."""
        if frame.f_code is not self._code or self._freed:
            return False
        for code, instruction, variables, globals in self._frames:
            frame = frame.f_back
            if frame is None or frame.f_code is not code or frame.f_lasti != instruction:
                return False
            if variables:
                values, same = frame.f_locals, True
                for name, summarise, summary in variables:
                    same = same and summarise(values.get(name, UNKNOWN)) == summary
                if _LOCALS_ARE_A_SNAPSHOT:
                    values.clear()  # as in `variables_of`
                if not same:
                    return False
            if globals:
                for name, summarise, summary in globals:
                    if summarise(global_of(frame, name)) != summary:
                        return False
        for function, owner, arguments, summarise, summary in self._readings.values():
            if summarise(function(owner(), *arguments)) != summary:
                return False
        return True

    def _describe(self, value: Any) -> tuple[Summary, object]:
        """Return the quickest function that tells this value as `_summary` does, and its result."""
        self._pin(value)
        if not self.is_complete:
            return id, None
        if issubclass(type(value), (Tensor, Unshared)):
            return type, type(value)
        summarise: Summary = _summary if type(value) in (MethodType, list, tuple) else id
        if type(value) is list and all(map(is_followed, value)):  # such as a `Sequential`'s children
            summarise = _ids
        return summarise, summarise(value)

    def _pin(self, value: Any, depth: int = 0) -> None:
        """Make sure that no other object takes an id that is in this value's summary."""
        kind = type(value)
        if kind in SCALARS or value is UNKNOWN:
            self._kept.append(value)
        elif kind is MethodType:
            self._watch(value.__func__)
            self._watch(value.__self__)
        elif kind is list or kind is tuple:
            if len(value) > _MOST_ITEMS or depth > 1:
                self.is_complete = False
                return
            for item in value:
                self._pin(item, depth + 1)
        elif is_followed(value):
            self._watch(value)

    def _watch(self, value: Any) -> Any:
        try:
            return self._watched.setdefault(id(value), weakref.ref(value, self._freed.append))
        except TypeError:  # such as a dict
            self.is_complete = False
            return None


def is_followed(value: Any) -> bool:
    """Whether facts know this value by its identity, and so can ask it the same questions again.

    They know a tensor by its type, a list or tuple by its items, and a bound method by its two parts.
    """
    kind = type(value)
    return not (
        kind in SCALARS
        or kind in (MethodType, list, tuple)
        or value is UNKNOWN
        or issubclass(kind, (Tensor, Unshared))
    )


def _summary(value: Any, depth: int = 0) -> object:
    kind = type(value)
    if kind is MethodType:
        return id(value.__func__), id(value.__self__)
    if (kind is list or kind is tuple) and len(value) <= _MOST_ITEMS and depth <= 1:
        return kind, *[_summary(item, depth + 1) for item in value]
    return kind if issubclass(kind, (Tensor, Unshared)) else id(value)


def _ids(value: Any) -> object:
    return type(value) is list and tuple(map(id, value))


def variables_of(frame: FrameType) -> dict[str, Any]:
    live = frame.f_locals
    copy = live.copy()
    if _LOCALS_ARE_A_SNAPSHOT:
        live.clear()  # or the frame would keep all these tensors until it returns
    return copy


def global_of(frame: FrameType, name: str) -> Any:
    value = frame.f_globals.get(name, UNKNOWN)
    return frame.f_builtins.get(name, UNKNOWN) if value is UNKNOWN else value
