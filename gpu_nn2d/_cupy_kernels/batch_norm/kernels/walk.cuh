// Which elements a batch norm block and each of its threads visit, and in what order.
//
// Batch norm needs to know each element's channel. To make that free, a thread meets the same channels in
// every iteration, and keeps their sums or coefficients in registers. There are two ways to arrange that, and
// the template argument BY_COLUMNS chooses between them. traversal.py decides, by the table at its top, and
// tiling.py then sizes the tiles.
//
// THE COLUMN WALK (BY_COLUMNS is true) serves channels_last. It also serves NCHW where the plane walk would
// be wasteful, as with 7x7 planes or a very small batch, unless the planes are too large. It sees a tensor as
// a row-major matrix in which each column belongs to one channel. A row is one pixel in channels_last, or one
// image in NCHW. Several of those share a row where that is needed to make its length a multiple of 8, so
// that rows start on a vector and on a byte of the ReLU mask. A "segment" is the consecutive columns of one
// channel. Both of these have rows of 24 elements, which is 3 vectors of a half type:
//
//     channels_last, C = 12. A row is 2 pixels, and has 24 segments of width 1.
//         channel   | 0 1 2 3 4 5 6 7 | 8 9 10 11 0 1 2 3 | 4 5 6 7 8 9 10 11 |
//
//     NCHW, C = 3, 2x2 planes. A row is 2 images, and has 6 segments of width 4.
//         channel   | 0 0 0 0 1 1 1 1 | 2 2  2  2 0 0 0 0 | 1 1 1 1 2 2  2  2 |
//
// A block owns some segments of some rows. Its threads form rows too, and move down the matrix together, so
// each thread stays in one column of vectors. If the block had just 6 threads:
//
//         row 0     |    thread 0     |     thread 1      |     thread 2      |    iteration 0
//         row 1     |    thread 3     |     thread 4      |     thread 5      |
//         row 2     |    thread 0     |     thread 1      |     thread 2      |    iteration 1
//         row 3     |    thread 3     |     thread 4      |     thread 5      |
//
// The plan presents this matrix as a tensor whose "images" are the rows, each with one pixel, and whose
// channel stride is 1. That lets both walks use the same address arithmetic.
//
// THE PLANE WALK (BY_COLUMNS is false) serves the other NCHW tensors. A block owns one channel of several
// images, or a piece of one plane, and consecutive threads take consecutive vectors. In the terms above, the
// block has one segment, and each thread is a row. A plane may start anywhere, so its range is rounded
// outward to multiples of 8 elements, and the neighbours' elements are marked as not valid. The first 17x17
// plane of channel 1 is the elements 289 to 577, which in a half type takes 37 vectors:
//
//           288               296                     576
//         | . x x x x x x x | x x x x x x x x | ... | x x . . . . . . |
//
// With V = 1 both walks move single elements, and accept any strides and alignment. A row of the scalar
// column walk is always one pixel.
//
// In every case, one column of the tile is a sequence of "accesses", numbered image by image. With R rows of
// threads, the threads of row r make the accesses r, r + R, r + 2R and so on.

#include "common/reduction.cuh"

// The same for all blocks. `Tiling.walk_plan` in tiling.py fills it in. Here and below, an "image" of the
// vectorized column walk is a row of the matrix.
struct WalkPlan {
    Divisor channels;
    INT row_segments;  // in a row of the whole matrix: a multiple of `channels`
    Long images, plane_size;
    INT block_images, block_pixels;  // the size of a tile, with `reduction.segments`
    Divisor column_tiles;            // tiles across a row
    Divisor plane_pieces;            // tiles along a plane
    Divisor accesses_per_image;      // in one column of a tile
    Divisor row_threads;             // threads across a tile
    INT partial_count;               // for MERGE_AND_APPLY: the partials of each channel
    INT reversed;                    // whether to start at the end, which the previous launch has left in L2
    BlockReduction reduction;
    Strides dense_strides;  // of x, and of every image tensor that is written
};

// One vector of a thread's column. `image` and `pixel` count from the start of the tile. In the plane walk
// `pixel` is negative for a vector that starts in the previous plane.
struct Access {
    int image, pixel;
    unsigned valid;  // see common/vector.cuh; 0 if the thread has nothing to do
};

// One thread's column of one tensor. The plan keeps tiles small enough for 32-bit offsets from `origin`, so
// only the origin needs 64-bit arithmetic.
template <class T, int V>
struct Cursor {
    const Strides& strides;
    T* origin;
    int remaining;  // elements from the origin to the tensor's end

    INLINE int offset(const Access& access) const {
        return access.image * unsigned(strides.image) + access.pixel * (V > 1 ? 1 : unsigned(strides.pixel));
    }
    INLINE T* address(const Access& access) const { return advance(origin, offset(access)); }

    template <class Element>
    INLINE void load(Vector<Element, V>& vector, const Access& access) const {
        vector.load(address(access), access.valid, /*in_bounds=*/offset(access) <= remaining - V);
    }
};

// One thread's view of its block's tile.
template <class T, int V, bool BY_COLUMNS>
struct Walk {
    // How many sets of sums or coefficients a thread keeps. Element i of a vector uses set
    // `i % THREAD_CHANNELS`: in the column walk each has its own, and in the plane walk all use one.
    static constexpr int THREAD_CHANNELS = BY_COLUMNS ? V : 1;

    const WalkPlan& plan;
    Long first_image, first_pixel;  // of the tile
    Long column;                    // this thread's first, in the matrix. In the plane walk, the channel.
    Long origin;                    // the dense tensors' offset of (first_image, column, first_pixel)
    int split;                      // the block's index among those that own the same segments
    int first_segment, segments;    // of the tile
    int row, tile_column;           // this thread's row of threads, and its first column within the tile
    int accesses;                   // in a column of the tile
    int pixels;                     // that the tile takes from each plane
    int remaining;                  // elements from `origin` to the dense tensors' end
    bool active;                    // false for a thread that is left over below or beside the tile
    bool planes_aligned;            // whether the tile's planes all start and end on multiples of 8 elements

    INLINE Walk(const WalkPlan& p) : plan(p) {
        // The block's index is a flat index into [group of images, piece of the plane, column tile].
        split = p.reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
        first_segment = p.column_tiles.divmod(split) * p.reduction.segments;
        segments = min_of(p.reduction.segments, p.row_segments - first_segment);
        int image_group = split;
        first_pixel = Long(p.plane_pieces.divmod(image_group)) * p.block_pixels;
        first_image = Long(image_group) * p.block_images;
        pixels = min_of<Long>(p.block_pixels, p.plane_size - first_pixel);
        const int images = min_of<Long>(p.block_images, p.images - first_image);
        accesses = images * int(p.accesses_per_image.value);

        row = threadIdx.x;
        tile_column = BY_COLUMNS ? p.row_threads.divmod(row) * V : 0;
        column = Long(first_segment) * int(p.reduction.width.value) + tile_column;
        active =
            !BY_COLUMNS || (row < p.reduction.rows && tile_column < segments * int(p.reduction.width.value));
        origin = p.dense_strides.offset(first_image, column, first_pixel);
        remaining = p.dense_strides.remaining(origin);
        planes_aligned = ((int(origin) | int(p.dense_strides.image) | pixels) & 7) == 0;
    }

    // ---- Addresses ----

    // For a dense tensor.
    template <class Element>
    INLINE Cursor<Element, V> cursor(Element* tensor) const {
        return {plan.dense_strides, tensor + origin, remaining};
    }
    // For an input that has strides of its own.
    template <class Element>
    INLINE Cursor<const Element, V> cursor(const Element* tensor, const Strides& strides) const {
        const Long first = strides.offset(first_image, column, first_pixel);
        return {strides, tensor + first, strides.remaining(first)};
    }

    INLINE int dense_offset(const Access& access) const {
        return Cursor<T, V>{plan.dense_strides}.offset(access);
    }

    // The ReLU mask has one bit for each element of a dense tensor, in memory order. This is the bit of a
    // vector's first element, counted from the byte `mask + origin / 8`.
    INLINE int mask_bit(const Access& access) const { return dense_offset(access) + (int(origin) & 7); }

    // ---- Per-channel work ----
    //
    // Each segment has a leader (see common/reduction.cuh), which does what is needed once for a channel:
    // it reads the parameters, computes the coefficients and puts them in the table in shared memory. The
    // segment that a thread leads has nothing to do with the column that it walks.

    INLINE bool is_leader() const {
        return plan.reduction.rank() == 0 && plan.reduction.team_segment() < segments;
    }
    INLINE int team_segment() const { return first_segment + plan.reduction.team_segment(); }
    INLINE int team_channel() const {
        int segment = team_segment();
        return plan.channels.divmod(segment);
    }

    // Where a leader writes its partial. The partials are [splits, row_segments]. A row holds each channel
    // equally often and in order, so whoever merges them can read them as [partial_count, channels].
    INLINE Long partial_index() const { return Long(split) * plan.row_segments + team_segment(); }

    // Many leaders in the grid may compute the same results for a channel. Only this one stores them.
    INLINE bool is_channel_writer() const {
        return is_leader() && split == 0 && team_segment() == team_channel();
    }

    // For MERGE_AND_APPLY: each team adds up the partials of its channel, and the leader gets the total.
    // `partials` points to the first one of `team_channel()`. The whole block calls it.
    template <class Total>
    INLINE Total merge_partials(const Total* partials) const {
        const int count = plan.reduction.team_segment() < segments ? plan.partial_count : 0;
        return plan.reduction.merge_partials(partials, count, /*stride=*/int(plan.channels.value));
    }

    // Waits for the leaders to fill the table, and copies the entries of this thread's columns to registers.
    template <class Entry>
    INLINE void read_table(const Entry* table, Entry (&entries)[THREAD_CHANNELS]) const {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < THREAD_CHANNELS; ++i)
            entries[i] = table[active ? plan.reduction.width.quotient(tile_column + i) : 0];
    }

    // The channel of this thread's set number `i`. A thread that is not active gets some channel too.
    INLINE int thread_channel(int i) const {
        int segment = first_segment + plan.reduction.width.quotient(tile_column + i);
        return plan.channels.divmod(segment);
    }

    // ---- The loop ----

    // Finds access number `index` of this thread's column.
    INLINE Access locate(int index) const {
        const int own_accesses = active ? accesses : 0;
        Access access = {index, 0, 0};
        if constexpr (V == 1) {
            access.pixel = plan.accesses_per_image.divmod(access.image);
            access.valid = access.pixel < pixels;
        } else if constexpr (BY_COLUMNS) {
            // There is one access for each row. The tensor may end partway through the last row.
            access.valid = (1u << clamp(remaining - dense_offset(access), 0, V)) - 1;
        } else if (planes_aligned) {
            access.pixel = plan.accesses_per_image.divmod(access.image) * V;
            access.valid = access.pixel < pixels ? ALL_VALID<V> : 0;
        } else {
            const int vector = plan.accesses_per_image.divmod(access.image);
            // `access.pixel` is still 0, so `mask_bit` is that of the plane's first element. Its low bits say
            // how far the plane starts past a multiple of 8 elements.
            access.pixel = vector * V - (mask_bit(access) & 7);
            access.valid = valid_within<V>(access.pixel, pixels);
        }
        access.valid &= index < own_accesses ? ~0u : 0;
        return access;
    }

    // Visits this thread's accesses in groups of UNROLL. It calls `load(access)` for a whole group first, so
    // that the loads are in flight together, and then `use(access, what load returned)` for each. If another
    // group follows, it calls `between(number of groups done)`. All threads make the same calls, with nothing
    // valid where they have no work, so `use` may shuffle.
    template <int UNROLL, class Load, class Use, class Between>
    INLINE void for_each_access(Load load, Use use, Between between) const {
        const int rows = plan.reduction.rows;
#pragma unroll 1
        for (int first = 0, groups = 1; first < accesses; first += UNROLL * rows, ++groups) {
            Access group[UNROLL];
            decltype(load(group[0])) loaded[UNROLL];
#pragma unroll
            for (int u = 0; u < UNROLL; ++u) loaded[u] = load(group[u] = locate(first + u * rows + row));
#pragma unroll
            for (int u = 0; u < UNROLL; ++u) use(group[u], loaded[u]);
            if (first + UNROLL * rows < accesses) between(groups);
        }
    }
};
