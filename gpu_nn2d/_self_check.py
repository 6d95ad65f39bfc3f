"""Reports which backends work on this machine, and holds each layer on each against its reference."""

import argparse
import importlib.metadata
import platform
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import __version__, functional, reference
from ._backends import choice, log

_SHAPE = (4, 16, 9, 9)
# Of the largest value. float32 sums over this shape stay ten times below it.
_TOLERANCE = 2e-5
_LAYOUTS = (torch.contiguous_format, torch.channels_last)
_LAYERS: dict[str, tuple[str, tuple[Any, ...]]] = {
    "CrossMapLRN2d": ("cross_map_lrn2d", (5, 0.5)),
    "LocalResponseNorm": ("local_response_norm", (5, 0.5)),
    "Softmax2d": ("softmax2d", ()),
    "ReplicationPad2d": ("replication_pad2d", ((1, 2, 0, 3),)),
    "ReflectionPad2d": ("reflection_pad2d", ((1, 2, 0, 3),)),
    "AdaptiveAvgPool2d": ("adaptive_avg_pool2d", ((4, 2),)),
}

# A layer as a function of its input, then its reference forward and backward.
_Check = tuple[Callable[[Tensor], Tensor], Callable[[Any], Any], Callable[[Any, Any], Any]]


def main(arguments: list[str] | None = None) -> int:
    """Return the exit status: 1 if a check fails, or if what was asked for is missing."""
    parser = argparse.ArgumentParser(prog="python -m gpu_nn2d", description=__doc__)
    parser.add_argument("--require-gpu", action="store_true", help="fail unless kernels run on a CUDA device")
    require_gpu = parser.parse_args(arguments).require_gpu

    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    print(f"gpu_nn2d {__version__}, Python {platform.python_version()}, {', '.join(_versions())}")
    print(f"Device: {_describe(device)}\n")
    usable = []
    for name, load in choice.LOADERS.items():
        kernels = load(device)
        print(f"{name:<7} {f'unavailable: {kernels}' if isinstance(kernels, str) else 'available'}")
        usable += [] if isinstance(kernels, str) else [name]
    print(f"{'torch':<7} available")

    passed = True
    try:
        selected = choice.resolve(choice.setting.name, device).name
        print(f"\nThe setting is {choice.setting.name!r}, so tensors on {device} run on {selected}.")
    except (RuntimeError, ValueError) as error:
        print(f"\nFAILED: {error}")
        passed = False

    print("\nLargest error against the float64 reference, forward and backward, in both layouts:")
    for backend in (*usable, "torch"):
        for layer, check in _checks():
            verdict = _verdict(backend, check, device)
            print(f"{backend:<7} {layer:<24} {verdict}", flush=True)
            passed &= verdict.startswith("ok")
    if require_gpu and not (usable and device.type == "cuda"):
        print("\nFAILED: no kernel ran on a GPU, for the reasons above.")
        return 1
    print("\nAll checks passed." if passed else "\nSome checks FAILED.")
    return 0 if passed else 1


def _versions() -> Iterator[str]:
    yield f"torch {torch.__version__}"
    for package in ("triton", "cupy", "cupy-cuda12x", "cupy-cuda13x", "numpy"):
        try:
            yield f"{package} {importlib.metadata.version(package)}"
        except importlib.metadata.PackageNotFoundError:
            continue


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return f"{torch.cuda.get_device_name(device)}, compute capability {major}.{minor}"
    if not torch.version.cuda:
        return "CPU. This torch is built without CUDA."
    return "CPU. No CUDA device is visible: check the NVIDIA driver, and give Docker `--gpus all`."


def _checks() -> Iterator[tuple[str, _Check]]:
    options: dict[str, Any] = {"training": True, "activation": "silu"}

    def batch_norm_backward(grad: Any, x: Any) -> Any:
        gradients = reference.batch_norm_backward(grad, x, None, None, residual=x, **options)
        return gradients.input + gradients.residual

    yield (
        "BatchNorm2d + add + SiLU",
        (
            lambda x: functional.batch_norm(x, None, None, residual=x, **options),
            lambda x: reference.batch_norm(x, None, None, residual=x, **options).output,
            batch_norm_backward,
        ),
    )
    yield "BatchNorm2d + gate", _squeeze_excite_check()
    yield "BatchNorm2d + max-pool", _max_pool_check()
    yield (
        "GroupNorm + SiLU",
        (
            lambda x: functional.group_norm(x, 4, activation="silu"),
            lambda x: reference.group_norm(x, 4, activation="silu"),
            lambda grad, x: reference.group_norm_backward(grad, x, 4, activation="silu").input,
        ),
    )
    yield (
        "InstanceNorm2d",
        (
            functional.instance_norm,
            lambda x: reference.instance_norm(x).output,
            lambda grad, x: reference.instance_norm_backward(grad, x).input,
        ),
    )
    for layer, (name, args) in _LAYERS.items():
        yield layer, _bind(name, args)
    yield "CrossEntropyLoss", _cross_entropy_check()


def _cross_entropy_check() -> _Check:
    """Some of the labels are -1, and are ignored."""
    images, classes, *plane = _SHAPE
    labels = np.random.default_rng(0).integers(-1, classes, (images, *plane))
    options: dict[str, Any] = {"ignore_index": -1, "label_smoothing": 0.1}
    return (
        lambda x: functional.cross_entropy(x, torch.tensor(labels, device=x.device), **options),
        lambda x: reference.cross_entropy(x, labels, **options),
        lambda grad, x: reference.cross_entropy_backward(grad, x, labels, **options),
    )


def _squeeze_excite_check() -> _Check:
    """The planes' means serve as their own gate."""
    options: dict[str, Any] = {"training": True, "activation": "silu", "activation_first": True}

    def means(x: Any) -> Any:
        return reference.squeeze_excite(x, 1.0, None, None, **options).means

    def backward(grad: Any, x: Any) -> Any:
        gate = means(x)
        grad_gate = reference.squeeze_excite_backward(grad, 0 * gate, x, gate, None, None, **options).gate
        return reference.squeeze_excite_backward(grad, grad_gate, x, gate, None, None, **options).input

    return (
        lambda x: functional.batch_norm(x, None, None, excite=lambda means: means, **options),
        lambda x: reference.squeeze_excite(x, means(x), None, None, **options).output,
        backward,
    )


def _max_pool_check() -> _Check:
    options: dict[str, Any] = {"training": True, "activation": "relu"}
    window: dict[str, Any] = {"kernel_size": 3, "stride": 2, "padding": 1}

    def activated(x: Any) -> Any:
        return reference.batch_norm(x, None, None, **options).output

    def backward(grad: Any, x: Any) -> Any:
        unpooled = reference.max_pool2d_backward(grad, activated(x), **window)
        return reference.batch_norm_backward(unpooled, x, None, None, **options).input

    return (
        lambda x: functional.batch_norm(x, None, None, pool=torch.nn.MaxPool2d(**window), **options),
        lambda x: reference.max_pool2d(activated(x), **window),
        backward,
    )


def _bind(name: str, args: tuple[Any, ...]) -> _Check:
    return (
        lambda x: getattr(functional, name)(x, *args),
        lambda x: getattr(reference, name)(x, *args),
        lambda grad, x: getattr(reference, f"{name}_backward")(grad, x, *args),
    )


def _verdict(backend: str, check: _Check, device: torch.device) -> str:
    try:
        with choice.use_backend(backend), log.recording() as calls:
            error = np.max([_error(check, device, layout) for layout in _LAYOUTS])
    except Exception as failure:  # Report it, and go on to the other layers.
        return f"FAILED: {type(failure).__name__}: {failure}"
    if {call.backend for call in calls} != {backend}:
        return "FAILED: another backend ran"
    return f"{'ok' if error <= _TOLERANCE else 'FAILED'}  {error:.1e}"


def _error(check: _Check, device: torch.device, layout: torch.memory_format) -> float:
    layer, forward, backward = check
    generator = np.random.default_rng(0)
    values = generator.normal(0.5, 2, _SHAPE).astype(np.float32)
    x = torch.tensor(values, device=device).contiguous(memory_format=layout).requires_grad_()
    y = layer(x)
    grad = generator.normal(size=y.shape).astype(np.float32)
    (grad_input,) = torch.autograd.grad(y, x, torch.tensor(grad, device=device))
    pairs = (y, forward(values)), (grad_input, backward(grad, values))
    return np.max(
        [np.abs(ours.numpy(force=True) - exact).max() / np.abs(exact).max() for ours, exact in pairs]
    )
