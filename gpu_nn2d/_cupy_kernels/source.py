"""Names the kernels, and reads their source."""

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
    name: str  # as C++ spells it


def instantiate(file: str, template: str, *arguments: torch.dtype | int | bool) -> Kernel:
    spelled = (_C_TYPES[a] if isinstance(a, torch.dtype) else str(a).lower() for a in arguments)
    return Kernel(file, f"{template}<{', '.join(spelled)}>")


@functools.cache
def read(file: str) -> str:
    """Return a file with each header pasted in once. CuPy's cache key does not see included files."""
    seen = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = (resources.files(__package__) / name).read_text(encoding="utf-8")
        return _INCLUDE.sub(lambda match: expand(match[1]), text)

    return expand(file)
