"""The command line: `python -m perf COMMAND`.

A command imports its heavier dependencies only when it runs, because a GPU machine may lack the others'. Each
command's function returns whether all its checks passed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from .bench import comparison, sync_batch_norm, tables
from .bench import run as benchmark
from .bench.clock import GpuClock, RehearsalClock
from .common.errors import UsageError
from .common.paths import CHECKOUT, RESULTS
from .emulator import stub_driver
from .emulator.cards import CARDS
from .gpu_check import run as gpu_check
from .memory import run as saved_memory
from .workloads import BACKENDS, DTYPES, LAYOUTS

_REHEARSE = "run on the CPU with tiny tensors, and time nothing"


def _bench(options: argparse.Namespace) -> bool:
    if options.rehearse:
        os.environ.pop("TRITON_INTERPRET", None)
    clock = RehearsalClock() if options.rehearse else GpuClock()
    selection = benchmark.BenchSelection(
        patterns=options.workloads,
        layouts=options.layout,
        dtypes=options.dtype,
        contenders=options.contender,
        quick=options.quick,
        sweep=options.sweep,
        without=options.without,
    )
    folder = options.results or (Path(tempfile.mkdtemp()) if options.rehearse else RESULTS)
    rows = benchmark.run(selection, clock, folder, options.again)
    print(*tables.failure_lines(rows), tables.summary(rows), sep="\n")
    return not any(row.contender in comparison.OURS for row in comparison.failures(rows))


def _audit(options: argparse.Namespace) -> bool:
    os.environ.pop("TRITON_INTERPRET", None)
    from .audit import run

    selection = run.AuditSelection(
        patterns=options.workloads,
        layouts=options.layout,
        dtypes=options.dtype,
        backends=options.backend,
        card=CARDS[options.gpu],
    )
    return run.command(selection, options.results or RESULTS, options.check, options.update)


def _host(options: argparse.Namespace) -> bool:
    if options.rounds < 1:
        raise UsageError(f"--rounds must be at least 1, not {options.rounds}")
    if not stub_driver.is_active():  # The stub has to be preloaded, so start this command again under it.
        environment = stub_driver.environment()
        environment["PYTHONPATH"] += f"{os.pathsep}{CHECKOUT}"
        status = subprocess.call([sys.executable, "-m", "perf", *options.arguments], env=environment)
        if status not in (0, 1):
            raise SystemExit(status)
        return not status
    from .host import run

    selection = run.HostSelection(options.workloads, options.backend, options.rounds)
    run.command(selection, options.results or RESULTS, options.update)
    return True


def _saved_memory(options: argparse.Namespace) -> bool:
    saved_memory.command(options.models, options.results or RESULTS, options.update)
    return True


def _traffic(options: argparse.Namespace) -> bool:
    os.environ.pop("TRITON_INTERPRET", None)
    from .traffic import run

    selection = run.TrafficSelection(names=options.models, shape=options.shape, layout=options.layout)
    run.command(selection, options.results or RESULTS, breakdown=options.breakdown, update=options.update)
    return True


def _sync_batch_norm(options: argparse.Namespace) -> bool:
    sync_batch_norm.main()
    return True


def _report(options: argparse.Namespace) -> bool:
    try:
        from .report import page
    except ModuleNotFoundError as error:
        raise UsageError(f"the report needs {error.name}: pip install 'gpu_nn2d[perf]'") from error
    print(f"Wrote {page.write(options.results or RESULTS, options.output)}")
    return True


def _gpu_check(options: argparse.Namespace) -> bool:
    if not options.rehearse:
        GpuClock.require()
    return gpu_check.run(options.output, options.tests, options.rehearse)


def _add_list(parser: argparse.ArgumentParser, flag: str, choices: Sequence[str], default: str) -> None:
    """Add an option that takes several values. `default` only says, for the help, what giving none means."""
    parser.add_argument(
        flag, nargs="+", action="extend", default=[], choices=choices, help=f"default: {default}"
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m perf", description="See docs/performance.md.")
    commands = parser.add_subparsers(required=True, metavar="command")

    def add(name: str, handler: Callable[[argparse.Namespace], bool], text: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        command.set_defaults(handler=handler)
        return command

    bench = add("bench", _bench, "Time the layers and whole training steps on a GPU.")
    audit = add("audit", _audit, "Count launches, bytes and instructions, with no GPU.")
    host = add(
        "host", _host, "Time the CPU work of each layer and of whole steps against stock's, with no GPU."
    )
    memory = add("saved-memory", _saved_memory, "Count the bytes that models keep for backward, with no GPU.")
    traffic = add(
        "traffic", _traffic, "Count the bytes that `fuse` removes from training steps, with no GPU."
    )
    add("sync-batch-norm", _sync_batch_norm, "Time SyncBatchNorm on two or more GPUs, under torchrun.")
    report = add("report", _report, "Write Markdown and plots from the stored results.")
    check = add(
        "gpu-check", _gpu_check, "Run the timings, self-check and tests on a GPU, in under six minutes."
    )
    for command in bench, audit, host:
        command.add_argument("workloads", nargs="*", help="names, or patterns such as 'bn_*'; default: all")
    for command in bench, audit:
        _add_list(command, "--layout", tuple(LAYOUTS), "both")
        _add_list(command, "--dtype", tuple(DTYPES), "all" if command is bench else "bfloat16")
    for command in bench, audit, host, memory, traffic, report:
        command.add_argument("--results", type=Path, metavar="DIR", help="default: perf/results")

    _add_list(bench, "--contender", benchmark.CONTENDERS, "all")
    _add_list(bench, "--without", benchmark.CONTENDERS, "no contender is left out")
    bench.add_argument(
        "--quick",
        action="store_true",
        help="ResNet-50 and one workload per layer, in half precision, in 6 minutes",
    )
    bench.add_argument("--again", action="store_true", help="also measure the cases that already have rows")
    bench.add_argument(
        "--sweep",
        nargs="*",
        metavar="SETTING",
        help="time Triton under other tiles and warps, or under settings such as 'planning.TILE_ELEMENTS*4'",
    )
    bench.add_argument("--rehearse", action="store_true", help=_REHEARSE)

    _add_list(audit, "--backend", BACKENDS, "both")
    audit.add_argument("--gpu", choices=CARDS, default="h100", help="the card to plan for; default: h100")
    mode = audit.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="fail if a figure is worse than the stored one")
    mode.add_argument("--update", action="store_true", help="store the figures")

    _add_list(host, "--backend", BACKENDS, "both")
    host.add_argument("--rounds", type=int, default=100, help="of each case; default: 100")
    host.add_argument("--update", action="store_true", help="store the figures")

    memory.add_argument("models", nargs="*", help="names in torchvision.models; default: five common ones")
    memory.add_argument("--update", action="store_true", help="store the figures")

    traffic.add_argument(
        "models",
        nargs="*",
        help="such as resnet18, vae, timm/resnet50:drop_path_rate=0.1 or hf/detr; default: the report's",
    )
    traffic.add_argument(
        "--shape",
        type=int,
        nargs="+",
        default=[],
        metavar="SIZE",
        help="of the input; default: the model's usual one",
    )
    traffic.add_argument(
        "--layout", choices=LAYOUTS, default="", help="default: nhwc, and both for models such as vae"
    )
    traffic.add_argument(
        "--breakdown",
        action="store_true",
        help="also list the bytes by op, and what remains by line of the model",
    )
    traffic.add_argument("--update", action="store_true", help="store the figures")

    report.add_argument("--output", type=Path, default=CHECKOUT / "docs", metavar="DIR", help="default: docs")

    check.add_argument("tests", nargs="*", help="paths for pytest; default: the whole suite")
    check.add_argument(
        "--output",
        type=Path,
        default=CHECKOUT / "build/gpu-check",
        metavar="DIR",
        help="default: build/gpu-check",
    )
    check.add_argument("--rehearse", action="store_true", help=_REHEARSE)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Return 0 on success, 1 if a check failed, and 2 if the command could not run."""
    options = _parser().parse_args(arguments)
    options.arguments = sys.argv[1:] if arguments is None else arguments
    try:
        return 0 if options.handler(options) else 1
    except UsageError as error:
        print(f"perf: {error}.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("perf: interrupted. Rows written so far are kept.", file=sys.stderr)
        return 130


if __name__ == "__main__":
    sys.exit(main())
