// What all kernels of batch norm and group norm know about a layer: the stages, and its per-channel tensors.

#include "common/numeric.cuh"

// The job of one launch. It is a run-time value, so that one compiled kernel serves all five. `Stage` in
// norm_plan.py has the same order, and describes them.
enum Stage { REDUCE, APPLY, MERGE_AND_APPLY, SINGLE_LAUNCH, NO_REDUCTION };

// An optional tensor of one value per channel, such as the weight. Its elements have the images' type T if
// `has_image_dtype` is set, and otherwise the accumulator type.
template <class T>
struct PerChannel {
    void* data;

    INLINE Acc<T> read(Long c, bool has_image_dtype, Acc<T> if_absent = 0) const {
        if (!data) return if_absent;
        return has_image_dtype ? widen(static_cast<T*>(data)[c]) : static_cast<Acc<T>*>(data)[c];
    }
    INLINE void write(Long c, bool has_image_dtype, Acc<T> value) const {
        if (data && has_image_dtype) assign(static_cast<T*>(data)[c], value);
        if (data && !has_image_dtype) static_cast<Acc<T>*>(data)[c] = value;
    }
};
