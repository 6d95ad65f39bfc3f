"""What NVRTC makes of the kernels."""

import re
from pathlib import Path

import pytest

from gpu_nn2d._cupy_kernels import source
from perf.cuda_compile import compile_kernel
from tests.cupy_kernels import variants
from tests.support.cupy_harness import build

pytestmark = pytest.mark.offline

_NARROW = re.compile(r"batch_norm_statistics|batch_norm_sums|pool_merge|, 1, ")


@pytest.mark.parametrize("architecture", [75, 80, 90])
@pytest.mark.parametrize("kernel", variants.ALL, ids=lambda kernel: kernel.name.replace(" ", ""))
def test_compiles_cleanly(kernel, architecture):
    compiled = compile_kernel(kernel, architecture)
    assert f".target sm_{architecture}" in compiled.ptx
    assert compiled.local_bytes == 0
    assert not re.search(r"\b(atom|red)\.\S*\.b?f(16|32|64)", compiled.ptx)
    # On every launch, the harness holds the host build's size against what Python packs.
    assert compiled.parameter_bytes == [build.kernel(source.read(kernel.file), kernel.name).argument_bytes()]
    if not _NARROW.search(kernel.name):
        assert 16 in compiled.load_widths
        assert 16 in compiled.store_widths or re.match(r"pool_reduce.*false", kernel.name)


def test_the_list_has_every_template():
    files = (Path(source.__file__).parent / "cuda").glob("*.cu")
    defined = {name for file in files for name in re.findall(r"^KERNEL\(.*?\) (\w+)", file.read_text(), re.M)}
    assert defined == {kernel.name.split("<")[0] for kernel in variants.ALL}


def test_an_error_carries_the_compilers_log():
    with pytest.raises(RuntimeError, match=r"(?s)does not compile for sm_90.*no_such_type"):
        compile_kernel(source.Kernel("pad.cu", "pad_forward<no_such_type>"))
