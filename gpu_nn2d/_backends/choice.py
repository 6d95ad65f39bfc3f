"""Chooses the backend for a call."""

import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from . import cupy_backend, triton_backend
from .log import record
from .protocol import Backend, Kernels

KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

# In the order in which "auto" tries them.
LOADERS: dict[str, Callable[[torch.device], Kernels | str]] = {
    "triton": triton_backend.load,
    "cupy": cupy_backend.load,
}
# "auto" skips a backend that cannot write to its cache. A backend that is asked for by name is not checked,
# since its cache may be read-only and filled beforehand.
_CACHE_OBSTACLES = {"triton": triton_backend.cache_obstacle, "cupy": cupy_backend.cache_obstacle}
_NAMES = ("auto", *LOADERS, "torch")


class _Setting(threading.local):
    def __init__(self) -> None:
        self.name = _DEFAULT


_DEFAULT = os.environ.get("GPU_NN2D_BACKEND", "").strip().lower() or "auto"
setting = _Setting()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Choose the kernels for calls on this thread: "auto", "triton", "cupy" or "torch".

    The default is the value of GPU_NN2D_BACKEND at import, or else "auto". A backend that is named
    but cannot run raises RuntimeError at the first call that needs it.
    """
    _check_name(name, "backend")
    previous, setting.name = setting.name, name
    try:
        # Activation checkpointing repeats the forward pass during backward. That has to see this
        # setting too, so backward stays on this thread.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        setting.name = previous


def backend_for(x: Tensor, name: str) -> Backend:
    """Return the backend that runs `x` under the setting `name`."""
    if x.dtype not in KERNEL_DTYPES:
        return Backend("torch", None, f"no kernel for {x.dtype}")
    backend = resolve(name, x.device)
    if backend.kernels is not None and not x.numel():
        return Backend("torch", None, "the input is empty")
    return backend


def record_torch_fallback(op: str, reason: str) -> None:
    """Log a call that runs as torch ops because no kernel takes it."""
    record(op, Backend("torch", None, reason))


@functools.cache
def resolve(name: str, device: torch.device) -> Backend:
    """Return what the setting `name` means for tensors on `device`."""
    _check_name(name, "GPU_NN2D_BACKEND")
    if name == "torch":
        return Backend("torch", None, "the torch backend is selected")
    if name == "auto":
        return _first_usable(device)
    kernels = LOADERS[name](device)
    if isinstance(kernels, str):
        raise RuntimeError(f"gpu_nn2d cannot use the {name} backend: {kernels}")
    return Backend(name, kernels)


def _first_usable(device: torch.device) -> Backend:
    if device.type != "cuda":
        return Backend("torch", None, f"the tensor is on {device.type}")
    obstacles = []
    for name, load in LOADERS.items():
        kernels = load(device)
        if not isinstance(kernels, str):
            kernels = _CACHE_OBSTACLES[name]() or kernels
        if not isinstance(kernels, str):
            return Backend(name, kernels)
        obstacles.append(kernels)
    reason = ". ".join(obstacles)
    warnings.warn(f"gpu_nn2d is using torch ops on {device}, with no speed-up. {reason}.", stacklevel=2)
    return Backend("torch", None, reason)


def _check_name(name: str, source: str) -> None:
    if name not in _NAMES:
        raise ValueError(f"{source} must be one of {', '.join(map(repr, _NAMES))}, not {name!r}")
