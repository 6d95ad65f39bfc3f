// Adaptive average pooling.

#include "gather.cuh"

// Position i of `from` overlaps these positions of `to`. The relation is its own inverse.
template <class Index>
INLINE Range<Index> overlap(Index i, const Divisor& from, const Divisor& to) {
    const Index scaled = i * Index(to.value);
    return {from.quotient(scaled), from.quotient(scaled + Index(to.value + from.value - 1))};
}

struct Overlap : PlainSum {
    template <class Index>
    INLINE static Range<Index> range(const Axis& axis, Index i) {
        return overlap(i, axis.output, axis.input);
    }
};

struct Average : Overlap {
    static constexpr bool AVERAGES = true;
};

struct Share : Overlap {
    static constexpr bool WEIGHS = true;

    template <class Index>
    INLINE static Index weight(const Axis& axis, Index j) {
        return overlap(j, axis.input, axis.output).size();
    }
};

// For small windows. A block owns a tile of the output (see gather.cuh).
template <class T>
KERNEL pool_forward(const Gather<T> a) {
    gather<Average>(a);
}

// A block owns a tile of the input's gradient (see gather.cuh).
template <class T>
KERNEL pool_backward(const Gather<T> a) {
    gather<Share>(a);
}

template <class T>
struct Reduction {
    const T* x;
    T* y;
    Acc<T>* partials;  // [parts, y's elements], or null where a window is one part
    Axis rows, columns;
    Divisor channel_units, images;
    Divisor run_steps;  // accesses that cover a row of a window
    Long joined;        // whether windows span the width, so that their rows are one run
    Long parts, part_steps;
    Long team, spread;  // lanes that share a window, and how far apart they are
    Strides x_strides, y_strides;
};

// For large windows. A team of lanes owns one window, or one part of it, and reads it once. Packs lie
// ACROSS channels, or else along the window's rows, which are rounded outward to whole packs.
template <class T, int V, bool ACROSS>
KERNEL pool_reduce(const Reduction<T> a) {
    using A = Acc<T>;
    constexpr int LANES = ACROSS ? V : 1, BATCH = 4;
    const int team = a.team, spread = ACROSS ? int(a.spread) : 1, team_shift = 31 - __clz(team);
    const int rank = (threadIdx.x >> (31 - __clz(spread))) & (team - 1);
    const Long thread = Long(blockIdx.x) * THREADS + threadIdx.x;
    Long part = (thread >> team_shift & -Long(spread)) + (threadIdx.x & (spread - 1)), channel = 0;
    if (ACROSS) channel = a.channel_units.split(part) * V;
    const Long column = a.columns.output.split(part), row = a.rows.output.split(part);
    if (!ACROSS) channel = a.channel_units.split(part);
    const Long image = a.images.split(part);
    const bool live = part < a.parts;

    const Range<Long> rows = Overlap::range(a.rows, row), columns = Overlap::range(a.columns, column);
    const Long width = a.columns.input.value, area = rows.size() * columns.size();
    const Long origin = a.x_strides.at(image, channel, rows.begin * width + columns.begin);
    const Long length = a.joined ? area : columns.size();
    const Long steps = (a.joined ? 1 : rows.size()) * a.run_steps.value;
    const Long end = live ? least(steps, (part + 1) * a.part_steps) : 0;

    A sums[LANES] = {};
#pragma unroll 1
    for (Long step = part * a.part_steps + rank; step < end; step += BATCH * team) {
        Pack<T, V> packs[BATCH];
        unsigned lanes[BATCH];
#pragma unroll
        for (int b = 0; b < BATCH; ++b) {
            Long run = step + b * team, at;
            const bool wanted = run < end;
            const Long within = a.run_steps.split(run);
            if constexpr (ACROSS) {
                at = origin + (run * width + within) * a.x_strides.pixel;
                lanes[b] = wanted && within < length ? ALL_LANES<V> : 0;
            } else {
                const Long first = origin + run * width, start = within * V - misalignment(a.x + first);
                at = first + start;
                lanes[b] = wanted ? lanes_within<V>(start, length) : 0;
            }
            packs[b].load(a.x + at, lanes[b], ACROSS || (at >= 0 && at <= a.x_strides.span - V));
        }
        A batch[LANES] = {};  // Summing in two levels keeps long windows accurate.
#pragma unroll
        for (int b = 0; b < BATCH; ++b) {
            A values[V];
            packs[b].get(values);
#pragma unroll
            for (int i = 0; i < V; ++i)
                if (ACROSS || lanes[b] >> i & 1) batch[i % LANES] += values[i];
        }
#pragma unroll
        for (int i = 0; i < LANES; ++i) sums[i] += batch[i];
    }

    const A share = fast_reciprocal(A(area));
#pragma unroll
    for (int i = 0; i < LANES; ++i) sums[i] = team_sum(sums[i], team, spread) * share;
    if (!live || rank) return;
    const Long at = a.y_strides.at(image, channel, row * a.columns.output.value + column);
    if (a.partials) {
#pragma unroll
        for (int i = 0; i < LANES; ++i) a.partials[part * a.y_strides.span + at + i] = sums[i];
    } else {
        store_rounded(a.y + at, sums);
    }
}

template <class T>
struct Parts {
    const Acc<T>* partials;
    T* y;
    Long outputs, parts, team;
};

// A team of lanes owns one output, and reads each of its partials once.
template <class T>
KERNEL pool_merge(const Parts<T> a) {
    const int team = a.team, spread = WARP / team, lane = threadIdx.x % WARP;
    const Long output = (Long(blockIdx.x) * THREADS + threadIdx.x) / WARP * spread + lane % spread;
    Acc<T> sum = 0;
    if (output < a.outputs) {
#pragma unroll 4
        for (Long part = lane / spread; part < a.parts; part += team) sum += a.partials[part * a.outputs + output];
    }
    sum = team_sum(sum, team, spread);
    if (output < a.outputs && lane < spread) assign(a.y[output], sum);
}

template <class T>
struct Broadcast {
    const T* grad_output;  // dense
    T* grad_input;         // of fewer than 2^31 elements
    Long size, steps, channels_last;
    Divisor pixels, channel_packs;
};

// Global pooling's backward pass. A block owns `steps` packs per thread of the gradient, in memory
// order, and writes them once. A pack holds channels of one pixel, or pixels of at most two planes.
template <class T>
KERNEL pool_broadcast(const Broadcast<T> a) {
    using A = Acc<T>;
    constexpr int V = WIDE<T>;
    const int size = a.size, steps = a.steps, packs = (size - 1) / V + 1;
    const A share = fast_reciprocal(A(int(a.pixels.value)));
    const int first = blockIdx.x * steps * THREADS, end = least(first + steps * THREADS, packs);
#pragma unroll 2
    for (int pack = first + threadIdx.x; pack < end; pack += THREADS) {
        A values[V];
        if (a.channels_last) {
            int pixel = pack;
            const int unit = a.channel_packs.split(pixel);
            Pack<T> source;
            source.load(a.grad_output + (a.pixels.quotient(pixel) * int(a.channel_packs.value) + unit) * V);
            source.get(values);
#pragma unroll
            for (int i = 0; i < V; ++i) values[i] *= share;
        } else {
            int plane = pack * V;
            const int left = int(a.pixels.value) - a.pixels.split(plane);
            const A here = widen(a.grad_output[plane]) * share;
            const A next = widen(a.grad_output[plane + (left < V && pack * V + left < size)]) * share;
#pragma unroll
            for (int i = 0; i < V; ++i) values[i] = i < left ? here : next;
        }
        store_rounded(a.grad_input + pack * V, values, lanes_within<V>(0, size - pack * V));
    }
}
