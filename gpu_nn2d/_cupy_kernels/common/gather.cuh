// The body of the kernels in which each pixel of one tensor, the "result", sums a rectangle of another, the
// "source". That rectangle is the pixel's "window". Padding and pooling have this form in both passes:
// forward from x to y, and backward from grad_output to grad_input. Each result has one writer, so no atomics
// are needed.
//
// An op describes itself by a Rule, a struct with these static members (`SumRule` has the defaults):
//
//     window(axis, i)  The source positions that result position i sums, along one axis. It is a `Range`, or
//                      a subclass whose `gap` and `drop_first` skip positions.
//     MIRRORS          An end of the window may decrease as i grows. The rule then has `span(axis, first,
//                      last)`, a range that holds the windows of all the results from `first` to `last`.
//     COPIES           Every window is one position, which is copied bit for bit.
//     AVERAGES         The sum is divided by the window's area.
//     DIVIDES_TERMS    Source pixel (i, j) is divided by divisor(rows, i) * divisor(columns, j) before it is
//                      added.
//     REUSES_ROWS      A result whose window is that of the result above it takes the same sum again.
//     STRIP_CHANNELS   How many channels a thread computes together. They have the same windows, so the
//                      index arithmetic is paid once for all of them.
//
// A block owns a tile of the result: some channels of a few full rows, or of a piece of one row. It stages
// the windows of that tile, computes the results into shared memory, and stores them (see tile.cuh).
//
// The tile is divided into "strips", and a thread fills one strip at a time. A strip is STRIP_CHANNELS
// channels of every `strips_across`-th column in `strip_rows` consecutive rows. These are the strips of a
// tile of 4 rows and 6 columns, with strips_across = 3, strip_rows = 2 and so strips_down = 2:
//
//     0 1 2 0 1 2
//     0 1 2 0 1 2
//     3 4 5 3 4 5
//     3 4 5 3 4 5     Strips 6 to 11 are the same pixels in the next STRIP_CHANNELS channels.
//
// So neighbouring lanes take neighbouring columns, which in NCHW are neighbours in shared memory. In
// channels_last the channels are neighbours, so each strip above becomes `channel_spacing` strips that
// interleave along the channels. With a spacing of 4, the first takes channels 0, 4, 8, ... and the second
// takes 1, 5, 9, ... In NCHW the spacing is 1.

#include "common/tile.cuh"

// The rows or the columns of the two tensors.
struct Axis {
    Divisor source, result;  // sizes
    Long padding;           // before the first position; only padding's rules read it
};

// The positions from `begin` up to, but not including, `end`.
template <class Index>
struct Range {
    Index begin, end;

    INLINE Index size() const { return end - begin; }
    INLINE Index gap() const { return 1; }  // from the first position to the second
    INLINE void drop_first() { ++begin; }
};

struct SumRule {
    static constexpr bool COPIES = false, AVERAGES = false, DIVIDES_TERMS = false, REUSES_ROWS = false;
    static constexpr bool MIRRORS = false;
    static constexpr int STRIP_CHANNELS = 8;
};

// The source positions that the results from `first` to `last` read, along one axis.
template <class Rule>
INLINE Range<int> span_of(const Axis& axis, int first, int last) {
    if constexpr (Rule::MIRRORS) return Rule::span(axis, first, last);
    else return {Rule::window(axis, first).begin, Rule::window(axis, last).end};
}

// gather_plan.py fills in the integers.
template <class T>
struct GatherArgs {
    const T* source;
    T* result;
    Axis rows, columns;
    Long channels;
    INT block_channels, block_rows, block_columns;   // the size of a tile
    Divisor channel_tiles, column_tiles, row_tiles;  // how many tiles an image has along each axis
    INT channel_spacing, strip_rows;
    INT strips;  // in a tile
    Divisor strips_across, strips_down;
    INT source_capacity;  // the pixels that shared memory has room for; 0 if the source is never staged
    Staging source_staging, result_staging;
};

// Computes one result pixel in CHANNELS channels, from the window `rows` x `columns`. `source` starts at
// row 0 of the window's first column, and `channel_offsets` are in bytes from there.
template <class Rule, int CHANNELS, class T, class Window, class Source, class Index>
INLINE void sum_window(const GatherArgs<T>& args, Window rows, Window columns, View<Source, Index> source,
                       const Index (&channel_offsets)[CHANNELS], Bits<T> (&values)[CHANNELS]) {
    using A = Acc<T>;
    const Index width = args.columns.source.value;
    if constexpr (Rule::COPIES) {
        const Index address = source.from_pixel(rows.begin * width).start;
        unrolled<CHANNELS>([&](int c) { values[c] = source.read_bits(address + channel_offsets[c]); });
    } else {
        A sums[CHANNELS] = {};
#pragma unroll 1
        for (Window down = rows; down.begin < down.end; down.drop_first()) {
            const Index i = down.begin;
            View<Source, Index> pixel = source.from_pixel(i * width);
#pragma unroll 1
            for (Window across = columns; across.begin < across.end; across.drop_first()) {
                const Index j = across.begin;
                A weight = 1;
                if constexpr (Rule::DIVIDES_TERMS)
                    weight =
                        fast_reciprocal(A(Rule::divisor(args.rows, i)) * A(Rule::divisor(args.columns, j)));
                unrolled<CHANNELS>([&](int c) {
                    sums[c] += widen_bits(T(), pixel.read_bits(pixel.start + channel_offsets[c])) * weight;
                });
                pixel = pixel.from_pixel(across.gap());
            }
        }
        const A scale = Rule::AVERAGES ? fast_reciprocal(A(rows.size()) * A(columns.size())) : 1;
        unrolled<CHANNELS>([&](int c) { values[c] = round_to_bits(T(), sums[c] * scale); });
    }
}

// Where a block's tile starts in the result's plane, and its size, which is smaller at the tensor's edges.
struct TileBounds {
    Long first_row, first_column;
    int rows, columns, channels;
};

// Fills CHANNELS channels of one strip. `first_channel`, `first_row` and `first_column` count from the tile's
// corner. Pixel 0 of `source` is pixel `source_start` of the source's plane.
template <class Rule, int CHANNELS, class T, class Source, class Index>
INLINE void fill_strip(const GatherArgs<T>& args, const TileBounds& tile, int first_channel, int first_row,
                       int first_column, const View<Source, Index>& source, Index source_start,
                       const View<T, int>& result) {
    const int end_row = min_of(first_row + args.strip_rows, tile.rows);
    // A strip that runs past the tile's channels computes its last channel several times, so that the loops
    // below need no test.
    const int last_channel = first_channel + ((tile.channels - 1 - first_channel) & -args.channel_spacing);
    Index source_offsets[CHANNELS];
    int result_offsets[CHANNELS];
    unrolled<CHANNELS>([&](int c) {
        const int channel = min_of(first_channel + c * args.channel_spacing, last_channel);
        source_offsets[c] = channel * source.channel_bytes;
        result_offsets[c] = channel * result.channel_bytes;
    });

#pragma unroll 1
    for (int j = first_column; j < tile.columns; j += int(args.strips_across.value)) {
        const auto columns = Rule::window(args.columns, Index(tile.first_column) + j);
        const View<Source, Index> from_column = source.from_pixel(columns.begin - source_start);
        Range<Index> previous = {-1, -1};
        Bits<T> values[CHANNELS] = {};
#pragma unroll 1
        for (int i = first_row; i < end_row; ++i) {
            const auto rows = Rule::window(args.rows, Index(tile.first_row) + i);
            if (!Rule::REUSES_ROWS || rows.begin != previous.begin || rows.end != previous.end)
                sum_window<Rule>(args, rows, columns, from_column, source_offsets, values);
            previous = rows;
            const int address = result.from_pixel(i * tile.columns + j).start;
            unrolled<CHANNELS>([&](int c) { result.write_bits(address + result_offsets[c], values[c]); });
        }
    }
}

// Writes the block's tile once. It reads the tile's windows once if they fit in shared memory, and otherwise
// reads each window straight from the tensor.
template <class Rule, class T>
INLINE void gather(const GatherArgs<T>& args) {
    int image = blockIdx.x;
    const Long channel = Long(args.channel_tiles.divmod(image)) * args.block_channels;
    const Long column = Long(args.column_tiles.divmod(image)) * args.block_columns;
    const Long row = Long(args.row_tiles.divmod(image)) * args.block_rows;
    const int channels = min_of<Long>(args.block_channels, args.channels - channel);
    const int columns = min_of<Long>(args.block_columns, args.columns.result.value - column);
    const int rows = min_of<Long>(args.block_rows, args.rows.result.value - row);
    const Tile<T> result_tile(args.result, args.result_staging, image, channel,
                              row * args.columns.result.value + column, channels, rows * columns);

    const auto fill_tile = [&](auto source, auto source_start) {
        // 64-bit offsets take twice the registers, so the rare unstaged tile does 2 channels at a time.
        constexpr int CHANNELS = decltype(source)::STAGED ? Rule::STRIP_CHANNELS : 2;
#pragma unroll 1
        for (int strip = threadIdx.x; strip < args.strips; strip += blockDim.x) {
            // `strip` is a flat index into [channel groups, strips_down, strips_across, channel_spacing].
            int group = strip >> log2_of(args.channel_spacing);
            const int first_column = args.strips_across.divmod(group);
            const int first_row = args.strips_down.divmod(group) * args.strip_rows;
            const int first_channel =
                group * Rule::STRIP_CHANNELS * args.channel_spacing + (strip & (args.channel_spacing - 1));
#pragma unroll 1
            for (int c = 0; c < Rule::STRIP_CHANNELS && first_channel + c * args.channel_spacing < channels;
                 c += CHANNELS)
                fill_strip<Rule, CHANNELS>(args, {row, column, rows, columns, channels},
                                           first_channel + c * args.channel_spacing, first_row, first_column,
                                           source, source_start, result_tile.view());
        }
    };

    // The tile reads one range of the source's flattened plane: from the top left corner of its windows to
    // their bottom right corner. The plan gives a capacity only where this arithmetic fits in 32 bits. With
    // no capacity, the initial values choose the unstaged path.
    int source_start = 0, source_pixels = 1;
    if (args.source_capacity) {
        const int width = args.columns.source.value;
        const auto down = [&] { return span_of<Rule>(args.rows, row, int(row) + rows - 1); };
        const auto across = [&] { return span_of<Rule>(args.columns, column, int(column) + columns - 1); };
        source_start = down().begin * width + across().begin;
        const int source_end = (down().end - 1) * width + across().end;
        source_pixels = source_end - source_start;
    }
    if (source_pixels <= args.source_capacity) {
        const Tile<T> source_tile(args.source, args.source_staging, image, channel, source_start, channels,
                                  source_pixels);
        if (source_pixels > 0) source_tile.load(args.source);  // A tile that was cropped away reads nothing.
        finish_copies();
        __syncthreads();
        fill_tile(source_tile.view(), source_start);
    } else {
        fill_tile(global_view(args.source, args.source_staging.strides, image, channel, 0), Long(0));
    }
    __syncthreads();
    result_tile.store(args.result);
}
