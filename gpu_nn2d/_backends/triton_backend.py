"""Loads the Triton kernels, or says why they cannot run on a device."""

import os
import shutil

import torch

from .._threads import warm_in_parallel
from . import disk_cache
from .protocol import Kernels

MIN_CAPABILITY = (8, 0)


def load(device: torch.device) -> Kernels | str:
    """Return the kernels, or the reason why `device` cannot use them."""
    try:
        import triton
    except Exception as error:  # Without its own source files it raises more than ImportError.
        return f"Triton does not import ({error}); it comes with torch's CUDA wheels for Linux"

    if not (triton.knobs.runtime.interpret and device.type in ("cpu", "cuda")):
        obstacle = _compiled_obstacle(device)
        if obstacle:
            return obstacle

    try:
        from .. import triton_kernels
    except Exception as error:
        return f"Triton cannot load the kernels, whose .py files it must be able to read ({error})"
    return triton_kernels


def cache_obstacle() -> str | None:
    """Return why Triton could run only the kernels that it has compiled before."""
    import triton

    return disk_cache.obstacle("Triton", triton.knobs.cache.dir, "TRITON_CACHE_DIR")


def _compiled_obstacle(device: torch.device) -> str | None:
    if device.type != "cuda":
        return (
            f"the tensor is on {device}, and Triton needs a CUDA device "
            "(or, for CPU tensors, TRITON_INTERPRET=1 set before Triton is imported)"
        )
    if torch.version.hip:
        return "the kernels are written for NVIDIA GPUs, and this torch is built for ROCm"
    capability = torch.cuda.get_device_capability(device)
    if capability < MIN_CAPABILITY:
        return "Triton needs compute capability 8.0 or higher, and {} has {}.{}".format(device, *capability)
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler: install gcc or set CC"
    try:
        _start_driver()
    except Exception as error:
        return cache_obstacle() or (
            f"Triton cannot build its launcher, which needs a C compiler and Python's headers ({error})"
        )
    return None


def _start_driver() -> None:
    """Make Triton compile and load its C helper, as the first launch would."""
    from triton.runtime import cache, driver

    # Before its first kernel Triton also hashes its own library, which takes about as long as gcc.
    warm_in_parallel(lambda job: job(), [lambda: driver.active, lambda: cache.triton_key()])
    driver.active.get_current_target()
