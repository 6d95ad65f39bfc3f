"""The layers as functions."""

from ._ops.batch_norm.forward import batch_norm
from ._ops.lrn import cross_map_lrn2d, local_response_norm
from ._ops.pad import replication_pad2d
from ._ops.pool import adaptive_avg_pool2d
from ._ops.softmax import softmax2d

__all__ = [
    "adaptive_avg_pool2d",
    "batch_norm",
    "cross_map_lrn2d",
    "local_response_norm",
    "replication_pad2d",
    "softmax2d",
]
