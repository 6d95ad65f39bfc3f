// Cross-entropy with a label at each pixel. A channel is a class, and T is the logits' type.
//
// With p = softmax(x), a pixel's loss is -sum(share * log(p)), and its gradient p * sum(share) - share. Its
// label has a share of 1 - smoothing. Every class, the label too, has another smoothing / C. Each share is
// multiplied by its class's weight. With 4 classes, label 1, smoothing 0.2 and no weights:
//
//     share   0.05   0.85   0.05   0.05

#include "common/norm.cuh"
#include "common/reduction.cuh"
#include "common/totals.cuh"
#include "cross_entropy/labelled_pixels.cuh"
#include "softmax/exponentials.cuh"

// An optional tensor with the loss's type, which under autocast is float32 for half logits. As with a norm's
// parameters, that is a run-time choice, so it takes no further kernels.
template <class T>
using LossValues = PerChannel<T>;

// The sum of some pixels' losses, and of their labels' weights.
enum { LOSS, WEIGHT };
template <class T>
using LossSums = Sums<Acc<T>, /*EXTENDED=*/false>;

template <class Value>
INLINE Value* shared_as() {
    return reinterpret_cast<Value*>(shared_memory());
}

INLINE float not_a_number() { return __uint_as_float(0x7fffffffu); }

// The fast one is off by up to 2e-7, which only float32 logits would notice.
template <class T>
INLINE Acc<T> logarithm(Acc<T> x) {
    return sizeof(T) == 2 ? fast_log2(x) * Acc<T>(1 / LOG2_E) : log(x);
}

// One pixel's label, checked.
template <class A>
struct Label {
    bool counts;      // whether the pixel exists, and is not ignored
    bool is_invalid;  // whether it counts, although its label is no class
    int channel;      // 0 unless the label is a class
    A weight;         // of that class: 0 if the pixel does not count, and NaN if the label is invalid
};

// What the logits are compared with.
template <class T>
struct Targets {
    using A = Acc<T>;
    const LabelBits* labels;
    LossValues<T> weight;
    double smoothing;
    Long ignore_index;
    INT loss_has_type_t;

    INLINE A class_weight(int channel) const {
        return weight.read(channel, loss_has_type_t, /*if_absent=*/1);
    }

    // Staged tiles come after a table of the classes' weights. It is ready after their first barrier.
    INLINE void fill_weight_table(const PixelTiling& tiling) const {
#pragma unroll 1
        for (int c = threadIdx.x; tiling.staged && c < tiling.channels; c += blockDim.x)
            shared_as<A>()[c] = class_weight(c);
    }
    template <class PixelView>
    INLINE A weight_for(const PixelView&, int channel) const {
        return PixelView::STAGED ? shared_as<A>()[channel] : class_weight(channel);
    }

    // The label is compared in all its 64 bits, and only a valid one is ever used in an address.
    template <class PixelView>
    INLINE Label<A> check(Long label, const TeamMember& member, const PixelView& x) const {
        const bool counts = member.channels && label != ignore_index;
        const bool is_class = (unsigned long long)label < unsigned(member.channels);  // Negative is huge.
        const int channel = is_class ? int(label) : 0;
        const A of_class = weight_for(x, channel);
        return {counts, counts && !is_class, channel, !counts ? 0 : is_class ? of_class : not_a_number()};
    }

    // Calls `use(i, x(i), weight)` for each of a thread's channels.
    template <class PixelView, class Use>
    INLINE void for_each_weighted(const InterleavedChannels& own, const PixelView& x, Use use) const {
        struct Pair {
            A logit, weight;
        };
        own.for_each([&](int i) { return Pair{x(i), weight_for(x, own.rank + i * own.team_size)}; },
                     [&](int i, Pair pair) { use(i, pair.logit, pair.weight); });
    }
};

template <class T>
struct CrossEntropyForwardArgs {
    const T* x;
    LossValues<T> loss;     // of each pixel, or absent
    LossSums<T>* partials;  // one for each block, or absent
    Targets<T> targets;
    LabelledTiling tiles;
    BlockReduction reduction;  // of the whole block, to one segment
};

// A block owns all channels of some pixels. If they are staged, it reads them from global memory once. It
// stores each pixel's loss, or else one partial.
//
// -log(p[c]) is computed as (maximum - x[c]) + log(sum), and never from maximum + log(sum), which would lose
// digits where the logits are far from zero.
template <class T>
KERNEL(2) cross_entropy_forward(const CrossEntropyForwardArgs<T> args) {
    using A = Acc<T>;
    const Targets<T>& targets = args.targets;
    const A smoothing = targets.smoothing, share_of_each = smoothing / args.tiles.tiling.channels;
    double loss_sum = 0, weight_sum = 0;  // In a huge batch a thread adds up hundreds of pixels in a row.
    int invalid_labels = 0;
    const auto one_pixel = [&](const TeamMember& member, Long pixel, Long raw_label, auto x_pixel, auto) {
        const Label<A> label = targets.check(raw_label, member, x_pixel);
        const InterleavedChannels own(member, /*favours_many=*/true);
        const Exponentials exponentials(own, own.select(x_pixel));
        const A maximum = exponentials.maximum, log_sum = logarithm<T>(exponentials.sum);
        A loss = label.counts ? label.weight * (maximum - x_pixel(label.channel) + log_sum) : 0;
        if (smoothing > 0) {
            A of_all = 0;
            targets.for_each_weighted(own, exponentials.x, [&](int, A logit, A weight) {
                of_all += weight * (maximum - logit + log_sum);
            });
            of_all = team_sum(of_all, member.team_size);
            if (label.counts) loss = (1 - smoothing) * loss + share_of_each * of_all;
        }
        if (label.is_invalid) invalid_labels = 1;
        if (member.rank != 0 || !member.channels) return;
        if (args.partials) loss_sum += loss, weight_sum += label.weight;
        else args.loss.write(pixel, targets.loss_has_type_t, loss);
    };
    targets.fill_weight_table(args.tiles.tiling);
    for_each_labelled_pixel</*WRITES=*/false>(args.x, targets.labels, (T*)nullptr, args.tiles, one_pixel);

    if (args.partials) {
        const LossSums<T> sums[] = {{A(loss_sum), A(weight_sum)}};
        const LossSums<T> total = args.reduction.reduce(sums, shared_as<LossSums<T>>());
        if (threadIdx.x == 0) args.partials[blockIdx.x] = total;
    }
    // A failure calls a function. Here at the end, no register has to be saved across that call.
    assert(!invalid_labels && "cross_entropy: a label is outside 0..C-1 and is not ignore_index");
}

template <class T>
struct CrossEntropyFinishArgs {
    const LossSums<T>* partials;
    LossValues<T> loss;
    Acc<T>* total_weight;  // given for a mean
    INT loss_has_type_t, partial_count;
    INT warp_partials;  // how many consecutive ones each warp takes
    BlockReduction reduction;
};

// The only block reads each partial once, and stores the sum or the mean. The additions form a tree, so the
// rounding error grows only slowly with the number of pixels.
template <class T>
KERNEL(2) cross_entropy_finish(const CrossEntropyFinishArgs<T> args) {
    const int first = threadIdx.x / WARP * args.warp_partials;
    const int count = min_of(args.warp_partials, args.partial_count - first);
    const LossSums<T> of_warp = args.reduction.merge_partials(args.partials + first, count, /*stride=*/1);
    const LossSums<T> sums[] = {args.reduction.rank() == 0 ? of_warp : LossSums<T>{}};
    const LossSums<T> total = args.reduction.reduce(sums, shared_as<LossSums<T>>());
    if (threadIdx.x != 0) return;
    Acc<T> loss = total.of[LOSS];
    if (args.total_weight) {
        *args.total_weight = total.of[WEIGHT];
        loss = total.of[WEIGHT] == 0 ? not_a_number() : loss / total.of[WEIGHT];
    }
    args.loss.write(0, args.loss_has_type_t, loss);
}

// Finds a pixel's value in a tensor that has one for each, from the pixel's number in the whole batch.
struct MapStrides {
    Long pixel, image_gap;  // The gap is what lies between the pixels of two images. It may be negative.
    Divisor plane_size;

    INLINE Long offset(Long number) const {
        return number * pixel + (image_gap ? plane_size.quotient(number) * image_gap : 0);
    }
};

template <class T>
struct CrossEntropyBackwardArgs {
    LossValues<T> grad_output;
    const T* x;
    const Acc<T>* total_weight;  // given for a mean
    T* grad_input;
    Targets<T> targets;
    LabelledTiling tiles;
    INT grad_varies;  // whether each pixel has a grad_output of its own
    MapStrides grad_strides;
};

// A block owns all channels of some pixels, and computes their softmax again. If they are staged, it reads
// and writes global memory once. An ignored pixel takes the same arithmetic with a `grad` of 0. So a NaN in
// its softmax stays, as in torch.
template <class T>
KERNEL(2) cross_entropy_backward(const CrossEntropyBackwardArgs<T> args) {
    using A = Acc<T>;
    const Targets<T>& targets = args.targets;
    const int channels = args.tiles.tiling.channels;
    const A smoothing = targets.smoothing, share_of_each = smoothing / channels;
    const A first_grad = args.grad_output.read(0, targets.loss_has_type_t);
    const A grad_scale = args.total_weight ? 1 / *args.total_weight : 1;
    A class_weights = channels;
    if (smoothing > 0 && targets.weight.data) {
        class_weights = 0;
#pragma unroll 1
        for (int c = threadIdx.x % WARP; c < channels; c += WARP) class_weights += targets.class_weight(c);
        class_weights = team_sum(class_weights, WARP);
    }
    const auto one_pixel = [&](const TeamMember& member, Long pixel, Long raw_label, auto x_pixel, auto out) {
        const Label<A> label = targets.check(raw_label, member, x_pixel);
        A grad = first_grad;
        if (args.grad_varies && label.counts)
            grad = args.grad_output.read(args.grad_strides.offset(pixel), targets.loss_has_type_t);
        const InterleavedChannels own(member, /*favours_many=*/true);
        const Exponentials exponentials(own, own.select(x_pixel));
        const auto grad_input = own.select(out);

        // These shares include `grad`.
        grad = label.counts ? grad * grad_scale : 0;
        const A of_label = grad * (1 - smoothing) * label.weight, of_each = grad * share_of_each;
        const A scale = (of_label + of_each * class_weights) * fast_reciprocal(exponentials.sum);
        const int label_i = own.index_of(label.channel);
        if (smoothing > 0) {
            targets.for_each_weighted(own, exponentials.x, [&](int i, A logit, A weight) {
                const A share = of_each * weight + (i == label_i ? of_label : 0);
                grad_input.set(i, exponentials.of(logit) * scale - share);
            });
        } else {
            exponentials.for_each([&](int i, A value, bool exists) {
                grad_input.set(i, value * scale - (i == label_i ? of_label : 0), exists);
            });
        }
    };
    targets.fill_weight_table(args.tiles.tiling);
    for_each_labelled_pixel</*WRITES=*/true>(args.x, targets.labels, args.grad_input, args.tiles, one_pixel);
}
