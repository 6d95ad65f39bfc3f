"""Test tensors in every layout, and their comparison with the float64 references."""

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

# Layouts that `arrange` can give to any values. "nhwc" is channels_last.
LAYOUTS = (
    "nchw",
    "nhwc",
    "nchw_slice",
    "nhwc_slice",
    "nchw_unaligned",
    "nhwc_unaligned",
    "transposed",
    "cropped",
)

# Allowed error, as (relative to the value, relative to the tensor's largest value). The first is one
# rounding to the dtype, with slack; the second is the accumulator's noise, which cancellation exposes.
_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (8e-3, 1e-5),
    torch.float32: (1e-5, 1e-5),
    torch.float64: (1e-12, 1e-12),
}


def name_of(value):
    """A readable pytest id."""
    return str(value).replace("torch.", "").replace(" ", "")


def random(shape, dtype=torch.float32, device="cpu", layout="nchw", mean=0.3, std=1.7):
    """Random values that are neither centred nor of unit variance. "expanded" repeats a single value."""
    if layout == "expanded":
        return torch.tensor(mean + std, dtype=dtype, device=device).expand(shape)
    return arrange((torch.randn(shape, dtype=torch.float64) * std + mean).to(device, dtype), layout)


def arrange(values, layout):
    """Return a copy of `values` in `layout`. Memory around a view holds NaN."""
    order = list(range(values.dim()))
    padding = [0] * values.dim()
    if layout.startswith("nhwc"):
        order = [0, *order[2:], 1]
    if layout == "transposed":
        order[-2:] = order[-1], order[-2]
    if layout.endswith("slice"):
        padding[1] = 8
    if layout == "cropped":
        padding[-2:] = 1, 2
    offset = int(layout.endswith("unaligned"))

    sizes = [values.shape[dim] + 2 * padding[dim] for dim in order]
    memory = values.new_full(
        (offset + int(np.prod(sizes)),), float("nan") if values.is_floating_point() else 0
    )
    view = memory[offset:].view(sizes).permute(np.argsort(order).tolist())
    for dim, width in enumerate(padding):
        view = view.narrow(dim, width, values.shape[dim])
    return view.copy_(values).detach()


def memory_format(layout, rank=4):
    channels_last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(rank, torch.contiguous_format)
    return channels_last if layout.startswith("nhwc") else torch.contiguous_format


def array(tensor):
    return None if tensor is None else tensor.detach().cpu().double().numpy().copy()


def assert_matches(actual, expected, rounded_to=None, scale=None):
    """Compare a tensor with a reference array, NaN for NaN.

    `rounded_to` is the dtype of an intermediate that was rounded on the way. `scale` is the size of the
    terms, where they are larger than every result.
    """
    expected = np.asarray(expected, dtype=np.float64)
    assert tuple(actual.shape) == expected.shape
    relative, absolute = _TOLERANCES[actual.dtype]
    if rounded_to is not None:
        absolute = max(absolute, _TOLERANCES[rounded_to][0])
    if scale is None:
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    smallest = torch.finfo(actual.dtype).smallest_normal * torch.finfo(actual.dtype).eps
    np.testing.assert_allclose(array(actual), expected, rtol=relative, atol=absolute * scale + smallest)


def assert_fresh(output, dtype, layout):
    """Check that `output` is a new dense tensor of this dtype and memory format."""
    assert output.dtype == dtype
    assert output._base is None
    assert output.is_contiguous(memory_format=layout)


def saved_by(function):
    """Call `function`, and return its result and the tensors that it kept for backward."""
    saved = []

    def pack(tensor):
        saved.append(tensor)
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        return function(), saved


class Allocations(TorchDispatchMode):
    """Holds a weak reference to the memory of every tensor that an op returns."""

    def __init__(self):
        super().__init__()
        self.storages = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.storages.append(StorageWeakRef(result.untyped_storage()))
        return result

    def alive(self):
        return {storage.cdata for storage in self.storages if not storage.expired()}
