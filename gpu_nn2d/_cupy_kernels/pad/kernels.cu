// Padding, as rules for the gather in common/gather.cuh. `axis.padding` is the padding before the first
// position, and a negative one crops. With 3 positions, padded by 2 before and 1 after:
//
//                                         replication             reflection
//     forward     a b c               ->  a a a b c c             c b a b c b
//     backward    g0 g1 g2 g3 g4 g5   ->  g0+g1+g2  g3  g4+g5     g2  g1+g3+g5  g0+g4

#include "common/gather.cuh"

struct ReplicateForwardRule : SumRule {
    static constexpr bool COPIES = true;

    template <class Index>
    INLINE static Range<Index> window(const Axis& axis, Index i) {
        const Index nearest = clamp<Index>(i - Index(axis.padding), 0, Index(axis.source.value) - 1);
        return {nearest, nearest + 1};
    }
};

// Each position takes the gradient of its own copy. The first and last positions also take that of the
// padding beside them. A position that was cropped away gets an empty window, and so a zero.
struct ReplicateBackwardRule : SumRule {
    template <class Index>
    INLINE static Range<Index> window(const Axis& axis, Index i) {
        const Index padded_size = axis.source.value, copy = i + Index(axis.padding);
        return {i == 0 ? 0 : clamp<Index>(copy, 0, padded_size),
                i == Index(axis.result.value) - 1 ? padded_size : clamp<Index>(copy + 1, 0, padded_size)};
    }
};

struct ReflectForwardRule : SumRule {
    static constexpr bool COPIES = true, MIRRORS = true;

    template <class Index>
    INLINE static Range<Index> window(const Axis& axis, Index i) {
        const Index unpadded = i - Index(axis.padding), last = Index(axis.source.value) - 1;
        const Index mirrored = min_of(max_of(unpadded, -unpadded), 2 * last - unpadded);
        return {mirrored, mirrored + 1};
    }

    // The windows move in one direction, and turn only at the source's first and last positions.
    INLINE static Range<int> span(const Axis& axis, int first, int last) {
        const int size = axis.source.value, first_turn = axis.padding, second_turn = first_turn + size - 1;
        const int of_first = window(axis, first).begin, of_last = window(axis, last).begin;
        return {first < first_turn && first_turn < last ? 0 : min_of(of_first, of_last),
                first < second_turn && second_turn < last ? size : max_of(of_first, of_last) + 1};
    }
};

// Up to three positions in rising order: `begin`, `second` and `third`. Only those below `end` exist.
template <class Index>
struct ScatteredWindow : Range<Index> {
    Index second, third;

    INLINE Index gap() const { return second - this->begin; }
    INLINE void drop_first() { this->begin = second, second = third, third = this->end; }
};

// A position's copies are its mirror image before the start, its own copy, and its mirror image beyond the
// end, as far as those are not cropped away. The first and last positions are their own mirror images, and
// count only once.
struct ReflectBackwardRule : SumRule {
    static constexpr bool MIRRORS = true;

    template <class Index>
    INLINE static Index image_beyond_end(const Axis& axis, Index i) {
        return Index(axis.padding) + 2 * (Index(axis.result.value) - 1) - i;
    }

    template <class Index>
    INLINE static ScatteredWindow<Index> window(const Axis& axis, Index i) {
        const Index none = axis.source.value, padding = axis.padding;
        const Index own = padding + i, beyond_end = image_beyond_end(axis, i);
        // Most positions have only their own copy, and all lanes of a warp tend to be in the same row.
        if (i > max_of(padding, -padding) && beyond_end >= none) return {{own, none}, none, none};
        const Index first = i <= padding ? padding - i : own >= 0 ? own : beyond_end >= 0 ? beyond_end : none;
        const Index second = first < own ? own : first < beyond_end ? beyond_end : none;
        return {{first, none}, second, second < beyond_end ? beyond_end : none};
    }

    // Mirror images run backwards: `last` has the lowest one at each end, and `first` the highest.
    INLINE static Range<int> span(const Axis& axis, int first, int last) {
        const int padded_size = axis.source.value, padding = axis.padding;
        const int lowest = first <= padding ? padding - last : padding + first;
        const bool mirrors_beyond_end = image_beyond_end(axis, last) < padded_size;
        const int highest = mirrors_beyond_end ? image_beyond_end(axis, first) : padding + last;
        return {clamp(lowest, 0, padded_size), clamp(highest + 1, 0, padded_size)};
    }
};

// A block owns a tile of y. It reads the part of x under the tile once, and writes the tile once.
template <class T, bool REFLECT>
KERNEL(3) pad_forward(const GatherArgs<T> args) {
    if constexpr (REFLECT) gather<ReflectForwardRule>(args);
    else gather<ReplicateForwardRule>(args);
}

// A block owns a tile of grad_input. It reads that tile's part of grad_output once, and writes the tile once.
// Unless it is held to 64 registers, reflection takes 71, and fewer of its blocks are resident.
template <class T, bool REFLECT>
KERNEL(REFLECT ? 4 : 3) pad_backward(const GatherArgs<T> args) {
    if constexpr (REFLECT) gather<ReflectBackwardRule>(args);
    else gather<ReplicateBackwardRule>(args);
}
