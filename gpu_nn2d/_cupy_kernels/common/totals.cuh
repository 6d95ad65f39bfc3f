// What the norms add up: `Moments` in the forward pass, and `Sums` in the backward pass. Each is a `Total`,
// as reduction.cuh describes it.

#include "common/numeric.cuh"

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

// The sums of dz and of dz * (x - mean), and in an EXTENDED kernel also the gradient of the channel's slope.
enum { DZ, PRODUCT, SLOPE };

template <class A, bool EXTENDED>
struct alignas(EXTENDED ? sizeof(A) : 2 * sizeof(A)) Sums {
    static constexpr int COUNT = EXTENDED ? 3 : 2, MERGE_UNROLL = 1;
    A of[COUNT];

    INLINE void merge(const Sums& other) {
        unrolled<COUNT>([&](int i) { of[i] += other.of[i]; });
    }
    template <int N>
    INLINE void merge(const Sums (&others)[N]) {
        unrolled<N>([&](int i) { merge(others[i]); });
    }
    INLINE Sums from_lane_xor(int distance) const {
        Sums other;
        unrolled<COUNT>([&](int i) { other.of[i] = shuffle_xor(of[i], distance); });
        return other;
    }
};
