"""Batch norm's arguments in named groups. They hold tensors in a call, and `Buffer`s in a schedule."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import Tensor

from ._schedule import Buffer

T = TypeVar("T", Tensor, Buffer)


@dataclass(slots=True)
class Affine(Generic[T]):
    weight: T | None = None
    bias: T | None = None


@dataclass(slots=True)
class Running(Generic[T]):
    """The running statistics. Training updates them, and evaluation normalises with them."""

    mean: T | None = None
    var: T | None = None
    counter: T | None = None  # `num_batches_tracked`, which training increments
    # A number or, in a schedule, its `Variable`. None means `1 / counter`, after the increment, which gives a
    # cumulative average.
    momentum: Any = 0.0


@dataclass(slots=True)
class Epilogue(Generic[T]):
    """All that follows the normalisation `z`: the output is `activation(z + residual)`."""

    residual: T | None = None
    activation: str | None = None  # one of `_activation.NAMES`
    slope: float = 0.0  # of "leaky_relu"


@dataclass(slots=True)
class Saved(Generic[T]):
    """What backward has from forward, besides the parameters and the residual."""

    stats: T  # `[3, C]`: the mean, the inverse standard deviation and the values per channel
    x: T | None = None
    gate: T | None = None  # where ReLU let its input through: its bit mask, or else its output


@dataclass(slots=True)
class Gradients(Generic[T]):
    """None where a gradient is not wanted."""

    input: T | None = None
    residual: T | None = None
    weight: T | None = None
    bias: T | None = None
