// Schedules blocks, warps and divergent lanes. Python calls `find_handler` and `run`.
//
// Blocks run one after another. Within a block, one warp runs all the way to its next barrier before another
// warp starts. That is the schedule most likely to expose a missing barrier.
//
// Within a warp, a divergent branch splits the lanes into groups, each with a program counter (`pc`) of its
// own. The group with the lowest pc runs first, and merges with another group when it arrives at that group's
// pc. So the two sides of an `if` join again after it, and lanes that have left a loop wait for the rest.
#include <cfenv>

#include "arithmetic.h"
#include "transfers.h"
#include "trips.h"

// The numbers of the special registers, as in native.py. TID, NTID, CTAID and NCTAID each have an x, y and z.
enum Special { TID = 0, NTID = 3, CTAID = 6, NCTAID = 9, LANEID = 12, WARPID, SPECIALS };

constexpr u64 MAX_BRANCHES = 1 << 26;  // A warp that takes more is in an endless loop.
constexpr int ROUNDINGS[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};

// A launch, and what the core reports about it. It is mirrored in native.py, and `launch` in machine.py
// explains the options.
struct Job {
    const MicroOp* ops;
    const u64* constants;  // pairs of register and value
    Span* spans;
    const u64* blocks;  // the indices of the blocks to run
    const u8* parameters;
    u64* counters;  // filled in: `COUNTERS` of them for each micro-op
    u64 op_count, constant_count, span_count, block_count, parameter_bytes, registers, shared_bytes;
    u64 both_orders, redundant_loads, single_stores;
    u64 grid[3], block[3];
    u64 round_trips;  // filled in: those of each block's slowest warp, added up
    s64 fault_op, fault_block, fault_thread;  // `fault_op` is -1 if no single instruction is to blame.
    char fault[304];
};

// Lanes that are at the same instruction.
struct LaneGroup {
    s64 pc;
    Mask lanes;
    bool waiting;  // at a collective or a barrier, for other lanes of the warp
};

// Runs one warp, and holds its registers.
class WarpRunner {
    Job& job;
    std::unique_ptr<Register[]> values, undefined_masks;
    std::vector<UndefinedLanes> undefined_lanes;
    std::vector<LaneGroup> groups;
    Mask started = 0, live = 0;  // the lanes that the warp has, and those of them that have not exited
    u64 branches = 0;

    // Puts lanes at `pc`. If they join a group that is waiting there, that group gets to try again.
    void add(s64 pc, Mask lanes, bool waiting = false) {
        if (!lanes) return;
        for (LaneGroup& group : groups)
            if (group.pc == pc) return void((group.lanes |= lanes, group.waiting = false));
        groups.push_back({pc, lanes, waiting});
    }

    // Returns those of the lanes for which the micro-op's predicate holds.
    Mask enabled(const MicroOp& op, Mask lanes) {
        if (op.guard < 0) return lanes;
        warp.require_defined(op.guard, lanes, 1, "a predicate");
        Mask set = 0;
        for (int lane = 0; lane < LANES; lane++) set |= Mask(warp.values[op.guard][lane] & 1) << lane;
        return lanes & (op.negated ? ~set : set);
    }

    // Returns the lanes that must all have arrived before this collective or barrier can run.
    Mask awaited(const MicroOp& op, Mask active) {
        if (op.kind == BARRIER) return live;
        Mask members = 0;
        EACH_LANE(lane, active) {
            const Mask named = warp.values[op.members][lane];
            if (!(named >> lane & 1)) fail(lane, "divergence: a lane is not in its own member mask");
            members |= named;
        }
        return members & live;
    }

    // Runs these lanes from `pc` until they branch, exit, have to wait, or meet another group. It leaves them
    // in `groups`, and returns whether the whole warp has arrived at a barrier.
    bool advance(Mask lanes) {
        s64 meeting = -1;  // the pc of the next group ahead
        for (const LaneGroup& other : groups)
            if (other.pc > pc && (meeting < 0 || other.pc < meeting)) meeting = other.pc;

        for (; pc != meeting; pc++) {
            const MicroOp& op = job.ops[pc];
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
                    if (++branches > MAX_BRANCHES) fail(std::countr_zero(active), "a loop does not end");
                    return add(op.offset, active), add(pc + 1, lanes & ~active), false;
                case EXIT:
                    live &= ~active;
                    for (LaneGroup& other : groups) other.waiting = false;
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

    // Splits a flat index into x, y and z. The three registers after those get the sizes.
    void set_coordinates(int reg, int lane, u64 index, const u64* sizes) {
        for (int axis = 0; axis < 3; index /= sizes[axis++])
            set(reg + axis, lane, index % sizes[axis]), set(reg + 3 + axis, lane, sizes[axis]);
    }

public:
    Warp warp;
    RoundTrips trips;
    s64 pc = 0;

    WarpRunner(Job& job, Memory& memory, int index)
        : job(job),
          values(new Register[job.registers]),
          undefined_masks(new Register[job.registers]),
          undefined_lanes(job.registers),
          warp{values.get(), undefined_masks.get(), undefined_lanes.data(), &memory, nullptr, index},
          trips(job.registers) {
        for (u64 i = 0; i < job.constant_count; i++)
            std::fill_n(values[job.constants[2 * i]].lane, LANES, job.constants[2 * i + 1]);
    }

    // Resets the warp for a new block. Only constants and special registers start out defined.
    void start(u64 block, u64 threads) {
        std::fill(undefined_lanes.begin(), undefined_lanes.end(), UndefinedLanes{ALL, 0});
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

    bool has_exited_lanes() const { return live != started; }

    // Runs the warp to its next barrier and returns true, or until every lane has exited and returns false.
    bool run() {
        while (!groups.empty()) {
            auto runs_first = [](const LaneGroup& a, const LaneGroup& b) {
                return std::pair(a.waiting, a.pc) < std::pair(b.waiting, b.pc);
            };
            auto next = std::min_element(groups.begin(), groups.end(), runs_first);
            const LaneGroup group = *next;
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
    std::vector<WarpRunner> runners;
    for (u64 i = 0; i < warps; i++) runners.emplace_back(job, memory, reverse ? warps - 1 - i : i);

    for (u64 i = 0; i < job.block_count; i++) {
        const u64 block = job.blocks[reverse ? job.block_count - 1 - i : i];
        memory.start_block();
        for (WarpRunner& runner : runners) runner.start(block, threads);
        // Each iteration runs every warp of the block to the next barrier, or to its end.
        for (bool at_barrier = true; at_barrier; memory.barrier = ++memory.time) {
            bool some_exited = at_barrier = false;
            for (WarpRunner& runner : runners) {
                try {
                    at_barrier |= runner.run(), some_exited |= runner.has_exited_lanes();
                    if (at_barrier && some_exited)
                        fail(0, "divergence: only part of a block reaches a barrier");
                } catch (const Fault& fault) {
                    job.fault_op = runner.pc, job.fault_block = block;
                    job.fault_thread = runner.warp.thread(fault.lane);
                    throw;
                }
            }
            u32 slowest = 0;
            for (WarpRunner& runner : runners) slowest = std::max(slowest, runner.trips.taken);
            for (WarpRunner& runner : runners) runner.trips.catch_up(slowest);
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
    for (const Snapshot& snapshot : before) after.emplace_back(snapshot.address, snapshot.size);
    for (auto snapshot = before.rbegin(); snapshot != before.rend(); ++snapshot)
        memcpy(snapshot->address, snapshot->content, snapshot->size);
    return after;
}

// Returns whether the launch ran without a fault.
extern "C" bool run(Job& job) {
    job.fault_op = -1;
    try {
        const auto in_reverse = job.both_orders ? try_in_reverse(job) : std::vector<Snapshot>();
        Memory memory;
        run_grid(job, memory, false);
        for (const Snapshot& snapshot : in_reverse)
            if (memcmp(snapshot.address, snapshot.content, snapshot.size))
                fail(0, "hazard: the result depends on the order of threads");
        std::copy(memory.regions.begin(), memory.regions.end(), job.spans);
        return true;
    } catch (const Fault& fault) {
        snprintf(job.fault, sizeof job.fault, "%s", fault.text.c_str());
        return false;
    }
}
