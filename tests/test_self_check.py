import subprocess
import sys
from pathlib import Path

import pytest

from gpu_nn2d import _self_check, reference
from gpu_nn2d._backends import choice
from gpu_nn2d._ops import prepared
from tests.support import targets

ROOT = Path(__file__).parents[1]


@pytest.fixture
def without_kernels(monkeypatch):
    for name in choice.LOADERS:
        monkeypatch.setitem(choice.LOADERS, name, lambda device, name=name: f"no {name} today")
    choice.resolve.cache_clear()
    prepared.forget()
    yield
    choice.resolve.cache_clear()
    prepared.forget()


def test_checks_every_layer_on_the_kernels(monkeypatch):
    pytest.importorskip("triton")
    if not targets.HAS_GPU:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    result = subprocess.run([sys.executable, "-m", "gpu_nn2d"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert sum(line.startswith("triton") and " ok " in line for line in result.stdout.splitlines()) == 12


def test_says_why_a_backend_is_unavailable(without_kernels, capsys):
    assert _self_check.main([]) == 0
    assert "cupy    unavailable: no cupy today" in capsys.readouterr().out
    assert _self_check.main(["--require-gpu"]) == 1
    assert "no kernel ran on a GPU" in capsys.readouterr().out


@pytest.mark.parametrize("wrong", [lambda x: x, lambda x: x * float("nan"), lambda x: 1 / 0])
def test_a_wrong_result_fails_and_the_rest_go_on(without_kernels, monkeypatch, capsys, wrong):
    monkeypatch.setattr(reference, "softmax2d", wrong)
    assert _self_check.main([]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1] for line in lines if line.startswith("torch") and "FAILED" in line] == [
        "Softmax2d"
    ]
    assert sum(" ok " in line for line in lines) == 11


def test_a_bad_setting_fails(without_kernels, monkeypatch, capsys):
    monkeypatch.setattr(choice.setting, "name", "tritan")
    assert _self_check.main([]) == 1
    assert "GPU_NN2D_BACKEND must be one of" in capsys.readouterr().out
