"""Tells what selective activation checkpointing would do to the kernels.

Its policy is asked about each ATen op. The output of an op that it saves is kept, and in the recomputation
that op is skipped. Of our layers it sees only the allocations. If it saved those, the recomputation would
launch kernels into tensors that are in use, and update running statistics that stock leaves alone. So under
a policy that saves by default, or saves batch norms, the layers run the torch ops that it was written for.
"""

from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, SelectiveCheckpointContext

_MODES = ("_CachingTorchDispatchMode", "_CachedTorchDispatchMode")  # of the forward pass, and the second
_SAVES = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE, True)
_ANSWER = "gpu_nn2d"  # our key in the storage that both modes share, since only the first has the policy


def _modes() -> list[Any]:
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return [mode for mode in modes if type(mode).__name__ in _MODES]


def is_active() -> bool:
    return bool(_modes())


def needs_torch_ops() -> bool:
    """Whether a policy is active that would save a part of our layers."""
    for mode in _modes():
        if _ANSWER not in mode.storage and type(mode).__name__ == _MODES[0]:
            mode.storage[_ANSWER] = _saves_our_layers(mode.policy_fn)
        if mode.storage.get(_ANSWER):
            return True
    return False


def _saves_our_layers(policy: Any) -> bool:
    aten = torch.ops.aten
    ops = aten.empty_strided, aten._to_copy, aten.native_batch_norm, aten.cudnn_batch_norm
    try:
        return any(policy(SelectiveCheckpointContext(is_recompute=False), op.default) in _SAVES for op in ops)
    except Exception:  # It goes by an op's arguments or output, so it may save some calls.
        return True
