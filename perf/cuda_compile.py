"""Compiles the CuPy backend's kernels with no GPU and no driver, and reads the result."""

import functools
import re
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from gpu_nn2d._cupy_kernels import source
from gpu_nn2d._cupy_kernels.source import Kernel

# CuPy adds the first two to every compilation. The last makes the assembler report its resources.
_OPTIONS = ("-ftz=true", "--device-as-default-execution-space", "--ptxas-options=-v")

_ACCESS = re.compile(r"\b(ld|st)\.global(?:\.nc)?(?:\.v(\d))?\.[a-z](\d+)")
_ASYNC_COPY = re.compile(r"cp\.async\.\w+\.shared\.global .*, (\d+);")


class Compiled(NamedTuple):
    ptx: str
    cubin: bytes
    registers: int
    local_bytes: int  # of each thread: spills, and arrays that did not stay in registers

    @property
    def parameter_bytes(self) -> list[int]:
        """The size of each of the kernel's parameters."""
        declarations = self.ptx.split(".entry", 1)[1].split(")", 1)[0]
        found = re.findall(r"\.param .*?\.[a-z](\d+) [^\s\[]+(?:\[(\d+)\])?", declarations)
        return [int(bits) // 8 * int(count or 1) for bits, count in found]

    @property
    def load_widths(self) -> set[int]:
        """Bytes per instruction, for every load from global memory in the code."""
        return self._widths("ld") | set(map(int, _ASYNC_COPY.findall(self.ptx)))

    @property
    def store_widths(self) -> set[int]:
        return self._widths("st")

    def _widths(self, kind: str) -> set[int]:
        accesses = _ACCESS.findall(self.ptx)
        return {int(count or 1) * int(bits) // 8 for found, count, bits in accesses if found == kind}


@functools.cache
def compile_kernel(kernel: Kernel, architecture: int = 90) -> Compiled:
    """Compile one instantiation as CuPy would on a GPU of this compute capability."""
    program = _checked(
        nvrtc.nvrtcCreateProgram(source.read(kernel.file).encode(), kernel.file.encode(), 0, [], [])
    )
    try:
        _checked(nvrtc.nvrtcAddNameExpression(program, kernel.name.encode()))
        options = [option.encode() for option in (*source.OPTIONS, *_OPTIONS, f"-arch=sm_{architecture}")]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _output(program, "ProgramLog").decode()
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"{kernel.name} does not compile for sm_{architecture}:\n{log}")
        return Compiled(
            _output(program, "PTX").decode().rstrip("\0"),
            _output(program, "CUBIN"),
            max(map(int, re.findall(r"Used (\d+) registers", log))),
            max(map(int, re.findall(r"(\d+) bytes stack frame", log))),
        )
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _output(program: Any, kind: str) -> bytes:
    buffer = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)))
    _checked(getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer))
    return bytes(buffer)


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[-1]
