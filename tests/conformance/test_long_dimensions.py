"""One dimension far above 65,535, the limit of a grid's second and third axes.

The NumPy references loop over channels, so these results are held against the torch backend in float64.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch

from gpu_nn2d.triton_kernels import device
from tests.support import targets
from tests.support.checks import BatchNormCase, LayerCase
from tests.support.tensors import array, assert_matches

LONG = 100_000
_MOST_PROGRAMS = 64  # more than any launch here has whose results another launch adds up


def cases(shape):
    yield BatchNormCase(shape if shape[1] == 1 else (2, LONG, 2, 2), activation="silu")
    yield LayerCase("local_response_norm", shape, (2, 0.7, 0.75, 1.2))
    yield LayerCase("cross_map_lrn2d", shape, (3, 0.7, 0.75, 1.2))
    yield LayerCase("softmax2d", shape if shape[1] > 1 else (shape[0], 2, *shape[2:]))
    yield LayerCase("replication_pad2d", shape, ((1, 0, 0, 0),))
    yield LayerCase("adaptive_avg_pool2d", shape, ((1, shape[3] // 3 + 2),))


@contextmanager
def interpreting_the_ends(shape):
    """Of a long grid, run only the first and the last program. What the others would write stays NaN."""
    from triton.runtime.interpreter import interpreter_builder as builder

    from perf.triton_interpreter import gpu_arithmetic

    def launch(plan, index, *arguments):
        chosen = range(plan.programs) if plan.programs <= _MOST_PROGRAMS else (0, plan.programs - 1)

        def choose(x, y, z):
            builder.grid_dim, builder.grid_idx = (plan.programs, 1, 1), (chosen[x], 0, 0)

        with gpu_arithmetic(), mock.patch.object(builder, "set_grid_idx", choose):
            plan.kernel[(len(chosen),)](*arguments, *plan.arguments)

    # A "large" input gets tiles of more channels, which shortens the loops over them.
    gpu = device.H100._replace(large_bytes=0) if shape[1] == LONG else device.H100
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(device, launch=launch, describe=lambda index: gpu))
        torch.use_deterministic_algorithms(True)  # which fills new tensors with NaN
        stack.callback(torch.use_deterministic_algorithms, False)
        yield


def output_and_gradient(case, where):
    torch.manual_seed(0)
    results = case.run(where)
    if isinstance(case, BatchNormCase):
        return results[1]["output"], results[1]["input"]
    return results[1], results[3]


@pytest.mark.parametrize(
    "case",
    [case for shape in [(LONG, 1, 1, 1), (1, LONG, 1, 1), (1, 1, 1, LONG)] for case in cases(shape)],
    ids=str,
)
def test_matches_torch_ops(kernel_target, case):
    ends_only = kernel_target.name == "triton" and not targets.HAS_GPU
    with interpreting_the_ends(case.shape) if ends_only else ExitStack():
        results = output_and_gradient(case, kernel_target.device)
    assert [call.backend for call in kernel_target.calls] == [kernel_target.name] * 2
    with targets.activate("torch"):
        exact = output_and_gradient(case._replace(dtype=torch.float64), "cpu")

    for actual, expected in zip(results, exact, strict=True):
        compared = ~actual.isnan().cpu() if ends_only else torch.ones_like(expected, dtype=torch.bool)
        assert compared.flatten()[[0, -1]].all()
        assert_matches(actual.cpu()[compared], array(expected[compared]), scale=expected.abs().max().item())
