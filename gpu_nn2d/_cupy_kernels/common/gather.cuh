// The frame of the ops in which each output pixel sums a rectangle of input pixels: padding and
// pooling, forward and backward. A Rule gives
//     range(axis, i): the input positions that output position i takes; it never moves back as i grows
//     WEIGHS: input (i, j) is divided by weight(rows, i) * weight(columns, j)
//     COPIES: every range is one position, which is copied bit for bit
//     AVERAGES: the sum is divided by the rectangle's area
//     BATCH: channels that share the cost of walking a rectangle

#include "common/tile.cuh"

struct Axis {
    Divisor input, output;  // sizes
    Long shift;
};

template <class Index>
struct Range {
    Index begin, end;

    INLINE Index size() const { return end - begin; }
};

struct PlainSum {
    static constexpr bool COPIES = false, WEIGHS = false, AVERAGES = false;
    static constexpr int BATCH = 8;
};

template <class T>
struct Gather {
    const T* input;
    T* output;
    Axis rows, columns;
    Long channels;
    INT block_channels, block_rows, block_columns;
    Divisor channel_tiles, column_tiles, row_tiles;
    INT team;               // neighbouring threads that take turns along the channels
    INT band_rows, strips;  // A strip is what one thread fills at a time.
    Divisor lanes, bands;   // strips across a tile, and down it
    INT capacity;           // input pixels that fit in shared memory
    Staging source, target;
};

// BATCH channels of a rectangle, combined by the rule. `source` is at the rectangle's first column.
template <class Rule, int BATCH, class T, class Source, class Index>
INLINE void combine(const Gather<T>& a, Range<Index> rows, Range<Index> columns, View<Source, Index> source,
                    const Index (&offsets)[BATCH], Bits<T> (&values)[BATCH]) {
    using A = Acc<T>;
    const Index width = a.columns.input.value;
    if constexpr (Rule::COPIES) {
        const Index start = source.from(rows.begin * width).start;
        unrolled<BATCH>([&](int b) { values[b] = source.read(start + offsets[b]); });
    } else {
        A sums[BATCH] = {};
#pragma unroll 1
        for (Index i = rows.begin; i < rows.end; ++i) {
            View<Source, Index> pixel = source.from(i * width);
#pragma unroll 1
            for (Index j = columns.begin; j < columns.end; ++j, pixel = pixel.from(1)) {
                A share = 1;
                if constexpr (Rule::WEIGHS)
                    share = fast_reciprocal(A(Rule::weight(a.rows, i)) * A(Rule::weight(a.columns, j)));
                unrolled<BATCH>([&](int b) {
                    sums[b] += widen_bits(T(), pixel.read(pixel.start + offsets[b])) * share;
                });
            }
        }
        const A mean = Rule::AVERAGES ? fast_reciprocal(A(rows.size()) * A(columns.size())) : 1;
        unrolled<BATCH>([&](int b) { values[b] = round_to_bits(T(), sums[b] * mean); });
    }
}

// Where a block's tile lies in the output.
struct Place {
    Long row, column;
    int rows, columns, channels;
};

// Fills BATCH channels, `team` apart, of a band of rows in every `lanes`-th column. `input` starts at
// pixel `skipped` of its plane.
template <class Rule, int BATCH, class T, class Source, class Index>
INLINE void fill(const Gather<T>& a, const Place& tile, int first, int top, int lane,
                 const View<Source, Index>& input, Index skipped, const View<T, int>& output) {
    const int bottom = least(top + a.band_rows, tile.rows);
    const int last = first + ((tile.channels - 1 - first) & -a.team);  // repeated to fill the batch
    Index sources[BATCH];
    int targets[BATCH];
    unrolled<BATCH>([&](int b) {
        const int c = least(first + b * a.team, last);
        sources[b] = c * input.channel, targets[b] = c * output.channel;
    });

#pragma unroll 1
    for (int j = lane; j < tile.columns; j += int(a.lanes.value)) {
        const Range<Index> columns = Rule::range(a.columns, Index(tile.column) + j);
        const View<Source, Index> source = input.from(columns.begin - skipped);
        Range<Index> previous = {-1, -1};
        Bits<T> values[BATCH] = {};
#pragma unroll 1
        for (int i = top; i < bottom; ++i) {
            const Range<Index> rows = Rule::range(a.rows, Index(tile.row) + i);
            // Pooling's gradient repeats down each window.
            if (!Rule::WEIGHS || rows.begin != previous.begin || rows.end != previous.end)
                combine<Rule>(a, rows, columns, source, sources, values);
            previous = rows;
            const int start = output.from(i * tile.columns + j).start;
            unrolled<BATCH>([&](int b) { output.write(start + targets[b], values[b]); });
        }
    }
}

// A block owns some channels of whole output rows, or of a piece of one row, and writes them once. It
// reads their inputs once, through shared memory; where those do not fit, straight from the tensor.
template <class Rule, class T>
INLINE void gather(const Gather<T>& a) {
    int image = blockIdx.x;
    const Long channel = Long(a.channel_tiles.split(image)) * a.block_channels;
    const Long column = Long(a.column_tiles.split(image)) * a.block_columns;
    const Long row = Long(a.row_tiles.split(image)) * a.block_rows;
    const int channels = least<Long>(a.block_channels, a.channels - channel);
    const int columns = least<Long>(a.block_columns, a.columns.output.value - column);
    const int rows = least<Long>(a.block_rows, a.rows.output.value - row);
    const Tile<T> target(a.output, a.target, image, channel, row * a.columns.output.value + column, channels,
                         rows * columns);

    const auto run = [&](auto input, auto skipped) {
        // 64-bit offsets take twice the registers, so the rare unstaged tile goes in smaller batches.
        constexpr int BATCH = decltype(input)::STAGED ? Rule::BATCH : 2;
#pragma unroll 1
        for (int strip = threadIdx.x; strip < a.strips; strip += blockDim.x) {
            int group = strip >> log2_of(a.team);
            const int lane = a.lanes.split(group), top = a.bands.split(group) * a.band_rows;
            const int first = group * Rule::BATCH * a.team + (strip & (a.team - 1));
#pragma unroll 1
            for (int b = 0; b < Rule::BATCH && first + b * a.team < channels; b += BATCH)
                fill<Rule, BATCH>(a, {row, column, rows, columns, channels}, first + b * a.team, top, lane,
                                  input, skipped, target.view());
        }
    };

    // The plan gives a capacity only where this arithmetic fits in 32 bits.
    int first = 0, count = 1;
    if (a.capacity) {
        const int width = a.columns.input.value;
        first = Rule::range(a.rows, int(row)).begin * width + Rule::range(a.columns, int(column)).begin;
        count = (Rule::range(a.rows, int(row) + rows - 1).end - 1) * width +
                Rule::range(a.columns, int(column) + columns - 1).end - first;
    }
    if (count <= a.capacity) {
        const Tile<T> source(a.input, a.source, image, channel, first, channels, count);
        if (count > 0) source.fetch(a.input);
        finish_copies();
        __syncthreads();
        run(source.view(), first);
    } else {
        run(global_view(a.input, a.source.strides, image, channel, 0), Long(0));
    }
    __syncthreads();
    target.flush(a.output);
}
