// Global and shared memory: bounds, alignment, hazards between threads, and the counts of traffic.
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

// Who touched a byte, and when. The clock ticks at each block's start and each barrier; 0 is never.
struct Touch {
    u32 time;
    s16 warp, lane;  // or SEVERAL
};
constexpr s16 SEVERAL = -1;

// Accesses with all the requests of a block merged, as a perfect L1 cache would.
struct BlockTraffic {
    u64 sectors, bytes, partial;
};

// The memory under a tensor. Mirrors `Span` in native.py. Pairs are indexed by 0 for loads and 1 for stores.
struct Span {
    u64 start, end, origin;   // `origin` is the start of the allocation, which a GPU would align to a line.
    const u8* element_bytes;  // 0 for each byte in a gap between the elements of a slice. Null: no gaps.
    u64 distinct[2];          // Filled in: bytes touched,
    u64 by_width[2][5];       // bytes moved by accesses of 1, 2, 4, 8 and 16 bytes,
    BlockTraffic by_block[2];  // and the sum over blocks.
};

// A bit for each byte of a sector that has been loaded, and stored.
struct SectorUse {
    u32 by_block[2], by_grid[2];
};

struct GlobalByte {
    Touch write, read;  // A write by SEVERAL is an atomic's.
};

struct Region : Span {
    Zeroed<SectorUse> sectors;
    Zeroed<GlobalByte> bytes;
    std::vector<u32*> touched[2];  // by the current block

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
    Touch write, read;
};

// An element or vector on its way between registers and memory.
struct Parcel {
    u8 value[32], undefined[32];
};

struct Copy {
    int lane;
    u64 address, size;
    Parcel parcel;
};

struct Memory {
    std::vector<Region> regions;
    std::vector<SharedByte> shared;
    std::vector<u8> parameters;
    std::vector<std::vector<Copy>> copies;  // in flight, per warp
    std::vector<u32> warp_barrier;          // the time of each thread's last one
    std::vector<Snapshot>* overwritten = nullptr;         // Null if this run will not be undone.
    bool redundant_loads = false, single_stores = false;  // See `launch` in machine.py.
    u32 time = 0, block_start = 0, barrier = 0;

    void start_block() {
        block_start = barrier = ++time;
        std::fill(shared.begin(), shared.end(), SharedByte{0xff, 0xff, {}, {}});
    }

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
    bool ordered(Touch earlier, int warp, int lane) const {
        if (earlier.time < barrier) return !earlier.time || earlier.time >= block_start;
        return earlier.warp == warp &&
               (earlier.lane == lane || earlier.time < warp_barrier[warp * LANES + lane]);
    }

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

    // Whether a load and a store of one byte, of which `earlier` is the first, are a fault at once.
    bool races(Touch earlier, int warp, int lane) const {
        return !ordered(earlier, warp, lane) && (!redundant_loads || earlier.time < block_start);
    }

    // Adds this thread to the readers of a byte. An earlier block's load races with any store, so it stays.
    void note_read(Touch& read, int warp, int lane) const {
        if (read.time && read.time < block_start) return;
        const bool alone = ordered(read, warp, lane);
        read = {time, s16(alone || read.warp == warp ? warp : SEVERAL), s16(alone ? lane : SEVERAL)};
    }

    // A vector may reach into the gaps of a slice, as long as nothing comes of what it finds there.
    void read_global(Region& r, u64 address, u64 size, Parcel& parcel, int warp, int lane, bool read_only) {
        memcpy(parcel.value, reinterpret_cast<void*>(address), size);
        memset(parcel.undefined, 0, sizeof parcel.undefined);
        for (u64 i = 0, offset = address - r.start; i < size; i++, offset++) {
            GlobalByte& byte = r.bytes[offset];
            if (byte.write.time) {
                if (races(byte.write, warp, lane)) global_hazard("load", "stored", offset, lane);
                // The read-only cache does not see even the thread's own stores.
                if (read_only || !ordered(byte.write, warp, lane)) parcel.undefined[i] = 0xff;
            }
            if (r.in_gap(offset)) parcel.undefined[i] = 0xff;
            note_read(byte.read, warp, lane);
        }
    }

    // An atomic changes only some bits of its word, so it may meet other stores.
    void write_global(
        Region& r, u64 address, u64 size, const Parcel& parcel, int warp, int lane, bool atomic = false
    ) {
        for (u64 i = 0, offset = address - r.start; i < size; i++, offset++) {
            GlobalByte& byte = r.bytes[offset];
            if (parcel.undefined[i])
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
        memcpy(reinterpret_cast<void*>(address), parcel.value, size);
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

    void read_shared(u64 address, u64 size, Parcel& parcel, int warp, int lane) {
        SharedByte* bytes = shared_at(address, size, lane);
        for (u64 i = 0; i < size; i++) {
            SharedByte& byte = bytes[i];
            if (!ordered(byte.write, warp, lane)) hazard("load", "stored", byte.write, address + i, lane);
            parcel.value[i] = byte.value, parcel.undefined[i] = byte.undefined;
            note_read(byte.read, warp, lane);
        }
    }

    // A store that changes nothing is no hazard: replicated layouts write one value from several threads.
    void write_shared(u64 address, u64 size, const Parcel& parcel, int warp, int lane) {
        SharedByte* bytes = shared_at(address, size, lane);
        for (u64 i = 0; i < size; i++) {
            SharedByte& byte = bytes[i];
            if (byte.undefined != parcel.undefined[i] || (byte.value ^ parcel.value[i]) & ~byte.undefined) {
                if (!ordered(byte.write, warp, lane))
                    hazard("store", "stored", byte.write, address + i, lane);
                if (!ordered(byte.read, warp, lane)) hazard("store", "loaded", byte.read, address + i, lane);
            }
            byte.value = parcel.value[i], byte.undefined = parcel.undefined[i];
            byte.write = {time, s16(warp), s16(lane)};
        }
    }

    [[noreturn]] static void hazard(const char* now, const char* before, Touch other, u64 address, int lane) {
        fail(
            lane, "hazard: a %s of shared byte %lu, which warp %d lane %d %s with no barrier between", now,
            address, other.warp, other.lane, before
        );
    }
};

// The sectors of one warp's request to global memory.
class Request {
    u64 sectors[LANES];  // as addresses
    u64 lines[LANES];
    u32 bytes[LANES];
    int count = 0;

public:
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

// Shared memory serves 128 bytes of lanes at a time, and each bank one word at a time.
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
