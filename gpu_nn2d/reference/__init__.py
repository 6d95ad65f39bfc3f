"""Float64 NumPy references, written from the formulas. Every backend is tested against them.

They take anything that `numpy.asarray` does, change no argument, and favour clarity over speed.
"""

from ._batch_norm import (
    BatchNormGradients,
    BatchNormResult,
    batch_norm,
    batch_norm_backward,
    prelu_weight_backward,
)
from ._cross_entropy import cross_entropy, cross_entropy_backward
from ._group_norm import group_norm, group_norm_backward, instance_norm, instance_norm_backward
from ._lrn import (
    cross_map_lrn2d,
    cross_map_lrn2d_backward,
    local_response_norm,
    local_response_norm_backward,
)
from ._max_pool import max_pool2d, max_pool2d_backward
from ._pad import reflection_pad2d, reflection_pad2d_backward, replication_pad2d, replication_pad2d_backward
from ._pool import adaptive_avg_pool2d, adaptive_avg_pool2d_backward
from ._softmax import softmax2d, softmax2d_backward
from ._squeeze_excite import (
    SqueezeExciteGradients,
    SqueezeExciteResult,
    squeeze_excite,
    squeeze_excite_backward,
)

__all__ = [
    "BatchNormGradients",
    "BatchNormResult",
    "SqueezeExciteGradients",
    "SqueezeExciteResult",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool2d_backward",
    "batch_norm",
    "batch_norm_backward",
    "cross_entropy",
    "cross_entropy_backward",
    "cross_map_lrn2d",
    "cross_map_lrn2d_backward",
    "group_norm",
    "group_norm_backward",
    "instance_norm",
    "instance_norm_backward",
    "local_response_norm",
    "local_response_norm_backward",
    "max_pool2d",
    "max_pool2d_backward",
    "prelu_weight_backward",
    "reflection_pad2d",
    "reflection_pad2d_backward",
    "replication_pad2d",
    "replication_pad2d_backward",
    "softmax2d",
    "softmax2d_backward",
    "squeeze_excite",
    "squeeze_excite_backward",
]
