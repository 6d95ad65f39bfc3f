"""Compiles one op's cases, and prints what came out as JSON. Run it without TRITON_INTERPRET."""

import json
import re
import sys

from perf.triton_compile import compile_launch, registers_and_spills
from tests.triton_kernels.cases import CASES, WIDE_CASES
from tests.triton_kernels.plans import kernel_name, planning_only, wide_offsets


def compile_cases(op):
    seen = set()
    for cases, wide in [(CASES[op], False), (WIDE_CASES[op], True)]:
        for case, small_device in cases:
            with wide_offsets(wide), planning_only(small_device) as launches:
                case.run("cpu")
            for plan, arguments in launches:
                name = kernel_name(plan)
                for capability in (90,) if name in seen else (90, 80, 100):
                    code = compile_launch(plan, arguments, capability).kernel.asm
                    yield {
                        "kernel": name,
                        "case": f"{case}{' wide' * wide}",
                        "capability": capability,
                        "spills": registers_and_spills(code["cubin"])[1],
                        "atomics": bool(re.search(r"\b(atom|red)\.global", code["ptx"])),
                    }
                seen.add(name)


if __name__ == "__main__":
    print(json.dumps(list(compile_cases(sys.argv[1]))))
