"""The executor gets sound PTX right, counts its traffic, and catches each kind of planted mistake."""

import struct

import pytest
import torch

from perf.emulator import ptx

pytestmark = pytest.mark.offline


def run(body, threads=64, blocks=1, out=None, **options):
    """Run `body`, and return each thread's %v and the counts.

    The thread is in %t, the address of its word of shared memory in %s, and that of its result in %mine.
    """
    text = f"""
        .extern .shared .align 16 .b8 tile[];
        .visible .entry planted(.param .u64 out) {{
            ld.param.u64 %out, [out]; mov.u32 %t, %tid.x; shl.b32 %s, %t, 2;
            mad.lo.u32 %i, %ctaid.x, %ntid.x, %t; mad.wide.u32 %mine, %i, 4, %out;
            {body}
            st.global.b32 [%mine], %v; ret;
        }}"""
    out = torch.zeros(blocks * threads, dtype=torch.int32) if out is None else out
    parameter = struct.pack("Q", out.data_ptr())
    counts = ptx.launch(text, [blocks], [threads], [parameter], [out], shared_bytes=8192, **options)
    return out.tolist(), counts


def faults(kind):
    return pytest.raises(ptx.Fault, match=f"^{kind}")


def test_undefined_bits_fault_only_when_stored():
    half = "cvt.u16.u32 %h, %t; mov.b32 %w, {%h, %never};"
    assert run(half + "and.b32 %v, %w, 65535;")[0] == list(range(64))
    for body in (half + "add.s32 %v, %w, 1;", "ld.shared.b32 %v, [%s];"):
        with faults("undefined"):
            run(body)


def test_a_missing_barrier_faults():
    exchange = "st.shared.b32 [%s], %t; {} xor.b32 %o, %s, 128; ld.shared.b32 %v, [%o]; {}"
    assert run(exchange.format("bar.sync 0;", ""))[0] == [t ^ 32 for t in range(64)]
    with faults("undefined"):
        run(exchange.format("", ""))
    with faults("hazard"):
        run(exchange.format("bar.warp.sync -1;", "mov.b32 %v, 0;"))
    with faults("hazard"):
        run(exchange.format("bar.sync 0;", "st.shared.b32 [%s], 99;"))


@pytest.mark.parametrize("first_to_skip", [1, 32])
def test_a_barrier_that_some_threads_skip_faults(first_to_skip):
    with faults("divergence"):
        run(f"mov.b32 %v, 0; setp.ge.u32 %p, %t, {first_to_skip}; @%p bra done; bar.sync 0; done:")


def test_a_second_store_faults_if_it_races_or_none_is_expected():
    with faults("hazard.*stored twice"):
        run("st.global.b32 [%out], 0; mov.b32 %v, 0;")
    corrected = "st.global.b32 [%mine], 1; mov.b32 %v, 2;"
    assert run(corrected)[0] == [2] * 64
    with faults("hazard.*stored twice"):
        run(corrected, single_stores=True)


@pytest.mark.parametrize("threads", [32, 64])
@pytest.mark.parametrize("offset", [0, 124])
def test_a_load_that_races_with_a_store_faults(offset, threads):
    with faults("hazard"):
        run(f"ld.global.b32 %unused, [%out+{offset}]; mov.b32 %v, 0;", threads)


@pytest.mark.parametrize("offset", [0, 252], ids=["seen forwards", "seen in reverse"])
def test_with_redundant_loads_a_race_faults_if_it_is_used_or_between_blocks(offset):
    unused = f"ld.global.b32 %unused, [%out+{offset}]; mov.b32 %v, 7;"
    assert run(unused, redundant_loads=True)[0] == [7] * 64
    with faults("undefined"):
        run(f"ld.global.b32 %v, [%out+{offset}];", redundant_loads=True)
    with faults("hazard"):
        run(unused, threads=32, blocks=2, redundant_loads=True)


def test_the_second_order_starts_from_the_same_memory():
    assert run("ld.global.b32 %v, [%mine]; add.s32 %v, %v, 1;", blocks=2)[0] == [1] * 128


def test_a_result_that_depends_on_the_order_faults():
    ticket = "atom.global.add.u32 %v, [%out+256], 1;"
    assert run(ticket, out=torch.zeros(65, dtype=torch.int32), both_orders=False)[0] == list(range(65))
    with faults("hazard: the result depends on the order"):
        run(ticket, out=torch.zeros(65, dtype=torch.int32))


def test_the_gaps_of_a_slice_may_be_loaded_but_not_used_or_stored():
    every_other = "mad.wide.u32 %mine, %t, 8, %out; mov.b32 %v, %t;"
    out = torch.zeros(130, dtype=torch.int32)[::2]
    assert run(every_other + "ld.global.b32 %unused, [%mine+4];", out=out)[0] == [*range(64), 0]
    with faults("undefined"):
        run(every_other + "ld.global.b32 %v, [%mine+4];", out=out)
    with faults("out of bounds"):
        run(every_other + "st.global.b32 [%mine+4], 0;", out=out)


@pytest.mark.parametrize(("kind", "one"), [("f16x2", 0x3C00), ("bf16x2", 0x3F80)])
@pytest.mark.parametrize(("pair", "expected"), [(0xBC00_4000, 2), (0x4000_8000, 1), (0x7FFF_0000, 1)])
def test_a_packed_comparison_sets_a_predicate_for_each_half(kind, one, pair, expected):
    """In both formats 0x4000 is 2, 0x8000 is -0, 0xBC00 is negative and 0x7FFF is NaN."""
    body = f"""
        mov.b32 %a, {pair}; mov.b32 %b, {one << 16 | one}; setp.le.{kind} %low|%high, %a, %b;
        selp.b32 %v, 1, 0, %low; @%high add.s32 %v, %v, 2;"""
    assert run(body)[0] == [expected] * 64


def test_divergent_lanes_meet_at_a_shuffle():
    out, _ = run("""
        mov.b32 %n, 0; and.b32 %odd, %t, 1; setp.ne.s32 %p, %odd, 0; @%p bra count;
        meet: shfl.sync.bfly.b32 %v, %n, 1, 31, -1; bra done;
        count: add.s32 %n, %n, 1; setp.lt.s32 %p, %n, %t; @%p bra count; bra meet;
        done:""")
    assert out == [0 if t % 2 else t + 1 for t in range(64)]


@pytest.mark.parametrize(("stride", "conflicts"), [(4, 0), (8, 1), (128, 31), (132, 0)])
def test_bank_conflicts_are_counted(stride, conflicts):
    body = f"mul.lo.s32 %o, %t, {stride}; st.shared.b32 [%o], %t; mov.b32 %v, 0;"
    assert run(body, threads=32)[1].bank_conflicts == conflicts


def test_instructions_are_counted_for_each_iteration_of_a_loop_and_without_moves():
    _, counts = run("mov.b32 %v, 0; again: add.s32 %v, %v, 1; setp.lt.s32 %p, %v, 10; @%p bra again;")
    around_the_loop = 4  # a shift, two multiply-adds and the store
    assert counts.code_instructions == around_the_loop + 3
    assert counts.thread_instructions == 64 * (around_the_loop + 3 * 10)


@pytest.mark.parametrize(
    "body",
    ["sin.approx.f32 %v, %t;", "add.sat.s32 %v, %t, %t;", "brkpt;", "atom.global.add.f32 %v, [%out], %t;"],
)
def test_unknown_instructions_are_refused(body):
    with pytest.raises(ptx.Unsupported):
        run(body)


@pytest.mark.parametrize("shape", [{"threads": 1056}, {"blocks": 0}], ids=str)
def test_a_launch_that_a_gpu_would_refuse_faults(shape):
    with faults("refused"):
        run("mov.b32 %v, 0;", out=torch.zeros(1), **shape)


_LOOP = "mov.b32 %v, 0; mov.b32 %n, 0; again: {} add.s32 %n, %n, 1; setp.lt.s32 %p, %n, 4; @%p bra again;"


@pytest.mark.parametrize(
    ("body", "round_trips"),
    [
        ("mov.b32 %v, 0;", 0),
        ("ld.global.b32 %a, [%mine]; add.s32 %v, %a, 1; ld.global.b32 %b, [%mine]; add.s32 %v, %v, %b;", 1),
        ("ld.global.b32 %a, [%mine]; mad.wide.u32 %next, %a, 4, %mine; ld.global.b32 %v, [%next];", 2),
        ("ld.global.b32 %a, [%mine]; add.s32 %a, %a, 1; bar.sync 0; ld.global.b32 %v, [%mine];", 2),
        (_LOOP.format("ld.global.b32 %a, [%mine]; add.s32 %v, %v, %a;"), 4),
        (_LOOP.format("ld.global.b32 %v, [%mine];"), 1),  # Nothing waits until the store.
        (_LOOP.format("st.shared.b32 [%s], %n; ld.shared.b32 %a, [%s]; add.s32 %v, %v, %a;"), 0),
    ],
)
def test_round_trips_count_only_loads_that_follow_a_wait(body, round_trips):
    assert run(body, blocks=3)[1].round_trips == 3 * round_trips


def test_each_block_counts_a_tensors_sectors_once():
    _, counts = run("ld.global.b32 %v, [%mine]; ld.global.b32 %v, [%mine];", threads=4, blocks=2)
    (traffic,) = counts.tensors
    assert (traffic.block_sectors, traffic.block_bytes) == (2 * 2, 2 * 2 * 16)  # loaded, and stored


def test_local_memory_may_be_declared_but_not_used():
    declaration = ".local .align 4 .b8 depot[4];"
    assert run(declaration + "mov.b32 %v, %t;")[0] == list(range(64))
    with pytest.raises(ptx.Unsupported):
        run(declaration + "ld.local.b32 %v, [depot];")
