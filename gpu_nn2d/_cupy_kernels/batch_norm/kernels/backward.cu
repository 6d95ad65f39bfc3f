// Batch norm's backward pass. The forward pass was y = activation(z), where
// z = (x - mean) * scale + bias + residual. With xhat = (x - mean) * inverse_std, and sums and means that run
// over a channel:
//
//     dz            = grad_output * activation'(z)
//     grad_residual = dz
//     grad_bias     = sum(dz)
//     grad_weight   = sum(dz * xhat)
//     grad_input    = (dz - mean(dz) - xhat * mean(dz * xhat)) * scale    in training
//     grad_input    = dz * scale                                          otherwise
//
// `batch_norm_backward` does all the work on images, in the stages that plan.py describes. `batch_norm_sums`
// merges the partials, where no later stage does.

#include "batch_norm/kernels/activation.cuh"
#include "batch_norm/kernels/layer.cuh"
#include "batch_norm/kernels/walk.cuh"

// The sums of dz and of dz * (x - mean). `BackwardLayer::finish` turns them into mean(dz) and
// mean(dz * xhat), which travel in the same struct.
template <class A>
struct alignas(2 * sizeof(A)) Sums {
    A dz, product;
    static constexpr int MERGE_UNROLL = 1;

    INLINE void merge(const Sums& other) { dz += other.dz, product += other.product; }
    template <int N>
    INLINE void merge(const Sums (&others)[N]) {
        unrolled<N>([&](int i) { merge(others[i]); });
    }
    INLINE Sums from_lane_xor(int distance) const {
        return {shuffle_xor(dz, distance), shuffle_xor(product, distance)};
    }
};

// A channel's entry in the block's table. The first three recompute z. With the last two,
// grad_input = (dz - mean_dz - (x - mean) * projection) * scale.
template <class A>
struct BackwardCoefficients {
    A mean, scale, bias, mean_dz, projection;
};

// The per-channel tensors and the settings, which both kernels take.
template <class T>
struct BackwardLayer {
    using A = Acc<T>;

    Sums<A>* partials;  // [partial_count, C]
    A* means;           // [2, C]: mean(dz) and mean(dz * xhat)
    const A* stats;     // [3, C]: mean, inverse standard deviation and count, from the forward pass
    PerChannel<T> weight, bias, grad_weight, grad_bias;
    double slope;
    Long channels;
    INT has_image_dtype;  // see `PerChannel`

    INLINE BackwardCoefficients<A> coefficients(Long c, const Sums<A>& channel_means) const {
        const A inverse_std = stats[channels + c];
        return {stats[c], inverse_std * weight.read(c, has_image_dtype, /*if_absent=*/1),
                bias.read(c, has_image_dtype), channel_means.dz, channel_means.product * inverse_std};
    }

    // Returns a channel's two means. If `stores` is set, it also writes the parameters' gradients.
    INLINE Sums<A> finish(Long c, const Sums<A>& total, bool stores = true) const {
        const A dz_xhat = total.product * stats[channels + c], count = stats[2 * channels + c];
        if (stores)
            grad_weight.write(c, has_image_dtype, dz_xhat), grad_bias.write(c, has_image_dtype, total.dz);
        return {total.dz / count, dz_xhat / count};
    }
};

// The activation's derivative has three possible sources: ReLU's bit mask, ReLU's output, or z, which is then
// recomputed from x and the residual. The output and the residual are never both needed, so one pointer,
// `extra`, serves for either.
template <class T>
struct BackwardArgs {
    const T *grad_output, *x;
    const T* extra;
    const unsigned char* mask;
    T *grad_input, *grad_residual;
    BackwardLayer<T> layer;
    INT stage, activation;
    INT extra_is_output;  // and not the residual
    INT training;
    WalkPlan walk;
    Strides grad_strides, extra_strides;
};

// Reads the block's tile of each input once, and calls `use(access, dz, x - mean)` for each vector that has a
// valid element.
template <class T, int V, bool BY_COLUMNS, int CHANNELS, class Use>
INLINE void for_each_dz(const BackwardArgs<T>& args, const Walk<T, V, BY_COLUMNS>& walk,
                        const BackwardCoefficients<Acc<T>> (&coefficients)[CHANNELS], Use use) {
    using A = Acc<T>;
    struct Inputs {
        Vector<T, V> grad, x, extra;
        unsigned mask;
    };
    const A slope = args.layer.slope;
    const auto grad = walk.cursor(args.grad_output, args.grad_strides), x = walk.cursor(args.x);
    const auto extra = walk.cursor(args.extra, args.extra_strides);
    const unsigned char* mask = args.mask + (walk.origin >> 3);
    constexpr int UNROLL = V > 1 ? 2 : 4;
    walk.template for_each_access<UNROLL>(
        [&](const Access& access) {
            Inputs inputs = {};
            grad.load(inputs.grad, access);
            if (args.x) x.load(inputs.x, access);
            if (args.extra) extra.load(inputs.extra, access);
            if (args.mask && access.valid) inputs.mask = *advance(mask, walk.mask_bit(access) >> 3);
            return inputs;
        },
        [&](const Access& access, const Inputs& inputs) {
            if (!access.valid) return;
            A dz[V], centred[V];
            inputs.grad.get(dz);
            inputs.x.get(centred);
            unrolled<V>([&](int i) { centred[i] -= coefficients[i % CHANNELS].mean; });
            if (args.mask) {
                const unsigned passed = inputs.mask >> (walk.mask_bit(access) & 7);
                unrolled<V>([&](int i) { dz[i] = passed >> i & 1 ? dz[i] : 0; });
            } else if (args.activation != IDENTITY) {
                A z[V];
                unrolled<V>([&](int i) {
                    z[i] = centred[i] * coefficients[i % CHANNELS].scale + coefficients[i % CHANNELS].bias;
                });
                if (args.extra) {  // ReLU's output can stand in for z, since it is positive where z is.
                    A values[V];
                    inputs.extra.get(values);
                    unrolled<V>([&](int i) { z[i] = args.extra_is_output ? values[i] : z[i] + values[i]; });
                }
                differentiate(dz, z, args.activation, slope);
            }
            use(access, dz, centred);
        },
        [](int) {});
}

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
template <class T, int V, bool BY_COLUMNS>
KERNEL(BY_COLUMNS && V > 1 ? 2 : 3) batch_norm_backward(const BackwardArgs<T> args) {
    using A = Acc<T>;
    constexpr int CHANNELS = Walk<T, V, BY_COLUMNS>::THREAD_CHANNELS;
    const Walk<T, V, BY_COLUMNS> walk(args.walk);
    const BackwardLayer<T>& layer = args.layer;
    const BlockReduction& teams = args.walk.reduction;
    BackwardCoefficients<A>* table = segment_table<BackwardCoefficients<A>>();
    BackwardCoefficients<A> coefficients[CHANNELS];
    const int c = walk.team_channel();

    Sums<A> means = {};  // Only leaders get them.
    if (args.stage == MERGE_AND_APPLY) {
        const Sums<A> total = walk.merge_partials(layer.partials + c);
        if (walk.is_leader()) means = layer.finish(c, total, walk.is_channel_writer());
    } else if (args.stage != APPLY) {
        // The means are still zero, and the first loop does not use the coefficients that depend on them.
        if (walk.is_leader()) table[teams.team_segment()] = layer.coefficients(c, means);
        walk.read_table(table, coefficients);
        Sums<A> sums[CHANNELS] = {};
        for_each_dz(args, walk, coefficients, [&](const Access& access, A(&dz)[V], A(&centred)[V]) {
            if (access.valid != ALL_VALID<V>) {
                unrolled<V>([&](int i) {
                    if (!(access.valid >> i & 1)) dz[i] = centred[i] = 0;
                });
            }
            unrolled<V>([&](int i) { sums[i % CHANNELS].merge({dz[i], dz[i] * centred[i]}); });
            if (args.grad_residual)
                store_rounded(walk.cursor(args.grad_residual).address(access), dz, access.valid);
            if (args.grad_input && !args.training) {
                unrolled<V>([&](int i) { dz[i] *= coefficients[i % CHANNELS].scale; });
                store_rounded(walk.cursor(args.grad_input).address(access), dz, access.valid);
            }
        });
        if (args.stage == NO_REDUCTION) return;
        const Sums<A> total = teams.reduce(sums, reduction_scratch<Sums<A>, A>());
        if (args.stage == REDUCE) {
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
    for_each_dz(args, walk, coefficients, [&](const Access& access, A(&dz)[V], A(&centred)[V]) {
        unrolled<V>([&](int i) {
            const BackwardCoefficients<A>& channel = coefficients[i % CHANNELS];
            dz[i] = (dz[i] - channel.mean_dz - centred[i] * channel.projection) * channel.scale;
        });
        store_rounded(walk.cursor(args.grad_input).address(access), dz, access.valid);
    });
}

template <class T>
struct SumsArgs {
    BackwardLayer<T> layer;
    MergePlan merge;
};

// A block owns a few channels. It reads each of their partials once, and writes the parameters' gradients and
// the means.
template <class T>
KERNEL(4) batch_norm_sums(const SumsArgs<T> args) {
    using A = Acc<T>;
    const BackwardLayer<T>& layer = args.layer;
    args.merge.template run<Sums<A>, A>(
        [&](Long i, Long c) { return layer.partials[i * layer.channels + c]; },
        [&](Long c, const Sums<A>& total) {
            const Sums<A> means = layer.finish(c, total);
            if (layer.means) layer.means[c] = means.dz, layer.means[layer.channels + c] = means.product;
        });
}
