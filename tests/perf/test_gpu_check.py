import time

import pytest

from perf import gpu_check, results
from perf.__main__ import main

pytestmark = pytest.mark.offline


def test_a_stage_that_hangs_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "_GRACE_SECONDS", 0)
    stage = gpu_check.Stage("hang", ["-c", "import signal; signal.pause()"], tmp_path)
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
    )
    monkeypatch.setattr(gpu_check, "QUICK_LAYERS", ("softmax_c21",))
    monkeypatch.setattr(gpu_check, "_cores", lambda: 0)
    monkeypatch.setattr(gpu_check, "_SELF_CHECK", ("-c", "import sys; print('a stand-in'); sys.exit(3)"))
    assert main(["gpu-check", str(suite), "--rehearse", "--output", str(tmp_path)]) == 1

    output = capsys.readouterr().out
    timing, self_check, tests = output.splitlines()[-3:]
    assert "passed" in timing
    assert "FAILED (exit 3)" in self_check and "a stand-in" in self_check
    assert "FAILED" in tests and "1 failed, 1 passed" in tests
    assert "::test_fails" in output and "nothing was timed" in output
    rows = results.read_folder(tmp_path)
    assert {row.contender for row in rows} == {"triton", "eager", "copy"}
    assert {(row.status, row.device_us) for row in rows} == {("rehearsed", None)}
