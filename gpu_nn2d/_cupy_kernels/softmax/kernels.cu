// Softmax over channels. T is the input's type, and Y the output's. common/per_pixel.cuh gives each pixel to
// a team of threads, and this file does the arithmetic of one pixel.

#include "common/per_pixel.cuh"

constexpr int UNROLL = 4;                  // channels between two tests for the end of a thread's loop
constexpr int MAX_REGISTER_CHANNELS = 40;  // that a thread can keep in registers; plan.py keeps to it

// The channels of one thread. The team's threads interleave: with 10 channels and a team of 4, rank 1 has
// channels 1, 5 and 9. It calls those i = 0, 1 and 2, and its `count` is 3.
struct InterleavedChannels {
    int rank, team_size, count;

    INLINE InterleavedChannels(const TeamMember& member)
        : rank(member.rank),
          team_size(member.team_size),
          count((member.channels - rank + team_size - 1) >> log2_of(team_size)) {}

    // Turns a view of all channels into one that is indexed by i.
    template <class PixelView>
    INLINE PixelView select(const PixelView& view) const {
        return view.slice_channels(rank, team_size);
    }

    // Calls `use(i, read(i))` for each i, with UNROLL reads in flight.
    template <class Read, class Use>
    INLINE void for_each(Read read, Use use) const {
        int i = 0;
#pragma unroll 1
        for (; i + UNROLL <= count; i += UNROLL) {
            decltype(read(0)) values[UNROLL];
            unrolled<UNROLL>([&](int u) { values[u] = read(i + u); });
            unrolled<UNROLL>([&](int u) { use(i + u, values[u]); });
        }
#pragma unroll 1
        for (; i < count; ++i) use(i, read(i));
    }

    // Calls `visit(i, i < count)` for i up to the next multiple of UNROLL. The loop is fully unrolled, so i
    // is a constant and can index an array in registers.
    template <class Visit>
    INLINE void for_each_register(Visit visit) const {
#pragma unroll
        for (int i = 0; i < MAX_REGISTER_CHANNELS; i += UNROLL) {
            if (i >= count) break;
            if (i + UNROLL <= count) unrolled<UNROLL>([&](int u) { visit(i + u, true); });
            else unrolled<UNROLL>([&](int u) { visit(i + u, i + u < count); });
        }
    }
};

template <class T, class Y>
struct SoftmaxForwardArgs {
    const T* x;
    Y* y;
    PixelTiling tiling;
};

// A block owns all channels of some pixels, and makes three sweeps over them: for the maximum, the sum of
// exponentials, and the output. A staged tile is read once, into registers. An unstaged one is read again in
// each sweep. An infinite maximum or a NaN makes the sum NaN, and with it the whole pixel.
template <class T, class Y>
KERNEL(3) softmax_forward(const SoftmaxForwardArgs<T, Y> args) {
    using A = Acc<T>;
    const auto one_pixel = [](const TeamMember& member, auto x_pixel, auto y_pixel) {
        constexpr bool IN_REGISTERS = decltype(x_pixel)::STAGED;
        const InterleavedChannels own(member);
        const auto x = own.select(x_pixel);
        const auto y = own.select(y_pixel);
        const A minus_infinity = -__uint_as_float(0x7f800000u);
        A maximum = minus_infinity, sum = 0, values[IN_REGISTERS ? MAX_REGISTER_CHANNELS : 1];
        const auto read = [&](int i) { return x(i); };
        const auto exponential = [&](A value) { return fast_exp2((value - maximum) * A(LOG2_E)); };

        if constexpr (IN_REGISTERS) {
            own.for_each_register([&](int i, bool exists) {
                maximum = fmax(maximum, values[i] = exists ? read(i) : minus_infinity);
            });
        } else {
            own.for_each(read, [&](int, A value) { maximum = fmax(maximum, value); });
        }
#pragma unroll 1
        for (int distance = 1; distance < member.team_size; distance *= 2)
            maximum = fmax(maximum, shuffle_xor(maximum, distance));

        if constexpr (IN_REGISTERS) {
            own.for_each_register([&](int i, bool) { sum += values[i] = exponential(values[i]); });
        } else {
            own.for_each(read, [&](int, A value) { sum += exponential(value); });
        }
        const A scale = fast_reciprocal(team_sum(sum, member.team_size));

        if constexpr (IN_REGISTERS) {
            own.for_each_register([&](int i, bool exists) { y.set(i, values[i] * scale, exists); });
        } else {
            own.for_each(read, [&](int i, A value) { y.set(i, exponential(value) * scale); });
        }
    };
    for_each_pixel(args.x, args.y, args.tiling, one_pixel);
}

template <class T, class Y>
struct SoftmaxBackwardArgs {
    const Y *grad_output, *y;
    T* grad_input;
    PixelTiling tiling;
};

// grad_input = y * (grad_output - dot(grad_output, y)). A block owns all channels of some pixels, and makes
// two sweeps over them: for the dot product, and for the output.
template <class T, class Y>
KERNEL(3) softmax_backward(const SoftmaxBackwardArgs<T, Y> args) {
    using A = Acc<T>;
    const auto one_pixel = [](const TeamMember& member, auto grad_pixel, auto y_pixel, auto result_pixel) {
        const InterleavedChannels own(member);
        const auto grad = own.select(grad_pixel), y = own.select(y_pixel);
        const auto grad_input = own.select(result_pixel);
        struct Pair {
            A grad, y;
        };
        const auto read = [&](int i) { return Pair{grad(i), y(i)}; };
        A dot = 0;
        own.for_each(read, [&](int, Pair value) { dot += value.grad * value.y; });
        dot = team_sum(dot, member.team_size);
        own.for_each(read, [&](int i, Pair value) { grad_input.set(i, value.y * (value.grad - dot)); });
    };
    for_each_pixel(args.grad_output, args.y, args.grad_input, args.tiling, one_pixel);
}
