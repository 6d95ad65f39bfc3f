"""Generated calls against the references. GPU_NN2D_CAMPAIGN=500 gives each test that many, and larger."""

import os
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st

from gpu_nn2d import reference
from tests.conformance import strategies
from tests.support import checks, targets
from tests.support.checks import OPS, SLOPE
from tests.support.tensors import array, assert_matches, random

_CAMPAIGN = int(os.environ.get("GPU_NN2D_CAMPAIGN") or 0)
_ELEMENTS = 30_000 if _CAMPAIGN else 2_000

generated = settings(
    max_examples=_CAMPAIGN or (4 if targets.THOROUGH else 2),
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],  # Shrinking would compile and execute hundreds more kernels.
    suppress_health_check=[HealthCheck.too_slow],
)
pytestmark = [
    pytest.mark.parametrize("backend", targets.KERNEL_NAMES),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, about NaN
]


def cases(function):
    if function == "batch_norm":
        return strategies.batch_norm_cases(_ELEMENTS)
    if function == "group_norm":
        return strategies.group_norm_cases(_ELEMENTS)
    return strategies.layer_cases(function, _ELEMENTS)


@contextmanager
def seeded_target(backend, data):
    torch.manual_seed(data.draw(st.integers(0, 2**16), label="seed"))
    with targets.activate(backend, data.draw(st.booleans(), label="small device")) as target:
        yield target


def run_in_any_memory(case, target, data):
    """Run `case` with drawn strides, offsets, NaNs and infinities in place of its layouts."""

    def drawn(shape, dtype, device, layout="nchw", **options):
        if len(shape) != 4:
            return random(shape, dtype, device, layout, **options)
        return data.draw(strategies.memories, label="memory").random(shape, dtype, device, layout)

    with mock.patch.object(checks, "random", drawn):
        results = case.run(target.device)
    assert {call.backend for call in target.calls} == {target.name}
    return results


def largest(values):
    return np.abs(values[np.isfinite(values)]).max(initial=0)


def assert_matches_where_finite(actual, expected, rounded_to=None, scale=0):
    """Whether a sum with an infinite term is NaN or inf depends on how it is factored, so either will do."""
    actual = actual.masked_fill(~actual.isfinite(), np.nan)
    expected = np.where(np.isfinite(expected), expected, np.nan)
    assert_matches(actual, expected, rounded_to, max(scale, largest(expected)))


@pytest.mark.parametrize("function", ["batch_norm", "group_norm", *OPS])
@generated
@given(data=st.data())
def test_finite_values_in_the_usual_layouts(backend, function, data):
    case = data.draw(cases(function))
    note(str(case))
    with seeded_target(backend, data) as target:
        case.check(target)


@pytest.mark.parametrize("function", OPS)
@generated
@given(data=st.data())
def test_any_values_in_any_memory(backend, function, data):
    case = data.draw(cases(function))
    with seeded_target(backend, data) as target:
        x, y, grad_output, grad_input = run_in_any_memory(case, target, data)

    assert_matches(y, getattr(reference, function)(array(x), *case.args))
    expected = getattr(reference, f"{function}_backward")(array(grad_output), array(x), *case.args)
    if function == "softmax2d":
        assert_matches_where_finite(grad_input, expected, case.dtype, largest(array(grad_output * y)))
    else:
        assert_matches_where_finite(grad_input, expected)


@generated
@given(data=st.data())
def test_any_values_in_any_memory_through_batch_norm(backend, data):
    case = data.draw(cases("batch_norm"))
    with seeded_target(backend, data) as target:
        before, results, grad_output = run_in_any_memory(case, target, data)

    options = {"training": case.training, "eps": 1e-3, "activation": case.activation, "negative_slope": SLOPE}
    expected = reference.batch_norm(**before, momentum=0.3, **options)
    assert_matches(results.pop("output"), expected.output)
    for name in ("running_mean", "running_var"):
        assert_matches_where_finite(results.pop(name), getattr(expected, name))

    grad = array(grad_output)
    expected = reference.batch_norm_backward(grad, **before, **options)
    for name, actual in results.items():
        summed = grad.size // grad.shape[1] if actual.dim() == 1 else 1
        rounded_to = case.dtype if name == "input" and "residual" in results else None
        assert_matches_where_finite(actual, getattr(expected, name), rounded_to, largest(grad) * summed**0.5)
