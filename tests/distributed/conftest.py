"""Three processes in a gloo group on loopback, which stay up and run functions on request."""

import multiprocessing.connection
import os
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

PROCESSES = 3
TIMEOUT_SECONDS = 180


def _serve(rank, store, pipe):
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    timeout = timedelta(seconds=TIMEOUT_SECONDS)
    dist.init_process_group(
        "gloo", init_method=f"file://{store}", rank=rank, world_size=PROCESSES, timeout=timeout
    )
    groups = {"all": None, "pair": dist.new_group([0, 2]), "alone": dist.new_group([1])}
    for function, arguments in iter(pipe.recv, None):
        try:
            pipe.send((function(rank, groups, *arguments), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))


class World:
    def __init__(self, folders):
        self._folders, self._workers = folders, []

    def _start(self):
        context, store = multiprocessing.get_context("spawn"), self._folders.mktemp("world") / "store"
        for rank in range(PROCESSES):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, store, theirs), daemon=True)
            process.start()
            self._workers.append((process, ours))

    def stop(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []

    def run(self, function, *arguments):
        """Return `function(rank, groups, *arguments)` of each process. A hang or an error restarts them."""
        if not self._workers:
            self._start()
        pipes = [pipe for _, pipe in self._workers]
        for pipe in pipes:
            pipe.send((function, arguments))
        results = {}
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, TIMEOUT_SECONDS)
            result, error = ready[0].recv() if ready else (None, "a process hangs")
            if error:
                self.stop()
                pytest.fail(error, pytrace=False)
            results[ready[0]] = result
        return [results[pipe] for pipe in pipes]


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    world = World(tmp_path_factory)
    yield world
    world.stop()
