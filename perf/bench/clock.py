"""All that the benchmark asks of a GPU, and the stand-in with which it is rehearsed on the CPU."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..emulator.execution import executing
from ..errors import UsageError

Work = Callable[[], object]


class Rehearsal:
    """Runs everything on the CPU, with our kernels in the emulator, and measures nothing."""

    name = "none"
    device = torch.device("cpu")
    cache_bytes = 0
    is_gpu = False
    wall_rounds = device_rounds = 1

    @contextmanager
    def running(self) -> Iterator[None]:
        """The context of all the other calls."""
        with executing("cupy"), executing("triton"):  # The inner one is selected, as by "auto" on a GPU.
            yield

    def compile(
        self, function: Callable[..., Any], mode: str | None = None, **options: Any
    ) -> Callable[..., Any]:
        """`torch.compile` for static shapes. A rehearsal traces, but generates no code."""
        return torch.compile(function, backend="aot_eager", dynamic=False, **options)

    def synchronize(self) -> None:
        pass

    def is_usable(self) -> bool:
        """Whether work can go on after an error."""
        return True

    def watch_memory(self) -> Callable[[], int]:
        """Return a function that gives the peak so far, above what is allocated now."""
        return lambda: 0

    def capture(self, passes: list[Work]) -> list[Work]:
        """Return a replay of each pass. They share memory, so they must be replayed in this order."""
        return passes

    def time(self, replay: Work) -> Callable[[], float]:
        """Queue a replay. Return a function that gives its microseconds after `synchronize`."""
        replay()
        return lambda: 0.0


class Gpu(Rehearsal):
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
        # Autograd ties each node to a stream, and the default stream cannot be captured. cuDNN gets to try
        # its convolution algorithms, as it does in a training script that cares for speed.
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
        # Requested bytes, since allocated bytes depend on which cached blocks happen to be free.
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
        # Reading four times the L2 cache empties it and, unlike a write, leaves nothing to write back.
        self._evictor.sum()
        start.record()
        replay()
        stop.record()
        return lambda: 1000 * start.elapsed_time(stop)
