"""What `python -m perf traffic` assumes of stock's CUDA ops, against the launches of the installed torch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from perf.host import timing
from perf.traffic import count

SHAPE = (2, 16, 8, 8)


class Loss(nn.Module):
    def forward(self, x):
        return F.cross_entropy(x, x.new_empty(x[:, 0].shape, dtype=torch.int64))


class Subject(nn.Module):
    """Runs a layer on a half image in `layout`, and sends its result a gradient in the same layout."""

    def __init__(self, layer, layout):
        super().__init__()
        self.layer, self.layout = layer, layout

    def forward(self, images):
        x = torch.empty_like(images, dtype=torch.bfloat16, memory_format=self.layout, requires_grad=True)
        y = self.layer(x)
        torch.autograd.grad(y, x, torch.empty_like(y, memory_format=self.layout) if y.dim() else y)
        return images.new_empty((), requires_grad=True)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.GroupNorm(4, 16),
        lambda: nn.InstanceNorm2d(16),
        lambda: nn.ReflectionPad2d(1),
        lambda: nn.ReplicationPad2d(1),
        nn.Softmax2d,
        Loss,
    ],
    ids=["group norm", "instance norm", "reflection", "replication", "softmax", "loss"],
)
def test_each_copy_that_is_counted_for_channels_last_is_a_launch(build):
    launched, counted = {}, {}
    for layout in torch.contiguous_format, torch.channels_last:
        on_cuda = torch.autocast("cuda", torch.bfloat16)(Subject(build().cuda(), layout))
        routine = timing.Routine(lambda on_cuda=on_cuda: on_cuda(torch.empty(SHAPE, device="cuda")), "auto")
        launched[layout] = timing.read(routine).launches
        counted[layout] = len(count.step(Subject(build().to("meta"), layout), SHAPE, "nchw"))
    copies = counted[torch.channels_last] - counted[torch.contiguous_format]
    assert launched[torch.channels_last] - launched[torch.contiguous_format] == copies
    assert (copies == 0) == isinstance(build(), nn.ReplicationPad2d)  # Its kernels take any strides.
