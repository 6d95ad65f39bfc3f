// Softmax over channels. T is the input's type, and Y the output's.

#include "pixels.cuh"

// Members take turns along the channels.
template <class Visit>
INLINE void each_channel(const Member& member, Visit visit) {
#pragma unroll 4
    for (int c = member.rank; c < member.channels; c += member.team) visit(c);
}

template <class T, class Y>
struct SoftmaxForward {
    const T* x;
    Y* y;
    PixelTiling tiling;
};

// A block owns some pixels (see pixels.cuh), and passes over them three times: maximum, sum, output.
// An infinite maximum or a NaN makes the sum NaN, and with it the whole pixel.
template <class T, class Y>
KERNEL softmax_forward(const SoftmaxForward<T, Y> a) {
    using A = Acc<T>;
    each_pixel<1>(a.x, a.x, a.y, a.tiling, [](const Member& member, auto x, auto, auto y) {
        A top = -__uint_as_float(0x7f800000u), sum = 0;
        each_channel(member, [&](int c) { top = fmax(top, widen(x(c))); });
#pragma unroll 1
        for (int distance = 1; distance < member.team; distance *= 2) top = fmax(top, from_lane(top, distance));
        const auto exponential = [&](int c) { return fast_exp2((widen(x(c)) - top) * A(LOG2_E)); };
        each_channel(member, [&](int c) { sum += exponential(c); });
        const A scale = fast_reciprocal(team_sum(sum, member.team));
        each_channel(member, [&](int c) { assign(y(c), exponential(c) * scale); });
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
KERNEL softmax_backward(const SoftmaxBackward<T, Y> a) {
    each_pixel<2>(a.grad_output, a.y, a.grad_input, a.tiling, [](const Member& member, auto grad, auto y, auto out) {
        Acc<T> dot = 0;
        each_channel(member, [&](int c) { dot += widen(grad(c)) * widen(y(c)); });
        dot = team_sum(dot, member.team);
        each_channel(member, [&](int c) { assign(out(c), widen(y(c)) * (widen(grad(c)) - dot)); });
    });
}
