// Batch norm's forward pass: z = (x - mean) * scale + bias, and then the epilogue (see epilogue.cuh).
//
// `batch_norm_forward` does all the work on images, in the stages that plan.py describes.
// `batch_norm_statistics` merges the partials between two of those stages, where there are many.

#include "batch_norm/kernels/epilogue.cuh"
#include "batch_norm/kernels/moments.cuh"

// A channel's entry in the block's table. scale = weight / sqrt(variance + eps).
template <class A>
struct ForwardCoefficients {
    A mean, scale, bias;
};

// The per-channel tensors and the settings, which both kernels take. In the methods, `stores` says whether
// the calling thread is the one that writes this channel's results to global memory.
template <class T>
struct ForwardLayer {
    using A = Acc<T>;

    Moments<A>* partials;  // [partial_count, C]
    A* stats;              // [3, C]: mean, inverse standard deviation and count, for the backward pass
    PerChannel<T> weight, bias, slopes, running_mean, running_var;
    Long* counter;  // num_batches_tracked
    double momentum, eps, slope;
    Long channels;
    INT has_image_dtype;  // see `PerChannel`
    INT cumulative;   // whether the momentum is 1 / counter, as with torch's momentum=None

    INLINE ForwardCoefficients<A> coefficients(Long c, A mean, A inverse_std) const {
        return {mean, inverse_std * weight.read(c, has_image_dtype, /*if_absent=*/1),
                bias.read(c, has_image_dtype)};
    }

    // The next two compute in N, the type of their arguments, and round only what they store.

    // Writes `stats`, and returns the coefficients.
    template <class N>
    INLINE ForwardCoefficients<A> from_variance(Long c, N mean, N variance, N count, bool stores) const {
        const A inverse_std = 1 / sqrt(variance + N(eps));
        if (stores) stats[c] = mean, stats[channels + c] = inverse_std, stats[2 * channels + c] = count;
        return coefficients(c, mean, inverse_std);
    }

    // Finishes a channel in training: it also moves the running statistics toward those of the batch.
    template <class N>
    INLINE ForwardCoefficients<A> finish(Long c, N count, N mean, N squared_deviations,
                                         bool stores = true) const {
        // One value has no unbiased variance. The host rejects such a batch, but it cannot know the size of a
        // batch that spans processes.
        if (stores && running_mean.data && count > 1) {
            const N rate = cumulative ? 1 / N(*counter) : N(momentum);
            const N unbiased = squared_deviations / (count - 1);
            const A old_mean = running_mean.read(c, has_image_dtype);
            const A old_var = running_var.read(c, has_image_dtype);
            running_mean.write(c, has_image_dtype, (1 - rate) * old_mean + rate * mean);
            running_var.write(c, has_image_dtype, (1 - rate) * old_var + rate * unbiased);
        }
        return from_variance(c, mean, squared_deviations / count, count, stores);
    }

    INLINE ForwardCoefficients<A> finish(Long c, const Moments<A>& total, bool stores = true) const {
        return finish(c, total.count, total.mean(), total.squared_deviations(), stores);
    }

    // Finishes a channel from the statistics of all processes, `gathered[processes, 3, C]`. It computes in
    // double, so that every backend rounds to the same result.
    INLINE void finish_distributed(Long c, const A* gathered, Long processes) const {
        enum { COUNT, MEAN, SQUARED_DEVIATIONS };
        const auto read = [&](Long process, int field) -> double {
            return gathered[(3 * process + field) * channels + c];
        };
        // The centre is the mean of the first process that has any values.
        double count = 0, centre = 0, sum = 0, squared_deviations = 0;
#pragma unroll 1
        for (Long p = 0; p < processes; ++p) {
            if (count == 0) centre = read(p, MEAN);
            count += read(p, COUNT), sum += read(p, COUNT) * (read(p, MEAN) - centre);
        }
        const double mean = centre + sum / count;
#pragma unroll 1
        for (Long p = 0; p < processes; ++p)
            squared_deviations += read(p, SQUARED_DEVIATIONS) +
                                  read(p, COUNT) * (read(p, MEAN) - mean) * (read(p, MEAN) - mean);
        finish(c, count, mean, squared_deviations);
    }
};

template <class T, class Y>
struct ForwardArgs {
    const T* x;
    const Y *residual, *image_scale;
    Y* y;
    unsigned char* mask;  // one bit for each element of y, set where ReLU let its input through
    ForwardLayer<T> layer;
    INT stage;
    EpiloguePlan epilogue;
    WalkPlan walk;
    Strides residual_strides;
};

// Sets the mask's bit for each valid element of `z` that is positive or NaN. The whole warp must call it.
//
// A byte covers 8 / V neighbouring threads, which combine their bits by shuffles. One register carries both
// the values, in bits 0 to 7, and which of them are valid, in bits 8 to 15. If all 8 are valid, the first of
// those threads stores the byte. Otherwise the byte lies at the end of a plane, and another block may own the
// rest. Each then clears and sets only its own bits, with integer atomics on the surrounding 4-byte word.
template <class A, int V>
INLINE void write_mask(unsigned char* byte, const A (&z)[V], unsigned valid) {
    unsigned bits = 0;
    unrolled<V>([&](int i) { bits |= z[i] <= 0 ? 0 : 1u << i; });
    const int first_bit = threadIdx.x % (8 / V) * V;
    bits = ((bits & valid) | valid << 8) << first_bit;
#pragma unroll
    for (int distance = 1; distance < 8 / V; distance *= 2) bits |= shuffle_xor(bits, distance);
    const unsigned owned = bits >> 8;
    if (first_bit == 0 && owned == 0xff) {
        *byte = bits;
    } else if (first_bit == 0 && owned) {
        const int byte_in_word = misalignment(byte) % 4;
        unsigned* word = reinterpret_cast<unsigned*>(byte - byte_in_word);
        atomicAnd(word, ~(owned << 8 * byte_in_word));
        atomicOr(word, (bits & 0xff) << 8 * byte_in_word);
    }
}

// A block owns a tile (see walk.cuh). It first finds its channels' coefficients, in a way that depends on the
// stage. Every stage but REDUCE then reads x and the residual once, and writes y once.
//
//     REDUCE           Reads x once, writes a partial for each segment, and stops.
//     APPLY            Takes the statistics that `batch_norm_statistics` wrote.
//     MERGE_AND_APPLY  Merges the partials of its own channels.
//     SINGLE_LAUNCH    Owns entire channels, and reads x twice, the second time from cache.
//     NO_REDUCTION     Takes the running statistics.
//
// The vectorized column walk keeps V sets of coefficients in each thread, so it is given more registers.
template <class T, class Y, int V, bool BY_COLUMNS, bool EXTENDED>
KERNEL(BY_COLUMNS && V > 1 ? 2 : 3) batch_norm_forward(const ForwardArgs<T, Y> args) {
    using A = Acc<T>;
    constexpr int CHANNELS = Walk<T, V, BY_COLUMNS>::THREAD_CHANNELS;
    const Walk<T, V, BY_COLUMNS> walk(args.walk);
    const ForwardLayer<T>& layer = args.layer;
    const BlockReduction& teams = args.walk.reduction;
    ForwardCoefficients<A>* table = segment_table<ForwardCoefficients<A>>();
    const int c = walk.team_channel();
    const int stage = sizeof(Y) > sizeof(T) ? NO_REDUCTION : args.stage;  // A constant removes the others.

    if (stage != APPLY && stage != NO_REDUCTION) {
        Moments<A> total;
        if (stage == MERGE_AND_APPLY) {
            total = walk.merge_partials(layer.partials + c);
        } else {
            total = tile_moments(walk, args.x);
            if (layer.counter && blockIdx.x == 0 && threadIdx.x == 0) *layer.counter += 1;
        }
        if (stage == REDUCE) {
            if (walk.is_leader()) layer.partials[walk.partial_index()] = total;
            return;
        }
        if (walk.is_leader()) table[teams.team_segment()] = layer.finish(c, total, walk.is_channel_writer());
    } else if (walk.is_leader()) {
        const bool stores = layer.stats && walk.is_channel_writer();
        table[teams.team_segment()] =
            stage == APPLY
                ? layer.coefficients(c, layer.stats[c], layer.stats[layer.channels + c])
                : layer.from_variance(c, layer.running_mean.read(c, layer.has_image_dtype),
                                      layer.running_var.read(c, layer.has_image_dtype), /*count=*/A(0),
                                      stores);
    }

    const Slopes<T, CHANNELS, EXTENDED> slopes(walk, layer, args.epilogue);
    ForwardCoefficients<A> coefficients[CHANNELS];
    walk.read_table(table, coefficients);
    struct Inputs {
        Vector<T, V> x;
        Vector<Y, V> residual;
        Vector<Y, 1> scale;
    };
    const ImageScale<T, Y, V, BY_COLUMNS, EXTENDED> image_scale(walk, args.epilogue, args.image_scale);
    const bool activation_first = EXTENDED && args.epilogue.activation_first;
    const auto x = walk.cursor(args.x);
    const auto residual = walk.cursor(args.residual, args.residual_strides);
    const auto y = walk.cursor(args.y);
    unsigned char* mask = args.mask + (walk.origin >> 3);
    constexpr int UNROLL = V > VECTOR_SIZE<Y> ? 2 : 4;  // 8 floats of the residual take twice the registers.
    walk.template for_each_access<UNROLL>(
        [&](const Access& access) {
            Inputs inputs;
            x.load(inputs.x, access);
            if (args.residual) residual.load(inputs.residual, access);
            inputs.scale = image_scale.load(access);
            return inputs;
        },
        [&](const Access& access, const Inputs& inputs) {
            A z[V];
            inputs.x.get(z);
            unrolled<V>([&](int i) {
                const ForwardCoefficients<A>& channel = coefficients[i % CHANNELS];
                z[i] = (z[i] - channel.mean) * channel.scale + channel.bias;
            });
            const auto scale_and_add = [&] {
                image_scale.multiply(z, access, inputs.scale);
                if (!args.residual) return;
                A addend[V];
                inputs.residual.get(addend);
                unrolled<V>([&](int i) { z[i] += addend[i]; });
            };
            if (!activation_first) scale_and_add();
            if (V > 1 && args.mask) write_mask(advance(mask, walk.mask_bit(access) >> 3), z, access.valid);
            activate<EXTENDED>(z, args.epilogue.activation, slopes);
            if (EXTENDED && activation_first) scale_and_add();
            store_rounded(y.address(access), z, access.valid);
        },
        [](int) {});
}

// SyncBatchNorm launches this kernel twice, with an all-gather in between: first with `local`, and then with
// `gathered`. The three rows of both are the count, the mean and the sum of squared deviations.
template <class T>
struct StatisticsArgs {
    const Acc<T>* gathered;  // [processes, 3, C]. If it is given, it is read instead of the partials.
    Acc<T>* local;           // [3, C]. If it is given, it is written instead of finishing the channels.
    ForwardLayer<T> layer;
    MergePlan merge;
};

// A block owns a few channels. It reads each of their partials once, and finishes them.
template <class T>
KERNEL(4) batch_norm_statistics(const StatisticsArgs<T> args) {
    using A = Acc<T>;
    const Long channels = args.layer.channels;
    if (args.gathered) {  // There are few processes, so one thread takes a whole channel.
        const Long c = Long(blockIdx.x) * args.merge.reduction.segments + threadIdx.x;
        if (threadIdx.x < args.merge.reduction.segments && c < channels)
            args.layer.finish_distributed(c, args.gathered, /*processes=*/args.merge.partial_count);
        return;
    }
    args.merge.template run<Moments<A>, A>(
        [&](Long i, Long c) { return args.layer.partials[i * channels + c]; },
        [&](Long c, const Moments<A>& total) {
            if (args.local) {
                args.local[c] = total.count, args.local[channels + c] = total.mean();
                args.local[2 * channels + c] = total.squared_deviations();
            } else {
                args.layer.finish(c, total);
            }
        });
}
