// Softmax over channels. T is the input's type, and Y the output's. common/per_pixel.cuh gives each pixel to
// a team of threads, and this file does the arithmetic of one pixel.

#include "softmax/exponentials.cuh"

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
        const InterleavedChannels own(member);
        const Exponentials exponentials(own, own.select(x_pixel));
        const auto y = own.select(y_pixel);
        const A scale = fast_reciprocal(exponentials.sum);
        exponentials.for_each([&](int i, A value, bool exists) { y.set(i, value * scale, exists); });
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
