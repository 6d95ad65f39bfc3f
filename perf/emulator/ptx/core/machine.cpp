// Schedules blocks, warps and divergent lanes, and is what Python calls.
//
// One warp runs until its next barrier before another starts, which is the schedule most likely to expose a
// missing one. Within a warp, the lanes with the lowest program counter go first.

#include <cfenv>

#include "arithmetic.h"
#include "transfers.h"
#include "trips.h"

// The first registers, as in native.py.
enum Special { TID = 0, NTID = 3, CTAID = 6, NCTAID = 9, LANEID = 12, WARPID, SPECIALS };

constexpr u64 MOST_BRANCHES = 1 << 26;  // per block
constexpr int ROUNDINGS[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};

// Mirrors `Job` in native.py.
struct Job {
    const Op* ops;
    const u64* constants;  // pairs of register and value
    Span* spans;
    const u64* blocks;
    const u8* parameters;
    u64* counters;
    u64 op_count, constant_count, span_count, block_count, parameter_bytes, registers, shared_bytes;
    u64 both_orders, redundant_loads, single_stores;
    u64 grid[3], block[3];
    u64 round_trips;  // of each block's slowest warp, added up
    s64 fault_op, fault_block, fault_thread;  // -1 for a fault that no one instruction has
    char fault[304];
};

// Lanes that are at the same instruction.
struct Group {
    s64 pc;
    Mask lanes;
    bool waiting;
};

class Runner {
    Job& job;
    std::unique_ptr<Row[]> values, shadows;
    std::vector<Doubt> doubts;
    std::vector<Group> groups;
    Mask started = 0, live = 0;
    u64 branches = 0;

    void add(s64 pc, Mask lanes, bool waiting = false) {
        if (!lanes) return;
        for (Group& group : groups)
            if (group.pc == pc) return void((group.lanes |= lanes, group.waiting = false));
        groups.push_back({pc, lanes, waiting});
    }

    Mask enabled(const Op& op, Mask lanes) {
        if (op.guard < 0) return lanes;
        warp.require_defined(op.guard, lanes, 1, "a predicate");
        Mask set = 0;
        for (int lane = 0; lane < LANES; lane++) set |= Mask(warp.values[op.guard][lane] & 1) << lane;
        return lanes & (op.negated ? ~set : set);
    }

    Mask awaited(const Op& op, Mask active) {
        if (op.kind == BARRIER) return live;
        Mask members = 0;
        EACH_LANE(lane, active) {
            const Mask named = warp.values[op.members][lane];
            if (!(named >> lane & 1)) fail(lane, "divergence: a lane is not in its own member mask");
            members |= named;
        }
        return members & live;
    }

    // Runs these lanes until they branch, wait or meet others. Returns whether the warp is at a barrier.
    bool advance(Mask lanes) {
        s64 meeting = -1;
        for (const Group& other : groups)
            if (other.pc > pc && (meeting < 0 || other.pc < meeting)) meeting = other.pc;

        for (; pc != meeting; pc++) {
            const Op& op = job.ops[pc];
            const Mask active = enabled(op, lanes);
            if (active && (op.kind == COLLECTIVE || op.kind == BARRIER) && awaited(op, active) & ~active)
                return add(pc, lanes, true), false;
            warp.counters = job.counters + pc * COUNTERS;
            warp.counters[WARPS]++, warp.counters[THREADS] += std::popcount(lanes);
            if (op.kind == BRANCH) trips.note(op, false);  // taken or not
            if (!active) continue;
            const u64 sectors_before = warp.counters[SECTORS];
            switch (op.kind) {
                case BRANCH:
                    if (++branches > MOST_BRANCHES) fail(std::countr_zero(active), "a loop does not end");
                    return add(op.offset, active), add(pc + 1, lanes & ~active), false;
                case EXIT:
                    live &= ~active;
                    for (Group& other : groups) other.waiting = false;
                    return add(pc + 1, lanes & ~active), false;
                case BARRIER:
                    return add(pc + 1, lanes), true;
                default:
                    if (op.rounding) fesetround(ROUNDINGS[op.rounding]);
                    op.handler(warp, op, active);
                    if (op.rounding) fesetround(FE_TONEAREST);
                    trips.note(op, warp.counters[SECTORS] != sectors_before);
            }
        }
        return add(pc, lanes), false;
    }

    void set(int reg, int lane, u64 value) { warp.values[reg][lane] = value, warp.define(reg, 1u << lane); }

    void set_coordinates(int reg, int lane, u64 index, const u64* sizes) {
        for (int axis = 0; axis < 3; index /= sizes[axis++])
            set(reg + axis, lane, index % sizes[axis]), set(reg + 3 + axis, lane, sizes[axis]);
    }

public:
    Warp warp;
    Trips trips;
    s64 pc = 0;

    Runner(Job& job, Memory& memory, int index)
        : job(job),
          values(new Row[job.registers]),
          shadows(new Row[job.registers]),
          doubts(job.registers),
          warp{values.get(), shadows.get(), doubts.data(), &memory, nullptr, index},
          trips(job.registers) {
        for (u64 i = 0; i < job.constant_count; i++)
            std::fill_n(values[job.constants[2 * i]].lane, LANES, job.constants[2 * i + 1]);
    }

    void start(u64 block, u64 threads) {
        std::fill(doubts.begin(), doubts.end(), Doubt{ALL, 0});
        for (u64 i = 0; i < job.constant_count; i++) warp.define(job.constants[2 * i], ALL);
        for (int lane = 0; lane < LANES; lane++) {
            set_coordinates(TID, lane, warp.thread(lane), job.block),
                set_coordinates(CTAID, lane, block, job.grid);
            set(LANEID, lane, lane), set(WARPID, lane, warp.index);
        }
        started = live = low_bits(std::min<u64>(threads - warp.thread(0), LANES)), branches = 0;
        groups = {{0, live, false}};
        trips.restart();
        warp.memory->copies[warp.index].clear();
    }

    bool has_lost_lanes() const { return live != started; }

    // Returns true at a barrier, and false once every lane has left.
    bool run() {
        while (!groups.empty()) {
            auto next = std::min_element(groups.begin(), groups.end(), [](const Group& a, const Group& b) {
                return std::pair(a.waiting, a.pc) < std::pair(b.waiting, b.pc);
            });
            const Group group = *next;
            pc = group.pc;
            if (group.waiting)
                fail(std::countr_zero(group.lanes), "divergence: lanes wait for others that never come");
            groups.erase(next);
            if (advance(group.lanes)) return true;
        }
        return false;
    }
};

extern "C" Handler find_handler(const char* name) {
    if (handlers.empty()) def_arithmetic(), def_transfers();
    const auto found = handlers.find(name);
    return found == handlers.end() ? nullptr : found->second;
}

// Runs the chosen blocks, and each block's warps, first to last or in reverse.
static void run_grid(Job& job, Memory& memory, bool reverse) {
    const u64 threads = job.block[0] * job.block[1] * job.block[2], warps = (threads + LANES - 1) / LANES;
    for (u64 i = 0; i < job.span_count; i++) memory.regions.emplace_back(job.spans[i]);
    memory.parameters.assign(job.parameters, job.parameters + job.parameter_bytes);
    memory.shared.resize(job.shared_bytes);
    memory.copies.resize(warps);
    memory.warp_barrier.resize(warps * LANES);
    memory.redundant_loads = job.redundant_loads, memory.single_stores = job.single_stores;
    std::fill_n(job.counters, job.op_count * COUNTERS, 0);
    job.round_trips = 0;
    std::vector<Runner> runners;
    for (u64 i = 0; i < warps; i++) runners.emplace_back(job, memory, reverse ? warps - 1 - i : i);

    for (u64 i = 0; i < job.block_count; i++) {
        const u64 block = job.blocks[reverse ? job.block_count - 1 - i : i];
        memory.start_block();
        for (Runner& runner : runners) runner.start(block, threads);
        for (bool at_barrier = true; at_barrier; memory.barrier = ++memory.time) {
            bool some_left = at_barrier = false;
            for (Runner& runner : runners) {
                try {
                    at_barrier |= runner.run(), some_left |= runner.has_lost_lanes();
                    if (at_barrier && some_left)
                        fail(0, "divergence: only part of a block reaches a barrier");
                } catch (const Fault& fault) {
                    job.fault_op = runner.pc, job.fault_block = block;
                    job.fault_thread = runner.warp.thread(fault.lane);
                    throw;
                }
            }
            u32 slowest = 0;
            for (Runner& runner : runners) slowest = std::max(slowest, runner.trips.taken);
            for (Runner& runner : runners) runner.trips.catch_up(slowest);
        }
        job.round_trips += runners[0].trips.taken;
        memory.finish_block();
    }
}

// Runs the grid in reverse, puts memory back as it was, and returns what the run had stored.
static std::vector<Snapshot> try_in_reverse(Job& job) {
    std::vector<Snapshot> before, after;
    Memory memory;
    memory.overwritten = &before;
    run_grid(job, memory, true);
    for (const Snapshot& each : before) after.emplace_back(each.address, each.size);
    for (auto each = before.rbegin(); each != before.rend(); ++each)
        memcpy(each->address, each->content, each->size);
    return after;
}

// Returns whether the launch ran without a fault.
extern "C" bool run(Job& job) {
    job.fault_op = -1;
    try {
        const auto in_reverse = job.both_orders ? try_in_reverse(job) : std::vector<Snapshot>();
        Memory memory;
        run_grid(job, memory, false);
        for (const Snapshot& each : in_reverse)
            if (memcmp(each.address, each.content, each.size))
                fail(0, "hazard: the result depends on the order of threads");
        std::copy(memory.regions.begin(), memory.regions.end(), job.spans);
        return true;
    } catch (const Fault& fault) {
        snprintf(job.fault, sizeof job.fault, "%s", fault.text.c_str());
        return false;
    }
}
