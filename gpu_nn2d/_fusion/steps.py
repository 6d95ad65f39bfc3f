"""The kinds of op that can be fused into a norm, and the orders in which they may come."""

import enum
from typing import NamedTuple


class Role(enum.Enum):
    """What a call does with the norm's result. The values are the names that `explain` shows."""

    SQUEEZE_EXCITE = "squeeze_excite"  # multiplies each plane by a gate made from the planes' means
    SCALE = "scale"  # multiplies each image by a number, as drop path does
    ADD = "add"
    ACTIVATION = "activation"
    MAX_POOL = "max_pool"
    PASS_THROUGH = "pass_through"  # returns it unchanged


Steps = tuple[Role, ...]

# One fused call takes its steps from one of these lines, in that line's order. It may skip any of them,
# except the activation before a max-pool.
_ORDERS: tuple[Steps, ...] = (
    (Role.SQUEEZE_EXCITE, Role.SCALE, Role.ADD, Role.ACTIVATION),  # the end of a ResNet's block
    (Role.ACTIVATION, Role.SQUEEZE_EXCITE, Role.SCALE, Role.ADD),  # EfficientNet, YOLO
    (Role.ACTIVATION, Role.MAX_POOL),  # a stem
)


def can_fuse(steps: Steps) -> bool:
    if steps == (Role.MAX_POOL,):
        return False
    return any(steps == tuple(role for role in order if role in steps) for order in _ORDERS)


def is_complete(steps: Steps) -> bool:
    """Whether no further step could be fused."""
    return not any(can_fuse((*steps, role)) for role in Role)


class Decision(NamedTuple):
    """What is certain to be done next with a norm's result, while nothing else reads that result."""

    steps: Steps = ()  # The norm may wait for all of them, or for the first few.
    # After the steps come other calls, and then `result += shortcut`. The norm cannot wait for that.
    awaits_shortcut: bool = False
    reason: str = ""  # why there are no more steps
    blocked: Role | None = None  # the next step, if it could be fused but for a hook or the like

    def before(self, roles: Steps, reason: str) -> "Decision":
        """Return this decision, cut short at its first step of one of these kinds."""
        for index, role in enumerate(self.steps):
            if role in roles:
                return Decision(self.steps[:index], reason=reason, blocked=role)
        return self
