"""Plans cross-entropy. `softmax/plan.py` chooses the algorithm, tile and grid of both passes.

A sum or a mean takes a second launch, of one program, which adds up a partial from each program of the first.
"""

from ..._gpu import Gpu
from .. import unspecialized
from ..matrix import Access, PixelMatrix
from ..planning import Launch
from ..softmax.plan import SoftmaxProblem, plan_launch
from .kernels import backward_kernel, finish_kernel, forward_kernel

# The second launch reads this many partials at once, which is 128 bytes a thread. An H100's plans leave at
# most 8,448, so it waits for memory three times at most.
_FINISH_PARTIALS, _FINISH_WARPS = 4096, 8


def plan_forward(
    x: PixelMatrix, labels: PixelMatrix, itemsize: int, gpu: Gpu, *, reduces: bool, smooths: bool
) -> Launch:
    problem = SoftmaxProblem((x,), itemsize, maps=(labels,), writes_partials=reduces)
    arguments = dict(
        x_strides=x.encoded_strides,
        label_strides=labels.encoded_strides,
        X=x.access,
        LABELS=_map_access(labels),
        SMOOTHS=smooths,
    )
    return plan_launch(forward_kernel, problem, gpu, arguments)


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
    problem = SoftmaxProblem((x, grad_input), itemsize, maps=(labels, grad) if grad else (labels,))
    arguments = dict(
        grad_strides=grad and grad.encoded_strides,
        x_strides=x.encoded_strides,
        label_strides=labels.encoded_strides,
        grad_input_strides=None if grad_input == x else grad_input.encoded_strides,
        GRAD=grad and _map_access(grad),
        X=x.access,
        LABELS=_map_access(labels),
        GRAD_INPUT=grad_input.access,
        SMOOTHS=smooths,
    )
    return plan_launch(backward_kernel, problem, gpu, arguments)


def _map_access(values: PixelMatrix) -> Access:
    """Two labels fill a 16-byte access. Knowing of longer vectors would only compile more variants."""
    return values.access._replace(vector=min(values.access.vector, 2))
