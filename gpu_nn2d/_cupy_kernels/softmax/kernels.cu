// Softmax over channels. T is the input's type, and Y the output's.

#include "common/per_pixel.cuh"

constexpr int BATCH = 4;  // channels between two tests for the end of a share
constexpr int HELD = 40;  // channels that a thread can keep in registers

// One member's channels. Members take turns along them.
struct Share {
    int rank, team, count;

    INLINE Share(const Member& m)
        : rank(m.rank), team(m.team), count((m.channels - rank + team - 1) >> log2_of(team)) {}

    template <class Line>
    INLINE Line of(const Line& line) const {
        return line.channels(rank, team);
    }

    // Calls `use(i, read(i))` for each channel, with a batch of reads in flight.
    template <class Read, class Use>
    INLINE void each(Read read, Use use) const {
        int i = 0;
#pragma unroll 1
        for (; i + BATCH <= count; i += BATCH) {
            decltype(read(0)) values[BATCH];
            unrolled<BATCH>([&](int b) { values[b] = read(i + b); });
            unrolled<BATCH>([&](int b) { use(i + b, values[b]); });
        }
#pragma unroll 1
        for (; i < count; ++i) use(i, read(i));
    }

    // Calls `visit(i, i < count)` with constant `i`, for whole batches: so also for a few past the count.
    template <class Visit>
    INLINE void each_held(Visit visit) const {
#pragma unroll
        for (int i = 0; i < HELD; i += BATCH) {
            if (i >= count) break;
            if (i + BATCH <= count) unrolled<BATCH>([&](int b) { visit(i + b, true); });
            else unrolled<BATCH>([&](int b) { visit(i + b, i + b < count); });
        }
    }
};

template <class T, class Y>
struct SoftmaxForward {
    const T* x;
    Y* y;
    PixelTiling tiling;
};

// A block owns some pixels (see pixels.cuh). It reads a staged tile once, into registers, and otherwise
// three times. An infinite maximum or a NaN makes the sum NaN, and with it the whole pixel.
template <class T, class Y>
KERNEL(3) softmax_forward(const SoftmaxForward<T, Y> a) {
    using A = Acc<T>;
    each_pixel<1>(a.x, a.x, a.y, a.tiling, [](const Member& member, auto input, auto, auto output) {
        constexpr bool HOLDS = decltype(input)::STAGED;
        const Share share(member);
        const auto x = share.of(input);
        const auto y = share.of(output);
        const A lowest = -__uint_as_float(0x7f800000u);
        A top = lowest, sum = 0, held[HOLDS ? HELD : 1];
        const auto read = [&](int i) { return x(i); };
        const auto exponential = [&](A value) { return fast_exp2((value - top) * A(LOG2_E)); };

        if constexpr (HOLDS)
            share.each_held([&](int i, bool exists) { top = fmax(top, held[i] = exists ? read(i) : lowest); });
        else share.each(read, [&](int, A value) { top = fmax(top, value); });
#pragma unroll 1
        for (int distance = 1; distance < member.team; distance *= 2)
            top = fmax(top, from_lane(top, distance));

        if constexpr (HOLDS) share.each_held([&](int i, bool) { sum += held[i] = exponential(held[i]); });
        else share.each(read, [&](int, A value) { sum += exponential(value); });
        const A scale = fast_reciprocal(team_sum(sum, member.team));

        if constexpr (HOLDS)
            share.each_held([&](int i, bool exists) { y.set(i, held[i] * scale, exists); });
        else share.each(read, [&](int i, A value) { y.set(i, exponential(value) * scale); });
    });
}

template <class T, class Y>
struct SoftmaxBackward {
    const Y *grad_output, *y;
    T* grad_input;
    PixelTiling tiling;
};

// A block owns some pixels (see pixels.cuh), and passes over them twice: dot product, output.
template <class T, class Y>
KERNEL(3) softmax_backward(const SoftmaxBackward<T, Y> a) {
    using A = Acc<T>;
    each_pixel<2>(a.grad_output, a.y, a.grad_input, a.tiling,
                  [](const Member& member, auto first, auto second, auto output) {
                      const Share share(member);
                      const auto grad = share.of(first), y = share.of(second);
                      const auto out = share.of(output);
                      struct Pair {
                          A grad, y;
                      };
                      const auto read = [&](int i) { return Pair{grad(i), y(i)}; };
                      A dot = 0;
                      share.each(read, [&](int, Pair value) { dot += value.grad * value.y; });
                      dot = team_sum(dot, member.team);
                      share.each(read,
                                 [&](int i, Pair value) { out.set(i, value.y * (value.grad - dot)); });
                  });
}
