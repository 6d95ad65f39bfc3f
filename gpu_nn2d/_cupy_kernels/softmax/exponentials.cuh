// How a team finds the terms of one pixel's softmax. Cross-entropy uses it too.

#include "common/per_pixel.cuh"

constexpr int UNROLL = 4;                  // channels between two tests for the end of a thread's loop
constexpr int MAX_REGISTER_CHANNELS = 40;  // that a thread can keep in registers; plan.py keeps to it

// The channels of one thread. The team's threads interleave: with 10 channels and a team of 4, rank 1 has
// channels 1, 5 and 9. It calls those i = 0, 1 and 2, and its `count` is 3.
struct InterleavedChannels {
    int rank, team_size, team_shift, count;
    // A constant. With it, UNROLL channels take one test instead of two, but the loop's end takes one more.
    bool favours_many;

    INLINE InterleavedChannels(const TeamMember& member, bool favours_many = false)
        : rank(member.rank),
          team_size(member.team_size),
          team_shift(member.team_shift),
          count((member.channels - rank + team_size - 1) >> team_shift),
          favours_many(favours_many) {}

    // The i of a channel, or -1 if another thread has it.
    INLINE int index_of(int channel) const {
        return (channel & (team_size - 1)) == rank ? channel >> team_shift : -1;
    }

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
            if (!favours_many && i >= count) break;
            if (i + UNROLL <= count) unrolled<UNROLL>([&](int u) { visit(i + u, true); });
            else if (i < count) unrolled<UNROLL>([&](int u) { visit(i + u, i + u < count); });
            else break;
        }
    }
};

// The `maximum` of a pixel's channels, each channel's `exp(x - maximum)`, and the `sum` of those. The whole
// warp constructs it together, in two sweeps. `x` is a view of the thread's own channels. A staged one is
// read once, into registers. An unstaged one is read again in each sweep.
template <class T, class Index>
struct Exponentials {
    using A = Acc<T>;
    static constexpr bool IN_REGISTERS = View<T, Index>::STAGED;

    const InterleavedChannels own;
    const View<T, Index> x;
    A maximum, sum = 0, values[IN_REGISTERS ? MAX_REGISTER_CHANNELS : 1];

    INLINE Exponentials(const InterleavedChannels& own, const View<T, Index>& x) : own(own), x(x) {
        const A minus_infinity = -__uint_as_float(0x7f800000u);
        maximum = minus_infinity;
        if constexpr (IN_REGISTERS) {
            own.for_each_register([&](int i, bool exists) {
                maximum = fmax(maximum, values[i] = exists ? x(i) : minus_infinity);
            });
        } else {
            own.for_each(x, [&](int, A value) { maximum = fmax(maximum, value); });
        }
#pragma unroll 1
        for (int distance = 1; distance < own.team_size; distance *= 2)
            maximum = fmax(maximum, shuffle_xor(maximum, distance));

        if constexpr (IN_REGISTERS) {
            own.for_each_register([&](int i, bool) { sum += values[i] = of(values[i]); });
        } else {
            own.for_each(x, [&](int, A value) { sum += of(value); });
        }
        sum = team_sum(sum, own.team_size);
    }

    INLINE A of(A value) const { return fast_exp2((value - maximum) * A(LOG2_E)); }

    // Makes a third sweep, and calls `use(i, exponential, exists)`. Where `exists` is false, i is no channel.
    template <class Use>
    INLINE void for_each(Use use) const {
        if constexpr (IN_REGISTERS) {
            own.for_each_register([&](int i, bool exists) { use(i, values[i], exists); });
        } else {
            own.for_each(x, [&](int i, A value) { use(i, of(value), true); });
        }
    }
};
