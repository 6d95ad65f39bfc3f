"""The clocks: everything that the benchmark asks of a GPU, and a stand-in that rehearses it on the CPU."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from ..common.errors import UsageError
from ..emulator.execution import executing

Work = Callable[[], object]


class Clock:
    """What the benchmark needs of a machine. By default, work runs at once and nothing is measured."""

    name: str  # of the GPU, as the rows record it
    device: torch.device
    is_gpu: bool
    cache_bytes = 0  # of the L2 cache
    # How often each contender is timed. The figure is the median.
    wall_rounds = device_rounds = 1

    def running(self) -> AbstractContextManager[None]:
        """Return the context within which all the other methods must be called."""
        raise NotImplementedError

    def compile(
        self, function: Callable[..., Any], mode: str | None = None, **options: Any
    ) -> Callable[..., Any]:
        """Return `torch.compile` of a function, for static shapes."""
        raise NotImplementedError

    def synchronize(self) -> None:
        pass

    def is_usable(self) -> bool:
        """Whether work can go on after an error."""
        return True

    def watch_memory(self) -> Callable[[], int]:
        """Return a function that gives the peak of GPU memory from here on, above what is in use now."""
        return lambda: 0

    def capture(self, passes: list[Work]) -> list[Work]:
        """Return a function that replays each pass. The passes share memory, so replay them in this order."""
        return passes

    def time(self, replay: Work) -> Callable[[], float]:
        """Queue a replay. Return a function that gives its microseconds after `synchronize`."""
        replay()
        return lambda: 0.0


class RehearsalClock(Clock):
    """Runs everything on the CPU, with our kernels in the emulator, and measures nothing."""

    name = "none"
    device = torch.device("cpu")
    is_gpu = False

    @contextmanager
    def running(self) -> Iterator[None]:
        # The inner context selects its backend, so Triton is the default here, as it is on a GPU.
        with executing("cupy"), executing("triton"):
            yield

    def compile(
        self, function: Callable[..., Any], mode: str | None = None, **options: Any
    ) -> Callable[..., Any]:
        """Trace the function, but generate no code."""
        return torch.compile(function, backend="aot_eager", dynamic=False, **options)


class GpuClock(Clock):
    """Times work on the current GPU, by replaying CUDA graphs between CUDA events."""

    device = torch.device("cuda")
    is_gpu = True
    wall_rounds, device_rounds = 7, 21

    @staticmethod
    def require() -> None:
        if not torch.cuda.is_available():
            raise UsageError(
                "this needs a CUDA GPU, and torch sees none. Without one, `python -m perf audit` counts "
                "what the kernels would do, and --rehearse runs this command's logic and times nothing"
            )
        if os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
            raise UsageError("TRITON_INTERPRET is set, so the interpreter would be timed. Unset it")

    def __init__(self) -> None:
        self.require()
        properties = torch.cuda.get_device_properties(torch.cuda.current_device())
        self.name, self.cache_bytes = properties.name, properties.L2_cache_size
        self._stream = torch.cuda.Stream()
        self._evictor = torch.zeros(self.cache_bytes, dtype=torch.float32, device=self.device)
        # Autograd's first call imports modules and starts a thread. No contender should pay for that.
        x = torch.ones(1, device=self.device, requires_grad=True)
        torch.autograd.grad(2 * x, x, torch.ones_like(x))
        torch.cuda.synchronize()

    @contextmanager
    def running(self) -> Iterator[None]:
        # Autograd ties each node to a stream, and the default stream cannot be captured, so all work goes to
        # a stream of ours. cuDNN may try out its convolution algorithms, as in a training script that cares
        # for speed.
        before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.backends.cudnn.benchmark = before

    def compile(
        self, function: Callable[..., Any], mode: str | None = None, **options: Any
    ) -> Callable[..., Any]:
        return torch.compile(function, mode=mode, dynamic=False, **options)

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def is_usable(self) -> bool:
        try:
            torch.rand(1, device=self.device)  # A broken capture leaves the generator unusable.
            torch.cuda.synchronize()
        except RuntimeError:
            return False
        return True

    def watch_memory(self) -> Callable[[], int]:
        # This counts requested bytes, because allocated bytes depend on which cached blocks happen to be
        # free.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        return lambda: torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    def capture(self, passes: list[Work]) -> list[Work]:
        pool = torch.cuda.graph_pool_handle()
        replays: list[Work] = []
        for work in passes:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, stream=self._stream):
                work()
            replays.append(graph.replay)
        return replays

    def time(self, replay: Work) -> Callable[[], float]:
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # Reading a tensor four times the size of the L2 cache evicts everything else. A write would do so
        # too, but would leave dirty lines for the timed work to write back.
        self._evictor.sum()
        start.record()
        replay()
        stop.record()
        return lambda: 1000 * start.elapsed_time(stop)
