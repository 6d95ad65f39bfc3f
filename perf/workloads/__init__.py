"""The layers and shapes that are benchmarked and audited. `layers` builds the layer of each."""

from .catalog import (
    BACKENDS,
    DIRECTIONS,
    DTYPES,
    FUSED_GROUPS,
    LARGE_BYTES,
    LAYOUTS,
    LRN_LAYERS,
    Workload,
    load,
    matching,
)

__all__ = [
    "BACKENDS",
    "DIRECTIONS",
    "DTYPES",
    "FUSED_GROUPS",
    "LARGE_BYTES",
    "LAYOUTS",
    "LRN_LAYERS",
    "Workload",
    "load",
    "matching",
]
