"""The launchers name the fields of batch norm's structs as the kernels do, and in their order."""

import re

import pytest

from gpu_nn2d._cupy_kernels import source
from gpu_nn2d._cupy_kernels.batch_norm import launch as batch_norm


def leading_fields(file, struct):
    """Return the names of a struct's pointers and doubles, which come first."""
    body = re.search(rf"^struct {struct} {{\n(.*?)^}};", source.read(file), re.MULTILINE | re.DOTALL)[1]
    names = []
    for declaration in re.sub(r"//.*|using .*", "", body).split(";"):
        if not re.search(r"\*|Vector<|double ", declaration):
            return names
        names += re.findall(r"(\w+)\s*(?:,|$)", declaration)


@pytest.mark.parametrize(
    ("group", "file", "struct"),
    [
        (batch_norm.ForwardImages, "batch_norm/kernels/forward.cu", "Forward"),
        (batch_norm.Exchange, "batch_norm/kernels/forward.cu", "Statistics"),
        (batch_norm.ForwardLayer, "batch_norm/kernels/forward.cu", "Layer"),
        (batch_norm.BackwardImages, "batch_norm/kernels/backward.cu", "Backward"),
        (batch_norm.BackwardLayer, "batch_norm/kernels/backward.cu", "Layer"),
    ],
)
def test_a_group_mirrors_its_struct(group, file, struct):
    assert list(group._fields) == leading_fields(file, struct)
