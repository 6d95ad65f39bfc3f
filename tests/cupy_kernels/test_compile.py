"""What NVRTC makes of the kernels."""

import os
import re
from pathlib import Path

import pytest

from gpu_nn2d._cupy_kernels import source
from tests.cupy_kernels import variants

pytest.importorskip("cuda.bindings")

from perf.emulator import cubin
from perf.emulator.cupy_compiler import compile_kernel

pytestmark = pytest.mark.offline

# Kernels that move single elements: the merges, and instantiations with V = 1.
_SCALAR_KERNEL = re.compile(r"norm_statistics|norm_sums|pool_merge|cross_entropy_finish|, 1, ")
_16_BYTE_ACCESS = r"\.global(\.nc)?\.(v4\.[a-z]32|v2\.[a-z]64)"


def capabilities(kernel):
    """Some of the norms' kernels compile slowly, so older GPUs get only those nearest to spilling."""
    slow = re.fullmatch(r"batch_norm_(forward|backward)<.*, true>|group_norm_.*", kernel.name)
    if not slow or os.environ.get("EVERY_VARIANT"):
        return 75, 80, 90
    older = {"<Half, Half, 8": 75, "<Half, float, 8": 75, "backward<BFloat, BFloat, 8": 80}
    if kernel.name.startswith("group_norm"):
        older = {"<Half": 75, "<BFloat": 80}
    return *(capability for start, capability in older.items() if start in kernel.name), 90


@pytest.mark.parametrize(
    ("kernel", "capability"),
    [
        pytest.param(kernel, capability, id=f"{kernel.name.replace(' ', '')}-{capability}")
        for kernel in variants.ALL
        for capability in capabilities(kernel)
    ],
)
def test_compiles_cleanly(kernel, capability):
    ptx, machine_code = compile_kernel(kernel, capability)
    assert f".target sm_{capability}" in ptx
    assert cubin.resources(machine_code).spill_bytes == 0
    assert not re.search(r"\b(atom|red)\.\S*\.b?f(16|32|64)", ptx)
    if not _SCALAR_KERNEL.search(kernel.name):
        assert re.search(rf"ld{_16_BYTE_ACCESS}|cp\.async.*, 16;", ptx)
        stores_no_image = re.match(r"pool_reduce.*false|cross_entropy_forward", kernel.name)
        assert stores_no_image or re.search(f"st{_16_BYTE_ACCESS}", ptx)


def test_the_list_has_every_template():
    files = Path(source.__file__).parent.rglob("*.cu")
    defined = {name for file in files for name in re.findall(r"^KERNEL\(.*?\) (\w+)", file.read_text(), re.M)}
    assert defined == {kernel.name.split("<")[0] for kernel in variants.ALL}


def test_an_error_carries_the_compilers_log():
    with pytest.raises(RuntimeError, match=r"(?s)does not compile with .*sm_90.*no_such_type"):
        compile_kernel(source.Kernel("pad/kernels.cu", "pad_forward<no_such_type>"), 90)
