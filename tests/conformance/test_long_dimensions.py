"""One dimension far above 65,535, the limit of a grid's second and third axes.

The NumPy references loop over channels, so these results are held against the torch backend in float64.
"""

from contextlib import contextmanager, nullcontext

import pytest
import torch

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


def ends_of(blocks):
    """Of a long grid, the emulator runs only the first and the last program."""
    return range(blocks) if blocks <= _MOST_PROGRAMS else (0, blocks - 1)


@contextmanager
def filling_new_tensors_with_nan():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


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
@pytest.mark.parametrize("backend", targets.KERNEL_NAMES)
def test_matches_torch_ops(backend, case):
    ends_only = backend == "triton" and not targets.HAS_GPU
    with (
        targets.activate(backend, choose_blocks=ends_of if ends_only else None) as target,
        filling_new_tensors_with_nan() if ends_only else nullcontext(),
    ):
        results = output_and_gradient(case, target.device)
    assert [call.backend for call in target.calls] == [backend] * 2
    with targets.activate("torch"):
        exact = output_and_gradient(case._replace(dtype=torch.float64), "cpu")

    for actual, expected in zip(results, exact, strict=True):
        compared = ~actual.isnan().cpu() if ends_only else torch.ones_like(expected, dtype=torch.bool)
        assert compared.flatten()[[0, -1]].all()
        assert_matches(actual.cpu()[compared], array(expected[compared]), scale=expected.abs().max().item())
