"""Names the instantiations of the kernel templates, and reads their CUDA source."""

import functools
import re
from importlib import resources
from typing import NamedTuple

import torch

OPTIONS = ("--std=c++17",)

_C_TYPES = {torch.float16: "Half", torch.bfloat16: "BFloat", torch.float32: "float", torch.float64: "double"}
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


class Kernel(NamedTuple):
    """One instantiation of a kernel template."""

    file: str  # relative to this package
    name: str  # as C++ spells it, such as "pool_reduce<Half, 8, true>"


def instantiate(file: str, template: str, *arguments: torch.dtype | int | bool) -> Kernel:
    """Name the kernel `template<arguments>`, which `file` defines."""
    spelled = (_C_TYPES[a] if isinstance(a, torch.dtype) else str(a).lower() for a in arguments)
    return Kernel(file, f"{template}<{', '.join(spelled)}>")


@functools.cache
def read(file: str) -> str:
    """Return a file's text, with each header pasted in where it is first included.

    CuPy's disk cache is keyed on this text, and would not notice a change in a header that the compiler
    included itself. All paths are relative to this package, and headers need no include guards.
    """
    seen = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = (resources.files(__package__) / name).read_text(encoding="utf-8")
        return _INCLUDE.sub(lambda match: expand(match[1]), text)

    return expand(file)
