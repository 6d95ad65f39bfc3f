// What follows the normalisation z = (x - mean) * scale + bias. It has two orders, and optional parts:
//
//     y = activation(z * image_scale + residual)
//     y = activation(z) * image_scale + residual      with `activation_first`
//
// The parts are chosen at run time, so a kernel holds the code and the registers for all that it offers. To
// keep the common layers lean, each kernel has a plain and an EXTENDED form. Only the latter has:
//
//   - the image scale, `activation_first`, Mish, and PReLU's slopes;
//   - an output type Y other than x's type T: float, for a half type. Y is also the type of the residual and
//     the image scale, and of the gradients of y and the residual. Such a kernel has only the stage
//     NO_REDUCTION.

#include "batch_norm/kernels/walk.cuh"
#include "common/activation.cuh"
#include "common/norm.cuh"

// The same for all blocks. `epilogue_plan` in epilogue.py fills it in.
struct EpiloguePlan {
    INT activation, activation_first;
    INT slope_stride, scale_stride;  // 1, or 0 where one value serves all channels or all images
    INT slopes_offset;               // of `Slopes` in shared memory, in bytes
    Divisor image_size;              // C * H * W
    Divisor capped_image_size;       // the same, but at most 2^30, which is more than a tile spans
};

// LEAKY_RELU's slopes, for the elements of a thread's vectors.
//
// A plain kernel has one slope for all. An EXTENDED one has a slope for each of the thread's channels.
template <class T, int CHANNELS, bool EXTENDED>
struct Slopes {
    using A = Acc<T>;

    A common;
    SharedArray<A, CHANNELS> own;

    // `layer` is a `ForwardLayer` or a `BackwardLayer`.
    template <class Walk, class Layer>
    INLINE Slopes(const Walk& walk, const Layer& layer, const EpiloguePlan& plan)
        : common(layer.slope), own{shared_memory() + plan.slopes_offset} {
        if (!EXTENDED || plan.activation != LEAKY_RELU) return;
        A values[CHANNELS];
        const auto read = [&](const auto* slopes) {
            unrolled<CHANNELS>(
                [&](int i) { values[i] = widen(slopes[walk.thread_channel(i) * plan.slope_stride]); });
        };
        // `PerChannel::read` would branch at each load, and so wait for them one after another.
        if (!layer.slopes.data) unrolled<CHANNELS>([&](int i) { values[i] = common; });
        else if (layer.has_image_dtype) read(static_cast<const T*>(layer.slopes.data));
        else read(static_cast<const A*>(layer.slopes.data));
        own.set(values);
    }

    // Multiplies each of `values` by its slope, unless its element of `z` is positive.
    template <int V>
    INLINE void multiply(A (&values)[V], const A (&z)[V]) const {
        A slopes[CHANNELS];
        if (EXTENDED) own.get(slopes);
        else unrolled<CHANNELS>([&](int i) { slopes[i] = common; });
        unrolled<V>([&](int i) { values[i] = z[i] > 0 ? values[i] : values[i] * slopes[i % CHANNELS]; });
    }
};

// Multiplies each element of a thread's vectors by its image's factor. With no factors, it does nothing.
//
// In most walks an access names its image. The vectorized column walk knows only rows, and there an element's
// image is its offset in a dense tensor, divided by the size of an image. If that size is no multiple of V, a
// vector can span images. With 12 elements in each:
//
//     image     | 0 0 0 0 0 0 0 0 | 0 0 0 0 1 1 1 1 | 1 1 1 1 1 1 1 1 |
//
// Such tensors take a slower path, which loops over the images of each vector.
template <class T, class Y, int V, bool BY_COLUMNS, bool EXTENDED>
struct ImageScale {
    static constexpr bool BY_OFFSET = BY_COLUMNS && V > 1;

    const Walk<T, V, BY_COLUMNS>& walk;
    const EpiloguePlan& plan;
    const bool given;
    const Y* factors;  // from the image in which the walk's origin lies
    int start = 0;     // the origin's offset in that image, if images had the capped size

    INLINE ImageScale(const Walk<T, V, BY_COLUMNS>& w, const EpiloguePlan& p, const Y* all_factors)
        : walk(w), plan(p), given(all_factors), factors(all_factors) {
        if (!given) return;
        Long image = walk.first_image;
        if constexpr (BY_OFFSET) {
            // A tile meets at most one end of an image that is larger than the cap. So only the distance to
            // that end matters, and the loop can divide in 32 bits.
            image = walk.origin;
            const Long to_end = plan.image_size.value - plan.image_size.divmod(image);
            start = max_of<Long>(plan.capped_image_size.value - to_end, 0);
        }
        factors += image * plan.scale_stride;
    }

    // Loads the factor of the vector's first valid element, which `multiply` takes.
    INLINE Vector<Y, 1> load(const Access& access) const {
        Vector<Y, 1> first;
        if (!given) return first;
        const int image =
            BY_OFFSET ? plan.capped_image_size.quotient(start + walk.dense_offset(access)) : access.image;
        first.load(advance(factors, image * plan.scale_stride), access.valid);
        return first;
    }

    INLINE void multiply(Acc<Y> (&values)[V], const Access& access, const Vector<Y, 1>& first) const {
        if (!given) return;
        if (!BY_OFFSET || unsigned(plan.image_size.value) % V == 0)
            return unrolled<V>([&](int i) { values[i] *= widen(first.element); });
        const int size = plan.capped_image_size.value;
        int image = start + walk.dense_offset(access);
        int in_image = plan.capped_image_size.divmod(image);  // where the vector starts, counted from `image`
#pragma unroll 1
        for (unsigned left = access.valid; left; ++image, in_image -= size) {
            const Acc<Y> factor = widen(*advance(factors, image * plan.scale_stride));
            const unsigned own = valid_within<V>(in_image, size);
            unrolled<V>([&](int i) { values[i] *= own >> i & 1 ? factor : 1; });
            left &= ~own;
        }
    }
};

// A plain kernel has no factors. This stand-in spares the compiler the time to optimise the above away.
template <class T, class Y, int V, bool BY_COLUMNS>
struct ImageScale<T, Y, V, BY_COLUMNS, false> {
    INLINE ImageScale(const Walk<T, V, BY_COLUMNS>&, const EpiloguePlan&, const Y*) {}
    INLINE Vector<Y, 1> load(const Access&) const { return {}; }
    INLINE void multiply(Acc<Y> (&)[V], const Access&, const Vector<Y, 1>&) const {}
};
