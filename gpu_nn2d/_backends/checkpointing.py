"""Finds out about the non-reentrant `torch.utils.checkpoint` around a call, from torch's private state.

A checkpointed region runs twice: a first pass in forward, and a second in backward that recomputes the saved
tensors. Both must save the same tensors, so the second has to repeat some choices of the first.

Selective checkpointing also asks a policy about each ATen op. It keeps the output of an op that the policy
saves, and skips that op in the second pass. Of our layers it sees only the allocations. If it saved those,
the second pass would launch kernels into tensors that are in use, and update running statistics that stock
leaves alone. Under such a policy the layers therefore run the torch ops that it was written for.
"""

import inspect
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import CheckpointPolicy, SelectiveCheckpointContext

from .._torch_private import dispatch_mode_at, dispatch_mode_count, saved_tensor_hooks

_FIRST_PASS_MODE, _SECOND_PASS_MODE = "_CachingTorchDispatchMode", "_CachedTorchDispatchMode"
_SAVES = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE, True)  # A policy may also return a bool.
_OUR_KEY = "_gpu_nn2d"  # the name under which we store things on torch's objects
# A policy may decide by size, so it is asked about a small and a large tensor. They are made at import,
# because inside a region the policy would be asked about making them too.
_SAMPLES = [torch.empty((size,) * 4, device="meta") for size in (1, 1024)]


@dataclass
class Choices:
    """What the first pass of a region did."""

    ran_torch_ops: bool = False
    steps: dict[int, int] = field(default_factory=dict)  # the fewest that each batch norm fused, by its id


class Pass(NamedTuple):
    is_first: bool
    choices: Choices | None  # None if this version of torch hides the region somewhere else


def current_pass() -> Pass | None:
    """Return the pass that is running, of the innermost region."""
    hooks = saved_tensor_hooks()
    if not hooks or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    state = vars(hooks[0])  # Each pass has a pack hook of its own.
    if _OUR_KEY not in state:
        state[_OUR_KEY] = _pass_of(inspect.unwrap(hooks[0]))
    return state[_OUR_KEY]


def _pass_of(pack: Any) -> Pass:
    """torch keeps a region in a `_CheckpointFrame`, which only its hooks' closures refer to."""
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "frame" in cells:
        return Pass(is_first=True, choices=vars(cells["frame"].cell_contents).setdefault(_OUR_KEY, Choices()))
    if "target_frame_ref" in cells:
        return Pass(
            is_first=False, choices=getattr(cells["target_frame_ref"].cell_contents(), _OUR_KEY, None)
        )
    return Pass(is_first=False, choices=None)


def is_selective() -> bool:
    return bool(_selective_modes())


def needs_torch_ops() -> bool:
    """Whether a policy would save a part of our layers, now or in the first pass of this region."""
    this_pass = current_pass()
    choices = this_pass and this_pass.choices
    if any(map(_saves_our_layers, _selective_modes())):
        if choices:  # An ordinary region nested in a selective one has no policy in its second pass.
            choices.ran_torch_ops = True
        return True
    return bool(choices and choices.ran_torch_ops)


def _selective_modes() -> list[Any]:
    modes = map(dispatch_mode_at, range(dispatch_mode_count()))
    return [mode for mode in modes if type(mode).__name__ in (_FIRST_PASS_MODE, _SECOND_PASS_MODE)]


def _saves_our_layers(mode: Any) -> bool:
    """Only the first pass's mode has the policy, so its answer goes into the storage that both share."""
    if _OUR_KEY not in mode.storage and type(mode).__name__ == _FIRST_PASS_MODE:
        mode.storage[_OUR_KEY] = _ask(mode.policy_fn)
    return bool(mode.storage.get(_OUR_KEY))


def _ask(policy: Any) -> bool:
    """Whether `policy` saves the op by which we allocate, or stock's batch norms."""
    aten, context = torch.ops.aten, SelectiveCheckpointContext(is_recompute=False)
    for op in (aten.empty_strided, aten.native_batch_norm, aten.cudnn_batch_norm):
        for sample in _SAMPLES:
            vars(context)["op_output"] = sample
            try:
                if policy(context, op.default, sample) in _SAVES:
                    return True
            except Exception:  # It reads more of the arguments, so it may save some calls.
                return True
    return False
