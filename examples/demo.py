"""Runs a pretrained ResNet-18 and all the layers on a photograph, beside stock PyTorch.

Without a GPU, the same kernels run in Triton's interpreter.
"""

import copy
import importlib.util
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

import skimage.data  # noqa: E402
import timm  # noqa: E402
from torch import Tensor, nn  # noqa: E402

import gpu_nn2d  # noqa: E402

MODEL = "resnet18.a1_in1k"
DEVICE = "cuda" if HAS_GPU else "cpu"
# Of the largest value: float32 rounding through 18 layers stays well below it.
TOLERANCE = 1e-3


def load_model() -> nn.Module:
    print(f"Loading {MODEL} from the Hugging Face hub")
    try:
        return timm.create_model(MODEL, pretrained=True).eval()
    except Exception as error:  # The hub's client raises many kinds.
        print(f"The hub did not answer ({type(error).__name__}), so the weights are random.")
        return timm.create_model(MODEL).eval()


def load_photograph() -> Tensor:
    """Return scikit-image's cat, cropped and scaled as the model expects."""
    image = torch.from_numpy(skimage.data.chelsea()).permute(2, 0, 1)[None] / 255
    height, width = image.shape[2:]
    square = image.narrow(3, (width - height) // 2, height)
    resized = nn.functional.interpolate(square, 224, mode="bicubic", antialias=True)
    mean, std = torch.tensor([timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD])[
        ..., None, None
    ]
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
    return ((ours - stock).abs().max() / stock.abs().max()).item()


def run_once(model: nn.Module, x: Tensor) -> tuple[Any, Tensor]:
    """Return what `explain` reports and the output of that same run, with a dot for each finished stage."""
    outputs: list[Tensor] = []
    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_hook(lambda _, __, output: outputs.append(output)))
        for stage in model.children():
            if isinstance(stage, nn.Sequential):
                hooks.enter_context(stage.register_forward_hook(lambda *_: print(".", end="", flush=True)))
        return gpu_nn2d.explain(model, x), outputs[0]


@torch.no_grad()
def classify(photograph: Tensor) -> bool:
    stock = load_model().to(DEVICE)
    models = {
        "stock": stock,
        "converted": gpu_nn2d.convert(copy.deepcopy(stock)),
        "fused": gpu_nn2d.fuse(copy.deepcopy(stock)),
    }
    labels, expected, agree = timm.data.ImageNetInfo(), stock(photograph), True
    for name, model in models.items():
        print(f"\n{name} ", end="", flush=True)
        rows, logits = run_once(model, photograph)
        print()
        for probability, index in zip(*logits[0].softmax(0).topk(5), strict=True):
            print(f"  {probability:7.2%}  {labels.index_to_description(int(index))}")
        if model is not stock:
            backends = ", ".join(
                f"{count} on {name}" for name, count in Counter(row.backend for row in rows).items()
            )
            print(f"  layers: {backends}; {sum(bool(row.fused) for row in rows)} fused")
            print(f"  largest difference in a logit: {(logits - expected).abs().max():.1e}")
            agree &= difference(logits, expected) < TOLERANCE
        if HAS_GPU:
            batch = photograph.repeat(64, 1, 1, 1)
            print(f"  a batch of 64: {milliseconds(lambda: model(batch)):.2f} ms")  # noqa: B023
    return agree


def forward_and_backward(layer: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.detach().requires_grad_()
    y = layer(x)
    return y.detach(), torch.autograd.grad(y, x, y.detach().cos())[0]


def compare_layers(photograph: Tensor) -> bool:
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
        known = isinstance(stock, nn.CrossMapLRN2d)
        agree &= output < TOLERANCE and (known or gradient < TOLERANCE)
        backend = gpu_nn2d.explain(ours, photograph)[0].backend
        line = f"{type(stock).__name__:<19}{backend:<9}{output:<9.0e}{f'{gradient:.0e}' + '*' * known:<10}"
        if HAS_GPU:
            batch = photograph.repeat(64, 1, 1, 1)
            for layer in (stock, ours):
                line += f"{milliseconds(lambda: forward_and_backward(layer, batch)):<10.3f}"  # noqa: B023
        print(line.rstrip(), flush=True)
    print("\n* Stock's gradient here is not the derivative of its own forward pass. Ours is.")
    return agree


def main() -> int:
    backend, stack = "auto", ExitStack()
    if HAS_GPU:
        torch.backends.cudnn.allow_tf32 = False  # so that differences come from our layers alone
        print(f"Running on {torch.cuda.get_device_name()}.")
    elif importlib.util.find_spec("triton"):
        from perf.triton_interpreter import watching

        backend = "triton"
        stack.enter_context(watching())  # checks each memory access, and spares the interpreter some work
        print(
            "No GPU: the kernels run in Triton's interpreter, which shows their results and not their speed."
        )
    else:
        print("No GPU and no Triton: the layers run on torch ops.")
    photograph = load_photograph().to(DEVICE)
    with stack, gpu_nn2d.use_backend(backend):
        agree = [classify(photograph), compare_layers(photograph)]
    print("\nAll results agree with stock." if all(agree) else "\nSome results DIFFER from stock.")
    return 0 if all(agree) else 1


if __name__ == "__main__":
    sys.exit(main())
