// Counts a warp's round trips: how many times in a row it waits for global memory.
//
// A loaded value is ready one trip after its load is issued, and a result is ready when its operands are.
// The assembler is assumed to issue each load as early as it may: once the address is ready, but not ahead
// of a branch, a barrier or a store to global memory. So four loads and then their sum take one trip, and a
// loop of four turns that each load and add takes four.
#pragma once

#include <algorithm>

#include "state.h"

class Trips {
    std::vector<u32> ready;  // of each register
    u32 earliest_load = 0, copies_ready = 0;

public:
    u32 taken = 0;

    explicit Trips(u64 registers) : ready(registers) {}

    void restart() {
        std::fill(ready.begin(), ready.end(), 0);
        earliest_load = copies_ready = taken = 0;
    }

    // At a barrier, every warp waits for the slowest.
    void catch_up(u32 slowest) { earliest_load = taken = slowest; }

    void note(const Op& op, bool reached_global_memory) {
        u32 time = op.guard < 0 ? 0 : ready[op.guard];
        for (s32 input : op.in) time = std::max(time, ready[input]);
        if (op.role == AWAITS_COPIES) time = copies_ready;
        if (op.role != MOVES) taken = std::max(taken, time);  // The assembler removes most moves.

        if (reached_global_memory && op.role == LOADS) time = std::max(time, earliest_load) + 1;
        if (op.role == COPIES) copies_ready = std::max(copies_ready, std::max(time, earliest_load) + 1);
        if (op.kind == BRANCH || (reached_global_memory && op.role == STORES)) earliest_load = taken;
        for (s32 output : op.out)
            if (output) ready[output] = time;  // Register 0, the thread's index, stands for none.
    }
};
