// The forward pass's reduction: the mean and variance of a tile's channels.

#include "batch_norm/kernels/walk.cuh"

// The mean and variance of a set of values, kept as sums of their deviations from a `centre`:
//
//     sum = sum of (x - centre)            mean               = centre + sum / count
//     squares = sum of (x - centre)^2      squared deviations = squares - sum^2 / count
//
// That holds for any centre, but the subtraction cancels unless the centre is near the mean. So the centre
// starts at the first value, and is moved to the mean from time to time. `sum` then holds what rounding took
// from that mean. Unlike Welford's method, adding a value takes no division.
template <class A>
struct alignas(16) Moments {
    A count, centre, sum, squares;
    static constexpr int MERGE_UNROLL = 4;  // Sets that are merged in one call find their common mean once.

    // The caller adds to `count`, which it can often do for a whole vector at once.
    INLINE void add(A x) {
        const A deviation = x - centre;
        sum += deviation, squares += deviation * deviation;
    }
    // Every deviation grows by `shift`, so `squares` grows by 2 * shift * sum + count * shift^2.
    INLINE void move_centre(A target) {
        const A shift = centre - target, new_sum = sum + count * shift;
        squares += shift * (sum + new_sum);
        centre = target, sum = new_sum;
    }
    INLINE A mean() const { return centre + sum * fast_reciprocal(max_of<A>(count, 1)); }
    INLINE void recentre() { move_centre(mean()); }

    // Moves the centres of all sets to their common mean, after which their sums can simply be added.
    template <int N>
    INLINE void merge(Moments (&others)[N]) {
        if (count == 0) centre = others[0].centre;
        A total_count = count, total_sum = sum;
        unrolled<N>([&](int i) {
            total_count += others[i].count;
            total_sum += others[i].sum + others[i].count * (others[i].centre - centre);
        });
        move_centre(centre + total_sum * fast_reciprocal(max_of<A>(total_count, 1)));
        count = total_count;
        unrolled<N>([&](int i) {
            others[i].move_centre(centre);
            sum += others[i].sum, squares += others[i].squares;
        });
    }
    INLINE void merge(const Moments& other) {
        Moments one[] = {other};
        merge(one);
    }
    INLINE Moments from_lane_xor(int distance) const {
        return {shuffle_xor(count, distance), shuffle_xor(centre, distance), shuffle_xor(sum, distance),
                shuffle_xor(squares, distance)};
    }
    INLINE A squared_deviations() const { return max_of<A>(squares - sum * (sum / count), 0); }
};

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
