"""Runs a checked batch norm together with the ReLU and the max-pool that follow it."""

import torch
from torch import Tensor

from ..._backends.log import record
from ..._norm_arguments import PoolWindow
from ..norm.autograd import running_fields
from ..norm.checked import CheckedNorm
from ..norm.forward import remember
from .autograd import apply_relu_max_pool
from .schedules import prepare_pool


def relu_max_pool(norm: CheckedNorm, window: PoolWindow) -> Tensor:
    """Return `max_pool2d(relu(batch_norm(x)))`, computed without the two intermediate tensors.

    The backend must have the stages' kernels, and the window must fit x.
    """
    prepared, x, affine = norm.prepared, norm.x, norm.affine
    key = "relu_max_pool", window, torch.is_grad_enabled()
    call = prepared.calls.get(key)
    if call is None:
        call = remember(prepared.calls, key, prepare_pool(norm, window))
    record("relu_max_pool", prepared.backend)
    if call.differentiable:
        return apply_relu_max_pool(x, affine.weight, affine.bias, norm.running, norm.peers, call)
    return call.forward(x, affine.weight, affine.bias, *running_fields(norm.running), norm.peers)
