// Micro-ops that move data between lanes, or between registers and memory.
#pragma once

#include <functional>

#include "memory.h"

// Each lane's address for one access, checked to be defined and aligned.
struct Addresses {
    u64 at[LANES];
    s32 space;

    Addresses(Warp& warp, int reg, s64 offset, s32 given, Mask lanes, u64 size) : space(given) {
        if (space == GENERIC)
            space = warp.values[reg][std::countr_zero(lanes)] >> 32 == SHARED_WINDOW >> 32 ? SHARED : GLOBAL;
        const u64 width = low_bits(space == SHARED ? 32 : 64);
        warp.require_defined(reg, lanes, width, "an address");
        EACH_LANE(lane, lanes) {
            at[lane] = (warp.values[reg][lane] + offset) & width;
            if (at[lane] & (size - 1))
                fail(
                    lane, "misaligned: %lu bytes at an address that is %lu past a multiple", size,
                    at[lane] % size
                );
        }
    }
};

// Puts `size` bytes of a payload into a register, extended to 64 bits.
inline void from_payload(
    Warp& warp, int reg, int lane, const Payload& payload, int offset, int size, bool is_signed
) {
    u64 value, undefined;
    memcpy(&value, payload.value + offset, 8);
    memcpy(&undefined, payload.undefined + offset, 8);
    const int spare = 64 - 8 * size;
    auto extend = [&](u64 bits) {
        return is_signed ? u64(s64(bits << spare) >> spare) : bits << spare >> spare;
    };
    warp.values[reg][lane] = extend(value);
    warp.set_undefined_bits(reg, lane, extend(undefined));
}

// Copies a register into a payload. It always writes 8 bytes, so a vector's elements must be copied in
// ascending order, each over the excess of the one before.
inline void to_payload(Warp& warp, int reg, int lane, Payload& payload, int offset) {
    const u64 undefined = warp.undefined_bits(reg, lane);
    memcpy(payload.value + offset, &warp.values[reg][lane], 8);
    memcpy(payload.undefined + offset, &undefined, 8);
}

inline void load(Warp& warp, const MicroOp& op, Mask lanes) {
    Memory& memory = *warp.memory;
    const u64 size = op.size * op.count;
    const Addresses from(warp, op.in[0], op.offset, op.space, lanes, size);
    Request request;
    Payload payload = {};
    EACH_LANE(lane, lanes) {
        const u64 address = from.at[lane];
        if (from.space == SHARED) {
            memory.read_shared(address, size, payload, warp.index, lane);
        } else if (from.space == PARAMETER) {
            if (address > memory.parameters.size() - size)
                fail(lane, "out of bounds: parameter byte %lu", address);
            memcpy(payload.value, &memory.parameters[address], size);
        } else {
            Region& region = memory.region(address, size, lane);
            memory.read_global(region, address, size, payload, warp.index, lane, from.space == READ_ONLY);
            request.add(region, address, size, false);
        }
        for (int i = 0; i < op.count; i++)
            from_payload(warp, op.out[i], lane, payload, i * op.size, op.size, op.is_signed);
    }
    if (from.space == SHARED) tally_banks(warp.counters, from.at, lanes, size);
    else if (from.space != PARAMETER) request.tally(warp.counters);
}

inline void store(Warp& warp, const MicroOp& op, Mask lanes) {
    Memory& memory = *warp.memory;
    const u64 size = op.size * op.count;
    const Addresses to(warp, op.in[0], op.offset, op.space, lanes, size);
    Request request;
    Payload payload;
    EACH_LANE(lane, lanes) {
        for (int i = 0; i < op.count; i++) to_payload(warp, op.in[1 + i], lane, payload, i * op.size);
        if (to.space == SHARED) {
            memory.write_shared(to.at[lane], size, payload, warp.index, lane);
        } else {
            Region& region = memory.region(to.at[lane], size, lane);
            memory.write_global(region, to.at[lane], size, payload, warp.index, lane);
            request.add(region, to.at[lane], size, true);
        }
    }
    if (to.space == SHARED) tally_banks(warp.counters, to.at, lanes, size);
    else request.tally(warp.counters);
}

// An atomic operation F on a 32-bit word of global memory.
template <class F>
void atomic(Warp& warp, const MicroOp& op, Mask lanes) {
    const Addresses to(warp, op.in[0], op.offset, GLOBAL, lanes, 4);
    warp.require_defined(op.in[1], lanes, low_bits(32), "an atomic's operand");
    Request request;
    EACH_LANE(lane, lanes) {
        Region& region = warp.memory->region(to.at[lane], 4, lane);
        const u32 old = *reinterpret_cast<u32*>(to.at[lane]);
        const u32 result = F{}(old, u32(warp.values[op.in[1]][lane]));
        Payload payload = {};
        memcpy(payload.value, &result, 4);
        warp.memory->write_global(region, to.at[lane], 4, payload, warp.index, lane, true);
        request.add(region, to.at[lane], 4, true);
        warp.values[op.out[0]][lane] = old;
    }
    warp.define(op.out[0], lanes);
    request.tally(warp.counters);
}

// `cp.async`. The destination is undefined until the thread waits for its copies, in `finish_copies`.
inline void start_copy(Warp& warp, const MicroOp& op, Mask lanes) {
    Memory& memory = *warp.memory;
    const Addresses to(warp, op.in[0], 0, SHARED, lanes, op.size),
        from(warp, op.in[1], 0, GLOBAL, lanes, op.size);
    Request request;
    Payload pending;
    memset(&pending, 0xff, sizeof pending);
    EACH_LANE(lane, lanes) {
        AsyncCopy copy = {int(lane), to.at[lane], u64(op.size), {}};
        Region& region = memory.region(from.at[lane], op.size, lane);
        memory.read_global(region, from.at[lane], op.size, copy.payload, warp.index, lane, false);
        request.add(region, from.at[lane], op.size, false);
        memory.write_shared(copy.address, copy.size, pending, warp.index, lane);
        memory.copies[warp.index].push_back(copy);
    }
    request.tally(warp.counters);
}

inline void finish_copies(Warp& warp, const MicroOp&, Mask lanes) {
    std::erase_if(warp.memory->copies[warp.index], [&](const AsyncCopy& copy) {
        if (lanes >> copy.lane & 1)
            warp.memory->write_shared(copy.address, copy.size, copy.payload, warp.index, copy.lane);
        return lanes >> copy.lane & 1;
    });
}

// ldmatrix and stmatrix. Lane 8m + r gives the address of row r of the 8x8 matrix m. Lane 4r + c holds
// columns 2c and 2c + 1 of row r, or of the transpose's.
template <bool STORE, bool TRANSPOSE>
void move_matrices(Warp& warp, const MicroOp& op, Mask lanes) {
    if (lanes != ALL) fail(std::countr_zero(lanes), "divergence: a matrix instruction in part of a warp");
    const Mask address_lanes = low_bits(8 * op.count);
    const Addresses rows(warp, op.in[0], op.offset, SHARED, address_lanes, 16);
    for (int m = 0; m < op.count; m++) {
        for (int lane = 0; lane < LANES; lane++) {
            Payload word = {}, half = {};
            if (STORE) to_payload(warp, op.in[1 + m], lane, word, 0);
            for (int i = 0; i < 2; i++) {
                const int major = lane / 4, minor = lane % 4 * 2 + i;
                const u64 address =
                    rows.at[8 * m + (TRANSPOSE ? minor : major)] + 2 * (TRANSPOSE ? major : minor);
                if (STORE) {
                    memcpy(half.value, word.value + 2 * i, 2),
                        memcpy(half.undefined, word.undefined + 2 * i, 2);
                    warp.memory->write_shared(address, 2, half, warp.index, lane);
                } else {
                    warp.memory->read_shared(address, 2, half, warp.index, lane);
                    memcpy(word.value + 2 * i, half.value, 2),
                        memcpy(word.undefined + 2 * i, half.undefined, 2);
                }
            }
            if (!STORE) from_payload(warp, op.out[m], lane, word, 0, 4, false);
        }
    }
    tally_banks(warp.counters, rows.at, address_lanes, 16);
}

enum Shuffle { UP, DOWN, BUTTERFLY, INDEX };

// `shfl`. As in the PTX manual, `b` is the source lane or the distance to it, and `c` packs the mask of a
// segment of the warp with a clamp. A value that comes from an inactive lane is undefined.
template <Shuffle MODE>
void shuffle(Warp& warp, const MicroOp& op, Mask lanes) {
    warp.require_defined(op.in[1], lanes, 31, "a shuffle's lane");
    u64 value[LANES], undefined[LANES];
    bool valid[LANES];
    EACH_LANE(active, lanes) {
        const int lane = active, b = warp.values[op.in[1]][lane] & 31, c = warp.values[op.in[2]][lane];
        const int segment = c >> 8 & 31, first = lane & segment, last = first | (c & 31 & ~segment);
        int source = MODE == UP          ? lane - b
                     : MODE == DOWN      ? lane + b
                     : MODE == BUTTERFLY ? lane ^ b
                                         : first | (b & ~segment);
        valid[lane] = MODE == UP ? source >= last : source <= last;
        source = valid[lane] ? source : lane;
        value[lane] = u32(warp.values[op.in[0]][source]);
        undefined[lane] = lanes >> source & 1 ? u32(warp.undefined_bits(op.in[0], source)) : ALL;
    }
    EACH_LANE(lane, lanes) {
        warp.values[op.out[0]][lane] = value[lane], warp.set_undefined_bits(op.out[0], lane, undefined[lane]);
        warp.values[op.out[1]][lane] = valid[lane], warp.define(op.out[1], 1u << lane);
    }
}

// `redux`, which combines a value of each member lane with F. Votes are translated to it too.
template <class F>
void reduce(Warp& warp, const MicroOp& op, Mask lanes) {
    Register result;
    Mask undefined = 0;
    EACH_LANE(lane, lanes) {
        const Mask members = lanes & warp.values[op.members][lane];
        u32 total = warp.values[op.in[0]][lane];
        EACH_LANE(other, members) {
            if (other != lane) total = F{}(total, u32(warp.values[op.in[0]][other]));
            if (u32(warp.undefined_bits(op.in[0], other))) undefined |= 1u << lane;
        }
        result[lane] = total;
    }
    EACH_LANE(lane, lanes) warp.values[op.out[0]][lane] = result[lane];
    warp.define(op.out[0], lanes), warp.undefined_lanes[op.out[0]].whole |= undefined;
}

template <class T, bool MAX>
struct Extreme {
    u32 operator()(T a, T b) const { return MAX ? std::max(a, b) : std::min(a, b); }
};

inline void warp_barrier(Warp& warp, const MicroOp&, Mask lanes) {
    const u32 now = ++warp.memory->time;
    EACH_LANE(lane, lanes) warp.memory->warp_barrier[warp.thread(lane)] = now;
}

// The two ways in which a kernel stops itself. On a GPU either one makes every later CUDA call fail.
inline void fail_assertion(Warp& warp, const MicroOp& op, Mask lanes) {
    const int lane = std::countr_zero(lanes);
    fail(lane, "assertion: %s", reinterpret_cast<const char*>(warp.values[op.in[0]][lane]));
}

inline void trap(Warp&, const MicroOp&, Mask lanes) { fail(std::countr_zero(lanes), "assertion: a trap"); }

inline void def_transfers() {
    handlers.insert({
        {"load", load},
        {"store", store},
        {"start_copy", start_copy},
        {"finish_copies", finish_copies},
        {"warp_barrier", warp_barrier},
        {"fail_assertion", fail_assertion},
        {"trap", trap},
        {"atom.add", atomic<std::plus<u32>>},
        {"atom.and", atomic<std::bit_and<u32>>},
        {"atom.or", atomic<std::bit_or<u32>>},
        {"ldmatrix", move_matrices<false, false>},
        {"ldmatrix.trans", move_matrices<false, true>},
        {"stmatrix", move_matrices<true, false>},
        {"stmatrix.trans", move_matrices<true, true>},
        {"shfl.up", shuffle<UP>},
        {"shfl.down", shuffle<DOWN>},
        {"shfl.bfly", shuffle<BUTTERFLY>},
        {"shfl.idx", shuffle<INDEX>},
        {"redux.add", reduce<std::plus<u32>>},
        {"redux.and", reduce<std::bit_and<u32>>},
        {"redux.or", reduce<std::bit_or<u32>>},
        {"redux.xor", reduce<std::bit_xor<u32>>},
        {"redux.min.s32", reduce<Extreme<s32, false>>},
        {"redux.max.s32", reduce<Extreme<s32, true>>},
        {"redux.min.u32", reduce<Extreme<u32, false>>},
        {"redux.max.u32", reduce<Extreme<u32, true>>},
    });
}
