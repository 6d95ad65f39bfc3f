// Adaptive average pooling.

#include "common/gather.cuh"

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
    static constexpr int BATCH = 4;  // Its tiles have few outputs, which must keep the threads busy.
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
KERNEL(3) pool_forward(const Gather<T> a) {
    gather<Average>(a);
}

// A block owns a tile of the input's gradient (see gather.cuh).
template <class T>
KERNEL(3) pool_backward(const Gather<T> a) {
    gather<Share>(a);
}

template <class T>
struct Reduction {
    const T* x;
    T* y;
    Acc<T>* partials;  // [parts, y's elements], or null where a window is one part
    Axis rows, columns;
    Divisor channel_units, images;
    Divisor pieces;     // parts along a run, which is a row of a window
    Divisor run_steps;  // accesses that cover a part's share of a run
    Long parts;
    INT band_runs, piece_length;
    INT joined;        // whether windows span the width, so that their rows are one run
    INT backward;      // whether it is the gradient of an output at least as large as the input
    INT fits;          // whether 32 bits are enough to find a part
    INT team, spread;  // lanes that share a part, and how far apart they are
    Strides x_strides, y_strides;
};

// The part of a window that one team sums.
template <class A>
struct Part {
    Long source, target, index;
    int runs, length;
    A area;  // of the whole window; 1 for `backward`
    // For `backward`: which runs, and which places in a run, are shared with the neighbouring windows.
    int shared_runs[2], shared_places[2];
};

// Returns `place` if the bound before window `index` falls inside a position, and else one that none has.
template <class Index>
INLINE int shared_place(const Axis& axis, Index index, Long place) {
    constexpr int NOWHERE = 1 << 30;
    Index scaled = index * Index(axis.input.value);
    return axis.output.split(scaled) ? clamp<Long>(place, -NOWHERE, NOWHERE) : NOWHERE;
}

template <class Index, int V, bool ACROSS, class T>
INLINE Part<Acc<T>> find_part(const Reduction<T>& a, int spread) {
    const Index thread = Index(blockIdx.x) * THREADS + threadIdx.x;
    Index index = (thread >> log2_of(a.team) & -spread) + (threadIdx.x & (spread - 1)), channel = 0;
    if (ACROSS) channel = a.channel_units.split(index) * V;
    const Index column = a.columns.output.split(index), row = a.rows.output.split(index);
    if (!ACROSS) channel = a.channel_units.split(index);
    const Index image = a.images.split(index);
    Index band = index;
    const Long start = Long(a.pieces.split(band)) * a.piece_length, first_run = Long(band) * a.band_runs;

    const Range<Index> rows = Overlap::range(a.rows, row), columns = Overlap::range(a.columns, column);
    const Long area = Long(rows.size()) * columns.size();
    const Long pixel = (rows.begin + first_run) * a.columns.input.value + columns.begin + start;
    Part<Acc<T>> part = {a.x_strides.at(image, channel, pixel),
                         a.y_strides.at(image, channel, row * a.columns.output.value + column),
                         index,
                         int(clamp<Long>((a.joined ? 1 : rows.size()) - first_run, 0, a.band_runs)),
                         int(clamp<Long>((a.joined ? area : columns.size()) - start, 0, a.piece_length)),
                         Acc<T>(rows.size()) * Acc<T>(columns.size())};
    if (a.backward) {
        part.area = 1;
        part.shared_runs[0] = shared_place(a.rows, row, -first_run);
        part.shared_runs[1] = shared_place(a.rows, row + 1, rows.size() - 1 - first_run);
        part.shared_places[0] = shared_place(a.columns, column, -start);
        part.shared_places[1] = shared_place(a.columns, column + 1, columns.size() - 1 - start);
    }
    return part;
}

// An output that straddles two inputs gives each half of its gradient.
template <int V, bool ACROSS, class A>
INLINE void weigh(A (&values)[V], const Part<A>& part, int run, int start) {
    const A row_weight = run == part.shared_runs[0] || run == part.shared_runs[1] ? 0.5f : 1;
    unrolled<V>([&](int i) {
        const int place = ACROSS ? start : start + i;
        const bool shared = place == part.shared_places[0] || place == part.shared_places[1];
        values[i] *= shared ? row_weight / 2 : row_weight;
    });
}

// For large windows. A team of lanes owns one window, or one part of it, and reads it once. Packs lie
// ACROSS channels, or else along the window's rows, which are rounded outward to whole packs.
template <class T, int V, bool ACROSS>
KERNEL(4) pool_reduce(const Reduction<T> a) {
    using A = Acc<T>;
    constexpr int LANES = ACROSS ? V : 1, BATCH = 4;
    const int team = a.team, spread = ACROSS ? a.spread : 1,
              rank = (threadIdx.x >> log2_of(spread)) & (team - 1);
    const Part<A> part =
        a.fits ? find_part<int, V, ACROSS>(a, spread) : find_part<Long, V, ACROSS>(a, spread);
    const bool live = part.index < a.parts;
    const int steps = live ? part.runs * int(a.run_steps.value) : 0;
    const Long run_stride = a.columns.input.value * a.x_strides.pixel;
    const T* source = a.x + part.source;
    const Long end = part.source + (part.runs - 1) * run_stride + part.length;
    const bool inside = part.source >= V && end + V <= a.x_strides.span;  // even when rounded outward

    A sums[LANES] = {};
#pragma unroll 1
    for (int step = rank; step < steps; step += BATCH * team) {
        Pack<T, V> packs[BATCH];
        unsigned lanes[BATCH];
        int runs[BATCH], starts[BATCH];
        unrolled<BATCH>([&](int b) {
            int run = step + b * team;
            const int within = a.run_steps.split(run), length = run < part.runs ? part.length : -V;
            const T* first = source + run * run_stride;
            runs[b] = run, starts[b] = within;
            if constexpr (ACROSS) {
                packs[b].load(first + within * a.x_strides.pixel, within < length);
            } else {
                const int start = starts[b] = within * V - misalignment(first);
                lanes[b] = lanes_within<V>(start, length);
                packs[b].load(first + start, lanes[b], inside || lanes[b] == ALL_LANES<V>);
            }
        });
        A batch[LANES] = {};  // Summing in two levels keeps long windows accurate.
        unrolled<BATCH>([&](int b) {
            A values[V];
            packs[b].get(values);
            if (a.backward) weigh<V, ACROSS>(values, part, runs[b], starts[b]);
            unrolled<V>([&](int i) {
                if (ACROSS || lanes[b] >> i & 1) batch[i % LANES] += values[i];
            });
        });
        unrolled<LANES>([&](int i) { sums[i] += batch[i]; });
    }

#pragma unroll 1
    for (int distance = spread; distance < spread * team; distance *= 2)
        unrolled<LANES>([&](int i) { sums[i] += from_lane(sums[i], distance); });
    if (!live || rank) return;
    unrolled<LANES>([&](int i) { sums[i] *= fast_reciprocal(part.area); });
    if (a.partials) {
        unrolled<LANES>(
            [&](int i) { a.partials[part.index * a.y_strides.span + part.target + i] = sums[i]; });
    } else {
        store_rounded(a.y + part.target, sums);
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
KERNEL(4) pool_merge(const Parts<T> a) {
    constexpr int BATCH = 12;  // loads in flight: this launch is a few round trips to L2 and little else
    const int team = a.team, spread = WARP / team, lane = threadIdx.x % WARP;
    const Long output = (Long(blockIdx.x) * THREADS + threadIdx.x) / WARP * spread + lane % spread;
    Acc<T> sum = 0;
#pragma unroll 1
    for (Long first = lane / spread; output < a.outputs && first < a.parts; first += BATCH * team) {
        Acc<T> values[BATCH];
        unrolled<BATCH>([&](int b) {
            const Long part = first + b * team;
            values[b] = part < a.parts ? a.partials[part * a.outputs + output] : 0;
        });
        unrolled<BATCH>([&](int b) { sum += values[b]; });
    }
    sum = team_sum(sum, team, spread);
    if (output < a.outputs && lane < spread) assign(a.y[output], sum);
}

template <class T>
struct Broadcast {
    const T* grad_output;  // dense
    T* grad_input;         // of fewer than 2^31 elements
    INT size, steps, channels_last;
    Divisor pixels, channel_packs;
};

// Global pooling's backward pass. A block owns `steps` packs per thread of the gradient, in memory
// order, and writes them once. A pack holds channels of one pixel, or pixels of at most two planes.
template <class T>
KERNEL(4) pool_broadcast(const Broadcast<T> a) {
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
