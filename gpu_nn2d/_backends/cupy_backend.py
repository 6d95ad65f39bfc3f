"""Loads the CuPy kernels, or says why they cannot run on a device."""

import os

import torch

from . import disk_cache
from .protocol import Kernels

_MIN_CUPY = 14  # the first with `Stream.from_external`
_CUDA_MAJORS = (12, 13)  # each has an extra


def load(device: torch.device) -> Kernels | str:
    """Return the kernels, or the reason why `device` cannot use them."""
    obstacle = _obstacle(device)
    if obstacle:
        return obstacle

    from .. import _cupy_kernels
    from .._cupy_kernels import source

    try:
        source.read("batch_norm/kernels/forward.cu")
    except OSError as error:
        return f"CuPy cannot load the kernels, whose .cu and .cuh files it must be able to read ({error})"
    return _cupy_kernels


def cache_obstacle() -> str | None:
    """Return why CuPy could run only the kernels that it has compiled before."""
    if os.environ.get("CUPY_CACHE_IN_MEMORY") == "1":
        return None
    folder = os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache"))
    return disk_cache.obstacle("CuPy", folder, "CUPY_CACHE_DIR")


def _obstacle(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"the tensor is on {device}, and CuPy needs a CUDA device"
    if torch.version.hip or not torch.version.cuda:
        return "the CuPy kernels are written for NVIDIA GPUs, and this torch is not built for CUDA"
    major = int(torch.version.cuda.split(".")[0])
    if major not in _CUDA_MAJORS:
        return f"the CuPy kernels need a torch built for CUDA 12 or 13, and this one is for CUDA {major}"
    install = f'pip install "gpu_nn2d[cuda{major}]"'

    try:
        import cupy
    except Exception as error:  # A broken install raises more than ImportError.
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            return f"CuPy is not installed; run: {install}"
        broken = f"CuPy does not import ({_summary(error)}); uninstall it, then run: {install}"
        return cache_obstacle() or broken  # The import creates the cache.
    if int(cupy.__version__.split(".")[0]) < _MIN_CUPY:
        return f"CuPy {cupy.__version__} is older than {_MIN_CUPY}; run: {install}"

    try:
        built_for = cupy.cuda.runtime.runtimeGetVersion() // 1000
        if built_for != major:
            return (
                f"CuPy is built for CUDA {built_for} and torch for CUDA {major}; "
                f"run: pip uninstall cupy-cuda{built_for}x, then: {install}"
            )
        _compile_something(device)
    except Exception as error:
        return cache_obstacle() or (
            f"CuPy cannot compile for {device} ({_summary(error)}); for NVRTC and its headers run: {install}"
        )
    return None


def _compile_something(device: torch.device) -> None:
    """Make CuPy find NVRTC and the CUDA headers, and load a kernel, as the first launch would."""
    import cupy

    with torch.cuda.device(device):
        cupy.RawModule(code='extern "C" __global__ void probe() {}').get_function("probe")


def _summary(error: Exception) -> str:
    """CuPy's errors run to many lines, and some start with a rule."""
    lines = (line.strip(" =.") for line in str(error).splitlines())
    return next(filter(None, lines), type(error).__name__)
