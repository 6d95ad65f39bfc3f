"""Trains a small fused network on several processes, with synchronised batch norm.

    torchrun --standalone --nproc-per-node 2 -m examples.train_distributed

Each process takes one GPU. With too few GPUs they all run on the CPU.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import gpu_nn2d

CLASSES = 4
STEPS = 30


class ResidualBlock(nn.Module):
    """An ordinary residual block, with nothing of gpu_nn2d in it."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.bn = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.bn(self.conv(x)) + x)


def batch(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return two noisy images, in which each class brightens one channel."""
    labels = torch.randint(CLASSES, (2,), device=device)
    return torch.randn(2, CLASSES, 8, 8, device=device) + F.one_hot(labels, CLASSES)[..., None, None], labels


def main() -> None:
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    torch.manual_seed(dist.get_rank())

    network = nn.Sequential(
        nn.Conv2d(CLASSES, 16, 1),
        ResidualBlock(16),
        ResidualBlock(16),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, CLASSES),
    )
    model = nn.parallel.DistributedDataParallel(gpu_nn2d.fuse(network.to(device)))
    # Convert only after wrapping, because on the CPU, DDP refuses a model that already holds a SyncBatchNorm.
    gpu_nn2d.SyncBatchNorm.convert_sync_batchnorm(network)
    report = gpu_nn2d.explain(network, batch(device)[0])
    if dist.get_rank() == 0:
        print(report)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    for step in range(1, STEPS + 1):
        images, labels = batch(device)
        loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0 and (step == 1 or step % 10 == 0):
            print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
