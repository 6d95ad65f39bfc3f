"""Batch norm's arguments in named groups. They hold tensors in a call, and `Buffer`s in a schedule."""

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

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
    """What follows the normalisation `z`, element by element. It has two orders, and any part may be absent:

    activation(z * image_scale + residual)      as in ResNet
    activation(z) * image_scale + residual      with `activation_first`, as in YOLO
    """

    residual: T | None = None
    activation: str | None = None  # one of `_activation.NAMES`
    slope: float = 0.0  # of "leaky_relu"
    slopes: T | None = None  # PReLU's weight: a slope for each channel, or one for all
    image_scale: T | None = None  # a factor for each image, such as drop path's noise
    activation_first: bool = False

    @property
    def ends_in_activation(self) -> bool:
        """With nothing to scale or add, the two orders are the same."""
        has_more = self.residual is not None or self.image_scale is not None
        return self.activation is not None and not (self.activation_first and has_more)


class PoolWindow(NamedTuple):
    """A square max-pool that kernels can fuse. Its stride is 2, and it has no dilation."""

    size: int  # 2 or 3
    padding: int  # 0 or 1
    ceil_mode: bool


@dataclass(slots=True)
class Saved(Generic[T]):
    """What backward has from forward, besides the parameters and the epilogue's tensors."""

    stats: T  # `[3, C]`: the mean, the inverse standard deviation and the values per channel
    x: T | None = None
    passed: T | None = None  # where ReLU let its input through: its bit mask, or else its output


@dataclass(slots=True)
class Gradients(Generic[T]):
    """None where a gradient is not wanted."""

    input: T | None = None
    residual: T | None = None
    weight: T | None = None
    bias: T | None = None
    slopes: T | None = None
