"""Cross-entropy of `[N, C, ...]` logits against `[N, ...]` labels.

Each pixel has a `share` for every class: `1 - label_smoothing` for its label, plus `label_smoothing / C` for
all, times the class's weight. Its loss is `-sum(share * log(softmax(logits)))`, or 0 if it is ignored.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._array import Array, as_array


class _Pixels(NamedTuple):
    """The classes are on the last axis."""

    log_probability: Array
    is_label: NDArray[np.bool_]
    weight: Array  # of each class
    counts: NDArray[np.bool_]  # whether the pixel is not ignored
    label_weight: Array  # 0 for an ignored pixel


def cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """The mean is over the labels' weights. It is NaN if they add up to 0, as when all pixels are ignored."""
    with np.errstate(all="ignore"):
        pixels = _pixels(input, target, weight, ignore_index, reduction)
        # Other classes are left out and not multiplied by 0, since a logit may be -inf.
        of_label = np.where(pixels.is_label, pixels.log_probability, 0).sum(-1)
        losses = -(1 - label_smoothing) * pixels.label_weight * of_label
        if label_smoothing > 0:
            losses = losses - label_smoothing * (pixels.weight * pixels.log_probability).mean(-1)
        losses = np.where(pixels.counts, losses, 0)
        if reduction == "none":
            return losses
        return as_array(losses.sum() / _divisor(pixels, reduction))


def cross_entropy_backward(
    grad_output: ArrayLike,
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """An ignored pixel's gradient is 0, unless its softmax is NaN."""
    with np.errstate(all="ignore"):
        pixels = _pixels(input, target, weight, ignore_index, reduction)
        grad = as_array(grad_output) / _divisor(pixels, reduction)
        share = pixels.weight * (
            (1 - label_smoothing) * pixels.is_label + label_smoothing / len(pixels.weight)
        )
        share = np.where(pixels.counts[..., None], grad[..., None] * share, 0)
        return np.moveaxis(np.exp(pixels.log_probability) * share.sum(-1, keepdims=True) - share, -1, 1)


def _pixels(
    input: ArrayLike, target: ArrayLike, weight: ArrayLike | None, ignore_index: int, reduction: str
) -> _Pixels:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}")
    x, labels = np.moveaxis(as_array(input), 1, -1), np.asarray(target, dtype=np.int64)
    classes = x.shape[-1]
    counts = labels != ignore_index
    if (counts & ((labels < 0) | (labels >= classes))).any():
        raise IndexError(f"a label is outside 0..{classes - 1}, and is not ignore_index")
    centred = x - x.max(-1, keepdims=True, initial=-np.inf)
    is_label = (labels[..., None] == np.arange(classes)) & counts[..., None]
    weights = np.ones(classes) if weight is None else as_array(weight)
    return _Pixels(
        log_probability=centred - np.log(np.exp(centred).sum(-1, keepdims=True)),
        is_label=is_label,
        weight=weights,
        counts=counts,
        label_weight=np.where(is_label, weights, 0).sum(-1),
    )


def _divisor(pixels: _Pixels, reduction: str) -> float:
    return (pixels.label_weight.sum() or np.nan) if reduction == "mean" else 1.0
