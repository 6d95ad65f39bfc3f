"""The dtype in which sums are taken."""

import torch
from torch import Tensor


def to_accumulator(x: Tensor) -> Tensor:
    """Return half tensors as float32, and others as they are."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
