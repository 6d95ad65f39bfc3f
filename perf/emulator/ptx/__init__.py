"""The executor: runs PTX on CPU tensors, checks every access, and counts the traffic.

It knows nothing of gpu_nn2d. PTX has hundreds of combinations of opcode, type and modifier, so Python first
reduces each instruction to one or more simple *micro-ops*, and C++ then executes only those:

    PTX text
       |  parse      splits the text into functions and instructions
       |  lower      resolves branches, inlines calls, and translates each instruction by the rules
       |             in `arithmetic` and `transfers`, which append micro-ops to a `builder.Builder`
    micro-ops
       |  machine    hands them, and the tensors' memory (`regions`), to the C++ core
       |  core/      runs them, one warp at a time; `native` builds and loads it
    counts           sums up the core's counters

For example, `mad.lo.u32 %i, %a, %b, %c` becomes the micro-ops `mullo.u32` and `add.u32`.
"""

from .counts import Counts, TensorTraffic
from .errors import Fault, Unsupported
from .machine import launch, parameter_sizes

__all__ = ["Counts", "Fault", "TensorTraffic", "Unsupported", "launch", "parameter_sizes"]
