import copy
import itertools
import math
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from perf.__main__ import main
from perf.bench import cases, clock, environment, measure, models, results, run, tables
from perf.common.errors import UsageError
from perf.emulator.launches import collecting
from perf.workloads import layers

offline = pytest.mark.offline


def rehearse(folder, *patterns, contenders=("eager", "copy"), bench_clock=None, **options):
    selection = run.BenchSelection(patterns, ["nhwc"], ["float32"], contenders, **options)
    run.run(selection, bench_clock or clock.RehearsalClock(), folder)
    return results.read_folder(folder)


def statuses(rows):
    return {row.contender: row.status for row in rows}


@offline
def test_without_a_gpu_it_says_so(capsys):
    assert main(["bench"]) == main(["gpu-check"]) == 2
    assert capsys.readouterr().err.count("needs a CUDA GPU") == 2


@offline
def test_a_rehearsal_checks_every_contender_and_writes_no_time(tmp_path, capsys):
    arguments = ["bench", "cmlrn_googlenet1", "--rehearse", "--dtype", "float32", "--layout", "nhwc"]
    assert main([*arguments, "--results", str(tmp_path)]) == 0
    rows = results.read_folder(tmp_path)
    assert statuses(rows) == dict.fromkeys(
        ["triton", "cupy", "eager", "functional", "compile", "copy"], "rehearsed"
    )
    assert {(row.gpu, row.device_us, row.wall_us, row.first_call_us, row.peak_bytes) for row in rows} == {
        ("none", None, None, None, None)
    }
    assert "nothing was timed" in capsys.readouterr().out


@offline
def test_stock_passes_the_check_of_the_wider_fusions_in_half_precision(tmp_path):
    """Stock rounds after each op. That moves it across kinks and ties, unless those are left out."""
    names = {"bn_pool_r50_stem", "bn_pool_vgg", "bn_se_r50_tail", "bn_prelu", "bn_frozen_tail"}
    names |= {"gn_vae_keep", "gn_r50_tail", "in_cyclegan", "ce_c4_weighted"}
    selection = run.BenchSelection(sorted(names), ["nhwc"], ["bfloat16"], ["eager"])
    rows = run.run(selection, clock.RehearsalClock(), tmp_path)
    assert {row.workload for row in rows} == names
    assert tables.failure_lines(rows) == []


@offline
def test_the_loss_is_checked_in_float16_on_labels_that_are_partly_ignored(tmp_path, known):
    selection = run.BenchSelection(["ce_cityscapes"], ["nchw"], ["float16"], ["cupy", "eager"])
    assert set(statuses(run.run(selection, clock.RehearsalClock(), tmp_path)).values()) == {"rehearsed"}
    small = known["ce_cityscapes"].shrunk()
    logits = torch.zeros(small.shape, requires_grad=True)
    layers.stock(small, "cpu").function(logits).backward()
    assert 0 < (logits.grad == 0).all(dim=1).float().mean() < 0.5


def test_instance_norm_is_also_timed_with_its_activation_not_in_place(known):
    case = cases.LayerBenchCase(known["in_dynunet"].shrunk(), "nchw", "float32")
    assert "functional" in case.names()
    contenders, pool = case.build(["eager", "functional"], clock.RehearsalClock())
    in_place, separate = (contender.function(*pool.inputs[0]) for contender in contenders)
    assert torch.equal(in_place, separate) and (in_place._is_view(), separate._is_view()) == (True, False)


@offline
def test_a_run_resumes_until_the_code_changes(tmp_path, monkeypatch):
    first = rehearse(tmp_path, "softmax_c2")
    both = rehearse(tmp_path, "softmax_c2", "pad_3")
    assert [row.workload for row in both[len(first) :]] == ["pad_3"] * 3
    assert rehearse(tmp_path, "softmax_c2", "pad_3") == both
    monkeypatch.setattr(environment, "_source_digest", lambda: "edited")
    assert len(rehearse(tmp_path, "pad_3")) == len(both) + 3


@offline
def test_a_new_contender_is_measured_beside_the_others(tmp_path):
    rehearse(tmp_path, "pad_3", contenders=["eager"])
    assert [row.contender for row in rehearse(tmp_path, "pad_3")] == ["eager"] * 4 + ["copy"]


def test_garbage_of_a_first_call_is_freed_before_memory_is_watched():
    garbage, alive = weakref.WeakSet(), []

    def check(results):
        cycle = nn.Identity()
        cycle.itself = [cycle]
        garbage.add(cycle)

    watching = clock.RehearsalClock()
    watching.watch_memory = lambda: alive.append(len(garbage)) or (lambda: 0)
    contender = measure.Contender("copy", torch.clone, check, directions=("forward",))
    (measured,) = measure.measure([contender], measure.InputPool([(torch.ones(1),)]), watching)
    assert (measured.status, alive) == ("ok", [0])


def tiny_model(name):
    """It has 128 classes, one for each image of the largest batch."""
    stem = nn.Conv2d(3, 8, 16, 16), nn.BatchNorm2d(8), nn.ReLU()
    return nn.Sequential(*stem, nn.AdaptiveAvgPool2d(4), nn.Flatten())


def break_ours(monkeypatch, change):
    def ours(workload, device):
        function, parameters = layers.stock(workload, device)
        return lambda *inputs: change(function(*inputs)), parameters

    monkeypatch.setattr(layers, "ours", ours)


def one_nan(y):
    return y.index_put((torch.tensor(1),) * 4, torch.tensor(math.nan))


@offline
@pytest.mark.parametrize(
    ("change", "status", "note"),
    [
        (lambda y: y * 1.01, "wrong", "the output is off"),
        (one_nan, "wrong", "the output is off by nan"),
        (lambda y: 2 * y - y.detach(), "wrong", "gradient 1 is off"),
        (lambda y: y.no_such_method(), "failed", "AttributeError"),
    ],
)
def test_a_wrong_or_failing_contender_is_a_row(tmp_path, monkeypatch, change, status, note):
    break_ours(monkeypatch, change)
    rows = rehearse(tmp_path, "bn_r50_l1_tail", contenders=["triton", "eager"])
    assert statuses(rows) == {"triton": status, "eager": "rehearsed"}
    assert note in tables.failure_lines(rows)[0]


@offline
def test_an_error_that_breaks_cuda_stops_the_run_and_is_not_repeated(tmp_path, monkeypatch):
    break_ours(monkeypatch, lambda y: y.no_such_method())
    broken = clock.RehearsalClock()
    broken.is_usable = lambda: False
    with pytest.raises(UsageError, match="left CUDA unusable"):
        rehearse(tmp_path, "pad_3", contenders=["triton", "eager"], bench_clock=broken)
    assert statuses(results.read_folder(tmp_path)) == {"triton": "failed"}
    rows = rehearse(tmp_path, "pad_3", contenders=["triton", "eager"])
    assert [row.contender for row in rows] == ["triton"] * 2 + ["eager"] * 2


def test_quick_covers_every_layer_and_stops_at_its_deadline(tmp_path, monkeypatch, capsys):
    quick = run.BenchSelection(quick=True)
    chosen = quick.cases(full_size=True)
    steps, layer_cases = chosen[:6], chosen[6:]
    halves = {"bfloat16", "float16"}
    assert {(case.shape[0], case.dtype) for case in steps} == set(itertools.product((16, 32, 128), halves))
    assert len({case.workload.layer for case in layer_cases}) == 10
    assert {case.dtype for case in layer_cases} == halves
    assert quick.names(steps[0]) == ["eager", "converted", "fused", "fused-graph"]
    for case in layer_cases:
        assert ("eager" in quick.names(case)) == (case.workload.layer != "CrossMapLRN2d")
        assert "eager" in run.BenchSelection().names(case)
    monkeypatch.setattr(run, "_QUICK_SECONDS", -1)
    assert rehearse(tmp_path, quick=True) == []
    assert "Out of time" in capsys.readouterr().out


@offline
def test_training_steps_run_in_each_form(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "build_model", tiny_model)
    run.run(run.BenchSelection(["resnet50"]), clock.RehearsalClock(), tmp_path)
    rows = results.read_folder(tmp_path)
    assert statuses(rows) == dict.fromkeys(models.CONTENDERS, "rehearsed")
    assert {(row.direction, row.dtype, row.layout) for row in rows} == {
        ("step", "bfloat16", "nhwc"),
        ("step", "float16", "nhwc"),
    }


@offline
def test_a_generator_runs_in_both_layouts_and_with_the_layout_kept(tmp_path, monkeypatch):
    parts = nn.ReflectionPad2d(1), nn.Conv2d(3, 3, 3), nn.InstanceNorm2d(3), nn.ReLU()
    monkeypatch.setattr(models, "build_model", lambda name: copy.deepcopy(nn.Sequential(*parts)))
    selection = run.BenchSelection(["cyclegan"], dtypes=["bfloat16"], contenders=["eager", "fused-keep"])
    rows = run.run(selection, clock.RehearsalClock(), tmp_path)
    assert [(row.layout, row.contender, row.status) for row in rows] == [
        (layout, name, "rehearsed") for layout in ("nhwc", "nchw") for name in ("eager", "fused-keep")
    ]


@offline
def test_a_sweep_checks_each_setting(tmp_path):
    rows = rehearse(tmp_path, "pool_vgg_7", sweep=["warps*2", "planning.TILE_ELEMENTS*0.5"])
    assert statuses(rows) == dict.fromkeys(["triton", "warps*2", "planning.TILE_ELEMENTS*0.5"], "rehearsed")


@offline
def test_each_default_setting_changes_the_plans_and_puts_them_back(known):
    from perf.bench import sweep

    function, _ = layers.ours(known["bn_r50_stem"], "meta")
    (x,) = layers.empty_inputs(known["bn_r50_stem"], "nhwc", "bfloat16", "meta")

    def plans(context):
        with collecting("triton") as seen, context:
            function(x)
        return [launch.plan for launch in seen]

    usual = plans(mock.MagicMock())
    assert all(plans(sweep.tuned(setting)) != usual for setting in sweep.DEFAULT_SETTINGS)
    assert plans(mock.MagicMock()) == usual


@pytest.mark.parametrize("setting", ["warps", "warps*-1", "planning.NO_SUCH*2", "nowhere.X*2"])
def test_a_bad_sweep_setting_is_named(setting):
    with pytest.raises(UsageError, match=setting.split("*")[0]):
        run.BenchSelection(sweep=[setting]).cases(full_size=True)


@offline
def test_the_interpreter_is_never_timed(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(UsageError, match="TRITON_INTERPRET"):
        clock.GpuClock()


@pytest.mark.gpu
def test_a_small_case_is_timed_on_the_gpu(tmp_path):
    rows = rehearse(
        tmp_path, "bn_deeplab_aspp_1x1", contenders=["triton", "eager", "copy"], bench_clock=clock.GpuClock()
    )
    assert [(row.status, row.note) for row in rows] == [("ok", "")] * 5
    assert all(0 < row.device_p10_us <= row.device_us <= row.device_p90_us and row.peak_bytes for row in rows)


@pytest.mark.gpu
def test_every_form_of_a_small_step_is_timed_on_the_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "build_model", tiny_model)
    monkeypatch.setattr(models, "SMALL_BATCHES", ())
    rows = run.run(run.BenchSelection(["resnet50"], dtypes=["float16"]), clock.GpuClock(), tmp_path)
    assert [(row.contender, row.status, row.note) for row in rows] == [
        (n, "ok", "") for n in models.CONTENDERS
    ]
