"""The wheel, built from the sdist's files and used outside the checkout."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.offline

ROOT = Path(__file__).parents[1]

USE_A_MODEL = """
import copy, sys, torch, gpu_nn2d
from torch import nn
assert gpu_nn2d.__file__.startswith(sys.argv[1])
stock = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), nn.ReplicationPad2d(1), nn.AdaptiveAvgPool2d(2))
model, x = gpu_nn2d.fuse(copy.deepcopy(stock)), torch.randn(2, 4, 5, 5)
torch.testing.assert_close(model(x), stock(x))
model(x).sum().backward()
assert {row.backend for row in gpu_nn2d.explain(model, x)} == {sys.argv[2]}
"""


def python(*arguments, cwd, **environment):
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build(kind, source):
    python("-c", f"from setuptools import build_meta; build_meta.build_{kind}('dist')", cwd=source)
    (built,) = (source / "dist").glob("*.whl" if kind == "wheel" else "*.tar.gz")
    return built


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """As on Windows, where git writes a link as a text file."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("gpu_nn2d", "triton_kernels"):
        shutil.copytree(
            ROOT / name, folder / name, ignore=shutil.ignore_patterns("triton_kernels", "__pycache__")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    (folder / "gpu_nn2d/triton_kernels").write_text("../triton_kernels")
    return folder


@pytest.fixture(scope="module")
def wheel(checkout):
    return zipfile.ZipFile(build("wheel", checkout))


@pytest.fixture
def site(wheel, tmp_path):
    """The installed wheel, beside another project's `triton_kernels`."""
    wheel.extractall(tmp_path)
    (tmp_path / "triton_kernels.py").write_text("raise ImportError('this is another project')")
    return tmp_path


def test_the_wheel_holds_every_source_file_and_nothing_else(wheel):
    sources = {
        f"{prefix}{path.relative_to(ROOT).as_posix()}"
        for prefix, folder in [("", "gpu_nn2d"), ("gpu_nn2d/", "triton_kernels")]
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".cu", ".cuh", ".typed")
    }
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == sources


def test_the_sdist_builds_the_same_wheel(checkout, wheel, tmp_path):
    with tarfile.open(build("sdist", checkout)) as sdist:
        sdist.extractall(tmp_path)
    (source,) = tmp_path.iterdir()
    assert sorted(zipfile.ZipFile(build("wheel", source)).namelist()) == sorted(wheel.namelist())


def test_the_installed_kernels_run_in_tritons_interpreter(site):
    python("-c", USE_A_MODEL, str(site), "triton", cwd=site, GPU_NN2D_BACKEND="triton", TRITON_INTERPRET="1")


def test_everything_runs_without_triton_and_cupy(site):
    absent = "import sys; sys.modules.update(triton=None, cupy=None)\n"
    self_check = "import runpy; del sys.argv[1:]; runpy.run_module('gpu_nn2d', run_name='__main__')"
    output = python("-c", absent + USE_A_MODEL + self_check, str(site), "torch", cwd=site)
    assert "triton  unavailable: Triton does not import" in output
    assert "All checks passed" in output
