// Replication padding. An axis's `shift` is the padding before it, which may be negative.

#include "common/gather.cuh"

struct Replicate : PlainSum {
    static constexpr bool COPIES = true;

    template <class Index>
    INLINE static Range<Index> range(const Axis& axis, Index i) {
        const Index source = clamp<Index>(i - Index(axis.shift), 0, Index(axis.input.value) - 1);
        return {source, source + 1};
    }
};

// The first and last positions also collect the padding beside them. Cropped ones collect nothing.
struct Collect : PlainSum {
    template <class Index>
    INLINE static Range<Index> range(const Axis& axis, Index i) {
        const Index size = axis.input.value, source = i + Index(axis.shift);
        return {i == 0 ? 0 : clamp<Index>(source, 0, size),
                i == Index(axis.output.value) - 1 ? size : clamp<Index>(source + 1, 0, size)};
    }
};

// A block owns a tile of the output (see gather.cuh).
template <class T>
KERNEL(3) pad_forward(const Gather<T> a) {
    gather<Replicate>(a);
}

// A block owns a tile of the input's gradient (see gather.cuh).
template <class T>
KERNEL(3) pad_backward(const Gather<T> a) {
    gather<Collect>(a);
}
