// Replication padding, as two rules for the gather in common/gather.cuh. `axis.padding` is the padding before
// the first position, and a negative one crops. With 3 positions, padded by 2 before and 1 after:
//
//     forward     a b c               ->  a a a b c c
//     backward    g0 g1 g2 g3 g4 g5   ->  g0+g1+g2  g3  g4+g5

#include "common/gather.cuh"

struct PadForwardRule : SumRule {
    static constexpr bool COPIES = true;

    template <class Index>
    INLINE static Range<Index> window(const Axis& axis, Index i) {
        const Index nearest = clamp<Index>(i - Index(axis.padding), 0, Index(axis.source.value) - 1);
        return {nearest, nearest + 1};
    }
};

// Each position takes the gradient of its own copy. The first and last positions also take that of the
// padding beside them. A position that was cropped away gets an empty window, and so a zero.
struct PadBackwardRule : SumRule {
    template <class Index>
    INLINE static Range<Index> window(const Axis& axis, Index i) {
        const Index padded_size = axis.source.value, copy = i + Index(axis.padding);
        return {i == 0 ? 0 : clamp<Index>(copy, 0, padded_size),
                i == Index(axis.result.value) - 1 ? padded_size : clamp<Index>(copy + 1, 0, padded_size)};
    }
};

// A block owns a tile of y. It reads the part of x under the tile once, and writes the tile once.
template <class T>
KERNEL(3) pad_forward(const GatherArgs<T> args) {
    gather<PadForwardRule>(args);
}

// A block owns a tile of grad_input. It reads that tile's part of grad_output once, and writes the tile once.
template <class T>
KERNEL(3) pad_backward(const GatherArgs<T> args) {
    gather<PadBackwardRule>(args);
}
