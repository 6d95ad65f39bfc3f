"""What each half's backward pass needs to know of its forward pass. A context holds no tensor."""

from typing import NamedTuple

import torch

from ..._backends.protocol import Backend
from ..._norm_arguments import Epilogue
from ..._schedule import Buffer, Shape, Signature, dense_strides
from ..norm.schedules import as_vector
from .protocol import HANDOVER_FIELDS


class SqueezeContext(NamedTuple):
    backend: Backend
    shape: Shape  # This and the next two are x's.
    dtype: torch.dtype
    layout: torch.memory_format
    parameter_dtype: torch.dtype
    training: bool
    eps: float
    synchronized: bool  # whether the statistics span processes
    activation: str | None  # the one that comes first
    slope: float
    wants_input: bool  # These three say which gradients are needed.
    wants_weight: bool
    wants_bias: bool

    @property
    def differentiable(self) -> bool:
        return self.wants_input or self.wants_weight or self.wants_bias

    @property
    def means_shape(self) -> Shape:
        return *self.shape[:2], 1, 1

    @property
    def handover_shape(self) -> Shape:
        return HANDOVER_FIELDS, *self.shape[:2]

    def epilogue(self) -> Epilogue[Buffer]:
        """Return squeeze's epilogue, as the kernels take it."""
        return Epilogue(activation=self.activation, slope=self.slope, activation_first=bool(self.activation))

    def dense_signature(self, device: torch.device) -> Signature:
        """Return the signature of a new tensor like x."""
        return self.shape, dense_strides(self.shape, self.layout), self.dtype, device, True


class ExciteContext(NamedTuple):
    backend: Backend
    norm: SqueezeContext
    activation: str | None  # the one that comes last
    slope: float
    wants_norm: bool  # whether squeeze's backward will follow
    wants_gate: bool
    wants_residual: bool

    def epilogue(self, residual: Buffer | None, image_scale: Buffer | None) -> Epilogue[Buffer]:
        """Return the whole op's epilogue, as the kernels take it, with whichever activation there is."""
        epilogue = self.norm.epilogue()
        if self.activation:
            epilogue.activation, epilogue.slope = self.activation, self.slope
        epilogue.residual = residual
        epilogue.image_scale = image_scale and as_vector(image_scale, self.norm.shape[0])
        return epilogue
