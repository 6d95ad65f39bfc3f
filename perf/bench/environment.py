"""Describes what produced a row: the GPU, the libraries and the code."""

import hashlib
import importlib
import subprocess
from pathlib import Path

import torch

import gpu_nn2d

_PACKAGE = Path(gpu_nn2d.__file__).parent


def setup_columns(gpu: str) -> dict[str, str]:
    return {"gpu": gpu, "versions": _versions(), "commit": _commit(), "source": _source_digest()}


def _versions() -> str:
    versions = {"torch": torch.__version__, "cuda": torch.version.cuda}
    versions["cudnn"] = str(torch.backends.cudnn.version())
    # Older rows were timed without this flag. Listing it gives them another setup, so they are not resumed.
    versions["cudnn.benchmark"] = "True"
    for name in ("triton", "cupy", "gpu_nn2d"):
        try:
            versions[name] = importlib.import_module(name).__version__
        except ImportError:
            versions[name] = None
    return " ".join(f"{name}={version}" for name, version in versions.items())


def _commit() -> str:
    command = ["git", "setup_columns", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.run(
            command, cwd=_PACKAGE, capture_output=True, text=True, check=True
        ).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def _source_digest() -> str:
    """Return a hash of the package's sources.

    Unlike the commit, it changes with uncommitted edits, so a resumed run never mixes two versions of a
    kernel.
    """
    folders = _PACKAGE, _PACKAGE / "triton_kernels"
    paths = {path.resolve() for folder in folders for path in folder.rglob("*")}
    sources = sorted(path.read_bytes() for path in paths if path.suffix in (".py", ".cu", ".cuh"))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12]
