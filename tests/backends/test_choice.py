"""Which backend runs, and what the user is told when one cannot."""

import compileall
import os
import shutil
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import gpu_nn2d
from gpu_nn2d import _cupy_kernels, functional, use_backend
from gpu_nn2d._backends import choice, cupy_backend, log, triton_backend
from gpu_nn2d._ops import prepared
from tests.support import targets

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
PACKAGE = Path(gpu_nn2d.__file__).parent


@pytest.fixture(autouse=True)
def _forget_choices():
    choice.resolve.cache_clear()
    prepared.forget()
    yield
    choice.resolve.cache_clear()
    prepared.forget()


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A described machine on which both backends work, for a test to break."""
    cache = SimpleNamespace(dir=str(tmp_path / "triton"))
    triton = SimpleNamespace(knobs=SimpleNamespace(runtime=SimpleNamespace(interpret=False), cache=cache))
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "cupy"))
    monkeypatch.delenv("CUPY_CACHE_IN_MEMORY", raising=False)
    cupy = mock.Mock(__version__="14.2.0")
    cupy.cuda.runtime.runtimeGetVersion.return_value = 13020
    state = SimpleNamespace(
        cupy=cupy, triton=triton, capability=(9, 0), compiler="/usr/bin/gcc", start_driver=mock.Mock()
    )
    state.triton_kernels = pytest.importorskip("gpu_nn2d.triton_kernels")
    monkeypatch.setitem(sys.modules, "triton", triton)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(triton_backend.shutil, "which", lambda name: state.compiler)
    monkeypatch.setattr(triton_backend, "_start_driver", state.start_driver)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: state.capability)
    monkeypatch.setattr(torch.cuda, "device", mock.MagicMock())
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.version, "hip", None)
    return state


def uninstall(name):
    """The `machine` fixture puts the module back."""
    return lambda machine: sys.modules.__setitem__(name, None)


def _fail_to_import_cupy(machine):
    del sys.modules["cupy"]
    failure = ImportError("\n=====\nFailed to import CuPy.\n\nOriginal error: libcuda.so.1\n=====")
    machine.finder.find_spec.side_effect = lambda name, *_: _raise(failure) if name == "cupy" else None


def _raise(error):
    raise error


TRITON_FAULTS = {
    "missing": (uninstall("triton"), "Triton does not import"),
    "old card": (lambda m: setattr(m, "capability", (7, 5)), r"capability 8\.0 .* has 7\.5"),
    "no compiler": (lambda m: setattr(m, "compiler", None), "install gcc or set CC"),
    "no headers": (
        lambda m: m.start_driver.configure_mock(side_effect=OSError("Python.h")),
        r"Python's headers \(Python\.h\)",
    ),
}
INSTALL = r'pip install "gpu_nn2d\[cuda13\]"'
CUPY_FAULTS = {
    "missing": (uninstall("cupy"), f"CuPy is not installed; run: {INSTALL}"),
    "broken": (_fail_to_import_cupy, rf"does not import \(Failed to import CuPy\).*{INSTALL}"),
    "old": (lambda m: setattr(m.cupy, "__version__", "13.6.0"), f"13.6.0 is older than 14.*{INSTALL}"),
    "other CUDA": (
        lambda m: m.cupy.cuda.runtime.runtimeGetVersion.configure_mock(return_value=12090),
        f"built for CUDA 12 and torch for CUDA 13; run: pip uninstall cupy-cuda12x, then: {INSTALL}",
    ),
    "no NVRTC": (
        lambda m: m.cupy.RawModule.configure_mock(side_effect=OSError("libnvrtc.so.13 not found")),
        rf"cannot compile for cuda:0 \(libnvrtc.so.13 not found\).*{INSTALL}",
    ),
    "torch for CUDA 11": (
        lambda m: setattr(torch.version, "cuda", "11.8"),
        "CUDA 12 or 13, and this one is for CUDA 11",
    ),
}


def test_auto_prefers_triton(machine):
    assert choice.resolve("auto", CUDA) == ("triton", machine.triton_kernels, "")
    assert choice.resolve("cupy", CUDA) == ("cupy", _cupy_kernels, "")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fault", TRITON_FAULTS)
def test_without_triton_auto_takes_cupy_quietly(machine, fault):
    damage, reason = TRITON_FAULTS[fault]
    damage(machine)
    assert choice.resolve("auto", CUDA) == ("cupy", _cupy_kernels, "")
    with pytest.raises(RuntimeError, match=f"cannot use the triton backend: .*{reason}"):
        choice.resolve("triton", CUDA)


@pytest.mark.parametrize("fault", CUPY_FAULTS)
def test_with_neither_auto_warns_once_and_says_what_to_install(machine, monkeypatch, fault):
    machine.finder = mock.Mock(**{"find_spec.return_value": None})
    monkeypatch.setattr(sys, "meta_path", [machine.finder, *sys.meta_path])
    machine.compiler = None
    damage, reason = CUPY_FAULTS[fault]
    damage(machine)
    with pytest.warns(UserWarning, match=f"torch ops on cuda:0.*install gcc.*{reason}") as caught:
        backends = [choice.resolve("auto", CUDA) for _ in range(3)]
    assert len(caught) == 1
    assert {(backend.name, backend.kernels) for backend in backends} == {("torch", None)}
    with pytest.raises(RuntimeError, match=f"cannot use the cupy backend: .*{reason}"):
        choice.resolve("cupy", CUDA)


def test_a_cache_that_cannot_be_written_is_named(machine, tmp_path):
    (tmp_path / "triton").touch()  # A file in the folder's place stops root too.
    assert choice.resolve("auto", CUDA).name == "cupy"
    assert choice.resolve("triton", CUDA).name == "triton"  # Its kernels may all be there.

    choice.resolve.cache_clear()
    shutil.rmtree(tmp_path / "cupy")
    (tmp_path / "cupy").touch()
    with pytest.warns(UserWarning, match="Triton cannot write.*TRITON_CACHE_DIR.*CUPY_CACHE_DIR"):
        assert choice.resolve("auto", CUDA).name == "torch"

    machine.start_driver.side_effect = machine.cupy.RawModule.side_effect = PermissionError
    for name in choice.LOADERS:
        with pytest.raises(RuntimeError, match=f"cannot write to its cache, {tmp_path / name}"):
            choice.resolve(name, CUDA)


def test_the_advice_follows_torchs_cuda_version(machine):
    torch.version.cuda = "12.8"
    uninstall("cupy")(machine)
    assert 'pip install "gpu_nn2d[cuda12]"' in cupy_backend.load(CUDA)


def test_rocm_runs_torch_ops(machine):
    torch.version.cuda, torch.version.hip = None, "7.0"
    with pytest.warns(UserWarning, match="ROCm.*not built for CUDA"):
        assert choice.resolve("auto", CUDA).name == "torch"


@pytest.mark.parametrize("name", ["triton", "cupy"])
def test_a_named_backend_refuses_a_cpu_tensor(machine, name):
    with use_backend(name), pytest.raises(RuntimeError, match=f"{name} backend: the tensor is on cpu"):
        functional.softmax2d(torch.ones(1, 2, 3, 3))


def test_the_interpreter_takes_cpu_tensors_only_when_named(machine):
    machine.triton.knobs.runtime.interpret = True
    assert choice.resolve("triton", CPU).kernels is machine.triton_kernels
    assert choice.resolve("auto", CPU).kernels is None


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_auto_runs_other_devices_on_torch_ops_quietly(device):
    with warnings.catch_warnings(), use_backend("auto"), log.recording() as calls:
        warnings.simplefilter("error")
        functional.softmax2d(torch.ones(1, 2, 3, 3, device=device))
    assert calls == [("softmax", "torch", f"the tensor is on {device}")]


def test_uncovered_dtypes_run_on_torch_ops_under_any_name():
    with use_backend("cupy"), log.recording() as calls:
        y = functional.replication_pad2d(torch.ones(1, 2, 3, 3, dtype=torch.int32), 1)
    assert (y.shape, [call.backend for call in calls]) == ((1, 2, 5, 5), ["torch"])


def test_use_backend_nests_and_restores_after_an_error():
    default = choice.setting.name
    with use_backend("cupy"):
        with pytest.raises(KeyError), use_backend("torch"):
            assert choice.setting.name == "torch"
            raise KeyError
        assert choice.setting.name == "cupy"
    assert choice.setting.name == default


@pytest.mark.parametrize("name", ["cuda", "Triton", "", None])
def test_an_unknown_name_is_refused(name):
    with pytest.raises(ValueError, match="'auto', 'triton', 'cupy', 'torch', not"), use_backend(name):
        pass


def test_each_thread_has_its_own_setting():
    names, together = ("triton", "cupy", "torch"), threading.Barrier(3, timeout=60)

    def settings(name):
        before = choice.setting.name
        with use_backend(name):
            together.wait()
            return before, choice.setting.name

    default = choice.setting.name
    with use_backend("torch"), ThreadPoolExecutor(3) as pool:
        assert list(pool.map(settings, names)) == [(default, name) for name in names]


def test_backward_keeps_the_backend_of_its_forward(kernel_target):
    x = torch.randn(2, 4, 3, 3, device=kernel_target.device, requires_grad=True)
    losses = [functional.softmax2d(x).square().sum() for _ in range(2)]
    with use_backend("torch"):
        losses[0].backward()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(losses[1].backward).result()
    kernel_target.assert_ran(*["softmax"] * 2, *["softmax_backward"] * 2)
    assert len(kernel_target.launches) == 4


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_auto_never_hides_a_failed_launch(monkeypatch, direction):
    kernels = mock.Mock(bind=lambda schedule, upcoming: [])
    failure = mock.Mock(side_effect=RuntimeError("illegal memory access"))
    getattr(kernels, f"softmax_{direction}").side_effect = lambda schedule, *buffers: schedule.call(failure)
    monkeypatch.setattr(choice, "_first_usable", lambda device: choice.Backend("cupy", kernels))
    x = torch.ones(1, 2, 3, 3, requires_grad=True)
    for _ in range(2):
        with (
            use_backend("auto"),
            log.recording() as calls,
            pytest.raises(RuntimeError, match="illegal memory"),
        ):
            functional.softmax2d(x).sum().backward()
        assert {call.backend for call in calls} == {"cupy"}


@pytest.mark.gpu
def test_a_gpu_gets_kernels_by_default():
    assert choice.resolve("auto", torch.empty(0, device=targets.DEVICE).device).kernels is not None


def python(code, backend, root=PACKAGE.parent):
    environment = {**os.environ, "GPU_NN2D_BACKEND": backend}
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=root, capture_output=True, text=True
    )


@pytest.mark.offline
def test_import_reads_the_environment_and_loads_no_backend():
    code = (
        "import sys, torch, gpu_nn2d; from gpu_nn2d._backends.choice import setting;"
        "print(setting.name, 'triton' in sys.modules, 'cupy' in sys.modules, torch.cuda.is_initialized())"
    )
    result = python(code, " CuPy ")
    assert result.stdout.split() == ["cupy", "False", "False", "False"], result.stderr


@pytest.mark.offline
def test_a_bad_environment_variable_is_named_at_the_first_call():
    code = "import torch, gpu_nn2d; print('imported'); gpu_nn2d.Softmax2d()(torch.ones(1, 2, 2))"
    result = python(code, "fastest")
    assert result.stdout == "imported\n"
    assert "ValueError: GPU_NN2D_BACKEND must be one of" in result.stderr


@pytest.mark.offline
@pytest.mark.parametrize("has_cuda_files", [True, False])
def test_an_app_without_source_files_falls_back(tmp_path, has_cuda_files):
    pytest.importorskip("triton")
    ignored = shutil.ignore_patterns("__pycache__", *([] if has_cuda_files else ["*.cu", "*.cuh"]))
    package = shutil.copytree(PACKAGE, tmp_path / "gpu_nn2d", ignore=ignored)
    compileall.compile_dir(package, quiet=1, legacy=True)
    for source in package.rglob("*.py"):
        source.unlink()
    code = (
        "import torch; from gpu_nn2d._backends import choice, cupy_backend, triton_backend;"
        "triton_backend._compiled_obstacle = cupy_backend._obstacle = lambda device: None;"
        "print(choice.resolve('auto', torch.device('cuda', 0)).name)"
    )
    result = python(code, "auto", tmp_path)
    assert result.stdout.split() == ["cupy" if has_cuda_files else "torch"], result.stderr
    if not has_cuda_files:
        assert "whose .py files" in result.stderr and "whose .cu and .cuh files" in result.stderr
