// Micro-ops that move data between lanes, or between registers and memory.
#pragma once

#include <functional>

#include "memory.h"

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

inline void unwrap(
    Warp& warp, int reg, int lane, const Parcel& parcel, int offset, int size, bool is_signed
) {
    u64 value, undefined;
    memcpy(&value, parcel.value + offset, 8);
    memcpy(&undefined, parcel.undefined + offset, 8);
    const int spare = 64 - 8 * size;
    auto extend = [&](u64 bits) {
        return is_signed ? u64(s64(bits << spare) >> spare) : bits << spare >> spare;
    };
    warp.values[reg][lane] = extend(value);
    warp.set_undefined_bits(reg, lane, extend(undefined));
}

// Writes 8 bytes, so a vector's elements must be wrapped in order.
inline void wrap(Warp& warp, int reg, int lane, Parcel& parcel, int offset) {
    const u64 undefined = warp.undefined_bits(reg, lane);
    memcpy(parcel.value + offset, &warp.values[reg][lane], 8);
    memcpy(parcel.undefined + offset, &undefined, 8);
}

inline void load(Warp& warp, const Op& op, Mask lanes) {
    Memory& memory = *warp.memory;
    const u64 size = op.size * op.count;
    const Addresses from(warp, op.in[0], op.offset, op.space, lanes, size);
    Request request;
    Parcel parcel = {};
    EACH_LANE(lane, lanes) {
        const u64 address = from.at[lane];
        if (from.space == SHARED) {
            memory.read_shared(address, size, parcel, warp.index, lane);
        } else if (from.space == PARAMETER) {
            if (address > memory.parameters.size() - size)
                fail(lane, "out of bounds: parameter byte %lu", address);
            memcpy(parcel.value, &memory.parameters[address], size);
        } else {
            Region& region = memory.region(address, size, lane);
            memory.read_global(region, address, size, parcel, warp.index, lane, from.space == READ_ONLY);
            request.add(region, address, size, false);
        }
        for (int i = 0; i < op.count; i++)
            unwrap(warp, op.out[i], lane, parcel, i * op.size, op.size, op.is_signed);
    }
    if (from.space == SHARED) tally_banks(warp.counters, from.at, lanes, size);
    else if (from.space != PARAMETER) request.tally(warp.counters);
}

inline void store(Warp& warp, const Op& op, Mask lanes) {
    Memory& memory = *warp.memory;
    const u64 size = op.size * op.count;
    const Addresses to(warp, op.in[0], op.offset, op.space, lanes, size);
    Request request;
    Parcel parcel;
    EACH_LANE(lane, lanes) {
        for (int i = 0; i < op.count; i++) wrap(warp, op.in[1 + i], lane, parcel, i * op.size);
        if (to.space == SHARED) {
            memory.write_shared(to.at[lane], size, parcel, warp.index, lane);
        } else {
            Region& region = memory.region(to.at[lane], size, lane);
            memory.write_global(region, to.at[lane], size, parcel, warp.index, lane);
            request.add(region, to.at[lane], size, true);
        }
    }
    if (to.space == SHARED) tally_banks(warp.counters, to.at, lanes, size);
    else request.tally(warp.counters);
}

// On 32-bit words of global memory.
template <class F>
void atomic(Warp& warp, const Op& op, Mask lanes) {
    const Addresses to(warp, op.in[0], op.offset, GLOBAL, lanes, 4);
    warp.require_defined(op.in[1], lanes, low_bits(32), "an atomic's operand");
    Request request;
    EACH_LANE(lane, lanes) {
        Region& region = warp.memory->region(to.at[lane], 4, lane);
        const u32 old = *reinterpret_cast<u32*>(to.at[lane]);
        const u32 result = F{}(old, u32(warp.values[op.in[1]][lane]));
        Parcel parcel = {};
        memcpy(parcel.value, &result, 4);
        warp.memory->write_global(region, to.at[lane], 4, parcel, warp.index, lane, true);
        request.add(region, to.at[lane], 4, true);
        warp.values[op.out[0]][lane] = old;
    }
    warp.define(op.out[0], lanes);
    request.tally(warp.counters);
}

// cp.async. The destination is undefined until the thread waits.
inline void start_copy(Warp& warp, const Op& op, Mask lanes) {
    Memory& memory = *warp.memory;
    const Addresses to(warp, op.in[0], 0, SHARED, lanes, op.size),
        from(warp, op.in[1], 0, GLOBAL, lanes, op.size);
    Request request;
    Parcel pending;
    memset(&pending, 0xff, sizeof pending);
    EACH_LANE(lane, lanes) {
        Copy copy = {int(lane), to.at[lane], u64(op.size), {}};
        Region& region = memory.region(from.at[lane], op.size, lane);
        memory.read_global(region, from.at[lane], op.size, copy.parcel, warp.index, lane, false);
        request.add(region, from.at[lane], op.size, false);
        memory.write_shared(copy.address, copy.size, pending, warp.index, lane);
        memory.copies[warp.index].push_back(copy);
    }
    request.tally(warp.counters);
}

inline void finish_copies(Warp& warp, const Op&, Mask lanes) {
    std::erase_if(warp.memory->copies[warp.index], [&](const Copy& copy) {
        if (lanes >> copy.lane & 1)
            warp.memory->write_shared(copy.address, copy.size, copy.parcel, warp.index, copy.lane);
        return lanes >> copy.lane & 1;
    });
}

// ldmatrix and stmatrix. Lane 8m + r gives the address of row r of the 8x8 matrix m. Lane 4r + c holds
// columns 2c and 2c + 1 of row r, or of the transpose's.
template <bool STORE, bool TRANSPOSE>
void move_matrices(Warp& warp, const Op& op, Mask lanes) {
    if (lanes != ALL) fail(std::countr_zero(lanes), "divergence: a matrix instruction in part of a warp");
    const Mask givers = low_bits(8 * op.count);
    const Addresses rows(warp, op.in[0], op.offset, SHARED, givers, 16);
    for (int m = 0; m < op.count; m++) {
        for (int lane = 0; lane < LANES; lane++) {
            Parcel word = {}, half = {};
            if (STORE) wrap(warp, op.in[1 + m], lane, word, 0);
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
            if (!STORE) unwrap(warp, op.out[m], lane, word, 0, 4, false);
        }
    }
    tally_banks(warp.counters, rows.at, givers, 16);
}

enum Shuffle { UP, DOWN, BUTTERFLY, INDEX };

template <Shuffle MODE>
void shuffle(Warp& warp, const Op& op, Mask lanes) {
    warp.require_defined(op.in[1], lanes, 31, "a shuffle's lane");
    u64 value[LANES], undefined[LANES];
    bool valid[LANES];
    EACH_LANE(each, lanes) {
        const int lane = each, b = warp.values[op.in[1]][lane] & 31, c = warp.values[op.in[2]][lane];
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

// redux, and through it vote.
template <class F>
void reduce(Warp& warp, const Op& op, Mask lanes) {
    Row result;
    Mask spoiled = 0;
    EACH_LANE(lane, lanes) {
        const Mask members = lanes & warp.values[op.members][lane];
        u32 total = warp.values[op.in[0]][lane];
        EACH_LANE(other, members) {
            if (other != lane) total = F{}(total, u32(warp.values[op.in[0]][other]));
            if (u32(warp.undefined_bits(op.in[0], other))) spoiled |= 1u << lane;
        }
        result[lane] = total;
    }
    EACH_LANE(lane, lanes) warp.values[op.out[0]][lane] = result[lane];
    warp.define(op.out[0], lanes), warp.doubts[op.out[0]].whole |= spoiled;
}

template <class T, bool MOST>
struct Extreme {
    u32 operator()(T a, T b) const { return MOST ? std::max(a, b) : std::min(a, b); }
};

inline void warp_barrier(Warp& warp, const Op&, Mask lanes) {
    const u32 now = ++warp.memory->time;
    EACH_LANE(lane, lanes) warp.memory->warp_barrier[warp.thread(lane)] = now;
}

inline void def_transfers() {
    handlers.insert({
        {"load", load},
        {"store", store},
        {"start_copy", start_copy},
        {"finish_copies", finish_copies},
        {"warp_barrier", warp_barrier},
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
