// Batch norm's forward pass, fused with an add and an activation.

#include "batch_norm/kernels/activation.cuh"
#include "batch_norm/kernels/walk.cuh"

// Sums of deviations from `centre`. Keeping the centre near the mean avoids cancellation, and the
// first sum then holds what rounding took from it.
template <class A>
struct alignas(16) Moments {
    A count, centre, sum, squares;
    static constexpr int BATCH = 4;  // sets that a fold merges at once, to share the search for their mean

    INLINE void add(A x) {  // The caller counts it.
        const A deviation = x - centre;
        sum += deviation, squares += deviation * deviation;
    }
    INLINE void move_to(A target) {
        const A shift = centre - target, moved = sum + count * shift;
        squares += shift * (sum + moved);
        centre = target, sum = moved;
    }
    INLINE A mean() const { return centre + sum * fast_reciprocal(greatest<A>(count, 1)); }
    INLINE void recentre() { move_to(mean()); }

    // Moves all sets to their common mean, and adds them up.
    template <int N>
    INLINE void merge(Moments (&others)[N]) {
        if (count == 0) centre = others[0].centre;
        A total = count, excess = sum;
        unrolled<N>([&](int i) {
            total += others[i].count;
            excess += others[i].sum + others[i].count * (others[i].centre - centre);
        });
        move_to(centre + excess * fast_reciprocal(greatest<A>(total, 1)));
        count = total;
        unrolled<N>([&](int i) {
            others[i].move_to(centre);
            sum += others[i].sum, squares += others[i].squares;
        });
    }
    INLINE void merge(const Moments& other) {
        Moments one[] = {other};
        merge(one);
    }
    INLINE Moments of_lane(int distance) const {
        return {from_lane(count, distance), from_lane(centre, distance), from_lane(sum, distance),
                from_lane(squares, distance)};
    }
    INLINE A squared_deviations() const { return greatest<A>(squares - sum * (sum / count), 0); }
};

// z = (x - mean) * scale + bias
template <class A>
struct Affine {
    A mean, scale, bias;
};

// The per-channel tensors and settings, which both kernels take.
template <class T>
struct Layer {
    using A = Acc<T>;

    Moments<A>* partials;
    A* stats;
    Vector<T> weight, bias, running_mean, running_var;
    Long* counter;
    double momentum, eps, slope;
    Long channels;
    INT as_image, cumulative;

    INLINE Affine<A> affine(Long c, A mean, A inverse_std) const {
        return {mean, inverse_std * weight.read(c, as_image, 1), bias.read(c, as_image)};
    }

    // These two compute in the type of their arguments, and round only what they store.
    template <class N>
    INLINE Affine<A> normalise(Long c, N mean, N variance, N count, bool saves) const {
        const A inverse_std = 1 / sqrt(variance + N(eps));
        if (saves) stats[c] = mean, stats[channels + c] = inverse_std, stats[2 * channels + c] = count;
        return affine(c, mean, inverse_std);
    }

    // If it `saves`, it writes a channel's batch statistics and moves the running ones toward them.
    template <class N>
    INLINE Affine<A> conclude(Long c, N count, N mean, N deviations, bool saves = true) const {
        if (saves && running_mean.data && count > 1) {  // No one process can check a joined batch's size.
            const N rate = cumulative ? 1 / N(*counter) : N(momentum);
            const N unbiased = deviations / (count - 1);
            const A old_mean = running_mean.read(c, as_image), old_var = running_var.read(c, as_image);
            running_mean.write(c, as_image, (1 - rate) * old_mean + rate * mean);
            running_var.write(c, as_image, (1 - rate) * old_var + rate * unbiased);
        }
        return normalise(c, mean, deviations / count, count, saves);
    }

    INLINE Affine<A> conclude(Long c, const Moments<A>& total, bool saves = true) const {
        return conclude(c, total.count, total.mean(), total.squared_deviations(), saves);
    }

    // Concludes from `gathered[processes, 3, C]`, in double so that every backend rounds alike.
    INLINE void join(Long c, const A* gathered, Long processes) const {
        const auto field = [&](Long process, int index) -> double {
            return gathered[(3 * process + index) * channels + c];
        };
        double count = 0, centre = 0, excess = 0, deviations = 0;
#pragma unroll 1
        for (Long p = 0; p < processes; ++p) {
            if (count == 0) centre = field(p, 1);
            count += field(p, 0), excess += field(p, 0) * (field(p, 1) - centre);
        }
        const double mean = centre + excess / count;
#pragma unroll 1
        for (Long p = 0; p < processes; ++p)
            deviations += field(p, 2) + field(p, 0) * (field(p, 1) - mean) * (field(p, 1) - mean);
        conclude(c, count, mean, deviations);
    }
};

template <class T>
struct Forward {
    const T *x, *residual;
    T* y;
    unsigned char* mask;
    Layer<T> layer;
    INT stage, activation;
    Tiling tiling;
    Strides residual_strides;
};

template <class T, int V, bool COLUMNS>
INLINE Moments<Acc<T>> measure(const Walk<T, V, COLUMNS>& walk, const T* x) {
    using A = Acc<T>;
    constexpr int LANES = Walk<T, V, COLUMNS>::LANES;
    Moments<A> moments[LANES] = {};
    const auto input = walk.cursor(x);
    walk.template sweep<4>(
        [&](const Spot& spot) {
            Pack<T, V> pack;
            input.load(pack, spot);
            return pack;
        },
        [&](const Spot& spot, const Pack<T, V>& pack) {
            A values[V];
            pack.get(values);
            if (V > 1 && spot.lanes == ALL_LANES<V> && moments[0].count > 0) {
                unrolled<V>([&](int i) { moments[i % LANES].add(values[i]); });
                unrolled<LANES>([&](int i) { moments[i].count += V / LANES; });
            } else if (spot.lanes) {
                unrolled<V>([&](int i) {
                    Moments<A>& lane = moments[i % LANES];
                    if (spot.lanes >> i & 1) {
                        if (lane.count == 0) lane.centre = values[i];
                        lane.add(values[i]), lane.count += 1;
                    }
                });
            }
        },
        [&](int batches) {  // The mean settles, so the centre follows it ever more rarely.
            const bool power_of_four = (batches & (batches - 1)) == 0 && batches & 0x55555555;
            if (power_of_four) unrolled<LANES>([&](int i) { moments[i].recentre(); });
        });
    return walk.tiling.fold(moments, fold_scratch<Moments<A>, A>());
}

// Records which of `z` are above zero. The 8 / V threads that share a byte pool their bits. A byte that
// straddles two planes has two owners, and each changes only its own bits, by integer atomics.
template <class A, int V>
INLINE void write_mask(unsigned char* byte, const A (&z)[V], unsigned lanes) {
    unsigned bits = 0;
    unrolled<V>([&](int i) { bits |= z[i] <= 0 ? 0 : 1u << i; });
    const int place = threadIdx.x % (8 / V) * V;
    bits = ((bits & lanes) | lanes << 8) << place;
#pragma unroll
    for (int distance = 1; distance < 8 / V; distance *= 2) bits |= from_lane(bits, distance);
    const unsigned owned = bits >> 8;
    if (place == 0 && owned == 0xff) {
        *byte = bits;
    } else if (place == 0 && owned) {
        const int within = misalignment(byte) % 4;
        unsigned* word = reinterpret_cast<unsigned*>(byte - within);
        atomicAnd(word, ~(owned << 8 * within));
        atomicOr(word, (bits & 0xff) << 8 * within);
    }
}

// A block owns a tile (see batch_norm_walk.cuh). REDUCE reads x once and writes a partial per slot.
// APPLY and FROZEN read x and the residual once and write y once. MERGE_AND_APPLY first merges the
// partials of its own channels. WHOLE does it all for channels that it owns entirely, and reads x the
// second time from cache.
template <class T, int V, bool COLUMNS>
KERNEL(COLUMNS && V > 1 ? 2 : 3) batch_norm_forward(const Forward<T> a) {
    using A = Acc<T>;
    constexpr int LANES = Walk<T, V, COLUMNS>::LANES;
    const Walk<T, V, COLUMNS> walk(a.tiling);
    const Layer<T>& layer = a.layer;
    Affine<A>* table = slot_table<Affine<A>>();
    const int c = walk.led_channel();

    if (a.stage != APPLY && a.stage != FROZEN) {
        Moments<A> total;
        if (a.stage == MERGE_AND_APPLY) {
            total = walk.merge_few(layer.partials + c);
        } else {
            total = measure(walk, a.x);
            if (layer.counter && blockIdx.x == 0 && threadIdx.x == 0) *layer.counter += 1;
        }
        if (a.stage == REDUCE) {
            if (walk.leads()) layer.partials[walk.partial_index()] = total;
            return;
        }
        if (walk.leads()) table[a.tiling.fold.slot()] = layer.conclude(c, total, walk.publishes());
    } else if (walk.leads()) {
        const bool saves = layer.stats && walk.publishes();
        table[a.tiling.fold.slot()] =
            a.stage == APPLY ? layer.affine(c, layer.stats[c], layer.stats[layer.channels + c])
                             : layer.normalise(c, layer.running_mean.read(c, layer.as_image),
                                               layer.running_var.read(c, layer.as_image), A(0), saves);
    }

    Affine<A> affine[LANES];
    walk.distribute(table, affine);
    struct Inputs {
        Pack<T, V> x, residual;
    };
    const A slope = layer.slope;
    const auto x = walk.cursor(a.x), skip = walk.cursor(a.residual, a.residual_strides);
    const auto y = walk.cursor(a.y);
    unsigned char* mask = a.mask + (walk.origin >> 3);
    walk.template sweep<4>(
        [&](const Spot& spot) {
            Inputs inputs;
            x.load(inputs.x, spot);
            if (a.residual) skip.load(inputs.residual, spot);
            return inputs;
        },
        [&](const Spot& spot, const Inputs& inputs) {
            A z[V], residual[V];
            inputs.x.get(z);
            unrolled<V>([&](int i) {
                const Affine<A>& lane = affine[i % LANES];
                z[i] = (z[i] - lane.mean) * lane.scale + lane.bias;
            });
            if (a.residual) {
                inputs.residual.get(residual);
                unrolled<V>([&](int i) { z[i] += residual[i]; });
            }
            if (V > 1 && a.mask) write_mask(advance(mask, walk.mask_bit(spot) >> 3), z, spot.lanes);
            activate(z, a.activation, slope);
            store_rounded(y.at(spot), z, spot.lanes);
        },
        [](int) {});
}

template <class T>
struct Statistics {
    const Acc<T>* gathered;  // [processes, 3, C]: read in place of the partials, if given
    Acc<T>* local;           // [3, C]: written in place of the statistics, if given
    Layer<T> layer;
    Merging merging;
};

// A block owns a few channels, and reads each of their partials once.
template <class T>
KERNEL(4) batch_norm_statistics(const Statistics<T> a) {
    using A = Acc<T>;
    const Long channels = a.layer.channels;
    if (a.gathered) {  // There are few, so a thread takes a channel.
        const Long c = Long(blockIdx.x) * a.merging.fold.slots + threadIdx.x;
        if (threadIdx.x < a.merging.fold.slots && c < channels) a.layer.join(c, a.gathered, a.merging.parts);
        return;
    }
    a.merging.template run<Moments<A>, A>(
        [&](Long part, Long c) { return a.layer.partials[part * channels + c]; },
        [&](Long c, const Moments<A>& total) {
            if (a.local) {
                a.local[c] = total.count, a.local[channels + c] = total.mean();
                a.local[2 * channels + c] = total.squared_deviations();
            } else {
                a.layer.conclude(c, total);
            }
        });
}
