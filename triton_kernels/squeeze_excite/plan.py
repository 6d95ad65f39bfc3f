"""Plans squeeze-excite's sweeps. The table of launches leaves `_kernel` off the kernels' names.

    squeeze
      evaluation                    means, [finish_means]
      training, with an activation  batch norm's moments and finish_moments, means, [finish_means]
      training, without one         plane_moments, batch norm's finish_moments, means_from_moments
    excite                          excite
    excite's backward               plane_sums, [finish_plane_sums]
    squeeze's backward              channel_sums, gradient

A launch in brackets runs only if the planes were split, because they were too few to fill the GPU. Across
processes, the all-gather comes before `finish_moments`, and the all-reduce before `gradient`.
"""

from typing import Any

from ..._gpu import Gpu
from ..._norm_arguments import Epilogue
from ..._schedule import Buffer
from ..planes.tiling import Loop, PlaneTiling, Sweep, is_channels_last, plane_tiling
from ..planning import MAX_REGISTERS
from . import kernels

# A loop that reads one tensor takes twice the steps of one that reads two, to keep as many bytes in flight.
# A loop that computes an activation and only reads has the fewest instructions to spare.
_MEANS_LOOP = Loop(sums=1, half_dtype_steps=4, min_steps=12, min_efficiency=0.85)
_EXCITE_LOOP = Loop(sums=0, half_dtype_steps=4, min_steps=8, min_efficiency=0.6)
_TWO_INPUT_LOOP = Loop(sums=0, half_dtype_steps=2, min_steps=6, min_efficiency=0.6)
_ACTIVATED_SUMS_LOOP = Loop(sums=5, half_dtype_steps=2, min_steps=16, min_efficiency=0.88)
_LINEAR_SUMS_LOOP = _ACTIVATED_SUMS_LOOP._replace(min_efficiency=0.6)
# A sweep that computes an activation and sums spills at 128 registers under some compilers. The next step in
# occupancy is 168, or 12 warps on an SM. Only channels_last comes near that: there a thread has 8 planes,
# whose five sums and three factors alone take 64 registers.
_ACTIVATED_SUMS_REGISTERS = 168
_CHANNELS_LAST_ACTIVATED_SUMS_LOOP = _ACTIVATED_SUMS_LOOP._replace(resident_warps=12)

# With these, and with vectors, the sweeps are known to fit in the registers that the functions below name.
_SMALL_ACTIVATIONS = (None, "relu", "relu6", "silu", "hardswish")


def plan_means(x: Buffer, epilogue: Epilogue[Buffer], gpu: Gpu) -> Sweep:
    return _sweep(kernels.means_kernel, plane_tiling(x, _MEANS_LOOP, gpu), epilogue, fits=96)


def plan_excite(x: Buffer, epilogue: Epilogue[Buffer], gpu: Gpu) -> Sweep:
    residual = epilogue.residual
    tiling = plane_tiling(x, _EXCITE_LOOP if residual is None else _TWO_INPUT_LOOP, gpu, residual)
    padded_fits = 64 if residual is None else 128
    return _sweep(kernels.excite_kernel, tiling, epilogue, fits=96, padded_fits=padded_fits)


def plan_plane_sums(
    x: Buffer, grad_output: Buffer | None, epilogue: Epilogue[Buffer], gpu: Gpu, *, has_mask: bool
) -> Sweep:
    loop = _LINEAR_SUMS_LOOP
    if epilogue.activation_first:
        loop = _CHANNELS_LAST_ACTIVATED_SUMS_LOOP if is_channels_last(x) else _ACTIVATED_SUMS_LOOP
    tiling = plane_tiling(x, loop, gpu, grad_output, epilogue.residual)
    if epilogue.activation is None or has_mask:
        fits = 128
    elif not epilogue.activation_first:  # The loop also holds the gate, and perhaps the residual.
        fits = MAX_REGISTERS
    elif tiling.tile.steps == 1 and tiling.warps == 1 and tiling.tile.channels_last and x.itemsize == 2:
        fits = 96
    else:
        fits = _ACTIVATED_SUMS_REGISTERS
    return _sweep(kernels.plane_sums_kernel, tiling, epilogue, fits=fits)


def plan_gradient(x: Buffer, grad_v: Buffer | None, epilogue: Epilogue[Buffer], gpu: Gpu) -> Sweep:
    tiling = plane_tiling(x, _TWO_INPUT_LOOP, gpu, grad_v)
    return _sweep(kernels.gradient_kernel, tiling, epilogue, fits=96, padded_fits=80)


def _sweep(
    kernel: Any, tiling: PlaneTiling, epilogue: Epilogue[Buffer], *, fits: int, padded_fits: int | None = None
) -> Sweep:
    """`fits` is how many registers suffice for a simple variant of the kernel. Other variants get no limit.

    A variant is held to 128 where it can be, so that an SM holds 16 warps. Less pays only for small planes of
    a half type in channels_last, whose programs are single warps and too short to split. EfficientNet's
    128 x 1152 planes of 7x7 make 17.5 of those for each SM of an H100. At 96 registers, 20 fit in one wave.
    Padded NCHW planes make such programs too. `padded_fits` is their limit, with the activations of
    EfficientNet and MobileNetV3. At 80 registers an SM holds 24 of them, and at 64 its maximum of 32.
    """
    tile = tiling.tile
    is_simple = (
        tiling.is_simple and not tiling.has_strided_input and epilogue.activation in _SMALL_ACTIVATIONS
    )
    has_short_programs = tiling.itemsize == 2 and tiling.warps == 1
    if has_short_programs and tile.padded and padded_fits and epilogue.activation in ("silu", "hardswish"):
        fits = padded_fits
    elif not (has_short_programs and tile.channels_last):
        fits = max(fits, 128)
    return Sweep(tiling.launch(kernel, registers=fits if is_simple else MAX_REGISTERS), tiling)
