// Global and shared memory: bounds, races between threads, and the counts of traffic.
//
// To find races, every byte remembers its last store and its loads: by which thread, and at what time. Time
// is a counter that ticks at the start of each block and at each barrier. An earlier access is *ordered*
// before the current one if a GPU would guarantee that order:
//
//     time ->        block_start                 barrier                               now
//     earlier blocks      |    before the barrier   |    since the barrier              |
//     never ordered       |    always ordered       |    ordered for the same thread,   |
//                         |                         |    or across a warp barrier       |
//
// Two accesses to a byte that are not ordered, of which at least one is a store, are a *hazard*.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <memory>

#include "state.h"

constexpr u64 SHARED_WINDOW = 1ull << 60;  // where generic addresses see shared memory; as in native.py
constexpr u64 SECTOR = 32, LINE = 128, BANKS = 32;

// Zeroed pages that cost nothing until they are touched, so a tensor of many gigabytes can be watched too.
template <class T>
class Zeroed {
    struct Unmap {
        u64 bytes;
        void operator()(T* pages) const { munmap(pages, bytes); }
    };
    std::unique_ptr<T[], Unmap> pages;

public:
    explicit Zeroed(u64 count) {
        const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        void* mapped = mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE, flags, -1, 0);
        if (mapped == MAP_FAILED) fail(0, "the host has no address space left to watch a tensor");
        pages = {static_cast<T*>(mapped), Unmap{count * sizeof(T)}};
    }
    T& operator[](u64 index) { return pages[index]; }
};

// Which thread accessed a byte, and when. A time of 0 means never.
struct Access {
    u32 time;
    s16 warp, lane;  // Either can be SEVERAL, if more than one thread did.
};
constexpr s16 SEVERAL = -1;

// Traffic in which each block counts a sector only once, as if its L1 cache kept everything.
struct BlockTraffic {
    u64 sectors, bytes, partial;
};

// The memory under a tensor, mirrored in native.py. An array of two has the loads first, and then the stores.
struct Span {
    u64 start, end;
    u64 origin;                // the start of the allocation, which on a GPU would be the start of a line
    const u8* element_bytes;   // 0 for each byte in a gap between a slice's elements; null if there is none
    // The core fills in the rest.
    u64 distinct[2];           // the bytes touched, each counted once
    u64 by_width[2][5];        // the bytes moved by accesses of 1, 2, 4, 8 and 16 bytes
    BlockTraffic by_block[2];  // summed over the blocks
};

// A bit for each byte of a sector: whether the current block, and whether any block, has loaded or stored it.
struct SectorUse {
    u32 by_block[2], by_grid[2];
};
struct GlobalByte {
    Access write, read;  // A write by SEVERAL was made by atomics.
};

// A span, with the history of each of its sectors and bytes.
struct Region : Span {
    Zeroed<SectorUse> sectors;
    Zeroed<GlobalByte> bytes;
    std::vector<u32*> touched[2];  // the `SectorUse::by_block` masks that the current block has set

    explicit Region(const Span& span)
        : Span(span), sectors((end - start) / SECTOR + 2), bytes(end - start) {}

    bool in_gap(u64 offset) const { return element_bytes && !element_bytes[offset]; }
};

// What some bytes of global memory held, so that a run can be undone or compared with another.
struct Snapshot {
    u8* address;
    u8 size, content[16];

    Snapshot(void* at, u64 bytes) : address(static_cast<u8*>(at)), size(bytes) { memcpy(content, at, size); }
};

struct SharedByte {
    u8 value, undefined;
    Access write, read;
};

// An element or a vector on its way between registers and memory, with the mask of its undefined bits.
struct Payload {
    u8 value[32], undefined[32];
};

// A `cp.async` whose data has been read from global memory, but has not yet arrived in shared memory.
struct AsyncCopy {
    int lane;
    u64 address, size;
    Payload payload;
};

struct Memory {
    std::vector<Region> regions;
    std::vector<SharedByte> shared;
    std::vector<u8> parameters;
    std::vector<std::vector<AsyncCopy>> copies;  // in flight, per warp
    std::vector<u32> warp_barrier;          // the time of each thread's last warp barrier
    std::vector<Snapshot>* overwritten = nullptr;         // Null if this run will not be undone.
    bool redundant_loads = false, single_stores = false;  // See `launch` in machine.py.
    u32 time = 0, block_start = 0, barrier = 0;  // now, and the times of the block's start and last barrier

    // A block finds its shared memory undefined.
    void start_block() {
        block_start = barrier = ++time;
        std::fill(shared.begin(), shared.end(), SharedByte{0xff, 0xff, {}, {}});
    }

    // Adds the sectors that this block touched to the totals, and clears them for the next block.
    void finish_block() {
        for (Region& r : regions) {
            for (int store : {0, 1}) {
                BlockTraffic& traffic = r.by_block[store];
                for (u32* bytes : r.touched[store]) {
                    traffic.sectors++, traffic.bytes += std::popcount(*bytes);
                    traffic.partial += *bytes != ALL, *bytes = 0;
                }
                r.touched[store].clear();
            }
        }
    }

    // Whether `earlier` is certain to have happened before what this thread does now.
    bool ordered(Access earlier, int warp, int lane) const {
        if (earlier.time < barrier) return !earlier.time || earlier.time >= block_start;
        return earlier.warp == warp &&
               (earlier.lane == lane || earlier.time < warp_barrier[warp * LANES + lane]);
    }

    // Returns the region that holds all of an access. If none does, the fault gives the offset into the
    // nearest.
    Region& region(u64 address, u64 size, int lane) {
        Region* nearest = nullptr;
        for (Region& r : regions) {
            if (address >= r.start && address <= r.end && size <= r.end - address) return r;
            auto distance = [&](Region& to) {
                return address < to.start ? to.start - address : address + size - to.end;
            };
            if (!nearest || distance(r) < distance(*nearest)) nearest = &r;
        }
        fail(
            lane, "out of bounds: %lu bytes at offset %ld of a tensor of %lu bytes", size,
            nearest ? address - nearest->start : address, nearest ? nearest->end - nearest->start : 0
        );
    }

    // Whether a load and a store of one byte, of which `earlier` came first, are a fault. With
    // `redundant_loads`, a race within a block is not: it only makes the loaded bits undefined.
    bool races(Access earlier, int warp, int lane) const {
        return !ordered(earlier, warp, lane) && (!redundant_loads || earlier.time < block_start);
    }

    // Adds this thread to the readers of a byte. If an earlier block has read the byte, that record stays,
    // because it races with any store of this block.
    void note_read(Access& read, int warp, int lane) const {
        if (read.time && read.time < block_start) return;
        const bool alone = ordered(read, warp, lane);
        read = {time, s16(alone || read.warp == warp ? warp : SEVERAL), s16(alone ? lane : SEVERAL)};
    }

    // A vector may extend into the gaps of a slice. The bytes that it finds there are undefined.
    void read_global(Region& r, u64 address, u64 size, Payload& payload, int warp, int lane, bool read_only) {
        memcpy(payload.value, reinterpret_cast<void*>(address), size);
        memset(payload.undefined, 0, sizeof payload.undefined);
        for (u64 i = 0, offset = address - r.start; i < size; i++, offset++) {
            GlobalByte& byte = r.bytes[offset];
            if (byte.write.time) {
                if (races(byte.write, warp, lane)) global_hazard("load", "stored", offset, lane);
                // The read-only cache does not see even the thread's own stores.
                if (read_only || !ordered(byte.write, warp, lane)) payload.undefined[i] = 0xff;
            }
            if (r.in_gap(offset)) payload.undefined[i] = 0xff;
            note_read(byte.read, warp, lane);
        }
    }

    // An atomic changes only some bits of its word, so it does not count as a second store to those bytes.
    void write_global(
        Region& r, u64 address, u64 size, const Payload& payload, int warp, int lane, bool atomic = false
    ) {
        for (u64 i = 0, offset = address - r.start; i < size; i++, offset++) {
            GlobalByte& byte = r.bytes[offset];
            if (payload.undefined[i])
                fail(lane, "undefined: a value stored at offset %lu of a tensor", offset);
            if (r.in_gap(offset)) fail(lane, "out of bounds: a store in a gap, at offset %lu", offset);
            if (races(byte.read, warp, lane)) global_hazard("store", "loaded", offset, lane);
            const bool again = !atomic && byte.write.time && byte.write.warp != SEVERAL;
            if (again && (single_stores || !ordered(byte.write, warp, lane)))
                fail(lane, "hazard: offset %lu of a tensor is stored twice", offset);
            if (!atomic) byte.write = {time, s16(warp), s16(lane)};
            else if (!byte.write.time) byte.write = {time, SEVERAL, SEVERAL};
        }
        if (overwritten) overwritten->emplace_back(reinterpret_cast<void*>(address), size);
        memcpy(reinterpret_cast<void*>(address), payload.value, size);
    }

    [[noreturn]] static void global_hazard(const char* now, const char* before, u64 offset, int lane) {
        fail(lane, "hazard: a %s of offset %lu of a tensor, which another thread %s", now, offset, before);
    }

    SharedByte* shared_at(u64 address, u64 size, int lane) {
        if (address > shared.size() || size > shared.size() - address)
            fail(
                lane, "out of bounds: %lu bytes at %ld of %lu bytes of shared memory", size, address,
                shared.size()
            );
        return &shared[address];
    }

    void read_shared(u64 address, u64 size, Payload& payload, int warp, int lane) {
        SharedByte* bytes = shared_at(address, size, lane);
        for (u64 i = 0; i < size; i++) {
            SharedByte& byte = bytes[i];
            if (!ordered(byte.write, warp, lane)) hazard("load", "stored", byte.write, address + i, lane);
            payload.value[i] = byte.value, payload.undefined[i] = byte.undefined;
            note_read(byte.read, warp, lane);
        }
    }

    // A store that changes nothing is no hazard. Triton replicates values across threads, and each of those
    // threads then stores the same value to the same address.
    void write_shared(u64 address, u64 size, const Payload& payload, int warp, int lane) {
        SharedByte* bytes = shared_at(address, size, lane);
        for (u64 i = 0; i < size; i++) {
            SharedByte& byte = bytes[i];
            if (byte.undefined != payload.undefined[i] || (byte.value ^ payload.value[i]) & ~byte.undefined) {
                if (!ordered(byte.write, warp, lane))
                    hazard("store", "stored", byte.write, address + i, lane);
                if (!ordered(byte.read, warp, lane)) hazard("store", "loaded", byte.read, address + i, lane);
            }
            byte.value = payload.value[i], byte.undefined = payload.undefined[i];
            byte.write = {time, s16(warp), s16(lane)};
        }
    }

    [[noreturn]] static void hazard(
        const char* now, const char* before, Access other, u64 address, int lane
    ) {
        fail(
            lane, "hazard: a %s of shared byte %lu, which warp %d lane %d %s with no barrier between", now,
            address, other.warp, other.lane, before
        );
    }
};

// Collects the sectors of one request: one warp's load from global memory, or store to it.
class Request {
    u64 sectors[LANES];  // the distinct ones, each as its address divided by SECTOR
    u64 lines[LANES];    // the address of each sector's line
    u32 bytes[LANES];    // a bit for each byte of the sector that is used
    int count = 0;

public:
    // Adds one lane's access. It is aligned and has at most 16 bytes, so it lies within one sector.
    void add(Region& r, u64 address, u64 size, bool store) {
        const u64 sector = address / SECTOR;
        const u32 used = low_bits(size) << address % SECTOR;
        int i = count - 1;
        while (i >= 0 && sectors[i] != sector) i--;
        if (i < 0)
            i = count++, sectors[i] = sector, lines[i] = r.origin + (address - r.origin) / LINE * LINE,
            bytes[i] = 0;
        bytes[i] |= used;

        SectorUse& use = r.sectors[sector - r.start / SECTOR];
        if (!use.by_block[store]) r.touched[store].push_back(&use.by_block[store]);
        r.distinct[store] += std::popcount(used & ~use.by_grid[store]);
        r.by_width[store][std::countr_zero(size)] += size;
        use.by_block[store] |= used, use.by_grid[store] |= used;
    }

    void tally(u64* counters) {
        counters[REQUESTS]++, counters[SECTORS] += count;
        for (int i = 0; i < count; i++)
            counters[BYTES] += std::popcount(bytes[i]), counters[PARTIAL] += bytes[i] != ALL;
        std::sort(lines, lines + count);
        counters[LINES] += std::unique(lines, lines + count) - lines;
    }
};

// Counts the bank conflicts of one request to shared memory.
//
// Shared memory has 32 banks of 4-byte words. It serves the lanes in groups that move up to 128 bytes: all 32
// lanes for 4-byte accesses, and 8 at a time for 16-byte ones. A bank delivers one word in each pass, so a
// group takes as many passes as the most distinct words that it needs from one bank. Lanes whose floats lie 8
// bytes apart cause 1 extra pass, and lanes whose floats lie 128 bytes apart cause 31.
inline void tally_banks(u64* counters, const u64* addresses, Mask lanes, u64 size) {
    const u64 words = std::max<u64>(size / 4, 1), group = LANES / words;
    counters[REQUESTS]++, counters[BYTES] += size * std::popcount(lanes);
    for (u64 first = 0; first < LANES; first += group) {
        u64 seen[LANES];
        int count = 0, depth[BANKS] = {}, deepest = 1;
        EACH_LANE(lane, lanes & Mask(low_bits(group) << first)) {
            const u64 word = addresses[lane] / 4;  // Vectors are aligned, so their first words decide.
            if (std::find(seen, seen + count, word) != seen + count) continue;
            seen[count++] = word, deepest = std::max(deepest, ++depth[word % BANKS]);
        }
        counters[CONFLICTS] += deepest - 1;
    }
}
