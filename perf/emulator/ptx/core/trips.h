// Counts a warp's round trips: how many times in a row it has to wait for global memory.
//
// Time is counted in round trips, and each register has a time at which its value is ready. A loaded value is
// ready one trip after its load is issued. Any other result is ready when its operands are.
//
// The assembler reorders PTX. It is assumed to issue each load as early as it may: as soon as the address is
// ready, but never ahead of a branch, a barrier or a store to global memory. So:
//
//     a = x[0], b = x[1], c = x[2], d = x[3], a + b + c + d    1 trip: all four loads are issued at time 0
//     i = x[0], then x[i]                                      2 trips: the second address is ready at time 1
//     a loop of four iterations, each of which loads and adds  4 trips: no load moves ahead of the branch
#pragma once

#include <algorithm>

#include "state.h"

class RoundTrips {
    std::vector<u32> ready;  // the time at which each register's value is ready
    u32 earliest_load = 0;   // the time of the last branch, barrier or store, which no later load can precede
    u32 copies_ready = 0;    // the time at which all asynchronous copies so far have arrived

public:
    u32 taken = 0;  // the latest time that the warp has had to wait for, which is the result
    explicit RoundTrips(u64 registers) : ready(registers) {}

    void restart() {
        std::fill(ready.begin(), ready.end(), 0);
        earliest_load = copies_ready = taken = 0;
    }

    // At a barrier, every warp waits for the slowest.
    void catch_up(u32 slowest) { earliest_load = taken = slowest; }

    // Accounts for a micro-op that the warp has just executed.
    void note(const MicroOp& op, bool reached_global_memory) {
        u32 time = op.guard < 0 ? 0 : ready[op.guard];
        for (s32 input : op.in) time = std::max(time, ready[input]);
        if (op.role == AWAITS_COPIES) time = copies_ready;
        if (op.role != MOVES) taken = std::max(taken, time);  // The assembler removes most moves.

        if (reached_global_memory && op.role == LOADS) time = std::max(time, earliest_load) + 1;
        if (op.role == COPIES) copies_ready = std::max(copies_ready, std::max(time, earliest_load) + 1);
        if (op.kind == BRANCH || (reached_global_memory && op.role == STORES)) earliest_load = taken;
        for (s32 output : op.out)
            if (output) ready[output] = time;  // An unused output is 0. Nothing writes register 0, %tid.x.
    }
};
