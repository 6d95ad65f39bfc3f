// The forward pass's reduction: the mean and variance of a tile's channels.

#include "batch_norm/kernels/walk.cuh"
#include "common/totals.cuh"

// Reads the block's tile of x once. Each leader gets the moments of its segment.
template <class T, int V, bool BY_COLUMNS>
INLINE Moments<Acc<T>> tile_moments(const Walk<T, V, BY_COLUMNS>& walk, const T* x) {
    using A = Acc<T>;
    constexpr int CHANNELS = Walk<T, V, BY_COLUMNS>::THREAD_CHANNELS;
    Moments<A> moments[CHANNELS] = {};
    const auto input = walk.cursor(x);
    walk.template for_each_access<4>(
        [&](const Access& access) {
            Vector<T, V> vector;
            input.load(vector, access);
            return vector;
        },
        [&](const Access& access, const Vector<T, V>& vector) {
            A values[V];
            vector.get(values);
            // The fast path takes a full vector, once an earlier one has set the centres.
            if (V > 1 && access.valid == ALL_VALID<V> && moments[0].count > 0) {
                unrolled<V>([&](int i) { moments[i % CHANNELS].add(values[i]); });
                unrolled<CHANNELS>([&](int i) { moments[i].count += V / CHANNELS; });
            } else if (access.valid) {
                unrolled<V>([&](int i) {
                    Moments<A>& channel = moments[i % CHANNELS];
                    if (access.valid >> i & 1) {
                        if (channel.count == 0) channel.centre = values[i];
                        channel.add(values[i]), channel.count += 1;
                    }
                });
            }
        },
        // The mean moves less and less as values accumulate, so recentre only after 1, 4, 16, ... groups.
        [&](int groups) {
            const bool power_of_four = (groups & (groups - 1)) == 0 && groups & 0x55555555;
            if (power_of_four) unrolled<CHANNELS>([&](int i) { moments[i].recentre(); });
        });
    return walk.plan.reduction.reduce(moments, reduction_scratch<Moments<A>, A>());
}
