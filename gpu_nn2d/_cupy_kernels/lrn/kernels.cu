// Local response normalisation. T is the input's type, and Y the output's.
//
// With s[c] = k + coefficient * (sum of x^2 over the window of c), and t[c] = grad[c] * x[c] *
// s[c]^(-beta-1):
//     y[c] = x[c] * s[c]^-beta
//     grad_input[c] = grad[c] * s[c]^-beta - 2 * beta * coefficient * x[c] * (sum of t over windows that hold
//     c)
// Every window is summed afresh, so a spike or a NaN reaches no other.

#include "common/per_pixel.cuh"

constexpr int REACH = 2;  // Windows of up to five channels, the usual size, slide along in registers.
constexpr int BATCH = 4;  // channels that a thread takes at a time

struct Window {
    double coefficient, beta, k;
    INT before, after, keep_first;
    INT stretch;  // consecutive channels that one member of a team takes
};

template <class A>
__device__ __noinline__ A exact_power(A base, A exponent) {
    return pow(base, exponent);
}

// One member's stretch of one pixel.
template <class A>
struct Stretch {
    A coefficient, beta, k;
    int before, after, begin, end, channels;
    bool keep_first, positive;

    INLINE Stretch(const Window& w) : coefficient(w.coefficient), beta(w.beta), k(w.k) {
        before = w.before, after = w.after, keep_first = w.keep_first;
        positive = coefficient >= 0 && k >= 0 && beta > 0;
    }
    INLINE void place(const Member& member, int stretch) {
        channels = member.channels, begin = member.rank * stretch, end = least(begin + stretch, channels);
    }

    INLINE bool slides() const { return before <= REACH && after <= REACH && positive; }
    INLINE bool holds(int c) const { return unsigned(c) < unsigned(channels); }

    template <class Line>
    INLINE A read(const Line& line, int c, bool inner = false) const {
        return inner || holds(c) ? line(c) : 0;
    }
    template <class Line>
    INLINE A first_square(const Line& x) const {
        const A value = keep_first ? read(x, 0) : 0;
        return value * value;
    }

    INLINE A fast_power(A s) const { return fast_exp2(-beta * fast_log2(s)); }
    INLINE A power(A s) const { return positive ? fast_power(s) : exact_power(s, -beta); }

    // s[c], from registers that hold x around channel c. `far`: c is known to be past REACH.
    INLINE A sliding_scale(const A* x, int c, A first, bool far) const {
        A sum = (far || c > before ? first : 0) + x[0] * x[0];
#pragma unroll
        for (int d = 1; d <= REACH; ++d) {
            if (d <= before) sum += x[-d] * x[-d];
            if (d <= after) sum += x[d] * x[d];
        }
        return k + coefficient * sum;
    }

    template <class Line>
    INLINE A scale(const Line& x, int c, A first) const {
        A sum = c > before ? first : 0;
#pragma unroll 1
        for (int j = greatest(c - before, 0); j <= least(c + after, channels - 1); ++j)
            sum += x(j) * x(j);
        return k + coefficient * sum;
    }

    // Calls `use(c, x, inner)` for batches of channels from `from` to at least `to`. x[0] is channel c, and
    // the registers reach REACH channels past both ends of the batch. An `inner` batch needs no bounds
    // checks.
    template <class Line, class Use>
    INLINE void slide(const Line& line, int from, int to, Use use) const {
        A x[2 * REACH + BATCH];
#pragma unroll
        for (int i = 0; i < 2 * REACH; ++i) x[i] = read(line, from - REACH + i);
#pragma unroll 1
        for (int c = from; c < to; c += BATCH) {
            const auto batch = [&](bool inner) {
                unrolled<BATCH>([&](int b) { x[2 * REACH + b] = read(line, c + REACH + b, inner); });
                use(c, x + REACH, inner);
            };
            if (Line::STAGED && c > from && c + BATCH + REACH <= end) {
                batch(true);
            } else {
                batch(false);
            }
#pragma unroll
            for (int i = 0; i < 2 * REACH; ++i) x[i] = x[i + BATCH];
        }
    }
};

template <class T, class Y>
struct LrnForward {
    const T* x;
    Y* y;
    Window window;
    PixelTiling tiling;
};

// A block owns some pixels (see pixels.cuh), and passes over them once.
template <class T, class Y>
KERNEL(3) lrn_forward(const LrnForward<T, Y> a) {
    using A = Acc<T>;
    Stretch<A> own(a.window);
    each_pixel<1>(a.x, a.x, a.y, a.tiling, [&](const Member& member, auto x, auto, auto y) {
        own.place(member, a.window.stretch);
        const A first = own.first_square(x);
        if (own.slides()) {
            own.slide(x, own.begin, own.end, [&](int c, const A* near, bool inner) {
#pragma unroll
                for (int b = 0; b < BATCH; ++b) {
                    const A value =
                        near[b] * own.fast_power(own.sliding_scale(near + b, c + b, first, inner && b));
                    y.set(c + b, value, inner || c + b < own.end);
                }
            });
        } else {
#pragma unroll 1
            for (int c = own.begin; c < own.end; ++c)
                y.set(c, x(c) * own.power(own.scale(x, c, first)));
        }
    });
}

// Both forms call `emit(c, x[c], grad[c] * s[c]^-beta, t[c], sum of t around c, inner)` for the stretch, and
// for a few channels beside it.
template <class A, class Grad, class Line, class Emit>
INLINE void sliding_gradient(const Stretch<A>& own, const Grad& grad, const Line& x, A first, Emit emit) {
    // Entry i of these is channel c - 2 * REACH + i.
    A direct[2 * REACH + BATCH] = {}, t[2 * REACH + BATCH] = {};
    own.slide(x, own.begin - REACH, own.end + REACH, [&](int c, const A* near, bool inner) {
#pragma unroll
        for (int b = 0; b < BATCH; ++b) {
            const A s = own.sliding_scale(near + b, c + b, first, inner && b);
            direct[2 * REACH + b] = own.read(grad, c + b, inner) * own.fast_power(s);
            t[2 * REACH + b] =
                inner || own.holds(c + b) ? direct[2 * REACH + b] * near[b] * fast_reciprocal(s) : 0;
        }
#pragma unroll
        for (int b = 0; b < BATCH; ++b) {
            const int i = REACH + b;
            A around = t[i];
#pragma unroll
            for (int d = 1; d <= REACH; ++d) {
                if (d <= own.after) around += t[i - d];
                if (d <= own.before) around += t[i + d];
            }
            emit(c - REACH + b, near[b - REACH], direct[i], t[i], around, inner);
        }
#pragma unroll
        for (int i = 0; i < 2 * REACH; ++i) direct[i] = direct[i + BATCH], t[i] = t[i + BATCH];
    });
}

template <class A, class Grad, class Line, class Emit>
INLINE void general_gradient(const Stretch<A>& own, const Grad& grad, const Line& x, A first, Emit emit) {
#pragma unroll 1
    for (int c = own.begin; c < own.end; c += BATCH) {
        A direct[BATCH] = {}, t[BATCH] = {}, around[BATCH] = {};
#pragma unroll 1
        for (int j = greatest(c - own.after, 0); j < least(c + BATCH + own.before, own.channels); ++j) {
            const A s = own.scale(x, j, first), scaled = grad(j) * own.power(s);
            const A term = scaled * x(j) * fast_reciprocal(s);
#pragma unroll
            for (int b = 0; b < BATCH; ++b) {
                if (j == c + b) direct[b] = scaled, t[b] = term;
                if (j >= c + b - own.after && j <= c + b + own.before) around[b] += term;
            }
        }
#pragma unroll
        for (int b = 0; b < BATCH; ++b) emit(c + b, own.read(x, c + b), direct[b], t[b], around[b], false);
    }
}

template <class T, class Y>
struct LrnBackward {
    const Y* grad_output;
    const T* x;
    T* grad_input;
    Window window;
    PixelTiling tiling;
};

// A block owns some pixels (see pixels.cuh), and passes over them once. With `keep_first`, every window
// holds channel 0, whose gradient is therefore written again at the end.
template <class T, class Y>
KERNEL(3) lrn_backward(const LrnBackward<T, Y> a) {
    using A = Acc<T>;
    Stretch<A> own(a.window);
    const A rate = 2 * own.beta * own.coefficient;
    each_pixel<2>(
        a.grad_output, a.x, a.grad_input, a.tiling, [&](const Member& member, auto grad, auto x, auto out) {
            own.place(member, a.window.stretch);
            const unsigned count = greatest(own.end - own.begin, 0);
            const A first = own.first_square(x);
            A total = 0;
            const auto emit = [&](int c, A value, A direct, A t, A around, bool inner) {
                const bool owned = inner || unsigned(c - own.begin) < count;
                if (owned) total += t;
                out.set(c, direct - rate * value * around, owned);
            };
            if (own.slides()) {
                sliding_gradient(own, grad, x, first, emit);
            } else {
                general_gradient(own, grad, x, first, emit);
            }
            if (!own.keep_first) return;
            total = team_sum(total, member.team);
            if (member.rank == 0 && count)
                out.set(0, grad(0) * own.power(own.scale(x, 0, first)) - rate * x(0) * total);
        });
}
