// Group norm's backward pass. The forward pass was xhat = (x - mean) * inverse_std, z = xhat * weight + bias,
// and then the epilogue (see epilogue.cuh). The activation's input v is z + residual or, with
// `activation_first`, z:
//
//     dz            = grad_output * activation'(v)
//     grad_residual = dz                                if the activation comes last
//
// The parameters' gradients are sums over a channel, in all images:
//
//     grad_bias   = sum(dz)
//     grad_weight = sum(dz * xhat)
//     grad_slopes = sum(v > 0 ? 0 : v * grad_output)    for PReLU
//
// grad_input takes means over a group, in one image. With dxhat = dz * weight:
//
//     grad_input = (dxhat - mean(dxhat) - xhat * mean(dxhat * xhat)) * inverse_std      in training
//     grad_input = dxhat * inverse_std                                                  otherwise
//
// A thread keeps one channel, so the same sums serve both: for the group, it multiplies them by its weight.
//
// `group_norm_backward` does all the work on images, in the stages that plan.py describes. `group_norm_sums`
// merges the partials, where no later stage does.

#include "common/totals.cuh"
#include "group_norm/kernels/epilogue.cuh"
#include "group_norm/kernels/operand.cuh"

// The sums of dz and dz * xhat and the slope's gradient, and the sums of dxhat and dxhat * xhat.
template <class A>
using ChannelSums = Sums<A, /*EXTENDED=*/true>;
template <class A>
using GroupSums = Sums<A, /*EXTENDED=*/false>;

// What a group's means take from its gradients in training. With scale = inverse_std * weight,
// grad_input = dz * scale - ((x - mean) * projection + offset).
template <class A>
struct Correction {
    A offset, projection;
};

// The per-group and per-channel tensors and the settings, which both kernels take.
template <class T>
struct BackwardLayer {
    using A = Acc<T>;

    GroupSums<A>* group_partials;      // [partial_count, N * groups]
    GroupSums<A>* group_sums;          // [N * groups]
    Sums<A, false>* channel_partials;  // [N * splits, C]
    A* slope_partials;                 // the same. They are apart so that only PReLU takes memory for them.
    const A* stats;                    // [2, N * groups]: the mean and the inverse standard deviation
    PerChannel<T> weight, bias, slopes, grad_weight, grad_bias, grad_slopes;
    double slope;     // of LEAKY_RELU, where there are no `slopes`
    Long all_groups;  // N * groups
    INT partial_count;
    INT has_image_dtype;  // see `PerChannel`

    INLINE void write_gradients(Long c, const ChannelSums<A>& total) const {
        grad_bias.write(c, has_image_dtype, total.of[DZ]);
        grad_weight.write(c, has_image_dtype, total.of[PRODUCT]);
        grad_slopes.write(c, has_image_dtype, total.of[SLOPE]);
    }

    INLINE void write_partial(Long index, const ChannelSums<A>& total) const {
        channel_partials[index] = {total.of[DZ], total.of[PRODUCT]};
        if (slope_partials) slope_partials[index] = total.of[SLOPE];
    }
    INLINE ChannelSums<A> read_partial(Long index) const {
        const Sums<A, false> pair = channel_partials[index];
        return {pair.of[DZ], pair.of[PRODUCT], slope_partials ? slope_partials[index] : 0};
    }

    // The work of a block that owns a few channels: it adds up their partials, in a fixed order.
    INLINE void merge_channels(const MergePlan& merge, unsigned block) const {
        merge.template run<ChannelSums<A>, A>(
            [&](Long i, Long c) { return read_partial(i * merge.channels + c); },
            [&](Long c, const ChannelSums<A>& total) { write_gradients(c, total); }, block);
    }
};

// The activation's derivative has three possible sources: ReLU's bit mask, ReLU's output, or v, which is then
// recomputed from x and the residual. The output and the residual are never both needed, so one pointer,
// `extra`, serves for either.
template <class T, class Y>
struct BackwardArgs {
    const Y* grad_output;
    const T* x;
    const Y* extra;
    const unsigned char* mask;
    T* grad_input;
    Y* grad_residual;
    BackwardLayer<T> layer;
    INT stage;
    EpiloguePlan epilogue;
    INT extra_is_output;  // and not the residual
    INT training;
    INT sums_groups, sums_channels, sums_slopes;  // which sums some result needs
    INT channel_blocks;                           // of `channel_merge`, if this launch is to do it
    SweepPlan sweep;
    BlockReduction channel_reduction;
    MergePlan channel_merge;
    OperandPlan grad_plan, x_plan, extra_plan, grad_input_plan, grad_residual_plan;
};

// Reduces the threads' sums over the block, and writes the results for the channels. Each leader gets the
// sums of its segment.
template <class T, class Y, class A>
INLINE GroupSums<A> reduce_sums(const BackwardArgs<T, Y>& args, const Sweep& sweep, const ChannelSums<A>& own,
                                A weight) {
    const BackwardLayer<T>& layer = args.layer;
    if (args.sums_channels) {
        const BlockReduction& teams = args.channel_reduction;
        const ChannelSums<A> total = reduce_over_block<A>(teams, own);
        if (teams.rank() == 0 && teams.team_segment() < sweep.channels) {
            const int c = sweep.first_channel + teams.team_segment();
            const Long row = sweep.image * args.sweep.splits.value + sweep.split;
            if (layer.channel_partials) layer.write_partial(row * args.sweep.channels + c, total);
            else layer.write_gradients(c, total);  // There is one image, and one split.
        }
        __syncthreads();  // The scratch is used again.
    }
    if (!args.sums_groups) return {};
    const GroupSums<A> weighted = {own.of[DZ] * weight, own.of[PRODUCT] * weight};
    return reduce_over_block<A>(args.sweep.reduction, weighted);
}

// Turns a step of grad_output into dz, in place. `centred` is x - mean, and `scale` is inverse_std * weight.
// For PReLU it also adds to the slope's gradient in `sums`.
template <class T, class Y, class A>
INLINE void recompute_dz(A (&grad)[STEP_PIXELS], const A (&centred)[STEP_PIXELS],
                         const BackwardArgs<T, Y>& args, const Parameters<A>& channel, A scale,
                         const ChannelView<Y>& extra, const Step& step, ChannelSums<A>& sums) {
    A v[STEP_PIXELS];
    unrolled<STEP_PIXELS>([&](int i) { v[i] = centred[i] * scale + channel.bias; });
    if (args.extra) {  // ReLU's output can stand in for v, since it is positive where v is.
        A values[STEP_PIXELS];
        extra.read(values, step);
        unrolled<STEP_PIXELS>([&](int i) { v[i] = args.extra_is_output ? values[i] : v[i] + values[i]; });
    }
    if (args.sums_slopes)
        unrolled<STEP_PIXELS>([&](int i) { sums.of[SLOPE] += v[i] > 0 ? 0 : v[i] * grad[i]; });
    channel.differentiate(grad, v, args.epilogue.activation);
}

// A block owns some chunks of a few channels of one image (see sweep.cuh). There are two sweeps, each of
// which reads the inputs once. The first takes the sums, and writes the gradients that need no sums:
// grad_residual, and outside training grad_input. The second writes grad_input in training.
//
//     REDUCE           The first sweep. It writes a partial for each segment, and one for each channel.
//     APPLY            The second sweep, with the sums that `group_norm_sums` wrote.
//     MERGE_AND_APPLY  The second sweep, after merging the partials of its own groups. The first few blocks
//                      also merge those of some channels, and write the parameters' gradients.
//     SINGLE_LAUNCH    Both, over entire groups. They stay in shared memory, so each input is read only once.
//     NO_REDUCTION     The first sweep, whose sums nobody needs.
template <class T, class Y>
KERNEL(2) group_norm_backward(const BackwardArgs<T, Y> args) {
    using A = Acc<T>;
    const BackwardLayer<T>& layer = args.layer;
    const Sweep sweep(args.sweep);
    const Operand<Y> grad = {args.grad_output, args.grad_plan, sweep};
    const Operand<T> x = {args.x, args.x_plan, sweep};
    const Operand<Y> extra = {args.extra, args.extra_plan, sweep};
    const Operand<T> grad_input = {args.grad_input, args.grad_input_plan, sweep};
    const Operand<Y> grad_residual = {args.grad_residual, args.grad_residual_plan, sweep};
    const ReluMask mask = {args.mask, args.x_plan.staging, sweep};
    const Long group = sweep.group_index(sweep.segment());
    const A mean = layer.stats[group], inverse_std = layer.stats[layer.all_groups + group];
    const Parameters<A> channel(layer, args.epilogue, sweep.channel());
    const A scale = inverse_std * channel.weight;
    const int activation = args.epilogue.activation;
    // A single launch leaves dz in grad_output's place for its second sweep, unless that would round it.
    const bool keeps_dz = args.stage == SINGLE_LAUNCH && (sizeof(Y) == sizeof(A) || activation <= RELU6);

    GroupSums<A> total = {};  // of a leader's segment
    // Between the sweeps: finish the groups' sums, and this block's share of the parameters' gradients.
    const auto finish_sums = [&]() -> Correction<A> {
        if (args.stage == MERGE_AND_APPLY)
            total = sweep.merge_partials(layer.group_partials, layer.partial_count, layer.all_groups);
        const GroupSums<A> sums = args.stage == APPLY ? layer.group_sums[group] : sweep.broadcast(total);
#pragma unroll 1
        for (unsigned block = blockIdx.x; block < args.channel_blocks; block += gridDim.x) {
            layer.merge_channels(args.channel_merge, block);
            __syncthreads();
        }
        const A factor = inverse_std / A(args.sweep.plane_size * args.sweep.group_size);
        return {sums.of[DZ] * factor, sums.of[PRODUCT] * factor * inverse_std};
    };

    // The two sweeps are turns of one loop, so that the epilogue is compiled only once. The first sums, and the
    // second writes grad_input. A single launch takes both turns, and any other stage only one of them.
#pragma unroll 1
    for (int turn = args.stage == APPLY || args.stage == MERGE_AND_APPLY;; ++turn) {
        const bool is_second = turn > 0;
        const bool has_epilogue = activation != IDENTITY && !(keeps_dz && is_second);
        const bool writes_grad_input = args.grad_input && (is_second || !args.training);
        const bool writes_grad_residual = args.grad_residual && !is_second;
        ChannelSums<A> sums = {};
        Correction<A> correction = {};
        sweep.for_each_chunk([&](const Chunk& chunk, bool is_first_chunk) {
            if (args.stage != SINGLE_LAUNCH || !is_second) grad.load(chunk), x.load(chunk), extra.load(chunk);
            if (is_second && is_first_chunk) correction = finish_sums();  // while the copies are in flight
            const ChannelView<T> x_pixels = x.view(chunk), grad_input_pixels = grad_input.view(chunk);
            const ChannelView<Y> grad_pixels = grad.view(chunk), extra_pixels = extra.view(chunk);
            const ChannelView<Y> grad_residual_pixels = grad_residual.view(chunk);
            sweep.for_each_step(chunk, [&](const Step& step) {
                if (step.is_empty()) return;
                // The fillers make dz and x - mean zero after the step's last pixel.
                A dz[STEP_PIXELS], centred[STEP_PIXELS];
                grad_pixels.read(dz, step);
                x_pixels.read(centred, step, /*filler=*/mean);
                unrolled<STEP_PIXELS>([&](int i) { centred[i] -= mean; });
                if (has_epilogue) {
                    if (args.mask) mask.apply(dz, chunk, step);
                    else recompute_dz(dz, centred, args, channel, scale, extra_pixels, step, sums);
                    if (keeps_dz) grad_pixels.write(dz, step);
                }
                if (is_second) {
                    unrolled<STEP_PIXELS>([&](int i) {
                        dz[i] = dz[i] * scale - (centred[i] * correction.projection + correction.offset);
                    });
                } else {
                    unrolled<STEP_PIXELS>(
                        [&](int i) { sums.of[DZ] += dz[i], sums.of[PRODUCT] += dz[i] * centred[i]; });
                    if (writes_grad_residual) grad_residual_pixels.write(dz, step);
                    if (!writes_grad_input) return;
                    unrolled<STEP_PIXELS>([&](int i) { dz[i] *= scale; });
                }
                grad_input_pixels.write(dz, step);
            });
            if (writes_grad_residual) grad_residual.store(chunk);
            if (writes_grad_input) grad_input.store(chunk);
            __syncthreads();  // An output may lie where the next chunk's input goes.
        });
        if (is_second || args.stage == NO_REDUCTION) return;

        sums.of[PRODUCT] *= inverse_std;
        total = reduce_sums(args, sweep, sums, channel.weight);
        if (args.stage == SINGLE_LAUNCH) continue;
        if (args.sums_groups && sweep.is_leader())
            layer.group_partials[sweep.partial_index(layer.all_groups)] = total;
        return;
    }
}

template <class T>
struct SumsArgs {
    BackwardLayer<T> layer;
    INT group_blocks;
    MergePlan group_merge, channel_merge;
};

// Each of the first `group_blocks` blocks owns a few groups, and writes their sums. Each of the others owns a
// few channels, and writes their parameters' gradients. Every partial is read once.
template <class T>
KERNEL(4) group_norm_sums(const SumsArgs<T> args) {
    using A = Acc<T>;
    const BackwardLayer<T>& layer = args.layer;
    if (blockIdx.x >= args.group_blocks)
        return layer.merge_channels(args.channel_merge, blockIdx.x - args.group_blocks);
    args.group_merge.template run<GroupSums<A>, A>(
        [&](Long i, Long group) { return layer.group_partials[i * layer.all_groups + group]; },
        [&](Long group, const GroupSums<A>& total) { layer.group_sums[group] = total; });
}
