// The frame of the ops in which each output pixel sums a rectangle of input pixels: padding and
// pooling, forward and backward. A Rule gives
//     range(axis, i): the input positions that output position i takes; it never moves back as i grows
//     WEIGHS: input (i, j) is divided by weight(rows, i) * weight(columns, j)
//     COPIES: every range is one position, which is copied bit for bit
//     AVERAGES: the sum is divided by the rectangle's area

#include "tile.cuh"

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

    template <class Index>
    INLINE static Index weight(const Axis&, Index) {
        return 1;
    }
};

template <class T>
struct Gather {
    const T* input;
    T* output;
    Axis rows, columns;
    Long channels, block_channels, block_rows;
    Divisor block_columns;
    Divisor channel_tiles, column_tiles, row_tiles;
    Long team;      // neighbouring threads that share a pixel, and take turns along the channels
    Long capacity;  // input pixels that fit in shared memory
    Staging source, target;
};

// `input` starts at pixel `skipped` of its plane.
template <class Rule, class T, class Source, class Index>
INLINE void gather_pixel(const Gather<T>& a, const View<Source, Index>& input, Index skipped, Index row,
                         Index column, const View<T, int>& output, int rank, int channels) {
    using A = Acc<T>;
    constexpr int BATCH = 8;  // channels that share the cost of walking a rectangle
    const Range<Index> rows = Rule::range(a.rows, row), columns = Rule::range(a.columns, column);
    const Index width = a.columns.input.value;
    const int team = a.team;
    const auto factor = [&](Index i, Index j) {
        return A(Rule::weight(a.rows, i)) * A(Rule::weight(a.columns, j));
    };

    if (Rule::COPIES || (rows.size() == 1 && columns.size() == 1)) {
        const auto source = input.from(rows.begin * width + columns.begin - skipped);
        const A share = Rule::WEIGHS ? fast_reciprocal(factor(rows.begin, columns.begin)) : 1;
#pragma unroll 4
        for (int c = rank; c < channels; c += team) {
            if constexpr (Rule::WEIGHS) {
                assign(output(c), widen(source(c)) * share);
            } else {
                output(c) = source(c);
            }
        }
        return;
    }
    const A mean = Rule::AVERAGES ? fast_reciprocal(A(rows.size()) * A(columns.size())) : 1;
#pragma unroll 1
    for (int c = rank; c < channels; c += BATCH * team) {
        A sums[BATCH] = {};
#pragma unroll 1
        for (Index i = rows.begin; i < rows.end; ++i) {
#pragma unroll 1
            for (Index j = columns.begin; j < columns.end; ++j) {
                const auto source = input.from(i * width + j - skipped);
                const A share = Rule::WEIGHS ? fast_reciprocal(factor(i, j)) : 1;
#pragma unroll
                for (int b = 0; b < BATCH; ++b) sums[b] += widen(source(least(c + b * team, channels - 1))) * share;
            }
        }
#pragma unroll
        for (int b = 0; b < BATCH; ++b)
            if (c + b * team < channels) assign(output(c + b * team), sums[b] * mean);
    }
}

// A block owns some channels of whole output rows, or of a piece of one row, and writes them once. It
// reads their inputs once, through shared memory; where those do not fit, straight from the tensor.
template <class Rule, class T>
INLINE void gather(const Gather<T>& a) {
    int image = blockIdx.x;
    const Long channel = a.channel_tiles.split(image) * a.block_channels;
    const Long column = a.column_tiles.split(image) * a.block_columns.value;
    const Long row = a.row_tiles.split(image) * a.block_rows;
    const int channels = least(a.block_channels, a.channels - channel);
    const int columns = least(a.block_columns.value, a.columns.output.value - column);
    const int rows = least(a.block_rows, a.rows.output.value - row);
    const Tile<T> target(a.output, a.target, image, channel, row * a.columns.output.value + column, channels,
                         rows * columns);

    const auto run = [&](auto input, auto skipped) {
        using Index = decltype(skipped);
        const int shift = 31 - __clz(int(a.team)), rank = threadIdx.x & (int(a.team) - 1);
#pragma unroll 1
        for (int p = threadIdx.x >> shift; p < rows * columns; p += THREADS >> shift) {
            int i = p;
            const int j = a.block_columns.split(i);
            gather_pixel<Rule>(a, input, skipped, Index(row) + i, Index(column) + j, target.view().from(p), rank, channels);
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
