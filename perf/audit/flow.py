"""Reads a kernel's loops: how wide its accesses are, and about how many instructions a thread executes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from .sass import LOAD, STORE, Code

_FLOAT_ATOMIC = re.compile(r"(RED|ATOM)\w*\..*F(16|32|64)")
_CLASSES = {
    "memory": re.compile("LD|ST|BAR|SHFL"),
    "floating-point": re.compile("F|H|D(ADD|MUL|FMA|SETP)|MUFU"),
    "integer and control": re.compile(""),
}


def _overlaps(loop: range, others: Iterable[range]) -> bool:
    return any(other.start in loop or loop.start in other for other in others)


class Flow:
    def __init__(self, code: Code) -> None:
        self.code = code
        ends = {
            each.jump: index
            for index, each in enumerate(code)
            if each.jump is not None and each.jump <= index
        }
        loops = sorted((range(start, end + 1) for start, end in ends.items()), key=len, reverse=True)
        innermost = {index: loop for loop in loops for index in loop}
        # Bytes per turn: by kind of access, by innermost loop (None: outside all), and by width.
        self._bytes: dict[str, dict[range | None, Counter[int]]] = {
            access: defaultdict(Counter) for access in (LOAD, STORE)
        }
        for index, each in enumerate(code):
            if each.access:
                self._bytes[each.access][innermost.get(index)][each.width] += each.width

    @property
    def has_float_atomics(self) -> bool:
        return any(_FLOAT_ATOMIC.match(each.opcode) for each in self.code)

    def width(self, access: str) -> int | None:
        """Return the width that moves most bytes in a loop, for the loop where that is widest.

        Code outside loops counts only if no loop makes such an access. A tie goes to the wider one: the
        narrow accesses are then its fallback for a tensor's last vector.
        """
        places = self._bytes[access]
        counts = [moved for loop, moved in places.items() if loop] or places.values()
        return max((max((size, each) for each, size in moved.items())[1] for moved in counts), default=None)

    def _turns(self, read: float, written: float) -> dict[range, float]:
        """Return how often the main loops turn.

        The loop with most stores turns until the thread's bytes are written. Unless that loop also loads,
        the one with most loads turns until they are read.
        """
        turns: dict[range, float] = {}
        for access, total in (STORE, written), (LOAD, read):
            usual = self.width(access) or 0
            per_turn = {
                loop: moved[usual] for loop, moved in self._bytes[access].items() if loop and moved[usual]
            }
            if not written and (plain := per_turn.keys() - self._bytes[STORE].keys()):
                per_turn = {loop: size for loop, size in per_turn.items() if loop in plain}
            if total and per_turn and not per_turn.keys() & turns.keys():
                loop = max(per_turn, key=per_turn.__getitem__)
                peeled = self._bytes[access].get(None, Counter())[usual]
                turns[loop] = max((total - peeled) / per_turn[loop], 1)
        return turns

    def executed(self, read: float, written: float, longest: bool) -> dict[str, float] | None:
        """Model a thread's instructions by class, given the bytes that it reads and writes.

        It takes the longest, or the shortest, way through the branches that makes all of its usual accesses
        and none of their fallbacks. Loops other than the main ones run once for each turn of those around
        them. None: the data passes through shared memory, where loops cannot be related to bytes.
        """
        if any(each.opcode.startswith("LDGSTS") for each in self.code):
            return None
        turns = self._turns(read, written)
        weights = [
            max((n for loop, n in turns.items() if i in loop), default=1) for i in range(len(self.code))
        ]
        usual = {LOAD: self.width(LOAD) if read else None, STORE: self.width(STORE) if written else None}

        # A kernel with several run-time stages has loops that a launch with no output never enters.
        idle = [loop for loop in self._bytes[STORE] if loop and not written and not _overlaps(loop, turns)]
        gains = []
        for index, (each, weight) in enumerate(zip(self.code, weights, strict=True)):
            wanted = each.access is not None and usual[each.access] == each.width
            has_main_loop = bool(self._bytes.get(each.access or "", {}).keys() & turns.keys())
            needed = wanted and (not has_main_loop or any(index in loop for loop in turns))
            avoided = bool(each.access and not wanted) or any(index in loop for loop in idle)
            gains.append((needed, -avoided, weight if longest else -weight))
        counts: dict[str, float] = defaultdict(float)
        for index in self._best_path(gains):
            kind = next(name for name, pattern in _CLASSES.items() if pattern.match(self.code[index].opcode))
            counts[kind] += weights[index]
        return counts

    def _best_path(self, gains: list[tuple[bool, int, float]]) -> Iterator[int]:
        """Yield the path from entry to exit, taking each loop once, whose summed gains compare highest."""
        end = len(self.code)
        best: list[tuple[float, ...]] = [(0, 0, 0)] * (end + 1)
        following = [end] * end
        for index, each in reversed(list(enumerate(self.code))):
            ahead = [each.jump] if each.jump is not None and each.jump > index else []
            if each.falls_through or (each.jump is not None and not ahead):
                ahead.append(index + 1)
            following[index] = max(ahead, key=best.__getitem__, default=end)
            best[index] = tuple(a + b for a, b in zip(gains[index], best[following[index]], strict=True))
        index = 0
        while index < end:
            yield index
            index = following[index]
