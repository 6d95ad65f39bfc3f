// Batch norm's backward pass. "dz" is the gradient before the activation.

#include "batch_norm/kernels/activation.cuh"
#include "batch_norm/kernels/walk.cuh"

template <class A>
struct alignas(2 * sizeof(A)) Sums {
    A dz, product;  // of dz and x - mean
    static constexpr int BATCH = 1;

    INLINE void merge(const Sums& other) { dz += other.dz, product += other.product; }
    template <int N>
    INLINE void merge(const Sums (&others)[N]) {
        unrolled<N>([&](int i) { merge(others[i]); });
    }
    INLINE Sums of_lane(int distance) const {
        return {from_lane(dz, distance), from_lane(product, distance)};
    }
};

// z = (x - mean) * scale + bias, and grad_input = (dz - offset - (x - mean) * tilt) * scale.
template <class A>
struct Coefficients {
    A mean, scale, bias, offset, tilt;
};

// The per-channel tensors and settings, which both kernels take.
template <class T>
struct Layer {
    using A = Acc<T>;

    Sums<A>* partials;
    A* means;  // [2, C]: of dz, and of dz times the normalised input
    const A* stats;
    Vector<T> weight, bias, grad_weight, grad_bias;
    double slope;
    Long channels;
    INT as_image;

    INLINE Coefficients<A> coefficients(Long c, const Sums<A>& mean) const {
        const A inverse_std = stats[channels + c];
        return {stats[c], inverse_std * weight.read(c, as_image, 1), bias.read(c, as_image), mean.dz,
                mean.product * inverse_std};
    }

    // Returns a channel's two means. If it `saves`, it writes the parameters' gradients.
    INLINE Sums<A> conclude(Long c, const Sums<A>& total, bool saves = true) const {
        const A product = total.product * stats[channels + c], count = stats[2 * channels + c];
        if (saves) grad_weight.write(c, as_image, product), grad_bias.write(c, as_image, total.dz);
        return {total.dz / count, product / count};
    }
};

template <class T>
struct Backward {
    const T *grad_output, *x;
    const T* extra;  // ReLU's output if `gated`, or else the residual
    const unsigned char* mask;
    T *grad_input, *grad_residual;
    Layer<T> layer;
    INT stage, activation, gated, training;
    Tiling tiling;
    Strides grad_strides, extra_strides;
};

// Calls `use(spot, dz, x - mean)` for each pack of the block's tile.
template <class T, int V, bool COLUMNS, int LANES, class Use>
INLINE void each_gradient(const Backward<T>& a, const Walk<T, V, COLUMNS>& walk,
                          const Coefficients<Acc<T>> (&channel)[LANES], Use use) {
    using A = Acc<T>;
    struct Inputs {
        Pack<T, V> grad, x, extra;
        unsigned mask;
    };
    const A slope = a.layer.slope;
    const auto grad = walk.cursor(a.grad_output, a.grad_strides), x = walk.cursor(a.x);
    const auto extra = walk.cursor(a.extra, a.extra_strides);
    const unsigned char* mask = a.mask + (walk.origin >> 3);
    walk.template sweep<(V > 1 ? 2 : 4)>(
        [&](const Spot& spot) {
            Inputs inputs = {};
            grad.load(inputs.grad, spot);
            if (a.x) x.load(inputs.x, spot);
            if (a.extra) extra.load(inputs.extra, spot);
            if (a.mask && spot.lanes) inputs.mask = *advance(mask, walk.mask_bit(spot) >> 3);
            return inputs;
        },
        [&](const Spot& spot, const Inputs& inputs) {
            if (!spot.lanes) return;
            A dz[V], centred[V];
            inputs.grad.get(dz);
            inputs.x.get(centred);
            unrolled<V>([&](int i) { centred[i] -= channel[i % LANES].mean; });
            if (a.mask) {
                const unsigned passed = inputs.mask >> (walk.mask_bit(spot) & 7);
                unrolled<V>([&](int i) { dz[i] = passed >> i & 1 ? dz[i] : 0; });
            } else if (a.activation != IDENTITY) {
                A z[V];
                unrolled<V>([&](int i) {
                    z[i] = centred[i] * channel[i % LANES].scale + channel[i % LANES].bias;
                });
                if (a.extra) {
                    A values[V];
                    inputs.extra.get(values);
                    unrolled<V>([&](int i) { z[i] = a.gated ? values[i] : z[i] + values[i]; });
                }
                differentiate(dz, z, a.activation, slope);
            }
            use(spot, dz, centred);
        },
        [](int) {});
}

// A block owns a tile (see batch_norm_walk.cuh), and each pass reads its inputs once. The first pass
// sums, and writes what needs no sums: grad_residual, and outside training grad_input. The second
// writes grad_input in training. REDUCE and FROZEN make the first, with and without partials; APPLY
// makes the second, and MERGE_AND_APPLY first adds up its own channels' partials. WHOLE makes both for
// channels that it owns entirely, the second from cache.
template <class T, int V, bool COLUMNS>
KERNEL(COLUMNS && V > 1 ? 2 : 3) batch_norm_backward(const Backward<T> a) {
    using A = Acc<T>;
    constexpr int LANES = Walk<T, V, COLUMNS>::LANES;
    const Walk<T, V, COLUMNS> walk(a.tiling);
    const Layer<T>& layer = a.layer;
    Coefficients<A>* table = slot_table<Coefficients<A>>();
    Coefficients<A> channel[LANES];
    const int c = walk.led_channel();

    Sums<A> means = {};
    if (a.stage == MERGE_AND_APPLY) {
        const Sums<A> total = walk.merge_few(layer.partials + c);
        if (walk.leads()) means = layer.conclude(c, total, walk.publishes());
    } else if (a.stage != APPLY) {
        if (walk.leads()) table[a.tiling.fold.slot()] = layer.coefficients(c, means);
        walk.distribute(table, channel);
        Sums<A> sums[LANES] = {};
        each_gradient(a, walk, channel, [&](const Spot& spot, A(&dz)[V], A(&centred)[V]) {
            if (spot.lanes != ALL_LANES<V>) {
                unrolled<V>([&](int i) {
                    if (!(spot.lanes >> i & 1)) dz[i] = centred[i] = 0;
                });
            }
            unrolled<V>([&](int i) { sums[i % LANES].merge({dz[i], dz[i] * centred[i]}); });
            if (a.grad_residual) store_rounded(walk.cursor(a.grad_residual).at(spot), dz, spot.lanes);
            if (a.grad_input && !a.training) {
                unrolled<V>([&](int i) { dz[i] *= channel[i % LANES].scale; });
                store_rounded(walk.cursor(a.grad_input).at(spot), dz, spot.lanes);
            }
        });
        if (a.stage == FROZEN) return;
        const Sums<A> total = a.tiling.fold(sums, fold_scratch<Sums<A>, A>());
        if (a.stage == REDUCE) {
            if (walk.leads()) layer.partials[walk.partial_index()] = total;
            return;
        }
        if (walk.leads()) means = layer.conclude(c, total);
        if (!a.grad_input || !a.training) return;
    } else if (walk.leads()) {
        means = {layer.means[c], layer.means[layer.channels + c]};
    }

    if (walk.leads()) table[a.tiling.fold.slot()] = layer.coefficients(c, means);
    walk.distribute(table, channel);
    each_gradient(a, walk, channel, [&](const Spot& spot, A(&dz)[V], A(&centred)[V]) {
        unrolled<V>([&](int i) {
            const Coefficients<A>& lane = channel[i % LANES];
            dz[i] = (dz[i] - lane.offset - centred[i] * lane.tilt) * lane.scale;
        });
        store_rounded(walk.cursor(a.grad_input).at(spot), dz, spot.lanes);
    });
}

template <class T>
struct Totals {
    Layer<T> layer;
    Merging merging;
};

// A block owns a few channels, and reads each of their partials once.
template <class T>
KERNEL(4) batch_norm_sums(const Totals<T> a) {
    using A = Acc<T>;
    const Layer<T>& layer = a.layer;
    a.merging.template run<Sums<A>, A>(
        [&](Long part, Long c) { return layer.partials[part * layer.channels + c]; },
        [&](Long c, const Sums<A>& total) {
            const Sums<A> means = layer.conclude(c, total);
            if (layer.means) layer.means[c] = means.dz, layer.means[layer.channels + c] = means.product;
        });
}
