"""Every documented way to start a command reaches it. The other files test what the commands do."""

import re
import runpy
import shlex
import sys

import pytest

from perf import __main__ as command_line
from perf.common.paths import CHECKOUT
from perf.memory import records
from perf.memory import run as saved_memory


def documented_commands():
    """Return the arguments of each `python -m perf ...` in the manual and the Makefile."""
    files = [CHECKOUT / "README.md", CHECKOUT / "Makefile", *(CHECKOUT / "docs").rglob("*.md")]
    text = "\n".join(file.read_text(encoding="utf-8") for file in files)
    found = {line.strip() for line in re.findall(r"-m perf ([a-z][^`&#\"\n]*)", text)}
    return sorted(line for line in found if "..." not in line)


@pytest.mark.parametrize("arguments", documented_commands())
def test_a_documented_command_line_is_accepted(arguments):
    assert command_line._parser().parse_args(shlex.split(arguments)).handler


@pytest.mark.parametrize(
    ("module", "given", "command"),
    [
        ("guard", ["--rounds", "3"], ["host", "resnet50", "--rounds", "3"]),
        ("saved_memory", [], ["saved-memory"]),
        ("saved_memory", ["resnet18", "vgg11"], ["saved-memory", "resnet18", "vgg11"]),
        ("sync_batch_norm", [], ["sync-batch-norm"]),
    ],
)
def test_a_module_is_another_name_for_a_command(monkeypatch, module, given, command):
    assert command_line._parser().parse_args(command).handler
    monkeypatch.setattr(sys, "argv", [module, *given])
    monkeypatch.setattr(command_line, "main", lambda arguments: arguments)
    with pytest.raises(SystemExit) as exit:
        runpy.run_module(f"perf.{module}", run_name="__main__")
    assert exit.value.code == command


def test_the_sync_benchmark_says_that_it_needs_torchrun(monkeypatch):
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    with pytest.raises(SystemExit, match="needs torchrun"):
        command_line.main(["sync-batch-norm"])


@pytest.mark.offline
def test_saved_memory_is_printed_and_stored_only_on_request(stored, monkeypatch, capsys):
    pytest.importorskip("torchvision")
    monkeypatch.setattr(saved_memory, "MODELS", ("resnet18",))
    path, command = stored / records.FILE_NAME, ["saved-memory", "--results", str(stored)]
    before = records.read(path)
    assert command_line.main(command) == 0
    assert re.search(r"^resnet18 +\d+ +\d+ +[-+]\d+\.\d%$", capsys.readouterr().out, re.MULTILINE)
    assert records.read(path) == before
    assert command_line.main([*command, "--update"]) == 0
    assert records.read(path) == [*before, saved_memory.measure("resnet18")]
