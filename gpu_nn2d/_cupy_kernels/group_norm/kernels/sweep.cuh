// Which elements a group norm block and each of its threads visit, and in what order.
//
// A block owns a few channels of one image: its "tile" is either some whole groups, or a piece of one group.
// Either way, a "segment" is the channels that the tile has of one group. The plane is cut into "chunks" of
// pixels, which are dealt out in turn to the blocks that own the same channels. Those are its "splits". One
// image with 4 groups of 3 channels, in tiles of 2 groups and with 2 splits:
//
//                  group 0   group 1   group 2   group 3
//     chunk 0    |      block 0      |      block 1      |    split 0
//     chunk 1    |      block 2      |      block 3      |    split 1
//     chunk 2    |      block 0      |      block 1      |    split 0
//
// A "sweep" takes a block's chunks one by one. It copies each input's chunk to shared memory, computes there,
// and copies the outputs back (see operand.cuh). So the tensors may have any mix of layouts, and how threads
// share the arithmetic does not depend on how memory is accessed.
//
// For the arithmetic, the threads form rows with a thread for each of the tile's channels. A thread keeps its
// channel throughout, so it needs only one set of sums and coefficients. In each "step" it takes 8 pixels.
// Those are consecutive if that lets it move them as a vector. Otherwise the rows take pixels in turn, which
// spreads them over the banks of shared memory. With 2 rows:
//
//     pixel          0 1 2 3 4 5 6 7 8 9 ...  15
//     consecutive    0 0 0 0 0 0 0 0 1 1 ...  1      row_pixels = 8, pixel_step = 1
//     interleaved    0 1 0 1 0 1 0 1 0 1 ...  1      row_pixels = 1, pixel_step = 2

#include "common/reduction.cuh"

constexpr int STEP_PIXELS = 8;

// The same for all blocks. `Tiling.sweep_plan` in tiling.py fills it in.
struct SweepPlan {
    Long first_image;  // 0, unless the batch needs more blocks than one grid can have
    Long plane_size;
    INT channels, groups, group_size;
    Divisor group_pieces, group_tiles, splits;
    Divisor tile_channels;  // which is also the threads in a row
    INT chunks, chunk_pixels;
    INT row_pixels;      // between the first pixels of neighbouring rows
    Divisor pixel_step;  // between a thread's pixels
    INT reversed;        // whether to start at the end, which the previous launch has left in L2
    BlockReduction reduction;  // over each segment
};

struct Chunk {
    Long first_pixel;
    int pixels;
};

// A thread's pixels in one step. `pixel` is the first, and counts from the start of the chunk.
struct Step {
    int pixel;
    int left;  // It has this many, up to 8. That is fewer only at the end of a plane, or in a spare thread.

    INLINE bool is_empty() const { return left <= 0; }
    INLINE bool is_full() const { return left >= STEP_PIXELS; }
    INLINE bool has(int i) const { return i < left; }
};

// Adds up the threads' totals over each of the segments of `teams`, for its leader. The whole block calls it.
template <class A, class Total>
INLINE Total reduce_over_block(const BlockReduction& teams, const Total& own) {
    const Total totals[] = {own};
    return teams.reduce</*SKIP_SPARE_WARPS=*/true>(totals, reduction_scratch<Total, A>());
}

// One thread's view of its block's work.
struct Sweep {
    const SweepPlan& plan;
    Long image;
    int piece, split;
    int first_group, segments;    // of the tile
    int first_channel, channels;  // of the tile
    int row, column;              // of this thread. The column is its channel, counted within the tile.
    bool active;                  // false for a thread that is left over below or beside the tile

    INLINE Sweep(const SweepPlan& p) : plan(p) {
        // The block's index is a flat index into [image, split, tile of groups, piece of the group].
        int index = p.reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
        piece = p.group_pieces.divmod(index);
        first_group = p.group_tiles.divmod(index) * p.reduction.segments;
        split = p.splits.divmod(index);
        image = p.first_image + index;
        segments = min_of(p.reduction.segments, p.groups - first_group);
        const int width = p.reduction.width.value;
        first_channel = first_group * p.group_size + piece * width;
        channels = segments * min_of(width, p.group_size - piece * width);
        row = threadIdx.x;
        column = p.tile_channels.divmod(row);
        active = row < p.reduction.rows && column < channels;
        if (!active) column = 0;  // so that it may read a channel's parameters like the others
    }

    // This thread's channel, and the segment that has it.
    INLINE int channel() const { return first_channel + column; }
    INLINE int segment() const { return plan.reduction.width.quotient(column); }

    // Per-group arrays are [N, groups]. This is the index there of one of the tile's segments.
    INLINE Long group_index(int segment) const { return image * plan.groups + first_group + segment; }

    // Each segment has a team, whose leader gets its total (see common/reduction.cuh).
    INLINE int team_segment() const { return plan.reduction.team_segment(); }
    INLINE bool is_leader() const { return plan.reduction.rank() == 0 && team_segment() < segments; }

    // Several blocks may compute the same results for a group. Only this one stores them.
    INLINE bool is_first_of_group() const { return piece == 0 && split == 0; }

    // Where a leader writes its segment's total. The partials are [splits * pieces, N * groups].
    INLINE Long partial_index(Long all_groups) const {
        return (split * int(plan.group_pieces.value) + piece) * all_groups + group_index(team_segment());
    }

    // Each leader gets the sum of its group's partials, which another launch wrote. The whole block calls it.
    template <class Total>
    INLINE Total merge_partials(const Total* partials, int count, Long all_groups) const {
        if (plan.reduction.is_spare_warp()) return {};
        return plan.reduction.merge_partials(partials + group_index(team_segment()),
                                             team_segment() < segments ? count : 0, /*stride=*/all_groups);
    }

    // Hands each leader's value to all threads that have a channel of its segment. The whole block calls it.
    template <class Value>
    INLINE Value broadcast(const Value& value) const {
        if (is_leader()) segment_table<Value>()[team_segment()] = value;
        __syncthreads();
        return segment_table<Value>()[segment()];
    }

    // Calls `visit(chunk, whether it is the first)` for each of the block's chunks.
    template <class Visit>
    INLINE void for_each_chunk(Visit visit) const {
#pragma unroll 1
        for (int index = split; index < plan.chunks; index += int(plan.splits.value)) {
            const int chunk = plan.reversed ? plan.chunks - 1 - index : index;
            const Long first_pixel = Long(chunk) * plan.chunk_pixels;
            visit(Chunk{first_pixel, int(min_of<Long>(plan.chunk_pixels, plan.plane_size - first_pixel))},
                  index == split);
        }
    }

    // Waits for the chunk's copies, and calls `visit(step)` for each step. All threads make the same calls,
    // so `visit` may shuffle. It ends in a barrier, after which outputs may be stored and inputs overwritten.
    template <class Visit>
    INLINE void for_each_step(const Chunk& chunk, Visit visit) const {
        const int first = row * plan.row_pixels, advance = plan.reduction.rows * STEP_PIXELS;
        // The pixels from the thread's next one to the chunk's end, counting only every `pixel_step`-th.
        const int rest = active ? max_of(chunk.pixels - first, 0) : 0;
        int left = plan.pixel_step.quotient(rest + int(plan.pixel_step.value) - 1);
        const int used = plan.pixel_step.quotient(advance), end = first + chunk.pixels;
        finish_copies();
        __syncthreads();
#pragma unroll 1
        for (int pixel = first; pixel < end; pixel += advance, left -= used) visit(Step{pixel, left});
        __syncthreads();
    }
};
