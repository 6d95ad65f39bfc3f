import copy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

pytest.importorskip("triton")

from gpu_nn2d._ops import buffers
from perf.audit import findings, passes, records, regressions, run, sampling, tables, traffic, variants

pytestmark = pytest.mark.offline


def test_the_command_stores_real_figures_and_fails_on_worse_ones(tmp_path, monkeypatch, capsys):
    command = [sys.executable, "-m", "perf", "audit", "pool_effb0_se", "--layout", "nhwc", "--update"]
    subprocess.run([*command, "--results", tmp_path], check=True, cwd=Path(__file__).parents[2])
    audit = records.read(tmp_path / "audit.json")
    assert [each.backend for each in audit.passes] == ["triton", "triton", "cupy", "cupy"]
    for each in audit.passes:
        first = each.launches[0]
        widths = (16, None) if each.direction == "forward" else (None, 16)
        assert (first.load_width, first.store_width) == widths
        assert 1 <= each.bytes / each.floor_bytes < 1.1
        assert first.registers > 0 and first.instructions > 0 and first.per_element > 1
    assert [modelled == counted > 0 for modelled, counted, _ in audit.byte_checks.values()] == [True] * 2

    monkeypatch.setattr(run, "run", lambda selection: audit)
    assert run.command(run.Selection(), tmp_path, check=True, update=False)
    audit.passes[0].launches[0].registers += 1
    assert not run.command(run.Selection(), tmp_path, check=True, update=False)
    assert "triton forward: registers rose" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "message", "needs_compiler"),
    [
        ({"bytes": 30_000_000}, "bytes rose", False),
        ({"programs": 100}, "idle processors rose", False),
        ({"registers": 51}, "registers rose", True),
        ({"spill_bytes": 8}, "spill_bytes rose", True),
        ({"instructions": 501}, "instructions rose", True),
        ({"per_element": 10.1}, "instructions per element rose", True),
        ({"load_width": 8}, "loads per 16 bytes rose", True),
        ({"programs": 150, "registers": 40, "store_width": 16}, None, False),
    ],
)
def test_regressions(stored, change, message, needs_compiler):
    before = records.read(stored / "audit.json")
    now = copy.deepcopy(before)
    now.passes[0].launches[0] = replace(now.passes[0].launches[0], **change)
    assert [message in line for line in regressions.find(now, before)] == [True] * bool(message)
    for other in ({"compiler": "synthetic 2"}, {"method": records.EXECUTED}):
        incomparable = replace(now, passes=[replace(now.passes[0], **other)])
        assert bool(list(regressions.find(incomparable, before))) == bool(message and not needs_compiler)


def test_more_variants_and_unknown_passes_fail_until_an_update(stored):
    before = records.read(stored / "audit.json")
    now = records.Audit([replace(before.passes[0], workload="new")], {"made-up model": {"triton": 42}})
    assert len(list(regressions.find(now, before))) == 2
    merged = before.updated(now)
    assert len(merged.passes) == 2 and not list(regressions.find(now, merged))


def test_format_1_keeps_its_host_times_through_an_update(stored):
    path = stored / "audit.json"
    before = records.read(path)
    records.write(
        path, before.updated(records.Audit([replace(before.passes[0], workload="new", host_us=None)]))
    )
    after = records.read(path)
    assert [each.host_us for each in after.passes] == [10.0, None]
    assert (after.passes[0], after.host_ratios) == (before.passes[0], {"Softmax2d": {"triton": 1.0}})


def test_a_wrong_model_of_bytes_is_reported():
    audit = records.Audit(byte_checks={"near": [100, 104, 4], "far": [100, 105, 4]})
    assert [line.split(":")[0] for line in tables.wrong_models(audit)] == ["far"]


@pytest.mark.parametrize(("name", "multiples"), [("bn_r50_stem", [5, 8]), ("bn_r50_l1_tail", [8, 8])])
def test_eager_bytes_of_batch_norm(known, name, multiples):
    size = known[name].input_bytes("bfloat16")
    assert [round(moved / size, 2) for moved, _ in traffic.eager(known[name], "bfloat16")] == multiples


def test_stock_cross_map_lrn_is_extrapolated_exactly(known):
    small = known["cmlrn_googlenet1"].shrunk()
    assert traffic.eager(small, "bfloat16") == traffic._eager(small, "bfloat16")


def steps_of(workload, trace):
    samples = sampling.sample_all(trace.launches)
    return [passes.describe(workload, launch, samples[id(launch)]) for launch in trace.launches]


def test_a_trace_tells_reads_from_writes_and_sees_a_hidden_copy(known, monkeypatch):
    tail = known["bn_r50_l1_tail"]
    forward, backward = passes.trace(tail, "nhwc", "bfloat16", "cupy")
    counts = [
        (len(step.read), len(step.written)) for each in (forward, backward) for step in steps_of(tail, each)
    ]
    assert counts == [(1, 0), (0, 0), (2, 1), (2, 1), (0, 0), (2, 1)]
    assert forward.torch_ops == backward.torch_ops == []
    monkeypatch.setattr("gpu_nn2d._ops.softmax.as_batch", buffers.dense)
    assert passes.trace(known["softmax_c21"], "nhwc", "bfloat16", "cupy")[0].torch_ops == ["_to_copy"]


@pytest.mark.parametrize(("name", "excused"), [("softmax_c19_crop", True), ("softmax_c21", False)])
def test_each_missed_point_is_found_with_a_reason(known, stored, name, excused):
    (audited,) = records.read(stored / "audit.json").passes
    bad = replace(audited.launches[0], programs=131, spill_bytes=8, per_element=50.0)
    audited = replace(audited, launches=[bad, audited.launches[0]], torch_ops=["clone"])
    (step,) = steps_of(known[name], passes.trace(known[name], "nchw", "bfloat16", "cupy")[0])
    steps = [step._replace(figures=launch) for launch in audited.launches]
    found = {each.rule: each for each in findings.find(known[name], audited, steps)}
    assert found.keys() == findings.RULES.keys() - {"atomics"}
    assert all(each.reason for each in found.values())
    assert found["width"].verdict == (records.UNALIGNED if excused else records.MISSED)


def test_variants_are_counted_over_whole_models(monkeypatch):
    monkeypatch.setattr(variants, "_OTHER_SIZES", [224])
    monkeypatch.setattr(variants, "_MODELS", {"resnet50": "ResNet-50"})
    step, added = variants.count("nhwc", "cupy").values()
    assert (step >= 4, added) == (True, 0)
