// Group norm's forward pass: z = (x - mean) * inverse_std * weight + bias, and then the epilogue (see
// epilogue.cuh). Each group of each image has its own mean and inverse standard deviation.
//
// `group_norm_forward` does all the work on images, in the stages that plan.py describes.
// `group_norm_statistics` merges the partials where there are many, and updates the running statistics.

#include "common/totals.cuh"
#include "group_norm/kernels/epilogue.cuh"
#include "group_norm/kernels/operand.cuh"

template <class A>
struct Statistics {
    A mean, inverse_std;
};

// The per-group and per-channel tensors and the settings, which both kernels take.
template <class T>
struct ForwardLayer {
    using A = Acc<T>;

    Moments<A>* partials;  // [partial_count, N * groups]
    A* stats;              // [2, N * groups]: the mean and the inverse standard deviation
    A* variances;          // [N * groups], unbiased. Only the running statistics need them.
    PerChannel<T> weight, bias, slopes, running_mean, running_var;
    double momentum, eps, slope;
    Long all_groups;  // N * groups
    INT partial_count;
    INT has_image_dtype;  // see `PerChannel`

    // `group` is an index into [N, groups]. `stores` says whether this thread is to write its results.
    INLINE Statistics<A> from_variance(Long group, A mean, A variance, bool stores) const {
        const A inverse_std = 1 / sqrt(variance + A(eps));
        if (stores && stats) stats[group] = mean, stats[all_groups + group] = inverse_std;
        return {mean, inverse_std};
    }

    INLINE Statistics<A> finish(Long group, const Moments<A>& total, bool stores = true) const {
        const A squared_deviations = total.squared_deviations();
        if (stores && variances) variances[group] = squared_deviations / (total.count - 1);
        return from_variance(group, total.mean(), squared_deviations / total.count, stores);
    }
};

template <class T, class Y>
struct ForwardArgs {
    const T* x;
    const Y* residual;
    Y* y;
    unsigned char* mask;
    ForwardLayer<T> layer;
    INT stage;
    EpiloguePlan epilogue;
    SweepPlan sweep;
    OperandPlan x_plan, residual_plan, y_plan;
};

// Sweeps over x once. Each leader gets the moments of its segment. Only SINGLE_LAUNCH has a residual here,
// and loads it along with x to save a wait.
template <class T, class Y>
INLINE Moments<Acc<T>> segment_moments(const Sweep& sweep, const Operand<T>& x, const Operand<Y>& residual) {
    using A = Acc<T>;
    Moments<A> moments = {};
    // The mean moves less and less as values accumulate, so recentre only after 8, 64, 512, ... of them.
    A recentring_count = STEP_PIXELS;
    sweep.for_each_chunk([&](const Chunk& chunk, bool) {
        x.load(chunk), residual.load(chunk);
        const ChannelView<T> pixels = x.view(chunk);
        sweep.for_each_step(chunk, [&](const Step& step) {
            if (step.is_empty()) return;
            if (moments.count == 0) moments.centre = pixels.elements(step).first();
            A values[STEP_PIXELS];
            pixels.read(values, step, /*filler=*/moments.centre);
            unrolled<STEP_PIXELS>([&](int i) { moments.add(values[i]); });
            moments.count += min_of(step.left, STEP_PIXELS);
            if (moments.count >= recentring_count) moments.recentre(), recentring_count *= 8;
        });
    });
    return reduce_over_block<A>(sweep.plan.reduction, moments);
}

// A block owns some chunks of a few channels of one image (see sweep.cuh). It first finds its groups'
// statistics, in a way that depends on the stage. Every stage but REDUCE then reads x and the residual once,
// and writes y once.
//
//     REDUCE           Reads x once, writes a partial for each segment, and stops.
//     APPLY            Takes the statistics that `group_norm_statistics` wrote.
//     MERGE_AND_APPLY  Merges the partials of its own groups.
//     SINGLE_LAUNCH    Owns entire groups, as one chunk. That stays in shared memory, so x is read only once.
//     NO_REDUCTION     Takes the running statistics.
template <class T, class Y>
KERNEL(3) group_norm_forward(const ForwardArgs<T, Y> args) {
    using A = Acc<T>;
    const ForwardLayer<T>& layer = args.layer;
    const Sweep sweep(args.sweep);
    const Operand<T> x = {args.x, args.x_plan, sweep};
    const Operand<Y> residual = {args.residual, args.residual_plan, sweep}, y = {args.y, args.y_plan, sweep};
    const ReluMask mask = {args.mask, args.x_plan.staging, sweep};
    const Parameters<A> channel(layer, args.epilogue, sweep.channel());

    Moments<A> total = {};
    if (args.stage == REDUCE || args.stage == SINGLE_LAUNCH) {
        total = segment_moments(sweep, x, residual);
        if (args.stage == REDUCE) {
            if (sweep.is_leader()) layer.partials[sweep.partial_index(layer.all_groups)] = total;
            return;
        }
    }

    const auto find_statistics = [&]() -> Statistics<A> {
        const Long group = sweep.group_index(sweep.segment());
        if (args.stage == APPLY) return {layer.stats[group], layer.stats[layer.all_groups + group]};
        if (args.stage == NO_REDUCTION) {  // Only an instance norm has this stage, so a group is a channel.
            const int c = sweep.channel();
            const bool stores = sweep.active && sweep.row == 0 && sweep.is_first_of_group();
            return layer.from_variance(group, layer.running_mean.read(c, layer.has_image_dtype),
                                       layer.running_var.read(c, layer.has_image_dtype), stores);
        }
        if (args.stage == MERGE_AND_APPLY)
            total = sweep.merge_partials(layer.partials, layer.partial_count, layer.all_groups);
        Statistics<A> result = {};
        if (sweep.is_leader())
            result = layer.finish(sweep.group_index(sweep.team_segment()), total, sweep.is_first_of_group());
        return sweep.broadcast(result);
    };

    Statistics<A> group = {};
    sweep.for_each_chunk([&](const Chunk& chunk, bool is_first) {
        if (args.stage != SINGLE_LAUNCH) x.load(chunk), residual.load(chunk);
        if (is_first) group = find_statistics();  // while the copies are in flight
        const A scale = group.inverse_std * channel.weight;
        const ChannelView<T> x_pixels = x.view(chunk);
        const ChannelView<Y> residual_pixels = residual.view(chunk), y_pixels = y.view(chunk);
        sweep.for_each_step(chunk, [&](const Step& step) {
            unsigned passed = 0;
            if (!step.is_empty()) {
                A z[STEP_PIXELS];
                x_pixels.read(z, step);
                unrolled<STEP_PIXELS>([&](int i) { z[i] = (z[i] - group.mean) * scale + channel.bias; });
                const auto add_residual = [&] {
                    A addend[STEP_PIXELS];
                    residual_pixels.read(addend, step);
                    unrolled<STEP_PIXELS>([&](int i) { z[i] += addend[i]; });
                };
                if (args.residual && !args.epilogue.activation_first) add_residual();
                if (args.mask) unrolled<STEP_PIXELS>([&](int i) { passed |= z[i] <= 0 ? 0 : 1u << i; });
                channel.activate(z, args.epilogue.activation);
                if (args.residual && args.epilogue.activation_first) add_residual();
                y_pixels.write(z, step);
            }
            if (args.mask) mask.write(passed, chunk, step);
        });
        y.store(chunk);
        __syncthreads();  // y may lie where the next chunk's input goes.
    });
}

template <class T>
struct StatisticsArgs {
    ForwardLayer<T> layer;
    MergePlan merge;
};

// With partials, a block owns a few groups. It reads each of their partials once, and finishes them.
//
// Without, it owns a few channels of an instance norm. It reads their statistics in every image once, and
// moves the running statistics toward the means of those.
template <class T>
KERNEL(4) group_norm_statistics(const StatisticsArgs<T> args) {
    using A = Acc<T>;
    const ForwardLayer<T>& layer = args.layer;
    const Long columns = args.merge.channels;
    if (layer.partials) {
        return args.merge.template run<Moments<A>, A>(
            [&](Long i, Long group) { return layer.partials[i * columns + group]; },
            [&](Long group, const Moments<A>& total) { layer.finish(group, total); });
    }
    using Pair = Sums<A, /*EXTENDED=*/false>;
    const auto blend = [&](const PerChannel<T>& running, Long c, A sum) {
        const A rate = layer.momentum, old = running.read(c, layer.has_image_dtype);
        running.write(c, layer.has_image_dtype, (1 - rate) * old + rate * (sum / args.merge.partial_count));
    };
    args.merge.template run<Pair, A>(
        [&](Long n, Long c) { return Pair{layer.stats[n * columns + c], layer.variances[n * columns + c]}; },
        [&](Long c, const Pair& sums) {
            blend(layer.running_mean, c, sums.of[0]), blend(layer.running_var, c, sums.of[1]);
        });
}
