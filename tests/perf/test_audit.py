import copy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

pytest.importorskip("triton")

from gpu_nn2d._ops import buffers
from perf.audit import (
    findings,
    model_layers,
    passes,
    records,
    regressions,
    run,
    sampling,
    tables,
    traffic,
    variants,
    waves,
)
from perf.audit.causes import CAUSES
from perf.common.errors import UsageError
from perf.common.paths import RESULTS
from perf.emulator.cards import H100_CARD, T4_CARD

pytestmark = pytest.mark.offline


def test_the_command_stores_real_figures_and_fails_on_worse_ones(tmp_path, monkeypatch, capsys):
    command = [sys.executable, "-m", "perf", "audit", "pool_effb0_se", "--layout", "nhwc", "--update"]
    subprocess.run([*command, "--results", tmp_path], check=True, cwd=Path(__file__).parents[2])
    audit = records.read(tmp_path / "audit.json")
    assert [audited.backend for audited in audit.passes] == ["triton", "triton", "cupy", "cupy"]
    for audited in audit.passes:
        first = audited.launches[0]
        widths = (16, None) if audited.direction == "forward" else (None, 16)
        assert (first.load_width, first.store_width) == widths
        assert 1 <= audited.bytes / audited.floor_bytes < 1.1
        assert first.registers > 0 and first.instructions > 0 and first.per_element > 1
        assert first.resident >= 2 and first.round_trips >= 1 and first.waits == 1
        assert first.sector_use == 1 and 1 <= first.lines < 3
    assert [modelled == counted > 0 for modelled, counted, _ in audit.byte_checks.values()] == [True] * 2

    monkeypatch.setattr(run, "run", lambda selection: audit)
    assert run.command(run.AuditSelection(), tmp_path, check=True, update=False)
    audit.passes[0].launches[0].registers += 1
    assert not run.command(run.AuditSelection(), tmp_path, check=True, update=False)
    assert "triton forward: registers rose" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "message", "needs_compiler"),
    [
        ({"bytes": 30_000_000}, "bytes rose", False),
        ({"programs": 100}, "idle SMs rose", False),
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
    assert [audited.host_us for audited in after.passes] == [10.0, None]
    assert (after.passes[0], after.host_ratios) == (before.passes[0], {"Softmax2d": {"triton": 1.0}})


def test_a_wrong_model_of_bytes_is_reported():
    audit = records.Audit(
        byte_checks={
            "near": records.ByteCheck(100, 104, allowed=4),
            "far": records.ByteCheck(100, 105, allowed=4),
        }
    )
    assert [line.split(":")[0] for line in tables.failed_byte_checks(audit)] == ["far"]


@pytest.mark.parametrize(
    ("name", "multiples"),
    [
        ("bn_r50_stem", [5, 8]),
        ("bn_r50_l1_tail", [8, 8]),
        # Under autocast: a cast of 3X each way, and then the norm and SiLU on tensors of twice the size.
        ("gn_vae_1024", [3 + 2 * (3 + 2), 3 + 2 * (5 + 3)]),
    ],
)
def test_eager_bytes_of_the_norms(known, name, multiples):
    size = known[name].input_bytes("bfloat16")
    assert [round(moved / size, 2) for moved, _ in traffic.eager(known[name], "bfloat16")] == multiples


def test_stock_cross_map_lrn_is_extrapolated_exactly(known):
    small = known["cmlrn_googlenet1"].shrunk()
    assert traffic.eager(small, "bfloat16") == traffic._eager(small, "bfloat16")


@pytest.mark.parametrize("name", ["bn_frozen_tail", "bn_se_r50_tail"])
def test_only_ops_that_touch_our_tensors_count_against_us(known, name):
    """The first asks torch to promote two dtypes, and the second calls its caller's gate."""
    traces = passes.trace(known[name], "nhwc", "bfloat16", "triton")
    assert [(bool(trace.launches), trace.torch_ops) for trace in traces] == [(True, [])] * 2


def sampled_launches_of(workload, trace):
    samples = sampling.sample_all(trace.launches)
    return [passes.summarize(workload, launch, samples[id(launch)]) for launch in trace.launches]


def test_a_trace_tells_reads_from_writes_and_sees_a_hidden_copy(known, monkeypatch):
    tail = known["bn_r50_l1_tail"]
    forward, backward = passes.trace(tail, "nhwc", "bfloat16", "cupy")
    counts = [
        (len(sampled.read), len(sampled.written))
        for trace in (forward, backward)
        for sampled in sampled_launches_of(tail, trace)
    ]
    assert counts == [(1, 0), (0, 0), (2, 1), (2, 1), (0, 0), (2, 1)]
    assert forward.torch_ops == backward.torch_ops == []
    monkeypatch.setattr("gpu_nn2d._ops.softmax.as_batch", buffers.dense)
    assert passes.trace(known["softmax_c21"], "nhwc", "bfloat16", "cupy")[0].torch_ops == ["copy_"]


@pytest.mark.parametrize(("name", "excused"), [("softmax_c19_crop", True), ("softmax_c21", False)])
def test_each_missed_point_is_found_with_a_reason(known, stored, name, excused):
    (audited,) = records.read(stored / "audit.json").passes
    counted = dict(resident=1, round_trips=99, waits=3, bank_passes=6, sector_use=0.84, lines=5.1)
    bad = replace(audited.launches[0], programs=65, spill_bytes=8, per_element=28.4, **counted)
    audited = replace(audited, launches=[bad, replace(bad, programs=133)], torch_ops=["clone"])
    (sampled,) = sampled_launches_of(known[name], passes.trace(known[name], "nchw", "bfloat16", "cupy")[0])
    sampled_launches = [sampled._replace(figures=launch) for launch in audited.launches]
    found = {finding.rule: finding for finding in findings.find(known[name], audited, sampled_launches)}
    assert found.keys() == findings.RULES.keys() - {"atomics"}
    assert all(finding.reason for finding in found.values())
    assert found["width"].verdict == (records.UNALIGNED if excused else records.MISSED)


def test_variants_are_counted_over_whole_models(monkeypatch):
    monkeypatch.setattr(variants, "_OTHER_SIZES", [224])
    monkeypatch.setattr(variants, "_MODELS", {"resnet50": "ResNet-50"})
    monkeypatch.setattr(variants, "GENERATORS", ["cyclegan"])
    in_a_step, added, in_a_generator = variants.count("nhwc", "cupy").values()
    assert (in_a_step >= 4, added, in_a_generator >= 4) == (True, 0, True)


def counted(launch, **figures):
    good = dict(resident=2, round_trips=4.0, waits=1, bank_passes=0.0, sector_use=1.0, lines=1.0)
    return replace(launch, **good | figures)


@pytest.mark.parametrize(
    ("figure", "worse", "message"),
    [
        ("round_trips", 5.0, "round trips rose"),
        ("waits", 2, "waits rose"),
        ("bank_passes", 0.5, "bank passes rose"),
        ("sector_use", 0.9, "unused fraction of sectors rose"),
        ("lines", 1.5, "lines rose"),
    ],
)
def test_counts_of_traffic_are_held_once_they_are_stored(stored, figure, worse, message):
    old = records.read(stored / "audit.json")
    before, now = copy.deepcopy(old), copy.deepcopy(old)
    (launch,) = old.passes[0].launches
    before.passes[0].launches, now.passes[0].launches = (
        [counted(launch)],
        [counted(launch, **{figure: worse})],
    )
    assert [message in line for line in regressions.find(now, before)] == [True]
    assert not list(regressions.find(now, old))
    assert "not counted" in tables.rules(old) and "not counted" not in tables.rules(now)


def test_a_new_miss_in_a_models_layer_fails_until_an_update(stored):
    path = stored / "audit.json"
    before = records.read(path)
    missing = replace(
        before.passes[0], workload="model_bn_1", findings=[records.Finding("waves", "k", "", "")]
    )
    now = records.Audit(model_passes={"triton": 2}, model_misses={"triton": [missing]})
    assert ["now misses the point on waves" in line for line in regressions.find(now, before)] == [True]
    records.write(path, before.updated(now))
    assert not list(regressions.find(now, records.read(path)))


def test_the_models_batch_norms_are_listed_as_fuse_runs_them():
    by_name = {workload.id: workload for workload in model_layers.load()}
    for images in (16, 32, 128):
        for rest in ("2048x7x7_add_relu", "2048x7x7", "16x112x112_hardswish", "1152x7x7_silu"):
            assert not by_name[f"model_bn_{images}x{rest}"].activation_first
    gated, dropped, stem = (
        by_name[f"model_bn_32x{rest}"]
        for rest in ("1152x7x7_silu_squeeze_excite", "192x7x7_scale_add", "64x112x112_relu_max_pool")
    )
    assert (gated.activation, gated.activation_first, gated.excite) == ("silu", True, True)
    assert dropped.drop_path and dropped.residual and dropped.activation is None
    assert (stem.activation, stem.output_shape) == ("relu", (32, 64, 56, 56))


@pytest.mark.parametrize(
    ("programs", "round_trips", "cost"), [(200, 99, 0), (528, 99, 0), (265, 99, 0.97), (265, 1, 0.15)]
)
def test_a_last_wave_costs_most_where_programs_are_long(stored, programs, round_trips, cost):
    (launch,) = records.read(stored / "audit.json").passes[0].launches
    launch = counted(launch, programs=programs, round_trips=round_trips, bytes=20_000_000)
    assert waves.last_wave_cost(launch, H100_CARD) == pytest.approx(cost, abs=0.02)


def test_another_card_is_audited_but_never_stored(tmp_path):
    selection = run.AuditSelection(["pool_effb0_se"], ["nhwc"], card=T4_CARD)
    forward, backward = run.run(selection).passes
    assert forward.backend == backward.backend == "cupy" and forward.launches[0].resident <= 4
    with pytest.raises(UsageError, match="neither --check nor --update"):
        run.command(selection, tmp_path, check=False, update=True)
    with pytest.raises(UsageError, match="Triton does not support the T4"):
        run.run(selection._replace(backends=["triton"]))


def test_every_known_cause_names_a_kernel_that_the_stored_audit_launches():
    """A cause is looked up by the kernel's name, so renaming a kernel would lose its causes silently."""
    audit = records.read(RESULTS / records.FILE_NAME)
    kernels = {launch.kernel for audited in audit.passes for launch in audited.launches}
    assert {kernel for kernel, _ in CAUSES} <= kernels
    assert {rule for _, rule in CAUSES} <= findings.RULES.keys()
