"""The part of the `Kernels` protocol that computes a loss."""

from typing import Protocol


class LossKernels(Protocol): ...
