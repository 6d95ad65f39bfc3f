import re
import time

import pytest

from perf.__main__ import main
from perf.bench import results
from perf.gpu_check import run as gpu_check
from perf.gpu_check import stages

pytestmark = pytest.mark.offline


def test_a_stage_that_hangs_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "GRACE_SECONDS", 0)
    stage = stages.Stage("hang", ["-c", "import signal; signal.pause()"], tmp_path)
    assert stage.finish(time.monotonic()).result == "TIMED OUT"
    assert stage.process.wait() != 0


def test_a_rehearsal_carries_on_past_a_failure_and_ends_on_the_table(tmp_path, monkeypatch, capsys):
    suite = tmp_path / "test_made_up.py"
    suite.write_text(
        "import pytest\n"
        "def test_passes(): assert True\n"
        "def test_fails(): assert False\n"
        "@pytest.mark.offline\n"
        "def test_left_out(): assert False\n"
        "@pytest.mark.parametrize('n', range(2))\n"
        "def test_needs_more(n): pytest.importorskip('no_such_samples')\n"
    )
    absent = tmp_path / "test_absent.py"
    absent.write_text("import pytest\npytest.skip('a whole file', allow_module_level=True)\n")
    monkeypatch.setattr(gpu_check, "QUICK_LAYERS", ("softmax_c21",))
    monkeypatch.setattr(gpu_check, "cores", lambda: 0)
    monkeypatch.setattr(gpu_check, "_SELF_CHECK", ("-c", "import sys; print('a stand-in'); sys.exit(3)"))
    assert main(["gpu-check", str(suite), str(absent), "--rehearse", "--output", str(tmp_path)]) == 1

    output = capsys.readouterr().out
    timing, self_check, tests = output.splitlines()[-3:]
    assert "passed" in timing
    assert "FAILED (exit 3)" in self_check and "a stand-in" in self_check
    assert "FAILED" in tests and "1 failed, 1 passed" in tests
    assert "::test_fails" in output and "nothing was timed" in output
    assert re.search(r"^- could not import 'no_such_samples'.*: 2 in \S*test_made_up$", output, re.MULTILINE)
    assert re.search(r"^- a whole file: all in \S*test_absent$", output, re.MULTILINE)
    rows = results.read_folder(tmp_path)
    assert {row.contender for row in rows} == {"triton", "cupy", "eager", "copy"}
    assert {(row.status, row.device_us) for row in rows} == {("rehearsed", None)}


def test_the_tests_that_need_a_gpu_come_first(request):
    on_gpu = [item.get_closest_marker("gpu") is not None for item in request.session.items]
    assert on_gpu == sorted(on_gpu, reverse=True)
