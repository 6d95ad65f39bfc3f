"""Plans cross-entropy. `softmax/plan.py` chooses the algorithm, tile and grid of both passes.

Forward has one more choice, because it has no use for a logit once it has added it up. With an NCHW tensor
that has a tile of pixels for every SM, it *streams*: a tile is a single channel, and a step loads a few
tiles. Each thread then has all channels of its own pixels, and no reduction crosses threads. With 150 classes
that takes less than half the instructions of softmax's tile.

A sum or a mean takes a second launch, of one program, which adds up a partial from each program of the first.
"""

from ..._gpu import Gpu
from .. import unspecialized
from ..matrix import PixelMatrix
from ..planning import Launch, best_tile_length
from ..softmax.arguments import SoftmaxAlgorithm
from ..softmax.plan import SoftmaxProblem, SoftmaxTiling, choose_tiling, plan_launch
from .kernels import backward_kernel, finish_kernel, forward_kernel

_STREAM_WARPS = 4
# The channels of a step, in order of preference. Each is a 16-byte load that a thread has in flight.
_STREAM_STEPS = (6, 5, 7, 4)
_TWO_SWEEP_STEP_TILES = 2  # of softmax's tile, which makes 32 values for each thread
# The second launch reads this many partials at once, which is 128 bytes a thread. An H100's plans leave
# at most 8,448, so it waits for memory at most three times.
_FINISH_PARTIALS, _FINISH_WARPS = 4096, 8


def plan_forward(
    x: PixelMatrix, labels: PixelMatrix, itemsize: int, gpu: Gpu, *, reduces: bool, smooths: bool
) -> Launch:
    problem = SoftmaxProblem((x,), itemsize, holds_more=True, maps=(labels,), writes_partials=reduces)
    tiling, step_tiles = _forward_tiling(problem, gpu, smooths)
    arguments = dict(
        x_strides=x.encoded_strides,
        label_strides=labels.encoded_strides,
        X=x.access,
        STEP_TILES=step_tiles,
        SMOOTHS=smooths,
    )
    return plan_launch(forward_kernel, problem, tiling, gpu, arguments)


def plan_finish(partials: int) -> Launch:
    arguments = dict(partial_count=unspecialized.encode(partials), PARTIALS=_FINISH_PARTIALS)
    return Launch.of(finish_kernel, programs=1, warps=_FINISH_WARPS, arguments=arguments)


def plan_backward(
    grad: PixelMatrix | None,
    x: PixelMatrix,
    labels: PixelMatrix,
    grad_input: PixelMatrix,
    itemsize: int,
    gpu: Gpu,
    *,
    smooths: bool,
) -> Launch:
    """`grad` is None if one value serves all pixels."""
    problem = SoftmaxProblem(
        (x, grad_input), itemsize, holds_more=True, maps=(labels, grad) if grad else (labels,)
    )
    arguments = dict(
        grad_strides=grad and grad.encoded_strides,
        x_strides=x.encoded_strides,
        label_strides=labels.encoded_strides,
        grad_input_strides=None if grad_input == x else grad_input.encoded_strides,
        X=x.access,
        GRAD_INPUT=grad_input.access,
        SMOOTHS=smooths,
    )
    return plan_launch(backward_kernel, problem, _softmax_tiling(problem, gpu, smooths), gpu, arguments)


def _softmax_tiling(problem: SoftmaxProblem, gpu: Gpu, smooths: bool) -> SoftmaxTiling:
    tiling = choose_tiling(problem, gpu)
    spreads_banks = problem.suits_flat_path and problem.itemsize == 2
    is_awkward = problem.has_short_nchw_vectors or bool(problem.channels_last)
    would_spill = smooths or (tiling.algorithm.register_tiles == 0 and is_awkward)
    return tiling._replace(
        algorithm=tiling.algorithm._replace(spreads_banks=spreads_banks),
        fits_128=tiling.fits_128 and not would_spill,
    )


def _forward_tiling(problem: SoftmaxProblem, gpu: Gpu, smooths: bool) -> tuple[SoftmaxTiling, int]:
    """Return the tiling, and how many tiles of channels a step takes."""
    (x,) = problem.matrices
    # A thread takes 16 bytes of a channel, but at most 4 elements if each needs an address of its own.
    thread_pixels = min(16 // problem.itemsize, 4 if problem.has_short_nchw_vectors else 8)
    pixels = 32 * _STREAM_WARPS * thread_pixels
    if problem.channels_last or x.pixel_count < gpu.sm_count * pixels:
        tiling = _softmax_tiling(problem, gpu, smooths)
        return tiling, tiling.algorithm.register_tiles or _TWO_SWEEP_STEP_TILES
    fits = x.channels <= max(_STREAM_STEPS)
    step_tiles = x.channels if fits else best_tile_length(x.channels, _STREAM_STEPS, min_utilization=0.95)
    algorithm = SoftmaxAlgorithm(register_tiles=step_tiles if fits else 0)
    return SoftmaxTiling(
        channels=1, pixels=pixels, warps=_STREAM_WARPS, algorithm=algorithm, fits_128=not (smooths or fits)
    ), step_tiles
