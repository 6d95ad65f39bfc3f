// The part of the backward pass's reduction that only PReLU needs. backward.cu has the formulas.

#include "common/reduction.cuh"
#include "common/totals.cuh"

// A thread's running sums for the slopes of its channels. The registers are full, so these borrow the
// reduction's scratch, which is idle until the loop ends. Unless they are `wanted`, the methods do nothing.
template <class A, int CHANNELS>
struct SlopeSums {
    const bool wanted;
    const SharedArray<A, CHANNELS> own{reduction_scratch<A, A>()};

    INLINE SlopeSums(bool is_wanted) : wanted(is_wanted) {
        const A zeros[CHANNELS] = {};
        if (wanted) own.set(zeros);
    }

    // Only elements with v <= 0 count, so it sets v to 1 in those that are not valid.
    template <int V>
    INLINE void add(A (&v)[V], const A (&da)[V], unsigned valid) const {
        if (!wanted) return;
        if (valid != ALL_VALID<V>) unrolled<V>([&](int i) { v[i] = valid >> i & 1 ? v[i] : 1; });
        A sums[CHANNELS];
        own.get(sums);
        unrolled<V>([&](int i) {
            A& sum = sums[i % CHANNELS];
            sum = v[i] > 0 ? sum : sum + v[i] * da[i];
        });
        own.set(sums);
    }

    // The whole block calls it, and may then use the scratch again.
    INLINE void move_to(Sums<A, true> (&totals)[CHANNELS]) const {
        if (!wanted) return;
        A sums[CHANNELS];
        own.get(sums);
        unrolled<CHANNELS>([&](int i) { totals[i].of[SLOPE] = sums[i]; });
        __syncthreads();
    }
};
