// One image tensor of a sweep (see sweep.cuh): how its chunks get to and from shared memory, and how a thread
// reads and writes its pixels there. A chunk keeps its tensor's layout and dtype, as a `Tile`. An output may
// take the place of an input that is laid out in the same way, since a thread writes only what it has read.

#include "common/tile.cuh"
#include "group_norm/kernels/sweep.cuh"

// operands.py fills it in.
struct OperandPlan {
    Staging staging;
    AlignedCopy copy;
    INT step_bytes;   // between a thread's pixels, in shared memory
    INT vector_step;  // whether a step's pixels are always whole, aligned vectors
};

// A thread's channel of a chunk that is in shared memory.
template <class T>
struct ChannelView {
    using A = Acc<T>;
    static constexpr int V = VECTOR_SIZE<T>;

    const OperandPlan& plan;
    int start;  // the address of the first pixel

    INLINE View<T, int> elements(const Step& step) const {
        return {start + step.pixel * plan.staging.pixel_bytes, plan.step_bytes};
    }

    // The step must have a pixel. The values after its last one become `filler`.
    INLINE void read(A (&values)[STEP_PIXELS], const Step& step, A filler = 0) const {
        const View<T, int> view = elements(step);
        if (plan.vector_step) {
            unrolled<STEP_PIXELS / V>([&](int v) {
                A part[V];
                Vector<T>{load_shared<16>(view.start + 16 * v)}.get(part);
                unrolled<V>([&](int i) { values[v * V + i] = part[i]; });
            });
        } else if (__builtin_expect(step.is_full(), true)) {
            unrolled<STEP_PIXELS>([&](int i) { values[i] = i ? view(i) : view.first(); });
        } else {
            unrolled<STEP_PIXELS>([&](int i) {
                const A value = view(min_of(i, step.left - 1));
                values[i] = step.has(i) ? value : filler;
            });
        }
    }

    INLINE void write(const A (&values)[STEP_PIXELS], const Step& step) const {
        const View<T, int> view = elements(step);
        if (plan.vector_step) {
            unrolled<STEP_PIXELS / V>([&](int v) {
                A part[V];
                unrolled<V>([&](int i) { part[i] = values[v * V + i]; });
                Vector<T> vector;
                vector.set(part);
                store_shared<16>(view.start + 16 * v, vector.bits);
            });
        } else if (__builtin_expect(step.is_full(), true)) {
            unrolled<STEP_PIXELS>([&](int i) { view.set(i, values[i]); });
        } else {
            unrolled<STEP_PIXELS>([&](int i) { view.set(i, values[i], /*wanted=*/step.has(i)); });
        }
    }
};

// The whole block calls `load` and `store`. They do nothing for a tensor that is absent.
template <class T>
struct Operand {
    const T* tensor;
    const OperandPlan& plan;
    const Sweep& sweep;

    INLINE Tile<T> tile(const Chunk& chunk, bool is_aligned = false) const {
        return {tensor,         plan.staging, sweep.image, sweep.first_channel, chunk.first_pixel,
                sweep.channels, chunk.pixels, is_aligned};
    }

    INLINE ChannelView<T> view(const Chunk& chunk) const {
        if (plan.copy.applies)
            return {plan, tile(chunk, /*is_aligned=*/true).view().address_of(sweep.column)};
        return {plan, tile(chunk).view().address_of(sweep.column)};
    }

    INLINE void load(const Chunk& chunk) const {
        if (!tensor) return;
        if (plan.copy.applies) tile(chunk, /*is_aligned=*/true).load_aligned(tensor, plan.copy);
        else tile(chunk).load(tensor);
    }

    INLINE void store(const Chunk& chunk) const {
        T* output = const_cast<T*>(tensor);
        if (!output) return;
        if (plan.copy.applies) tile(chunk, /*is_aligned=*/true).store_aligned(output, plan.copy);
        else tile(chunk).store(output);
    }
};
