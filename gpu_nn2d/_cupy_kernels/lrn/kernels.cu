// Local response normalisation. T is the input's type, and Y the output's. common/per_pixel.cuh gives each
// pixel to a team of threads, and each thread takes a range of consecutive channels.
//
// The window of channel c is the channels c - before to c + after. `keep_first` reproduces an off-by-one
// error of torch's CrossMapLRN2d, which never drops channel 0 from its running sum. So with `keep_first`,
// channel 0 is an extra term in every window that starts after channel 0, which is where c > before.
//
// The names below follow these formulas, and are those of the Triton kernels. For one pixel:
//
//     scale[c]      = k + coefficient * sum(x[j]^2 for j in the window of c)
//     y[c]          = x[c] * scale[c]^-beta
//
//     direct[c]     = grad[c] * scale[c]^-beta
//     ratio[c]      = direct[c] * x[c] / scale[c]
//     ratio_sum[j]  = sum(ratio[c] for c whose window holds j), which is c = j - after to j + before
//     grad_input[j] = direct[j] - 2 * beta * coefficient * x[j] * ratio_sum[j]
//
// Every window is summed afresh. A running sum would carry the rounding error of a huge value, or a NaN, into
// windows that do not hold it.
//
// Each pass has two algorithms. The sliding one keeps a short window in registers, and reads each channel
// once. The general one takes any window and any constants, and reads the window again for each channel.

#include "common/per_pixel.cuh"

// The sliding algorithm holds this many channels on each side, so it is the limit on `before` and on `after`.
// That covers the usual window of 5.
constexpr int SIDE = 2;
constexpr int UNROLL = 4;  // channels in one iteration of a thread

// The layer's settings, and how the plan divides a pixel's channels among its team.
struct LrnSettings {
    double coefficient, beta, k;
    INT before, after, keep_first;
    INT thread_channels;  // the length of each thread's range
};

template <class A>
__device__ __noinline__ A exact_power(A base, A exponent) {
    return pow(base, exponent);
}

// One thread's channels [begin, end) of one pixel, with the formulas that both passes use.
template <class A>
struct ChannelRange {
    A coefficient, beta, k;
    int before, after, begin, end, channels;
    bool keep_first;
    bool has_fast_power;  // whether the constants allow scale^-beta = exp2(-beta * log2(scale))

    INLINE ChannelRange(const LrnSettings& settings)
        : coefficient(settings.coefficient), beta(settings.beta), k(settings.k) {
        before = settings.before, after = settings.after, keep_first = settings.keep_first;
        has_fast_power = coefficient >= 0 && k >= 0 && beta > 0;
    }
    INLINE void start_pixel(const TeamMember& member, int thread_channels) {
        channels = member.channels;
        begin = member.rank * thread_channels;
        end = min_of(begin + thread_channels, channels);
    }

    INLINE bool can_slide() const { return before <= SIDE && after <= SIDE && has_fast_power; }
    INLINE bool exists(int c) const { return unsigned(c) < unsigned(channels); }

    // Channel c, or zero if there is none. `interior` promises that there is, and removes the test.
    template <class PixelView>
    INLINE A read(const PixelView& view, int c, bool interior = false) const {
        return interior || exists(c) ? view(c) : 0;
    }

    // What `keep_first` adds to the windows that have moved past channel 0. Without it, zero.
    template <class PixelView>
    INLINE A first_square(const PixelView& x) const {
        const A value = keep_first ? read(x, 0) : 0;
        return value * value;
    }

    // scale^-beta
    INLINE A fast_power(A scale) const { return fast_exp2(-beta * fast_log2(scale)); }
    INLINE A power(A scale) const { return has_fast_power ? fast_power(scale) : exact_power(scale, -beta); }

    // scale[c] in the sliding algorithm. `x` points into registers, with channel c at x[0].
    // `known_past_first` promises that the window starts after channel 0, and removes that test.
    INLINE A sliding_scale(const A* x, int c, A first_square, bool known_past_first) const {
        A sum = (known_past_first || c > before ? first_square : 0) + x[0] * x[0];
#pragma unroll
        for (int d = 1; d <= SIDE; ++d) {
            if (d <= before) sum += x[-d] * x[-d];
            if (d <= after) sum += x[d] * x[d];
        }
        return k + coefficient * sum;
    }

    // scale[c] in the general algorithm.
    template <class PixelView>
    INLINE A general_scale(const PixelView& x, int c, A first_square) const {
        A sum = c > before ? first_square : 0;
#pragma unroll 1
        for (int j = max_of(c - before, 0); j <= min_of(c + after, channels - 1); ++j) sum += x(j) * x(j);
        return k + coefficient * sum;
    }

    // Calls `use(c, near, interior)` for c = from, from + UNROLL, ... while c < to. near[i] is channel c + i:
    //
    //     i      -2 -1 | 0  1  2  3 | 4  5
    //             SIDE |   UNROLL   | SIDE
    //
    // Each iteration keeps the last four registers as its first four, and reads four new channels. An
    // `interior` iteration is not the first and stays inside the range, so it needs no bounds checks. Only
    // staged tiles get that second copy of the code.
    template <class PixelView, class Use>
    INLINE void slide(const PixelView& view, int from, int to, Use use) const {
        A x[2 * SIDE + UNROLL];
#pragma unroll
        for (int i = 0; i < 2 * SIDE; ++i) x[i] = read(view, from - SIDE + i);
#pragma unroll 1
        for (int c = from; c < to; c += UNROLL) {
            const auto iteration = [&](bool interior) {
                unrolled<UNROLL>([&](int u) { x[2 * SIDE + u] = read(view, c + SIDE + u, interior); });
                use(c, x + SIDE, interior);
            };
            if (PixelView::STAGED && c > from && c + UNROLL + SIDE <= end) {
                iteration(/*interior=*/true);
            } else {
                iteration(/*interior=*/false);
            }
#pragma unroll
            for (int i = 0; i < 2 * SIDE; ++i) x[i] = x[i + UNROLL];
        }
    }
};

// Whether it is known at compile time that the window of channel c + u starts after channel 0, in the
// iteration of `slide` at c. A slide starts at channel -2 or later, and an interior iteration is never its
// first. So c is at least 2, and with u > 0, c + u is beyond any `before` that the sliding algorithm takes.
INLINE bool is_known_past_first(bool interior, int u) { return interior && u > 0; }

template <class T, class Y>
struct LrnForwardArgs {
    const T* x;
    Y* y;
    LrnSettings settings;
    PixelTiling tiling;
};

// A block owns all channels of some pixels, and makes one sweep over them.
template <class T, class Y>
KERNEL(3) lrn_forward(const LrnForwardArgs<T, Y> args) {
    using A = Acc<T>;
    ChannelRange<A> own(args.settings);
    const auto one_pixel = [&](const TeamMember& member, auto x, auto y) {
        own.start_pixel(member, args.settings.thread_channels);
        const A first_square = own.first_square(x);
        if (own.can_slide()) {
            own.slide(x, own.begin, own.end, [&](int c, const A* near, bool interior) {
#pragma unroll
                for (int u = 0; u < UNROLL; ++u) {
                    const bool known_past_first = is_known_past_first(interior, u);
                    const A scale = own.sliding_scale(near + u, c + u, first_square, known_past_first);
                    const A value = near[u] * own.fast_power(scale);
                    y.set(c + u, value, /*wanted=*/interior || c + u < own.end);
                }
            });
        } else {
#pragma unroll 1
            for (int c = own.begin; c < own.end; ++c)
                y.set(c, x(c) * own.power(own.general_scale(x, c, first_square)));
        }
    };
    for_each_pixel(args.x, args.y, args.tiling, one_pixel);
}

// Both algorithms for the gradient call `emit(j, x[j], direct[j], ratio[j], ratio_sum[j], interior)` for each
// channel j of the thread's range. They also call it for a few channels beside the range, which `emit` must
// ignore.

// ratio_sum[j] needs the ratios up to SIDE channels ahead, so the output lags behind the input. The iteration
// at c computes `direct` and `ratio` for channels c to c + 3, and emits channels c - 2 to c + 1:
//
//     index in ratio and direct    0    1    2    3    4    5    6    7
//     channel                     c-4  c-3  c-2  c-1   c   c+1  c+2  c+3
//                                 [     carried    ]  [    computed    ]
//                                           [     emitted     ]
template <class A, class GradView, class PixelView, class Emit>
INLINE void sliding_gradient(const ChannelRange<A>& own, const GradView& grad, const PixelView& x,
                             A first_square, Emit emit) {
    A direct[2 * SIDE + UNROLL] = {}, ratio[2 * SIDE + UNROLL] = {};
    own.slide(x, own.begin - SIDE, own.end + SIDE, [&](int c, const A* near, bool interior) {
#pragma unroll
        for (int u = 0; u < UNROLL; ++u) {
            const int i = 2 * SIDE + u;
            const bool known_past_first = is_known_past_first(interior, u);
            const A scale = own.sliding_scale(near + u, c + u, first_square, known_past_first);
            direct[i] = own.read(grad, c + u, interior) * own.fast_power(scale);
            ratio[i] = interior || own.exists(c + u) ? direct[i] * near[u] * fast_reciprocal(scale) : 0;
        }
#pragma unroll
        for (int u = 0; u < UNROLL; ++u) {
            const int i = SIDE + u;
            A ratio_sum = ratio[i];
#pragma unroll
            for (int d = 1; d <= SIDE; ++d) {
                if (d <= own.after) ratio_sum += ratio[i - d];
                if (d <= own.before) ratio_sum += ratio[i + d];
            }
            emit(c - SIDE + u, near[u - SIDE], direct[i], ratio[i], ratio_sum, interior);
        }
#pragma unroll
        for (int i = 0; i < 2 * SIDE; ++i) direct[i] = direct[i + UNROLL], ratio[i] = ratio[i + UNROLL];
    });
}

// Takes UNROLL channels j at a time, so that each ratio[c], which costs a window's sum, serves up to four.
template <class A, class GradView, class PixelView, class Emit>
INLINE void general_gradient(const ChannelRange<A>& own, const GradView& grad, const PixelView& x,
                             A first_square, Emit emit) {
#pragma unroll 1
    for (int j = own.begin; j < own.end; j += UNROLL) {
        A direct[UNROLL] = {}, ratio[UNROLL] = {}, ratio_sum[UNROLL] = {};
#pragma unroll 1
        for (int c = max_of(j - own.after, 0); c < min_of(j + UNROLL + own.before, own.channels); ++c) {
            const A scale = own.general_scale(x, c, first_square);
            const A direct_c = grad(c) * own.power(scale);
            const A ratio_c = direct_c * x(c) * fast_reciprocal(scale);
#pragma unroll
            for (int u = 0; u < UNROLL; ++u) {
                if (c == j + u) direct[u] = direct_c, ratio[u] = ratio_c;
                if (c >= j + u - own.after && c <= j + u + own.before) ratio_sum[u] += ratio_c;
            }
        }
#pragma unroll
        for (int u = 0; u < UNROLL; ++u)
            emit(j + u, own.read(x, j + u), direct[u], ratio[u], ratio_sum[u], /*interior=*/false);
    }
}

template <class T, class Y>
struct LrnBackwardArgs {
    const Y* grad_output;
    const T* x;
    T* grad_input;
    LrnSettings settings;
    PixelTiling tiling;
};

// A block owns all channels of some pixels, and makes one sweep over them. It recomputes the scales.
template <class T, class Y>
KERNEL(3) lrn_backward(const LrnBackwardArgs<T, Y> args) {
    using A = Acc<T>;
    ChannelRange<A> own(args.settings);
    const A rate = 2 * own.beta * own.coefficient;
    const auto one_pixel = [&](const TeamMember& member, auto grad, auto x, auto grad_input) {
        own.start_pixel(member, args.settings.thread_channels);
        const unsigned count = max_of(own.end - own.begin, 0);
        const A first_square = own.first_square(x);
        A ratio_total = 0;
        const auto emit = [&](int j, A value, A direct, A ratio, A ratio_sum, bool interior) {
            const bool owned = interior || unsigned(j - own.begin) < count;
            if (owned) ratio_total += ratio;
            grad_input.set(j, direct - rate * value * ratio_sum, owned);
        };
        if (own.can_slide()) {
            sliding_gradient(own, grad, x, first_square, emit);
        } else {
            general_gradient(own, grad, x, first_square, emit);
        }
        if (!own.keep_first) return;
        // Every window holds channel 0, so its ratio_sum runs over all channels. Write its gradient again.
        ratio_total = team_sum(ratio_total, member.team_size);
        if (member.rank == 0 && count) {
            const A direct = grad(0) * own.power(own.general_scale(x, 0, first_square));
            grad_input.set(0, direct - rate * x(0) * ratio_total);
        }
    };
    for_each_pixel(args.grad_output, args.x, args.grad_input, args.tiling, one_pixel);
}
