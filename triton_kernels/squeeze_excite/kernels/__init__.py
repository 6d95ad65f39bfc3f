"""Squeeze-excite's kernels, one file for each half of each pass. They share these names:

    centred = x - mean
    z       = centred * scale + shift        batch norm
    a       = activation(z)                  or z, unless the activation comes first
    means   = a's mean over each plane       squeeze's result
    factor  = gate * image_scale             one for each plane
    v       = a * factor + residual
    y       = activation(v)                  or v, if the activation came first; excite's result

Only x and y are stored. Each sweep computes `a` again from x. `dz` is the gradient of z, and so on.
"""

from .excite import excite_kernel
from .excite_backward import PlaneSums, finish_plane_sums_kernel, plane_sums_kernel
from .squeeze import finish_means_kernel, means_from_moments_kernel, means_kernel
from .squeeze_backward import channel_sums_kernel, gradient_kernel

__all__ = [
    "PlaneSums",
    "channel_sums_kernel",
    "excite_kernel",
    "finish_means_kernel",
    "finish_plane_sums_kernel",
    "gradient_kernel",
    "means_from_moments_kernel",
    "means_kernel",
    "plane_sums_kernel",
]
