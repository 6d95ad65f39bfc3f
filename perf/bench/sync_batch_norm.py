"""Times SyncBatchNorm + add + ReLU, forward and backward, against stock's. It needs two or more GPUs.

torchrun --standalone --nproc-per-node gpu -m perf sync-batch-norm
"""

import functools
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

import gpu_nn2d

from ..common.text import table

# What each process holds: the stages of a segmentation backbone, at two images per process.
SHAPES = ((2, 64, 257, 257), (2, 256, 129, 129), (2, 1024, 65, 65), (2, 2048, 65, 65), (2, 256, 1, 1))
_ROUNDS = 7
_CALLS = 20


def _forward_and_backward(layer: nn.Module, x: Tensor, residual: Tensor) -> Tensor:
    y = (
        layer(x, residual, "relu")
        if isinstance(layer, gpu_nn2d.SyncBatchNorm)
        else (layer(x) + residual).relu_()
    )
    return torch.autograd.grad(y, (x, residual, *layer.parameters()), y.detach())[0]


def _microseconds(call: Callable[[], object], device: torch.device, calls: int) -> float:
    """Return the wall time of one call on the slowest process."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    if device.type == "cuda":
        torch.cuda.synchronize()
    elapsed = torch.tensor(time.perf_counter() - start, device=device)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item() / calls * 1e6


def measure(
    shapes: Sequence[tuple[int, ...]], baseline: type[nn.Module], device: torch.device, calls: int = _CALLS
) -> Iterator[list[str]]:
    """Yield a table row for each shape: medians of interleaved rounds, in bfloat16 and channels_last."""
    for shape in shapes:
        x, residual = (
            torch.randn(shape, device=device)
            .to(torch.bfloat16, memory_format=torch.channels_last)
            .requires_grad_()
            for _ in range(2)
        )
        layers = [kind(shape[1]).to(device) for kind in (baseline, gpu_nn2d.SyncBatchNorm)]
        expected, actual = (_forward_and_backward(layer, x, residual).float() for layer in layers)
        if (actual - expected).norm() > 0.05 * expected.norm():
            raise RuntimeError(f"the gradients differ from stock's for {shape}")
        runs = [functools.partial(_forward_and_backward, layer, x, residual) for layer in layers]
        rounds = [[_microseconds(run, device, calls) for run in runs] for _ in range(_ROUNDS)]
        stock, ours = map(statistics.median, zip(*rounds, strict=True))
        yield ["x".join(map(str, shape)), f"{stock:.0f}", f"{ours:.0f}", f"{stock / ours:.2f}x"]


def main() -> None:
    if not 2 <= int(os.environ.get("LOCAL_WORLD_SIZE", 0)) <= torch.cuda.device_count():
        sys.exit(f"This needs torchrun and one GPU for each of two or more processes.\n\n{__doc__}")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    rows = list(measure(SHAPES, nn.SyncBatchNorm, device))
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} x {torch.cuda.get_device_name()}, torch {torch.__version__}")
        print(table(["shape", "stock us", "ours us", "speed-up"], rows, aligned=True))
    dist.destroy_process_group()
