// Local response normalisation. T is the input's type, and Y the output's. common/per_pixel.cuh gives each
// pixel to a team of threads, and each thread takes a range of consecutive channels.
//
// The window of channel c is the channels c - before to c + after. With `keep_first`, it also holds channel 0
// after it has moved past it. The names below follow these formulas:
//
//     s[c]          = k + coefficient * (sum of x^2 over the window of c)
//     y[c]          = x[c] * s[c]^-beta
//
//     direct[c]     = grad[c] * s[c]^-beta
//     t[c]          = direct[c] * x[c] / s[c]
//     t_sum[c]      = sum of t[j] over the windows j that hold c, which are j = c - after to c + before
//     grad_input[c] = direct[c] - 2 * beta * coefficient * x[c] * t_sum[c]
//
// Every window is summed afresh. A running sum would carry the rounding error of a huge value, or a NaN, into
// windows that do not hold it.
//
// Each pass has two forms. The sliding form keeps a short window in registers, and reads each channel once.
// The general form takes any window and any constants, and reads the window again for each channel.

#include "common/per_pixel.cuh"

constexpr int HALO = 2;    // The sliding form's limit on `before` and `after`. The usual window is 5.
constexpr int UNROLL = 4;  // channels in one iteration of a thread

struct Window {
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
    bool has_fast_power;  // whether the constants let s^-beta be taken as exp2(-beta * log2(s))

    INLINE ChannelRange(const Window& w) : coefficient(w.coefficient), beta(w.beta), k(w.k) {
        before = w.before, after = w.after, keep_first = w.keep_first;
        has_fast_power = coefficient >= 0 && k >= 0 && beta > 0;
    }
    INLINE void start_pixel(const TeamMember& member, int thread_channels) {
        channels = member.channels;
        begin = member.rank * thread_channels;
        end = min_of(begin + thread_channels, channels);
    }

    INLINE bool can_slide() const { return before <= HALO && after <= HALO && has_fast_power; }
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

    // s^-beta
    INLINE A fast_power(A s) const { return fast_exp2(-beta * fast_log2(s)); }
    INLINE A power(A s) const { return has_fast_power ? fast_power(s) : exact_power(s, -beta); }

    // s[c] in the sliding form. `x` points into registers, with channel c at x[0]. `past_halo` promises that
    // c > HALO, and removes the test of whether the window has left channel 0.
    INLINE A sliding_s(const A* x, int c, A first_square, bool past_halo) const {
        A sum = (past_halo || c > before ? first_square : 0) + x[0] * x[0];
#pragma unroll
        for (int d = 1; d <= HALO; ++d) {
            if (d <= before) sum += x[-d] * x[-d];
            if (d <= after) sum += x[d] * x[d];
        }
        return k + coefficient * sum;
    }

    // s[c] in the general form.
    template <class PixelView>
    INLINE A general_s(const PixelView& x, int c, A first_square) const {
        A sum = c > before ? first_square : 0;
#pragma unroll 1
        for (int j = max_of(c - before, 0); j <= min_of(c + after, channels - 1); ++j) sum += x(j) * x(j);
        return k + coefficient * sum;
    }

    // Calls `use(c, near, interior)` for c = from, from + UNROLL, ... while c < to. near[i] is channel c + i:
    //
    //     i      -2 -1 | 0  1  2  3 | 4  5
    //             halo |   UNROLL   | halo
    //
    // Each iteration keeps the last four registers as its first four, and reads four new channels. An
    // `interior` iteration is not the first and stays inside the range, so it needs no bounds checks. Only
    // staged tiles get that second copy of the code.
    template <class PixelView, class Use>
    INLINE void slide(const PixelView& view, int from, int to, Use use) const {
        A x[2 * HALO + UNROLL];
#pragma unroll
        for (int i = 0; i < 2 * HALO; ++i) x[i] = read(view, from - HALO + i);
#pragma unroll 1
        for (int c = from; c < to; c += UNROLL) {
            const auto iteration = [&](bool interior) {
                unrolled<UNROLL>([&](int u) { x[2 * HALO + u] = read(view, c + HALO + u, interior); });
                use(c, x + HALO, interior);
            };
            if (PixelView::STAGED && c > from && c + UNROLL + HALO <= end) {
                iteration(/*interior=*/true);
            } else {
                iteration(/*interior=*/false);
            }
#pragma unroll
            for (int i = 0; i < 2 * HALO; ++i) x[i] = x[i + UNROLL];
        }
    }
};

template <class T, class Y>
struct LrnForwardArgs {
    const T* x;
    Y* y;
    Window window;
    PixelTiling tiling;
};

// A block owns all channels of some pixels, and makes one pass over them.
template <class T, class Y>
KERNEL(3) lrn_forward(const LrnForwardArgs<T, Y> args) {
    using A = Acc<T>;
    ChannelRange<A> own(args.window);
    const auto one_pixel = [&](const TeamMember& member, auto x, auto, auto y) {
        own.start_pixel(member, args.window.thread_channels);
        const A first_square = own.first_square(x);
        if (own.can_slide()) {
            own.slide(x, own.begin, own.end, [&](int c, const A* near, bool interior) {
#pragma unroll
                for (int u = 0; u < UNROLL; ++u) {
                    const A s = own.sliding_s(near + u, c + u, first_square, /*past_halo=*/interior && u);
                    const A value = near[u] * own.fast_power(s);
                    y.set(c + u, value, /*wanted=*/interior || c + u < own.end);
                }
            });
        } else {
#pragma unroll 1
            for (int c = own.begin; c < own.end; ++c)
                y.set(c, x(c) * own.power(own.general_s(x, c, first_square)));
        }
    };
    for_each_pixel<1>(args.x, args.x, args.y, args.tiling, one_pixel);
}

// Both forms of the gradient call `emit(c, x[c], direct[c], t[c], t_sum[c], interior)` for each channel of
// the thread's range. They also call it for a few channels beside the range, which `emit` must ignore.

// t_sum[c] needs t up to HALO channels ahead, so the output lags behind the input. The iteration at c
// computes `direct` and `t` for channels c to c + 3, and emits channels c - 2 to c + 1:
//
//     index in t and direct    0    1    2    3    4    5    6    7
//     channel                 c-4  c-3  c-2  c-1   c   c+1  c+2  c+3
//                             [ from the last  ]  [    computed    ]
//                                       [     emitted     ]
template <class A, class GradView, class PixelView, class Emit>
INLINE void sliding_gradient(const ChannelRange<A>& own, const GradView& grad, const PixelView& x,
                             A first_square, Emit emit) {
    A direct[2 * HALO + UNROLL] = {}, t[2 * HALO + UNROLL] = {};
    own.slide(x, own.begin - HALO, own.end + HALO, [&](int c, const A* near, bool interior) {
#pragma unroll
        for (int u = 0; u < UNROLL; ++u) {
            const int i = 2 * HALO + u;
            const A s = own.sliding_s(near + u, c + u, first_square, /*past_halo=*/interior && u);
            direct[i] = own.read(grad, c + u, interior) * own.fast_power(s);
            t[i] = interior || own.exists(c + u) ? direct[i] * near[u] * fast_reciprocal(s) : 0;
        }
#pragma unroll
        for (int u = 0; u < UNROLL; ++u) {
            const int i = HALO + u;
            A t_sum = t[i];
#pragma unroll
            for (int d = 1; d <= HALO; ++d) {
                if (d <= own.after) t_sum += t[i - d];
                if (d <= own.before) t_sum += t[i + d];
            }
            emit(c - HALO + u, near[u - HALO], direct[i], t[i], t_sum, interior);
        }
#pragma unroll
        for (int i = 0; i < 2 * HALO; ++i) direct[i] = direct[i + UNROLL], t[i] = t[i + UNROLL];
    });
}

// Takes UNROLL channels at a time, so that each t[j], which costs a window's sum, serves up to four of them.
template <class A, class GradView, class PixelView, class Emit>
INLINE void general_gradient(const ChannelRange<A>& own, const GradView& grad, const PixelView& x,
                             A first_square, Emit emit) {
#pragma unroll 1
    for (int c = own.begin; c < own.end; c += UNROLL) {
        A direct[UNROLL] = {}, t[UNROLL] = {}, t_sum[UNROLL] = {};
#pragma unroll 1
        for (int j = max_of(c - own.after, 0); j < min_of(c + UNROLL + own.before, own.channels); ++j) {
            const A s = own.general_s(x, j, first_square);
            const A direct_j = grad(j) * own.power(s);
            const A t_j = direct_j * x(j) * fast_reciprocal(s);
#pragma unroll
            for (int u = 0; u < UNROLL; ++u) {
                if (j == c + u) direct[u] = direct_j, t[u] = t_j;
                if (j >= c + u - own.after && j <= c + u + own.before) t_sum[u] += t_j;
            }
        }
#pragma unroll
        for (int u = 0; u < UNROLL; ++u)
            emit(c + u, own.read(x, c + u), direct[u], t[u], t_sum[u], /*interior=*/false);
    }
}

template <class T, class Y>
struct LrnBackwardArgs {
    const Y* grad_output;
    const T* x;
    T* grad_input;
    Window window;
    PixelTiling tiling;
};

// A block owns all channels of some pixels, and makes one pass over them, in which it recomputes s.
template <class T, class Y>
KERNEL(3) lrn_backward(const LrnBackwardArgs<T, Y> args) {
    using A = Acc<T>;
    ChannelRange<A> own(args.window);
    const A rate = 2 * own.beta * own.coefficient;
    const auto one_pixel = [&](const TeamMember& member, auto grad, auto x, auto grad_input) {
        own.start_pixel(member, args.window.thread_channels);
        const unsigned count = max_of(own.end - own.begin, 0);
        const A first_square = own.first_square(x);
        A t_total = 0;
        const auto emit = [&](int c, A value, A direct, A t, A t_sum, bool interior) {
            const bool owned = interior || unsigned(c - own.begin) < count;
            if (owned) t_total += t;
            grad_input.set(c, direct - rate * value * t_sum, owned);
        };
        if (own.can_slide()) {
            sliding_gradient(own, grad, x, first_square, emit);
        } else {
            general_gradient(own, grad, x, first_square, emit);
        }
        if (!own.keep_first) return;
        // Every window holds channel 0, so its t_sum runs over all channels. Write its gradient again.
        t_total = team_sum(t_total, member.team_size);
        if (member.rank == 0 && count)
            grad_input.set(0, grad(0) * own.power(own.general_s(x, 0, first_square)) - rate * x(0) * t_total);
    };
    for_each_pixel<2>(args.grad_output, args.x, args.grad_input, args.tiling, one_pixel);
}
