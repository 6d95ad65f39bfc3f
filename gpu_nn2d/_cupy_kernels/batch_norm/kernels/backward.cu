// Batch norm's backward pass. The forward pass was z = (x - mean) * scale + bias, and then the epilogue (see
// epilogue.cuh). With v for the activation's input, and da for the gradient of its result:
//
//                     activation last                 activation first
//     v               z * image_scale + residual      z
//     da              grad_output                     grad_output * image_scale
//     dv              da * activation'(v)             da * activation'(v)
//     dz              dv * image_scale                dv
//     grad_residual   dv                              grad_output itself, so it is not written
//
// With xhat = (x - mean) * inverse_std, and sums and means that run over a channel:
//
//     grad_slopes = sum(v > 0 ? 0 : v * da)                              for PReLU
//     grad_bias   = sum(dz)
//     grad_weight = sum(dz * xhat)
//     grad_input  = (dz - mean(dz) - xhat * mean(dz * xhat)) * scale     in training
//     grad_input  = dz * scale                                           otherwise
//
// `batch_norm_backward` does all the work on images, in the stages that plan.py describes. `batch_norm_sums`
// merges the partials, where no later stage does.

#include "batch_norm/kernels/epilogue.cuh"
#include "batch_norm/kernels/sums.cuh"

// mean(dz) and mean(dz * xhat)
template <class A>
struct Means {
    A dz, product;
};

// A channel's entry in the block's table. The first three recompute z. With the last two,
// grad_input = (dz - mean_dz - (x - mean) * projection) * scale.
template <class A>
struct BackwardCoefficients {
    A mean, scale, bias, mean_dz, projection;
};

// The per-channel tensors and the settings, which both kernels take.
template <class T, bool EXTENDED>
struct BackwardLayer {
    using A = Acc<T>;

    Sums<A, EXTENDED>* partials;  // [partial_count, C]
    A* means;                     // [2, C]: mean(dz) and mean(dz * xhat)
    const A* stats;               // [3, C]: mean, inverse standard deviation and count, from the forward pass
    PerChannel<T> weight, bias, slopes, grad_weight, grad_bias, grad_slopes;
    double slope;  // of LEAKY_RELU, where there are no `slopes`
    Long channels;
    INT has_image_dtype;  // see `PerChannel`

    INLINE BackwardCoefficients<A> coefficients(Long c, const Means<A>& channel_means) const {
        const A inverse_std = stats[channels + c];
        return {stats[c], inverse_std * weight.read(c, has_image_dtype, /*if_absent=*/1),
                bias.read(c, has_image_dtype), channel_means.dz, channel_means.product * inverse_std};
    }

    // Returns a channel's two means. If `stores` is set, it also writes the parameters' gradients.
    INLINE Means<A> finish(Long c, const Sums<A, EXTENDED>& total, bool stores = true) const {
        const A dz_xhat = total.of[PRODUCT] * stats[channels + c], count = stats[2 * channels + c];
        if (stores) {
            grad_weight.write(c, has_image_dtype, dz_xhat), grad_bias.write(c, has_image_dtype, total.of[DZ]);
            if constexpr (EXTENDED) grad_slopes.write(c, has_image_dtype, total.of[SLOPE]);
        }
        return {total.of[DZ] / count, dz_xhat / count};
    }
};

// The activation's derivative has three possible sources: ReLU's bit mask, ReLU's output, or v, which is then
// recomputed from x and the residual. The output and the residual are never both needed, so one pointer,
// `extra`, serves for either.
template <class T, class Y, bool EXTENDED>
struct BackwardArgs {
    const Y* grad_output;
    const T* x;
    const Y *extra, *image_scale;
    const unsigned char* mask;
    T* grad_input;
    Y* grad_residual;
    BackwardLayer<T, EXTENDED> layer;
    INT stage;
    EpiloguePlan epilogue;
    INT extra_is_output;  // and not the residual
    INT training;
    WalkPlan walk;
    Strides grad_strides, extra_strides;
};

// Reads a thread's column of the inputs, and takes grad_output back through the epilogue.
template <class T, class Y, int V, bool BY_COLUMNS, bool EXTENDED>
struct GradientReader {
    using A = Acc<T>;
    static constexpr int CHANNELS = Walk<T, V, BY_COLUMNS>::THREAD_CHANNELS;

    const BackwardArgs<T, Y, EXTENDED>& args;
    const Walk<T, V, BY_COLUMNS>& walk;
    const Cursor<const Y, V> grad = walk.cursor(args.grad_output, args.grad_strides);
    const Cursor<const Y, V> extra = walk.cursor(args.extra, args.extra_strides);
    const ImageScale<T, Y, V, BY_COLUMNS, EXTENDED> image_scale{walk, args.epilogue, args.image_scale};
    const Slopes<T, CHANNELS, EXTENDED> slopes{walk, args.layer, args.epilogue};

    struct Inputs {
        Vector<Y, V> grad;
        Vector<T, V> x;
        Vector<Y, V> extra;
        unsigned mask;
        Vector<Y, 1> scale;

        // No launch has both `extra` and a mask. Where registers are scarcest, they share one.
        INLINE unsigned& mask_byte() {
            if constexpr (EXTENDED && V > 1 && sizeof(Y) == 2) return extra.bits.x;
            else return mask;
        }
    };

    // Reads the block's tile of each input once, and calls `use(access, dv, dz, x - mean)` for each vector
    // that has a valid element. It also adds to `slope_sums`, if they are given.
    template <class Use>
    INLINE void for_each(const BackwardCoefficients<A> (&coefficients)[CHANNELS],
                         const SlopeSums<A, CHANNELS>* slope_sums, Use use) const {
        const int activation = args.epilogue.activation;
        const bool activation_first = EXTENDED && args.epilogue.activation_first;
        const auto x = walk.cursor(args.x);
        const unsigned char* mask = args.mask + (walk.origin >> 3);
        const auto load = [&](const Access& access) {
            Inputs inputs = {};
            grad.load(inputs.grad, access);
            if (args.x) x.load(inputs.x, access);
            if (args.extra) extra.load(inputs.extra, access);
            if (args.mask && access.valid) inputs.mask_byte() = *advance(mask, walk.mask_bit(access) >> 3);
            inputs.scale = image_scale.load(access);
            return inputs;
        };
        const auto compute = [&](const Access& access, Inputs& inputs) {
            // The whole warp takes part in a store of 8 floats, so there `use` also gets the empty vectors.
            if (V <= VECTOR_SIZE<Y> && !access.valid) return;
            A dv[V], dz[V], centred[V];
            inputs.grad.get(dv);
            inputs.x.get(centred);
            unrolled<V>([&](int i) { centred[i] -= coefficients[i % CHANNELS].mean; });
            if (activation_first) image_scale.multiply(dv, access, inputs.scale);
            if (args.mask) {
                const unsigned passed = inputs.mask_byte() >> (walk.mask_bit(access) & 7);
                unrolled<V>([&](int i) { dv[i] = passed >> i & 1 ? dv[i] : 0; });
            } else if (activation != IDENTITY) {
                A v[V];
                unrolled<V>([&](int i) {
                    const BackwardCoefficients<A>& channel = coefficients[i % CHANNELS];
                    v[i] = centred[i] * channel.scale + channel.bias;
                });
                if (!activation_first) image_scale.multiply(v, access, inputs.scale);
                if (args.extra) {  // ReLU's output can stand in for v, since it is positive where v is.
                    A values[V];
                    inputs.extra.get(values);
                    unrolled<V>([&](int i) { v[i] = args.extra_is_output ? values[i] : v[i] + values[i]; });
                }
                if (EXTENDED && slope_sums) slope_sums->add(v, dv, access.valid);
                differentiate<EXTENDED>(dv, v, activation, slopes);
            }
            unrolled<V>([&](int i) { dz[i] = dv[i]; });
            if (!activation_first) image_scale.multiply(dz, access, inputs.scale);
            use(access, dv, dz, centred);
        };
        constexpr int UNROLL = V > 1 ? 2 : 4;
        walk.template for_each_access<UNROLL>(load, compute, [](int) {});
    }
};

// A block owns a tile (see walk.cuh), and makes up to two loops over it, each of which reads the inputs once.
// The first loop takes the sums, and writes the gradients that need no sums: grad_residual, and outside
// training grad_input. The second loop writes grad_input in training.
//
//     REDUCE           The first loop. It writes a partial for each segment.
//     APPLY            The second loop, with the means that `batch_norm_sums` wrote.
//     MERGE_AND_APPLY  The second loop, after merging the partials of its own channels.
//     SINGLE_LAUNCH    Both loops, over channels that it owns entirely. The second hits the cache.
//     NO_REDUCTION     The first loop, whose sums nobody needs.
//
// The vectorized column walk keeps V sets of coefficients in each thread, so it is given more registers.
template <class T, class Y, int V, bool BY_COLUMNS, bool EXTENDED>
KERNEL(BY_COLUMNS && V > 1 ? 2 : 3) batch_norm_backward(const BackwardArgs<T, Y, EXTENDED> args) {
    using A = Acc<T>;
    using Total = Sums<A, EXTENDED>;
    constexpr int CHANNELS = Walk<T, V, BY_COLUMNS>::THREAD_CHANNELS;
    const Walk<T, V, BY_COLUMNS> walk(args.walk);
    const BackwardLayer<T, EXTENDED>& layer = args.layer;
    const BlockReduction& teams = args.walk.reduction;
    BackwardCoefficients<A>* table = segment_table<BackwardCoefficients<A>>();
    BackwardCoefficients<A> coefficients[CHANNELS];
    // An EXTENDED kernel sets up one reader for both loops, which frees the registers that the set-up needs.
    // A plain kernel has those registers, and its loops are shorter if each has a reader of its own.
    using Reader = GradientReader<T, Y, V, BY_COLUMNS, EXTENDED>;
    const Reader common_reader{args, walk};
    const auto reader = [&] { return EXTENDED ? common_reader : Reader{args, walk}; };
    const int c = walk.team_channel();
    const int stage = sizeof(Y) > sizeof(T) ? NO_REDUCTION : args.stage;  // A constant removes the others.

    Means<A> means = {};  // Only leaders get them.
    if (stage == MERGE_AND_APPLY) {
        const Total total = walk.merge_partials(layer.partials + c);
        if (walk.is_leader()) means = layer.finish(c, total, walk.is_channel_writer());
    } else if (stage != APPLY) {
        // The means are still zero, and the first loop does not use the coefficients that depend on them.
        if (walk.is_leader()) table[teams.team_segment()] = layer.coefficients(c, means);
        walk.read_table(table, coefficients);
        Total sums[CHANNELS] = {};
        const SlopeSums<A, CHANNELS> slope_sums(EXTENDED && stage != NO_REDUCTION &&
                                                args.epilogue.activation == LEAKY_RELU);
        const auto sum_and_store = [&](const Access& access, A(&dv)[V], A(&dz)[V], A(&centred)[V]) {
            if (access.valid != ALL_VALID<V>) {
                unrolled<V>([&](int i) {
                    if (!(access.valid >> i & 1)) dz[i] = centred[i] = 0;
                });
            }
            unrolled<V>([&](int i) {
                Total& channel = sums[i % CHANNELS];
                channel.of[DZ] += dz[i], channel.of[PRODUCT] += dz[i] * centred[i];
            });
            if (args.grad_residual) {  // In a plain kernel dz is dv, and so only one has to stay live.
                store_rounded(walk.cursor(args.grad_residual).address(access), EXTENDED ? dv : dz,
                              access.valid);
            }
            if (args.grad_input && !args.training) {
                unrolled<V>([&](int i) { dz[i] *= coefficients[i % CHANNELS].scale; });
                store_rounded(walk.cursor(args.grad_input).address(access), dz, access.valid);
            }
        };
        reader().for_each(coefficients, &slope_sums, sum_and_store);
        if (stage == NO_REDUCTION) return;
        if constexpr (EXTENDED) slope_sums.move_to(sums);
        const Total total = teams.reduce(sums, reduction_scratch<Total, A>());
        if (stage == REDUCE) {
            if (walk.is_leader()) layer.partials[walk.partial_index()] = total;
            return;
        }
        if (walk.is_leader()) means = layer.finish(c, total);
        if (!args.grad_input || !args.training) return;
    } else if (walk.is_leader()) {
        means = {layer.means[c], layer.means[layer.channels + c]};
    }

    if (walk.is_leader()) table[teams.team_segment()] = layer.coefficients(c, means);
    walk.read_table(table, coefficients);
    const auto store_grad_input = [&](const Access& access, A(&)[V], A(&dz)[V], A(&centred)[V]) {
        A values[V];
        unrolled<V>([&](int i) {
            const BackwardCoefficients<A>& channel = coefficients[i % CHANNELS];
            values[i] = (dz[i] - channel.mean_dz - centred[i] * channel.projection) * channel.scale;
        });
        store_rounded(walk.cursor(args.grad_input).address(access), values, access.valid);
    };
    reader().for_each(coefficients, /*slope_sums=*/nullptr, store_grad_input);
}

template <class T, bool EXTENDED>
struct SumsArgs {
    BackwardLayer<T, EXTENDED> layer;
    MergePlan merge;
};

// A block owns a few channels. It reads each of their partials once, and writes the parameters' gradients and
// the means.
template <class T, bool EXTENDED>
KERNEL(4) batch_norm_sums(const SumsArgs<T, EXTENDED> args) {
    using A = Acc<T>;
    using Total = Sums<A, EXTENDED>;
    const BackwardLayer<T, EXTENDED>& layer = args.layer;
    args.merge.template run<Total, A>(
        [&](Long i, Long c) { return layer.partials[i * layer.channels + c]; },
        [&](Long c, const Total& total) {
            const Means<A> means = layer.finish(c, total);
            if (layer.means) layer.means[c] = means.dz, layer.means[layer.channels + c] = means.product;
        });
}
