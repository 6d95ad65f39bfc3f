"""`python -m perf host`: the CPU time that our layers take, against stock's. It is no GPU time.

*Host time* is what the CPU spends on a call before the GPU sees it: checks, allocations, autograd and
launches. It is measured through the real launch path, under the emulator's stub driver.
"""
