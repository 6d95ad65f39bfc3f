"""One call of cross-entropy, forward and backward, held against the reference."""

from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch

from gpu_nn2d import functional, reference
from tests.support.checks import _case_id
from tests.support.tensors import array, assert_fresh, assert_matches, memory_format, random


def as_map(values, layout):
    """Return a copy of `[N, H, W]` values. "strided" takes every other element, and "slice" has gaps."""
    if layout == "strided":
        return torch.stack([values, values], -1)[..., 1]
    if layout == "slice":
        return torch.stack([values, values], 1)[:, 1]
    if layout == "unaligned":
        return torch.cat([values.flatten()[:1], values.flatten()])[1:].view(values.shape)
    if layout == "transposed":
        return values.mT.contiguous().mT
    if layout == "expanded":
        return values[:1].expand(values.shape)
    assert layout == "dense"
    return values


def random_labels(shape, device="cpu", ignore_index=-100):
    """Return labels for logits of this shape. About a fifth are `ignore_index`."""
    images, classes, *plane = shape
    labels = torch.randint(classes, (images, *plane))
    return labels.masked_fill(torch.rand(labels.shape) < 0.2, ignore_index).to(device)


class CrossEntropyCase(NamedTuple):
    shape: tuple
    dtype: torch.dtype = torch.float32
    layout: str = "nchw"
    reduction: str = "mean"
    weighted: bool = False
    smoothing: float = 0.0
    ignore_index: int = 255
    map_layout: str = "dense"  # of the labels and, with no reduction, of grad_output; see `as_map`
    autocast: bool = False
    mean: float = 0.3  # of the logits

    __str__ = _case_id

    @property
    def loss_dtype(self):
        return torch.promote_types(self.dtype, torch.float32) if self.autocast else self.dtype

    @property
    def options(self):
        return dict(ignore_index=self.ignore_index, reduction=self.reduction, label_smoothing=self.smoothing)

    def tensors(self, device):
        """Return the logits, the labels and the weight."""
        x = random(self.shape, self.dtype, device, self.layout, mean=self.mean).requires_grad_()
        labels = as_map(random_labels(self.shape, device, self.ignore_index), self.map_layout)
        weight = random(self.shape[1:2], self.loss_dtype, device).abs() + 0.25 if self.weighted else None
        return x, labels, weight

    def run(self, device, tensors=None):
        """Return the three tensors, the loss, its gradient and that of the logits."""
        x, labels, weight = tensors = tensors or self.tensors(device)
        with torch.autocast(x.device.type, torch.bfloat16) if self.autocast else nullcontext():
            loss = functional.cross_entropy(x, labels, weight, **self.options)
        grad_output = random(loss.shape, loss.dtype, device, "expanded")
        if self.reduction == "none":
            grad_output = as_map(random(loss.shape, loss.dtype, device), self.map_layout)
        return tensors, loss, grad_output, torch.autograd.grad(loss, x, grad_output)[0]

    def check(self, target, tensors=None):
        (x, labels, weight), loss, grad_output, grad_input = self.run(target.device, tensors)
        has_kernels = target.name != "torch"
        target.assert_ran("cross_entropy", *(["cross_entropy_backward"] if has_kernels else []))
        stepwise = None if has_kernels else self.dtype  # Torch ops round after every step.

        arrays = array(x), labels.cpu().numpy(), array(weight)
        assert_fresh(loss, self.loss_dtype, torch.contiguous_format)
        assert_matches(loss, reference.cross_entropy(*arrays, **self.options), stepwise)
        if has_kernels:
            assert_fresh(grad_input, self.dtype, memory_format(self.layout))
        expected = reference.cross_entropy_backward(array(grad_output), *arrays, **self.options)
        # With one class the gradient's two terms cancel.
        scale = np.abs(array(grad_output)).max() if self.shape[1] == 1 else None
        assert_matches(grad_input, expected, stepwise, scale)
