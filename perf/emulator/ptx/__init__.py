"""Executes PTX on CPU tensors, checks every access, and counts the traffic. It knows nothing of gpu_nn2d.

`parse` splits the text into instructions. `lower` translates each into micro-ops, by the rules in
`arithmetic` and `transfers`. The C++ in `core/` runs those a warp at a time, and `machine` calls it.
"""

from .counts import Counts, TensorTraffic
from .errors import Fault, Unsupported
from .machine import launch, parameter_sizes

__all__ = ["Counts", "Fault", "TensorTraffic", "Unsupported", "launch", "parameter_sizes"]
