// Adaptive average pooling. plan.py chooses between these kernels:
//
//     pool_forward    Small windows: a thread sums a window (see common/gather.cuh).
//     pool_reduce     Large windows: a team of lanes sums a window, or a part of one.
//     pool_merge      Adds up the partials, if pool_reduce split the windows into parts.
//     pool_backward   The gradient in general, as a gather.
//     pool_broadcast  The gradient of global pooling, which is one value for each plane.
//
// pool_reduce also computes the gradient where the output is much larger than the input.
//
// "Input" and "output" always mean those of the forward pass. A kernel reads its "source" and writes its
// "result", which in a backward pass are grad_output and grad_input.

#include "common/gather.cuh"

// Stretch an axis of `from` positions and one of `to` positions to the same length. Position i of the first
// then overlaps positions floor(i * to / from) to ceil((i + 1) * to / from) - 1 of the second. For example,
// pooling 5 positions to 3:
//
//     input    |  0  |  1  |  2  |  3  |  4  |
//     output   |    0    |    1    |    2    |
//
// Output 1 averages inputs 1 to 3, and input 1 gets gradient from outputs 0 and 1. Overlapping is symmetric,
// so this one function gives the windows of both passes.
template <class Index>
INLINE Range<Index> overlap(Index i, const Divisor& from, const Divisor& to) {
    const Index scaled = i * Index(to.value);
    return {from.quotient(scaled), from.quotient(scaled + Index(to.value + from.value - 1))};
}

struct OverlapRule : SumRule {
    template <class Index>
    INLINE static Range<Index> window(const Axis& axis, Index i) {
        return overlap(i, axis.result, axis.source);
    }
};

struct PoolForwardRule : OverlapRule {
    static constexpr bool AVERAGES = true;
    // A tile has few results. Strips of fewer channels make more strips, so that more threads have one.
    static constexpr int STRIP_CHANNELS = 4;
};

// Each element of grad_output is divided by the size of the window that it averaged in the forward pass. In
// the diagram above, grad_input[1] = grad_output[0] / 2 + grad_output[1] / 3.
struct PoolBackwardRule : OverlapRule {
    static constexpr bool DIVIDES_TERMS = true;
    static constexpr bool REUSES_ROWS = true;  // Consecutive rows of grad_input often have the same window.

    template <class Index>
    INLINE static Index divisor(const Axis& axis, Index j) {
        return overlap(j, axis.source, axis.result).size();
    }
};

// A block owns a tile of y. It reads the windows of that tile once, and writes the tile once.
template <class T>
KERNEL(3) pool_forward(const GatherArgs<T> args) {
    gather<PoolForwardRule>(args);
}

// A block owns a tile of grad_input. It reads that tile's part of grad_output once, and writes the tile once.
template <class T>
KERNEL(3) pool_backward(const GatherArgs<T> args) {
    gather<PoolBackwardRule>(args);
}

// ---- Large windows ----
//
// A window is a set of "runs" of consecutive pixels. A run is one of its rows, or the whole window if that
// spans the width of the plane. Where there are too few windows to fill the GPU, each is split into "parts":
// several whole runs, or else pieces of one run. One team sums one part.
//
//     2 parts: 2 runs in each         8 parts: each run in 2 pieces
//         0 0 0 0 0 0                     0 0 0 1 1 1
//         0 0 0 0 0 0                     2 2 2 3 3 3
//         1 1 1 1 1 1                     4 4 4 5 5 5
//         1 1 1 1 1 1                     6 6 6 7 7 7
//
// In NCHW a vector holds V pixels of a run, and a team's lanes are neighbours that take successive vectors.
// With ACROSS_CHANNELS a vector holds V channels of one pixel, and the team computes V results. To coalesce,
// neighbouring lanes must then take neighbouring channels, so `lane_stride` teams are interleaved. With a
// team_size of 2 and a lane_stride of 4:
//
//     lane    0 1 2 3 4 5 6 7   8 9 10 11 12 13 14 15
//     team    0 1 2 3 0 1 2 3   4 5  6  7  4  5  6  7      the next team has the next V channels
//     rank    0 0 0 0 1 1 1 1   0 0  0  0  1  1  1  1      the next rank has the next pixel
//
// With V = 1, ACROSS_CHANNELS is also the scalar fallback for every layout, NCHW included.
//
// For the gradient, the source is at least as large as the result on both axes. So each source position lies
// within one result, or straddles two and gives half to each. After pooling 2 inputs to 5 outputs:
//
//     result (grad_input)    |      0       |      1       |     result 0 = s0 + s1 + s2 / 2
//     source (grad_output)   | s0  | s1  | s2  | s3  | s4  |     result 1 = s2 / 2 + s3 + s4

template <class T>
struct ReduceArgs {
    const T* source;
    T* result;
    Acc<T>* partials;  // [parts, the result's elements]. If it is given, it is written instead of `result`.
    Axis rows, columns;
    Divisor channel_groups;  // C / V with ACROSS_CHANNELS, and otherwise C
    Divisor images;
    Divisor pieces;              // of a run
    Divisor accesses_per_piece;  // enough for the worst misalignment
    Long parts;                  // of a window
    INT runs_per_part, piece_length;
    INT single_run;  // whether a whole window is one run
    INT backward;
    INT int32_indices;  // whether `find_part` may compute in 32 bits
    INT team_size, lane_stride;
    Strides source_strides, result_strides;
};

// The part of a window that one team sums.
template <class A>
struct Part {
    Long source_offset, result_offset;
    Long index;  // among the window's parts. The teams that pad the last block get `parts` or more.
    int runs, run_length;
    A area;  // that the sum is divided by: the whole window's, or 1 for the gradient
    // For the gradient: the window's first and last rows and columns, if they straddle two windows. They
    // count from the part's corner.
    int halved_runs[2], halved_columns[2];
};

// Returns `position` if the boundary before window `index` cuts through a source position. If the boundary
// falls between two positions, it returns a number that equals no position.
template <class Index>
INLINE int if_straddling(const Axis& axis, Index index, Long position) {
    constexpr int NOWHERE = 1 << 30;
    Index scaled = index * Index(axis.source.value);
    return axis.result.divmod(scaled) ? clamp<Long>(position, -NOWHERE, NOWHERE) : NOWHERE;
}

// Finds this thread's team, and reads the team's number as a flat index into:
//     [run group, piece, image, row, column, channel group]   with ACROSS_CHANNELS: channels_last order
//     [run group, piece, image, channel, row, column]         otherwise: NCHW order
// A run group is `runs_per_part` runs, and the row and column are the result's.
template <class Index, int V, bool ACROSS_CHANNELS, class T>
INLINE Part<Acc<T>> find_part(const ReduceArgs<T>& args, int lane_stride) {
    const Index thread = Index(blockIdx.x) * MAX_THREADS + threadIdx.x;
    const Index first_interleaved_team = thread >> log2_of(args.team_size) & -lane_stride;
    Index index = first_interleaved_team + (threadIdx.x & (lane_stride - 1)), channel = 0;
    if (ACROSS_CHANNELS) channel = args.channel_groups.divmod(index) * V;
    const Index column = args.columns.result.divmod(index), row = args.rows.result.divmod(index);
    if (!ACROSS_CHANNELS) channel = args.channel_groups.divmod(index);
    const Index image = args.images.divmod(index);
    Index run_group = index;
    const Long piece_start = Long(args.pieces.divmod(run_group)) * args.piece_length;
    const Long first_run = Long(run_group) * args.runs_per_part;

    const Range<Index> rows = OverlapRule::window(args.rows, row);
    const Range<Index> columns = OverlapRule::window(args.columns, column);
    const Long area = Long(rows.size()) * columns.size();
    const Long source_pixel =
        (rows.begin + first_run) * args.columns.source.value + columns.begin + piece_start;
    const Long source_offset = args.source_strides.offset(image, channel, source_pixel);
    const Long result_offset =
        args.result_strides.offset(image, channel, row * args.columns.result.value + column);
    const Long part_index = index;
    const Long remaining_runs = (args.single_run ? 1 : rows.size()) - first_run;
    const int runs = clamp<Long>(remaining_runs, 0, args.runs_per_part);
    const Long remaining_pixels = (args.single_run ? area : columns.size()) - piece_start;
    const int run_length = clamp<Long>(remaining_pixels, 0, args.piece_length);
    Part<Acc<T>> part = {source_offset, result_offset, part_index, runs, run_length,
                         Acc<T>(rows.size()) * Acc<T>(columns.size())};
    if (args.backward) {
        part.area = 1;
        part.halved_runs[0] = if_straddling(args.rows, row, -first_run);
        part.halved_runs[1] = if_straddling(args.rows, row + 1, rows.size() - 1 - first_run);
        part.halved_columns[0] = if_straddling(args.columns, column, -piece_start);
        part.halved_columns[1] = if_straddling(args.columns, column + 1, columns.size() - 1 - piece_start);
    }
    return part;
}

// For the gradient: halves the values in a straddling row, and again those in a straddling column. The vector
// starts at pixel `start` of run `run`.
template <int V, bool ACROSS_CHANNELS, class A>
INLINE void halve_straddling(A (&values)[V], const Part<A>& part, int run, int start) {
    const A row_weight = run == part.halved_runs[0] || run == part.halved_runs[1] ? 0.5f : 1;
    unrolled<V>([&](int i) {
        const int column = ACROSS_CHANNELS ? start : start + i;
        const bool halved = column == part.halved_columns[0] || column == part.halved_columns[1];
        values[i] *= halved ? row_weight / 2 : row_weight;
    });
}

// A team owns one part of one window, and reads it once. Without ACROSS_CHANNELS, each run is rounded outward
// to aligned vectors, and the elements outside the run are left out of the sum.
template <class T, int V, bool ACROSS_CHANNELS>
KERNEL(4) pool_reduce(const ReduceArgs<T> args) {
    using A = Acc<T>;
    constexpr int RESULTS = ACROSS_CHANNELS ? V : 1;  // of a team
    constexpr int UNROLL = 4;                         // loads that a thread has in flight
    const int team_size = args.team_size, lane_stride = ACROSS_CHANNELS ? args.lane_stride : 1;
    const int rank = (threadIdx.x >> log2_of(lane_stride)) & (team_size - 1);
    const Part<A> part = args.int32_indices ? find_part<int, V, ACROSS_CHANNELS>(args, lane_stride)
                                            : find_part<Long, V, ACROSS_CHANNELS>(args, lane_stride);
    const bool has_part = part.index < args.parts;  // Lanes without one stay, for the shuffles.
    const int accesses = has_part ? part.runs * int(args.accesses_per_piece.value) : 0;
    const Long run_stride = args.columns.source.value * args.source_strides.pixel;
    const T* corner = args.source + part.source_offset;
    // Whether the part stays inside the tensor even when its runs are rounded outward.
    const Long end = part.source_offset + (part.runs - 1) * run_stride + part.run_length;
    const bool in_bounds = part.source_offset >= V && end + V <= args.source_strides.span;

    A sums[RESULTS] = {};
#pragma unroll 1
    for (int access = rank; access < accesses; access += UNROLL * team_size) {
        Vector<T, V> vectors[UNROLL];
        unsigned valid[UNROLL];
        int runs[UNROLL], starts[UNROLL];
        unrolled<UNROLL>([&](int u) {
            int run = access + u * team_size;
            const int in_run = args.accesses_per_piece.divmod(run);
            const int length = run < part.runs ? part.run_length : -V;  // With -V, no element is valid.
            const T* run_source = corner + run * run_stride;
            runs[u] = run, starts[u] = in_run;
            if constexpr (ACROSS_CHANNELS) {
                vectors[u].load(run_source + in_run * args.source_strides.pixel, /*valid=*/in_run < length);
            } else {
                const int start = starts[u] = in_run * V - misalignment(run_source);
                valid[u] = valid_within<V>(start, length);
                vectors[u].load(run_source + start, valid[u], in_bounds || valid[u] == ALL_VALID<V>);
            }
        });
        A subtotals[RESULTS] = {};  // Summing in two levels keeps long windows accurate.
        unrolled<UNROLL>([&](int u) {
            A values[V];
            vectors[u].get(values);
            if (args.backward) halve_straddling<V, ACROSS_CHANNELS>(values, part, runs[u], starts[u]);
            unrolled<V>([&](int i) {
                if (ACROSS_CHANNELS || valid[u] >> i & 1) subtotals[i % RESULTS] += values[i];
            });
        });
        unrolled<RESULTS>([&](int i) { sums[i] += subtotals[i]; });
    }

#pragma unroll 1
    for (int distance = lane_stride; distance < lane_stride * team_size; distance *= 2)
        unrolled<RESULTS>([&](int i) { sums[i] += shuffle_xor(sums[i], distance); });
    if (!has_part || rank) return;
    unrolled<RESULTS>([&](int i) { sums[i] *= fast_reciprocal(part.area); });
    if (args.partials) {
        unrolled<RESULTS>([&](int i) {
            args.partials[part.index * args.result_strides.span + part.result_offset + i] = sums[i];
        });
    } else {
        store_rounded(args.result + part.result_offset, sums);
    }
}

template <class T>
struct MergeArgs {
    const Acc<T>* partials;  // [parts, results], already divided by the window's area
    T* result;
    Long results, parts, team_size;
};

// A team owns one result, and reads each of its partials once. All teams of a warp are interleaved, so that
// neighbouring lanes read neighbouring results.
template <class T>
KERNEL(4) pool_merge(const MergeArgs<T> args) {
    constexpr int UNROLL = 12;  // loads in flight. This launch is a few round trips to L2 and little else.
    const int team_size = args.team_size, lane_stride = WARP / team_size, lane = threadIdx.x % WARP;
    const Long warp = (Long(blockIdx.x) * MAX_THREADS + threadIdx.x) / WARP;
    const Long result = warp * lane_stride + lane % lane_stride;
    Acc<T> sum = 0;
#pragma unroll 1
    for (Long first = lane / lane_stride; result < args.results && first < args.parts;
         first += UNROLL * team_size) {
        Acc<T> values[UNROLL];
        unrolled<UNROLL>([&](int u) {
            const Long part = first + u * team_size;
            values[u] = part < args.parts ? args.partials[part * args.results + result] : 0;
        });
        unrolled<UNROLL>([&](int u) { sum += values[u]; });
    }
    sum = team_sum(sum, team_size, lane_stride);
    if (result < args.results && lane < lane_stride) assign(args.result[result], sum);
}

// ---- The gradient of global pooling ----

template <class T>
struct BroadcastArgs {
    const T* grad_output;  // a dense [images, channels]
    T* grad_input;
    INT numel;       // of grad_input; below 2^31
    INT iterations;  // the vectors that a thread stores
    INT channels_last;
    Divisor plane_size, vectors_per_pixel;
};

// grad_input[n, c, :] = grad_output[n, c] / plane_size. A block owns a range of consecutive vectors of
// grad_input, and writes each once.
template <class T>
KERNEL(4) pool_broadcast(const BroadcastArgs<T> args) {
    using A = Acc<T>;
    constexpr int V = VECTOR_SIZE<T>;
    const int numel = args.numel, iterations = args.iterations, vectors = (numel - 1) / V + 1;
    const A scale = fast_reciprocal(A(int(args.plane_size.value)));
    const int first = blockIdx.x * iterations * MAX_THREADS;
    const int end = min_of(first + iterations * MAX_THREADS, vectors);
#pragma unroll 2
    for (int vector = first + threadIdx.x; vector < end; vector += MAX_THREADS) {
        A values[V];
        if (args.channels_last) {  // The vector is V channels of one pixel.
            int pixel = vector;
            const int in_pixel = args.vectors_per_pixel.divmod(pixel);
            const int image = args.plane_size.quotient(pixel);
            Vector<T> grad;
            grad.load(args.grad_output + (image * int(args.vectors_per_pixel.value) + in_pixel) * V);
            grad.get(values);
#pragma unroll
            for (int i = 0; i < V; ++i) values[i] *= scale;
        } else {
            // The vector is V pixels. If fewer than V remain in its plane, the rest are the next plane's.
            // The plan ensures that a plane has at least V pixels, so there is no third.
            int plane = vector * V;
            const int remaining = int(args.plane_size.value) - args.plane_size.divmod(plane);
            const A here = widen(args.grad_output[plane]) * scale;
            const bool enters_next = remaining < V && vector * V + remaining < numel;
            const A next = widen(args.grad_output[plane + enters_next]) * scale;
#pragma unroll
            for (int i = 0; i < V; ++i) values[i] = i < remaining ? here : next;
        }
        store_rounded(args.grad_input + vector * V, values, valid_within<V>(0, numel - vector * V));
    }
}
