"""The layers as functions."""

from ._ops.cross_entropy import cross_entropy
from ._ops.lrn import cross_map_lrn2d, local_response_norm
from ._ops.norm_functions import batch_norm, frozen_batch_norm, group_norm, instance_norm
from ._ops.pad import reflection_pad2d, replication_pad2d
from ._ops.pool import adaptive_avg_pool2d
from ._ops.softmax import softmax2d

__all__ = [
    "adaptive_avg_pool2d",
    "batch_norm",
    "cross_entropy",
    "cross_map_lrn2d",
    "frozen_batch_norm",
    "group_norm",
    "instance_norm",
    "local_response_norm",
    "reflection_pad2d",
    "replication_pad2d",
    "softmax2d",
]
