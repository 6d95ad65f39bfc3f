// The body of the kernels in which each output pixel sums a rectangle of input pixels, its "window". Padding
// and pooling have this form, forward and backward. "Input" and "output" here are the kernel's, so in a
// backward pass they are grad_output and grad_input. Each output has one writer, so no atomics are needed.
//
// An op describes itself by a Rule, a struct with these static members (`SumRule` has the defaults):
//
//     window(axis, i)  The input positions that output position i sums, along one axis. Neither end of the
//                      window may decrease as i grows.
//     COPIES           Every window is one position, which is copied bit for bit.
//     AVERAGES         The sum is divided by the window's area.
//     DIVIDES_INPUTS   Input (i, j) is divided by divisor(rows, i) * divisor(columns, j) before it is added.
//     STRIP_CHANNELS   How many channels a thread computes together. They have the same windows, so the
//                      index arithmetic is paid once for all of them.
//
// A block owns a tile of the output: some channels of a few full rows, or of a piece of one row. It stages
// the inputs of that tile, computes the outputs into shared memory, and stores them (see tile.cuh).
//
// The tile is divided into "strips", and a thread fills one strip at a time. A strip is STRIP_CHANNELS
// channels of every `strips_across`-th column in a "band" of `band_rows` rows. These are the strips of a tile
// of 4 rows and 6 columns, with strips_across = 3, band_rows = 2 and team_size = 1:
//
//     0 1 2 0 1 2     band 0
//     0 1 2 0 1 2
//     3 4 5 3 4 5     band 1
//     3 4 5 3 4 5     Strips 6 to 11 are the same pixels in the next STRIP_CHANNELS channels.
//
// So neighbouring lanes take neighbouring columns, which in NCHW are neighbours in shared memory. In
// channels_last the channels are neighbours, so each strip above becomes `team_size` strips that interleave
// along the channels: with a team of 4, rank 0 takes channels 0, 4, 8, ... and rank 1 takes 1, 5, 9, ...

#include "common/tile.cuh"

// The rows or the columns of the two tensors.
struct Axis {
    Divisor input, output;  // sizes
    Long padding;           // before the first position; only padding's rules read it
};

// The positions from `begin` up to, but not including, `end`.
template <class Index>
struct Range {
    Index begin, end;

    INLINE Index size() const { return end - begin; }
};

struct SumRule {
    static constexpr bool COPIES = false, AVERAGES = false, DIVIDES_INPUTS = false;
    static constexpr int STRIP_CHANNELS = 8;
};

// gather_plan.py fills in the integers.
template <class T>
struct GatherArgs {
    const T* input;
    T* output;
    Axis rows, columns;
    Long channels;
    INT block_channels, block_rows, block_columns;   // the size of a tile
    Divisor channel_tiles, column_tiles, row_tiles;  // how many tiles an image has along each axis
    INT team_size, band_rows;
    INT strips;  // in a tile
    Divisor strips_across, bands;
    INT input_capacity;  // the input pixels that shared memory has room for; 0 if the input is never staged
    Staging input_staging, output_staging;
};

// Computes one output pixel in CHANNELS channels, from the window `rows` x `columns`. `input` starts at row 0
// of the window's first column, and `channel_offsets` are in bytes from there.
template <class Rule, int CHANNELS, class T, class Input, class Index>
INLINE void sum_window(const GatherArgs<T>& args, Range<Index> rows, Range<Index> columns,
                       View<Input, Index> input, const Index (&channel_offsets)[CHANNELS],
                       Bits<T> (&results)[CHANNELS]) {
    using A = Acc<T>;
    const Index width = args.columns.input.value;
    if constexpr (Rule::COPIES) {
        const Index address = input.from_pixel(rows.begin * width).start;
        unrolled<CHANNELS>([&](int c) { results[c] = input.read_bits(address + channel_offsets[c]); });
    } else {
        A sums[CHANNELS] = {};
#pragma unroll 1
        for (Index i = rows.begin; i < rows.end; ++i) {
            View<Input, Index> pixel = input.from_pixel(i * width);
#pragma unroll 1
            for (Index j = columns.begin; j < columns.end; ++j, pixel = pixel.from_pixel(1)) {
                A weight = 1;
                if constexpr (Rule::DIVIDES_INPUTS)
                    weight =
                        fast_reciprocal(A(Rule::divisor(args.rows, i)) * A(Rule::divisor(args.columns, j)));
                unrolled<CHANNELS>([&](int c) {
                    sums[c] += widen_bits(T(), pixel.read_bits(pixel.start + channel_offsets[c])) * weight;
                });
            }
        }
        const A scale = Rule::AVERAGES ? fast_reciprocal(A(rows.size()) * A(columns.size())) : 1;
        unrolled<CHANNELS>([&](int c) { results[c] = round_to_bits(T(), sums[c] * scale); });
    }
}

// Where a block's tile starts in the output plane, and its size, which is smaller at the tensor's edges.
struct TileBounds {
    Long first_row, first_column;
    int rows, columns, channels;
};

// Fills CHANNELS channels of one strip. `first_channel`, `first_row` and `first_column` count from the tile's
// corner. Pixel 0 of `input` is pixel `input_start` of the input's plane.
template <class Rule, int CHANNELS, class T, class Input, class Index>
INLINE void fill_strip(const GatherArgs<T>& args, const TileBounds& tile, int first_channel, int first_row,
                       int first_column, const View<Input, Index>& input, Index input_start,
                       const View<T, int>& output) {
    const int end_row = min_of(first_row + args.band_rows, tile.rows);
    // A strip that runs past the tile's channels computes its last channel several times, so that the loops
    // below need no test.
    const int last_channel = first_channel + ((tile.channels - 1 - first_channel) & -args.team_size);
    Index input_offsets[CHANNELS];
    int output_offsets[CHANNELS];
    unrolled<CHANNELS>([&](int c) {
        const int channel = min_of(first_channel + c * args.team_size, last_channel);
        input_offsets[c] = channel * input.channel_bytes, output_offsets[c] = channel * output.channel_bytes;
    });

#pragma unroll 1
    for (int j = first_column; j < tile.columns; j += int(args.strips_across.value)) {
        const Range<Index> columns = Rule::window(args.columns, Index(tile.first_column) + j);
        const View<Input, Index> from_column = input.from_pixel(columns.begin - input_start);
        Range<Index> previous = {-1, -1};
        Bits<T> results[CHANNELS] = {};
#pragma unroll 1
        for (int i = first_row; i < end_row; ++i) {
            const Range<Index> rows = Rule::window(args.rows, Index(tile.first_row) + i);
            // In pooling's backward pass, consecutive rows often have the same window. They reuse its sum.
            if (!Rule::DIVIDES_INPUTS || rows.begin != previous.begin || rows.end != previous.end)
                sum_window<Rule>(args, rows, columns, from_column, input_offsets, results);
            previous = rows;
            const int address = output.from_pixel(i * tile.columns + j).start;
            unrolled<CHANNELS>([&](int c) { output.write_bits(address + output_offsets[c], results[c]); });
        }
    }
}

// Writes the block's tile once. It reads the tile's inputs once if they fit in shared memory, and otherwise
// reads each window straight from the tensor.
template <class Rule, class T>
INLINE void gather(const GatherArgs<T>& args) {
    int image = blockIdx.x;
    const Long channel = Long(args.channel_tiles.divmod(image)) * args.block_channels;
    const Long column = Long(args.column_tiles.divmod(image)) * args.block_columns;
    const Long row = Long(args.row_tiles.divmod(image)) * args.block_rows;
    const int channels = min_of<Long>(args.block_channels, args.channels - channel);
    const int columns = min_of<Long>(args.block_columns, args.columns.output.value - column);
    const int rows = min_of<Long>(args.block_rows, args.rows.output.value - row);
    const Tile<T> output_tile(args.output, args.output_staging, image, channel,
                              row * args.columns.output.value + column, channels, rows * columns);

    const auto fill_tile = [&](auto input, auto input_start) {
        // 64-bit offsets take twice the registers, so the rare unstaged tile does 2 channels at a time.
        constexpr int CHANNELS = decltype(input)::STAGED ? Rule::STRIP_CHANNELS : 2;
#pragma unroll 1
        for (int strip = threadIdx.x; strip < args.strips; strip += blockDim.x) {
            // `strip` is a flat index into [channel group, band, first column, rank].
            int group = strip >> log2_of(args.team_size);
            const int first_column = args.strips_across.divmod(group);
            const int first_row = args.bands.divmod(group) * args.band_rows;
            const int first_channel =
                group * Rule::STRIP_CHANNELS * args.team_size + (strip & (args.team_size - 1));
#pragma unroll 1
            for (int c = 0; c < Rule::STRIP_CHANNELS && first_channel + c * args.team_size < channels;
                 c += CHANNELS)
                fill_strip<Rule, CHANNELS>(args, {row, column, rows, columns, channels},
                                           first_channel + c * args.team_size, first_row, first_column, input,
                                           input_start, output_tile.view());
        }
    };

    // Windows never move back, so the tile's inputs are one range of the flattened plane: from the start of
    // the first output's window to the end of the last output's. The plan gives a capacity only where this
    // arithmetic fits in 32 bits. With no capacity, the initial values choose the unstaged path.
    int input_start = 0, input_pixels = 1;
    if (args.input_capacity) {
        const int width = args.columns.input.value;
        const int top_row_start = Rule::window(args.rows, int(row)).begin * width;
        input_start = top_row_start + Rule::window(args.columns, int(column)).begin;
        const int bottom_row_start = (Rule::window(args.rows, int(row) + rows - 1).end - 1) * width;
        const int input_end = bottom_row_start + Rule::window(args.columns, int(column) + columns - 1).end;
        input_pixels = input_end - input_start;
    }
    if (input_pixels <= args.input_capacity) {
        const Tile<T> input_tile(args.input, args.input_staging, image, channel, input_start, channels,
                                 input_pixels);
        if (input_pixels > 0) input_tile.load(args.input);  // A cropped tile's gradient has no inputs.
        finish_copies();
        __syncthreads();
        fill_tile(input_tile.view(), input_start);
    } else {
        fill_tile(global_view(args.input, args.input_staging.strides, image, channel, 0), Long(0));
    }
    __syncthreads();
    output_tile.store(args.output);
}
