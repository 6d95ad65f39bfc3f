import pytest

pytest.importorskip("triton")

from perf.audit import sass
from perf.audit.flow import Flow


def flow(*lines):
    """Branch targets are given as line numbers."""
    listing = ""
    for index, line in enumerate(lines):
        head, _, target = line.partition(" to ")
        listing += f"/*{16 * index:04x}*/ {head} {hex(16 * int(target)) if target else ''};\n"
    return Flow(sass.parse(listing))


def executed(code, read, written, longest=True):
    return sum(code.executed(read, written, longest).values())


def test_a_loop_turns_until_the_bytes_are_written_and_sets_the_width():
    code = flow(
        *["LDG.E R0"] * 8,
        "LDG.E.128 R0",
        "FADD R0",
        "STG.E.64 R0",
        "@P0 BRA to 8",
        "EXIT",
        "BRA to 13",
        "NOP",
    )
    assert (code.width(sass.LOAD), code.width(sass.STORE), len(code.code)) == (16, 8, 13)
    assert code.executed(160, 80, True) == {"memory": 8 + 20, "floating-point": 10, "integer and control": 11}


def test_a_reduction_turns_until_the_bytes_are_read():
    code = flow("LDG.E.U16 R0", "FADD R0", "@P0 BRA to 0", "STG.E R0", "EXIT")
    assert (code.width(sass.LOAD), executed(code, 20, 0)) == (2, 32)


def test_the_fallback_for_a_last_vector_is_left_out():
    code = flow("@P0 BRA to 3", "STG.E.128 R0", "BRA to 11", *["STG.E.U16 R0"] * 8, "@P1 BRA to 0", "EXIT")
    assert (code.width(sass.STORE), executed(code, 0, 32)) == (16, 2 * 4 + 1)


def test_run_time_options_give_a_longest_and_a_shortest_way():
    code = flow(
        "@P0 BRA to 5", "MUFU.EX2 R0", "FMUL R0", "FMUL R0", "BRA to 6", "FMUL R0", "STG.E R0", "EXIT"
    )
    assert (executed(code, 0, 4), executed(code, 0, 4, longest=False)) == (7, 4)


def test_staged_kernels_get_no_instruction_figure():
    code = flow("LDGSTS.E.BYPASS.128 R0", "STG.E.128 R0", "EXIT")
    assert (code.width(sass.LOAD), code.executed(16, 16, True)) == (16, None)


@pytest.mark.parametrize(
    ("opcode", "found"),
    [("REDG.E.ADD.F32.FTZ.RN", True), ("ATOM.E.ADD.BF16x2.RN", True), ("REDG.E.OR.STRONG.GPU", False)],
)
def test_float_atomics_are_found(opcode, found):
    assert flow(f"{opcode} R0", "EXIT").has_float_atomics == found
