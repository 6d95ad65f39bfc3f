"""The rules of the source's layout that docs/architecture.md states."""

import ast
import graphlib
import importlib.util
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = {
    ".".join([*prefix, *path.relative_to(ROOT).with_suffix("").parts]): path
    for prefix, folder in [((), "gpu_nn2d"), (("gpu_nn2d",), "triton_kernels")]
    for path in (ROOT / folder).rglob("*.py")
}


def _imports(module):
    """Yield the package's modules that this one imports, at its top or inside a function."""
    for node in ast.walk(ast.parse(SOURCES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            home = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), module.rpartition(".")[0]
            )
            for alias in node.names:
                named = f"{home}.{alias.name}"
                candidates = named, f"{named}.__init__", home, f"{home}.__init__"
                yield next(candidate for candidate in candidates if candidate in SOURCES)


def test_no_imports_form_a_circle():
    order = list(
        graphlib.TopologicalSorter({module: set(_imports(module)) for module in SOURCES}).static_order()
    )
    assert order.index("gpu_nn2d.modules") < order.index("gpu_nn2d._convert")


def test_one_file_names_torchs_private_extension():
    users = [module for module, path in SOURCES.items() if "torch._C" in path.read_text(encoding="utf-8")]
    assert users == ["gpu_nn2d._torch_private"]


def test_every_file_of_triton_code_imports_the_language():
    """Triton's interpreter finds what to patch through that import. Compiled code does not need it."""
    texts = {module: path.read_text(encoding="utf-8") for module, path in SOURCES.items()}
    kernels = {module for module, text in texts.items() if "\n@triton.jit" in text}
    assert kernels
    assert {module for module in kernels if "import triton.language as tl" not in texts[module]} == set()
