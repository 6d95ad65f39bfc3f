// Adds up what the threads of a block, and then the blocks of a grid, have accumulated for each channel or
// group. Everything is merged in a fixed order and without atomics, so every run gives the same results.
//
// The code is generic in a `Total`, such as `Moments` or `Sums` in totals.cuh. A Total has:
//
//     Total{}                    the total of nothing
//     merge(other)               adds one Total, or an array of them, to this one
//     from_lane_xor(distance)    the Total that lane `this lane ^ distance` holds
//     MERGE_UNROLL               how many are best merged in one call

#include "common/vector.cuh"

// A block's shared memory has two parts. First comes a table with an entry of coefficients for each segment
// (see `BlockReduction`). It has room for blockDim.x entries of TABLE_VALUES accumulators. Then comes the
// scratch space of a `BlockReduction`. `shared_bytes` in reduction_plan.py computes their size. A kernel may
// put data of its own after both.
constexpr int TABLE_VALUES = 5;

template <class Entry>
INLINE Entry* segment_table() {
    return reinterpret_cast<Entry*>(shared_memory());
}

template <class Total, class A>
INLINE Total* reduction_scratch() {
    return reinterpret_cast<Total*>(shared_memory() + blockDim.x * TABLE_VALUES * sizeof(A));
}

// N values of a thread's own, which it keeps in shared memory for lack of registers. They need no barrier.
// The block's values are laid out as [pieces, threads], with 16 bytes to a piece unless N is 1, which avoids
// bank conflicts. With ordinary loads and stores, the compiler would move them to registers after all.
template <class A, int N>
struct SharedArray {
    static constexpr int PIECE = N > 1 ? VECTOR_SIZE<A> : 1, PIECE_BYTES = PIECE * sizeof(A);
    int address;

    INLINE SharedArray(void* block_start)
        : address(int(__cvta_generic_to_shared(block_start)) + threadIdx.x * PIECE_BYTES) {}

    INLINE void get(A (&values)[N]) const {
        unrolled<N / PIECE>([&](int piece) {
            const auto bits = load_shared<PIECE_BYTES>(address + piece * blockDim.x * PIECE_BYTES);
            memcpy(values + piece * PIECE, &bits, PIECE_BYTES);
        });
    }
    INLINE void set(const A (&values)[N]) const {
        unrolled<N / PIECE>([&](int piece) {
            decltype(load_shared<PIECE_BYTES>(0)) bits;
            memcpy(&bits, values + piece * PIECE, PIECE_BYTES);
            store_shared<PIECE_BYTES>(address + piece * blockDim.x * PIECE_BYTES, bits);
        });
    }
};

// A segmented reduction within a block. Each thread brings N totals. Lined up in thread order, they form an
// array [rows, segments, width], and the result is one total for each segment, over its rows and its width.
//
// The threads then regroup: team s, of `team_size` neighbouring threads, takes segment s. Its thread of rank
// 0 is the segment's "leader". With 2 rows, 2 segments of width 3, N = 2 and teams of 2:
//
//                         segment 0    segment 1
//     brought by thread    0  0  1      1  2  2      row 0
//                          3  3  4      4  5  5      row 1
//
//     merged by thread     0  1  0      2  3  2      row 0
//                          1  0  1      3  2  3      row 1      The leaders are threads 0 and 2.
struct BlockReduction {
    INT segments, rows, team_size;
    Divisor width;

    // The segment of this thread's team, which is `segments` or more for spare threads.
    INLINE int team_segment() const { return threadIdx.x >> log2_of(team_size); }
    INLINE int rank() const { return threadIdx.x & (team_size - 1); }

    // Whether all of this warp's teams are spare.
    INLINE bool is_spare_warp() const { return (threadIdx.x & -WARP) >> log2_of(team_size) >= segments; }

    // The whole block calls it. Each leader gets the total of its segment. SKIP_SPARE_WARPS saves their
    // shuffles, which pays where there are few segments.
    template <bool SKIP_SPARE_WARPS = false, class Total, int N>
    INLINE Total reduce(const Total (&totals)[N], Total* scratch) const {
        const int pitch = blockDim.x + 1;  // The scratch is [N, pitch]. An odd pitch avoids bank conflicts.
#pragma unroll
        for (int i = 0; i < N; ++i) scratch[i * pitch + threadIdx.x] = totals[i];
        __syncthreads();
        Total total = {};
        if (SKIP_SPARE_WARPS && is_spare_warp()) return total;
        // A thread has about N totals to merge, so with N = 1 there is nothing to unroll.
        constexpr int UNROLL = N > 1 ? Total::MERGE_UNROLL : 1;
        const int count = team_segment() < segments ? rows * int(width.value) : 0;
#pragma unroll 1
        for (int first = rank(); first < count; first += UNROLL * team_size) {
            Total loaded[UNROLL] = {};
            unrolled<UNROLL>([&](int u) {
                int row = first + u * team_size;  // a flat index into [rows, width], until it is divided
                if (row >= count) return;
                const int in_segment = width.divmod(row);
                const unsigned entry = (row * segments + team_segment()) * int(width.value) + in_segment;
                // It is total number `entry % N` of thread `entry / N`.
                loaded[u] = scratch[entry % N * pitch + entry / N];
            });
            total.merge(loaded);
        }
        return merge_team(total);
    }

    // Each team adds up `count` partials from global memory, `stride` apart, and its leader gets the total.
    // The whole block calls it. A spare team passes a count of 0.
    template <class Total, class Index>
    INLINE Total merge_partials(const Total* partials, int count, Index stride) const {
        Total total = {};
        constexpr int UNROLL = 8;  // loads in flight
#pragma unroll 1
        for (int first = rank(); first < count; first += UNROLL * team_size) {
            Total loaded[UNROLL];
            unrolled<UNROLL>([&](int u) {
                const int index = first + u * team_size;
                loaded[u] = index < count ? partials[Long(index) * stride] : Total{};
            });
            total.merge(loaded);
        }
        return merge_team(total);
    }

    template <class Total>
    INLINE Total merge_team(Total total) const {
#pragma unroll 1
        for (int distance = 1; distance < team_size; distance *= 2)
            total.merge(total.from_lane_xor(distance));
        return total;
    }
};

// The body of a launch that does nothing but merge `partials[partial_count, channels]` down each column. A
// block owns `block_channels` channels. Its threads form rows of that length, and each row takes every
// `reduction.rows`-th row of partials. A `BlockReduction` with a segment for each channel then joins the
// rows.
struct MergePlan {
    Long channels, partial_count;
    Divisor block_channels;
    BlockReduction reduction;

    // `read(i, c)` returns partial i of channel c. One thread calls `finish(c, total)` for each channel.
    // `block` is the block's index among those that do this merge.
    template <class Total, class A, class Read, class Finish>
    INLINE void run(Read read, Finish finish, unsigned block = blockIdx.x) const {
        const Long first_channel = Long(block) * reduction.segments;
        int row = threadIdx.x;
        const Long channel = first_channel + block_channels.divmod(row);
        Total totals[1] = {};
        if (channel < channels) {
#pragma unroll 2
            for (Long i = row; i < partial_count; i += reduction.rows) totals[0].merge(read(i, channel));
        }
        const Total total = reduction.reduce(totals, reduction_scratch<Total, A>());
        if (reduction.rank() == 0 && reduction.team_segment() < reduction.segments &&
            first_channel + reduction.team_segment() < channels)
            finish(first_channel + reduction.team_segment(), total);
    }
};
