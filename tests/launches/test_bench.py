"""The benchmark's GPU path, with real streams, graphs and processes. Any two events are 1 ms apart here."""

import pytest
import torch
from torch import nn

from perf.bench import clock, models, run, tables, verify


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(verify, "compare", lambda *_: None)  # There are no values.
    return clock.GpuClock()


def test_a_layer_is_captured_and_timed(gpu, tmp_path, received, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    selection = run.BenchSelection(["pad_3"], ["nhwc"], ["float16"], without=["compile"])
    rows = run.run(selection, gpu, tmp_path)
    assert [row.contender for row in rows] == [*["triton"] * 2, *["cupy"] * 2, *["eager"] * 2, "copy"]
    inputs = sum(launch.captured for launch in received) / 4  # two backends, in two directions
    assert inputs >= 2
    assert {(row.status, row.device_us) for row in rows} == {("ok", round(1000 / inputs, 3))}
    assert all(row.wall_us > 0 and row.first_call_us > 0 and row.peak_bytes for row in rows)
    assert rows[-1].peak_bytes == rows[-1].input_bytes  # The copy allocates its output and nothing else.
    assert len(replays) == len(rows) * (1 + gpu.device_rounds)


def test_a_fused_step_is_captured_once_and_then_only_replayed(gpu, tmp_path, monkeypatch, received):
    benchmarking = []

    def without_convolutions(name):
        benchmarking.append(torch.backends.cudnn.benchmark)

        return nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(), nn.AdaptiveAvgPool2d(8), nn.Flatten())

    monkeypatch.setattr(models, "build_model", without_convolutions)
    selection = run.BenchSelection(["resnet50"], dtypes=["float16"], contenders=["eager", "fused-graph"])
    rows = run.run(selection, gpu, tmp_path)
    assert [(row.shape, row.status, row.peak_bytes is None) for row in rows] == [
        (f"{batch}x3x224x224", "ok", has_graphs) for batch in (128, 32, 16) for has_graphs in (False, True)
    ]
    assert 2 * sum(launch.captured for launch in received) == len(received) > 0  # The other half warms up.
    assert benchmarking == [True] * 3 and not torch.backends.cudnn.benchmark
    assert tables.summary(rows).count("fused-graph") == 3


def test_a_quick_run_compiles_nothing_while_it_times(gpu, tmp_path, monkeypatch, capsys):
    """Other processes fill empty disk caches first, from which this one loads the kernels."""
    import triton
    from cupy.cuda import compiler

    caches = {name: tmp_path / name for name in ("TRITON_CACHE_DIR", "CUPY_CACHE_DIR")}
    for name, folder in caches.items():
        monkeypatch.setenv(name, str(folder))
    monkeypatch.setattr(compiler, "_kernel_cache_backend", type(compiler._kernel_cache_backend)())
    hits = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda cache_hit, **_: hits.append(cache_hit))
    compile_with_nvrtc = compiler._compile_using_nvrtc_no_warning

    def only_the_probe(source, *arguments):
        assert "probe" in source
        return compile_with_nvrtc(source, *arguments)

    monkeypatch.setattr(compiler, "_compile_using_nvrtc_no_warning", only_the_probe)
    selection = run.BenchSelection(["pool_psp_2"], ["nchw"], ["float16"], ["triton", "cupy"], quick=True)
    rows = run.run(selection, gpu, tmp_path)
    assert "Compiled for 2 of 2 contenders" in capsys.readouterr().out
    assert [(row.status, row.note) for row in rows] == [("ok", "")] * 4
    assert len(hits) >= 2 and all(hits)
    assert len(list(caches["CUPY_CACHE_DIR"].iterdir())) >= 3  # a kernel each way, and the probe
