"""Runs a pretrained ResNet-18 and all the layers on a photograph, forward and backward, beside stock PyTorch.

Without a GPU, the kernels are compiled for an H100 all the same, and that code is executed on the CPU.
"""

import copy
import functools
import importlib.util
import os
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import skimage.data
import torch
from torch import Tensor, nn

import gpu_nn2d
from perf.emulator import execution
from perf.emulator.ptx.native import COMPILER

HAS_GPU = torch.cuda.is_available()
MODEL = "resnet18.a1_in1k"
TABBY_CAT = 281  # among ImageNet's classes
DEVICE = "cuda" if HAS_GPU else "cpu"
# The largest difference from stock, relative to the largest value. The rounding of float32 through 18 layers
# stays well below it.
TOLERANCE = 1e-3
# The same for gradients, relative to their norm. It is looser because rounding can put a few of the two
# million ReLU inputs on the other side of zero, and each of those changes the gradients of all earlier
# layers.
GRADIENT_TOLERANCE = 1e-2


def load_model(pretrained: bool = True) -> nn.Module:
    import timm  # It imports Triton, which has to wait until `choose_backends` has set its mode.

    return timm.create_model(MODEL, pretrained=pretrained)


def load_photograph() -> Tensor:
    """Return scikit-image's cat, cropped and scaled as the model expects."""
    image = torch.from_numpy(skimage.data.chelsea()).permute(2, 0, 1)[None] / 255
    height, width = image.shape[2:]
    square = image.narrow(3, (width - height) // 2, height)
    resized = nn.functional.interpolate(square, 224, mode="bicubic", antialias=True)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]  # ImageNet's
    return ((resized - mean) / std).contiguous()


def milliseconds(call: Callable[[], object], repeats: int = 20) -> float:
    """Return the wall time of one call on the GPU, after a first call that compiles."""
    call()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats * 1e3


def difference(ours: Tensor, stock: Tensor) -> float:
    """Return the largest difference, relative to stock's largest value."""
    return ((ours - stock).abs().max() / stock.abs().max()).item()


class PassResults(NamedTuple):
    logits: Tensor
    gradients: Tensor  # of all the parameters, end to end
    statistics: Tensor  # all the running means and variances afterwards


def run_pass(model: nn.Module, photograph: Tensor) -> PassResults:
    """Run forward, and backward from the loss of calling the photograph a tabby cat."""
    logits = model(photograph)
    loss = nn.functional.cross_entropy(logits, torch.tensor([TABBY_CAT], device=logits.device))
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    return PassResults(
        logits.detach(),
        torch.cat([gradient.flatten() for gradient in gradients]),
        torch.cat([buffer for buffer in model.buffers() if buffer.is_floating_point()]),
    )


def gradient_difference(ours: PassResults, stock: PassResults) -> float:
    return ((ours.gradients - stock.gradients).double().norm() / stock.gradients.double().norm()).item()


def show_classes(logits: Tensor) -> None:
    from timm.data import ImageNetInfo

    labels = ImageNetInfo()
    for probability, index in zip(*logits[0].softmax(0).topk(3), strict=True):
        print(f"  {probability:7.2%}  {labels.index_to_description(int(index))}")


def compare_model(stock: nn.Module, photograph: Tensor) -> bool:
    """Classify the photograph with a fused copy of the model, and then take a training pass."""
    fused, agree = gpu_nn2d.fuse(copy.deepcopy(stock)), True
    for mode in ("eval", "training"):
        ours, expected = (
            run_pass(model.train(mode == "training"), photograph) for model in (fused, copy.deepcopy(stock))
        )
        if mode == "eval":
            show_classes(ours.logits)
        logits, gradients = difference(ours.logits, expected.logits), gradient_difference(ours, expected)
        print(
            f"  {mode}: logits differ from stock's by {logits:.0e}, gradients by {gradients:.0e}", flush=True
        )
        agree &= logits < TOLERANCE and difference(ours.statistics, expected.statistics) < TOLERANCE
        agree &= gradients < GRADIENT_TOLERANCE
    rows = gpu_nn2d.explain(fused, photograph)
    backends = ", ".join(f"{count} on {name}" for name, count in Counter(row.backend for row in rows).items())
    print(f"  layers: {backends}; {sum(bool(row.fused) for row in rows)} fused")
    if HAS_GPU:
        batch = photograph.repeat(64, 1, 1, 1)
        with torch.no_grad():
            times = [milliseconds(functools.partial(model.eval(), batch)) for model in (stock, fused)]
        print("  classifying a batch of 64: stock {:.2f} ms, fused {:.2f} ms".format(*times))
    return agree


def forward_and_backward(layer: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.detach().requires_grad_()
    y = layer(x)
    return y.detach(), torch.autograd.grad(y, x, y.detach().cos())[0]


def compare_layers(photograph: Tensor) -> bool:
    """Run each layer alone, ours and stock's, and return whether they agree."""
    print("\nThe photograph through each layer. Differences from stock, relative to the largest value:\n")
    times = "stock ms  our ms (batch of 64)" if HAS_GPU else ""
    print(f"{'layer':<19}{'backend':<9}{'output':<9}{'gradient':<10}{times}")
    agree = True
    for stock in (
        nn.BatchNorm2d(3),
        nn.CrossMapLRN2d(3, alpha=0.1),
        nn.LocalResponseNorm(3, alpha=0.1),
        nn.Softmax2d(),
        nn.ReplicationPad2d(3),
        nn.AdaptiveAvgPool2d((6, 6)),
    ):
        ours = gpu_nn2d.convert(copy.deepcopy(stock.to(DEVICE)))
        output, gradient = map(
            difference, *(forward_and_backward(layer, photograph) for layer in (ours, stock))
        )
        known_wrong = isinstance(stock, nn.CrossMapLRN2d)
        agree &= output < TOLERANCE and (known_wrong or gradient < TOLERANCE)
        backend = gpu_nn2d.explain(ours, photograph)[0].backend
        gradient_text = f"{gradient:.0e}" + "*" * known_wrong
        line = f"{type(stock).__name__:<19}{backend:<9}{output:<9.0e}{gradient_text:<10}"
        if HAS_GPU:
            batch = photograph.repeat(64, 1, 1, 1)
            for layer in (stock, ours):
                line += f"{milliseconds(lambda: forward_and_backward(layer, batch)):<10.3f}"  # noqa: B023
        print(line.rstrip(), flush=True)
    print("\n* Stock's gradient here is not the derivative of its own forward pass. Ours is.")
    return agree


def choose_backends() -> dict[str, Callable[[str], AbstractContextManager[Any]]]:
    """Return the backends to show, each with a context that selects it and lets it run on this machine."""
    if HAS_GPU:
        torch.backends.cudnn.allow_tf32 = False  # so that differences come from our layers alone
        print(f"Running on {torch.cuda.get_device_name()}.")
        return {"auto": gpu_nn2d.use_backend}
    if not importlib.util.find_spec("triton"):
        print("No GPU and no Triton: the layers run on torch ops.")
        return {"torch": gpu_nn2d.use_backend}
    if os.environ.get("TRITON_INTERPRET") == "1" or not shutil.which(COMPILER):
        os.environ["TRITON_INTERPRET"] = "1"
        print(f"No GPU: the kernels run in Triton's interpreter. Running their PTX takes {COMPILER}.")
        return {"triton": gpu_nn2d.use_backend}
    print(
        "No GPU: the kernels are compiled for an H100, and a CPU executes that PTX. "
        "That shows their results, and not their speed."
    )
    return dict.fromkeys(("triton", "cupy"), functools.partial(execution.executing, both_orders=False))


def main() -> int:
    backends = choose_backends()
    print(f"Loading {MODEL} from the Hugging Face hub")
    try:
        stock = load_model()
    except Exception as error:  # The hub's client raises many kinds.
        print(f"The hub did not answer ({type(error).__name__}), so the weights are random.")
        stock = load_model(pretrained=False)
    stock, photograph = stock.to(DEVICE).eval(), load_photograph().to(DEVICE)
    print("\nstock")
    show_classes(stock(photograph).detach())
    agree = []
    for name, select in backends.items():
        print(f"\nfused, on the {name} backend", flush=True)
        with select(name):
            agree.append(compare_model(stock, photograph))
    name, select = next(iter(backends.items()))
    with select(name):
        agree.append(compare_layers(photograph))
    print("\nAll results agree with stock." if all(agree) else "\nSome results DIFFER from stock.")
    return 0 if all(agree) else 1


if __name__ == "__main__":
    sys.exit(main())
