// What follows the normalisation z = (x - mean) * inverse_std * weight + bias. It has two orders:
//
//     y = activation(z + residual)
//     y = activation(z) + residual      with `activation_first`
//
// Every part is optional, and chosen at run time. T is the type of x and of its gradient. Y is the type of y
// and the residual and of their gradients: T, or float for a half type.

#include "common/activation.cuh"
#include "common/norm.cuh"
#include "common/tile.cuh"
#include "group_norm/kernels/sweep.cuh"

// The same for all blocks. plan.py fills it in.
struct EpiloguePlan {
    INT activation, activation_first;
    INT slope_stride;  // 1, or 0 where one of PReLU's slopes serves all channels
};

// LEAKY_RELU's slope, as common/activation.cuh takes it.
template <class A>
struct Slope {
    A slope;

    template <int V>
    INLINE void multiply(A (&values)[V], const A (&z)[V]) const {
        unrolled<V>([&](int i) { values[i] = z[i] > 0 ? values[i] : values[i] * slope; });
    }
};

// Doubles go through the activation one at a time, in a call. Inlined for a whole step, the accurate
// exponential and error function would take more registers than there are.
template <class A>
__device__ __noinline__ A activated(A z, int kind, A slope) {
    A values[] = {z};
    activate</*EXTENDED=*/true>(values, kind, Slope<A>{slope});
    return values[0];
}

template <class A>
__device__ __noinline__ A differentiated(A grad, A z, int kind, A slope) {
    A grads[] = {grad};
    const A values[] = {z};
    differentiate</*EXTENDED=*/true>(grads, values, kind, Slope<A>{slope});
    return grads[0];
}

// The parameters of a thread's channel.
template <class A>
struct Parameters {
    A weight, bias, slope;

    // `layer` is a `ForwardLayer` or a `BackwardLayer`.
    template <class Layer>
    INLINE Parameters(const Layer& layer, const EpiloguePlan& plan, int c)
        : weight(layer.weight.read(c, layer.has_image_dtype, /*if_absent=*/1)),
          bias(layer.bias.read(c, layer.has_image_dtype)),
          slope(layer.slopes.read(c * plan.slope_stride, layer.has_image_dtype, /*if_absent=*/layer.slope)) {}

    // In diffusion models SiLU follows most group norms, so these two spare it the tests for the other kinds.
    INLINE void activate(A (&z)[STEP_PIXELS], int kind) const {
        if constexpr (sizeof(A) == 8) {
            if (kind != IDENTITY) unrolled<STEP_PIXELS>([&](int i) { z[i] = activated(z[i], kind, slope); });
        } else if (__builtin_expect(kind == SILU, true)) {
            ::activate</*EXTENDED=*/true>(z, SILU, Slope<A>{slope});
        } else {
            ::activate</*EXTENDED=*/true>(z, kind, Slope<A>{slope});
        }
    }
    INLINE void differentiate(A (&grad)[STEP_PIXELS], const A (&z)[STEP_PIXELS], int kind) const {
        if constexpr (sizeof(A) == 8) {
            unrolled<STEP_PIXELS>([&](int i) { grad[i] = differentiated(grad[i], z[i], kind, slope); });
        } else if (__builtin_expect(kind == SILU, true)) {
            ::differentiate</*EXTENDED=*/true>(grad, z, SILU, Slope<A>{slope});
        } else {
            ::differentiate</*EXTENDED=*/true>(grad, z, kind, Slope<A>{slope});
        }
    }
};

// Where ReLU let its input through: one bit for each element of x, in memory order.
//
// In NCHW a thread's step is one byte of the mask. In channels_last it is one bit each of 8 bytes, which it
// shares with the threads of 7 neighbouring channels. The plan asks for a mask only where all that lines up.
struct ReluMask {
    const unsigned char* bytes;
    const Staging& x;
    const Sweep& sweep;

    // The byte that has the step's pixel number `i`.
    INLINE const unsigned char* byte(const Chunk& chunk, const Step& step, int i = 0) const {
        const Long pixel = chunk.first_pixel + (step.pixel + i * int(sweep.plan.pixel_step.value));
        return bytes + (x.strides.offset(sweep.image, sweep.channel(), pixel) >> 3);
    }

    // Zeroes the gradients that ReLU stopped. The step must have a pixel.
    template <class A>
    INLINE void apply(A (&grad)[STEP_PIXELS], const Chunk& chunk, const Step& step) const {
        const unsigned char* first = byte(chunk, step);
        if (x.channels_last) {
            const Long stride = sweep.plan.pixel_step.value * x.strides.pixel >> 3;
            unsigned loaded[STEP_PIXELS];
            unrolled<STEP_PIXELS>([&](int i) { loaded[i] = first[step.has(i) ? i * stride : 0]; });
            const unsigned own_bit = 1u << (sweep.channel() & 7);
            unrolled<STEP_PIXELS>([&](int i) { grad[i] = loaded[i] & own_bit ? grad[i] : 0; });
        } else {
            const unsigned loaded = *first;
            unrolled<STEP_PIXELS>([&](int i) { grad[i] = loaded >> i & 1 ? grad[i] : 0; });
        }
    }

    // `bits` has one for each of the step's pixels. The whole warp must call it.
    INLINE void write(unsigned bits, const Chunk& chunk, const Step& step) const {
        int own_pixel = 0;
        if (x.channels_last) {
            // Transposes the 8 x 8 bits of 8 lanes, by swapping single bits, then pairs, and then fours. Lane
            // i is left with the byte of pixel i.
            own_pixel = threadIdx.x & 7;
            unrolled<3>([&](int level) {
                const unsigned distance = 1 << level, low = level == 0 ? 0x55 : level == 1 ? 0x33 : 0x0f;
                const unsigned other = shuffle_xor(bits, distance);
                bits = own_pixel & distance ? (bits & ~low) | (other >> distance & low)
                                            : (bits & low) | (other & low) << distance;
            });
        }
        if (step.has(own_pixel)) *const_cast<unsigned char*>(byte(chunk, step, own_pixel)) = bits;
    }
};
