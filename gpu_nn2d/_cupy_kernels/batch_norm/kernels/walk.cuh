// How a batch norm block walks its share of a tensor, and folds its threads' totals into channels.
//
// By COLUMNS, the tensor is a matrix with rows of whole pixels (channels_last) or whole images (small
// NCHW planes), several to a row where that makes the row a multiple of 8 elements. A "slot" is one
// channel's stretch of a row. A block owns some slots of some rows, and each thread keeps to one
// column of packs, so each of its lanes stays in one channel.
//
// Otherwise a block owns one channel of some images, or a piece of one plane. Packs start at multiples
// of 8 elements, and lanes that belong to a neighbouring plane are left out.

#include "common/vector.cuh"

// In the order of `Stage` in batch_norm_plan.py.
enum Stage { REDUCE, APPLY, MERGE_AND_APPLY, WHOLE, FROZEN };

// The block's threads as `rows` rows of `slots` slots of `width` totals each.
struct Fold {
    INT slots, rows, team;
    Divisor width;

    // Teams of neighbouring threads take one slot each, and the first of a team leads it.
    INLINE int slot() const { return threadIdx.x >> log2_of(team); }
    INLINE int member() const { return threadIdx.x & (team - 1); }

    // Merges in a fixed order. The leader of each slot gets that slot's total.
    template <class Total, int LANES>
    INLINE Total operator()(const Total (&totals)[LANES], Total* scratch) const {
        const int pitch = blockDim.x + 1;  // odd, against bank conflicts
#pragma unroll
        for (int i = 0; i < LANES; ++i) scratch[i * pitch + threadIdx.x] = totals[i];
        __syncthreads();
        Total total = {};
        constexpr int BATCH = LANES > 1 ? Total::BATCH : 1;  // A thread has about LANES totals to merge.
        const int count = slot() < slots ? rows * int(width.value) : 0;
#pragma unroll 1
        for (int first = member(); first < count; first += BATCH * team) {
            Total loaded[BATCH] = {};
            unrolled<BATCH>([&](int b) {
                int row = first + b * team;
                if (row >= count) return;
                const int within = width.split(row);
                const unsigned entry = (row * slots + slot()) * int(width.value) + within;
                loaded[b] = scratch[entry % LANES * pitch + entry / LANES];
            });
            total.merge(loaded);
        }
#pragma unroll 1
        for (int distance = 1; distance < team; distance *= 2) total.merge(total.of_lane(distance));
        return total;
    }
};

struct Tiling {
    Divisor channels;
    INT row_slots;
    Long images, pixels;
    INT block_images, block_pixels;
    Divisor tiles, pieces;  // blocks across a row's slots, and along a plane
    Divisor image_steps;    // packs that a block takes from one image
    Divisor row_threads;
    INT parts;     // for MERGE_AND_APPLY, the partials of each channel
    INT reversed;  // start from the end, which the pass before has left in L2
    Fold fold;
    Strides dense;
};

// One pack, counted from the block's first image and pixel.
struct Spot {
    int image, pixel;
    unsigned lanes;
};

// A tensor as one thread sees it. The plan keeps a tile's extent within 32 bits.
template <class T, int V>
struct Cursor {
    const Strides& strides;
    T* origin;
    int room;  // elements from there to the tensor's end

    INLINE int offset(const Spot& spot) const {
        return spot.image * unsigned(strides.image) + spot.pixel * (V > 1 ? 1 : unsigned(strides.pixel));
    }
    INLINE T* at(const Spot& spot) const { return advance(origin, offset(spot)); }

    template <class Element>
    INLINE void load(Pack<Element, V>& pack, const Spot& spot) const {
        pack.load(at(spot), spot.lanes, offset(spot) <= room - V);
    }
};

template <class T, int V, bool COLUMNS>
struct Walk {
    static constexpr int LANES = COLUMNS ? V : 1;  // channels that a thread can meet

    const Tiling& tiling;
    Long first_image, first_pixel, column, origin;
    int part, first_slot, slots, row, thread_column, steps, length, room;
    bool active;
    bool on_packs;  // whether each of the block's planes starts and ends on a multiple of 8 elements

    INLINE Walk(const Tiling& t) : tiling(t) {
        part = t.reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
        first_slot = t.tiles.split(part) * t.fold.slots;
        slots = least(t.fold.slots, t.row_slots - first_slot);
        int group = part;
        first_pixel = Long(t.pieces.split(group)) * t.block_pixels;
        first_image = Long(group) * t.block_images;
        length = least<Long>(t.block_pixels, t.pixels - first_pixel);
        steps = int(least<Long>(t.block_images, t.images - first_image)) * int(t.image_steps.value);
        row = threadIdx.x;
        thread_column = COLUMNS ? t.row_threads.split(row) * V : 0;
        column = Long(first_slot) * int(t.fold.width.value) + thread_column;
        active = !COLUMNS || (row < t.fold.rows && thread_column < slots * int(t.fold.width.value));
        origin = t.dense.at(first_image, column, first_pixel);
        room = t.dense.room(origin);
        on_packs = ((int(origin) | int(t.dense.image) | length) & 7) == 0;
    }

    template <class Element>
    INLINE Cursor<Element, V> cursor(Element* tensor) const {
        return {tiling.dense, tensor + origin, room};
    }
    INLINE Cursor<const T, V> cursor(const T* tensor, const Strides& strides) const {
        const Long first = strides.at(first_image, column, first_pixel);
        return {strides, tensor + first, strides.room(first)};
    }

    // The place of a pack's first lane in the ReLU mask, in bits from `mask + origin / 8`.
    INLINE int mask_bit(const Spot& spot) const { return dense_offset(spot) + (int(origin) & 7); }
    INLINE int dense_offset(const Spot& spot) const { return Cursor<T, V>{tiling.dense}.offset(spot); }

    // Whether this thread speaks for a slot, and for which.
    INLINE bool leads() const { return tiling.fold.member() == 0 && tiling.fold.slot() < slots; }
    INLINE int led_slot() const { return first_slot + tiling.fold.slot(); }
    INLINE int led_channel() const {
        int slot = led_slot();
        return tiling.channels.split(slot);
    }
    INLINE Long partial_index() const { return Long(part) * tiling.row_slots + led_slot(); }

    // Whether this thread is the one in the grid that writes its channel's results.
    INLINE bool publishes() const { return leads() && part == 0 && led_slot() == led_channel(); }

    // Adds up the few partials of each slot's channel. The whole block calls it, and leaders get the totals.
    // `partials` points to the first one of `led_channel`.
    template <class Total>
    INLINE Total merge_few(const Total* partials) const {
        Total total = {};
        constexpr int BATCH = 8;
        const Fold& fold = tiling.fold;
        const int channels = tiling.channels.value, parts = fold.slot() < slots ? tiling.parts : 0;
#pragma unroll 1
        for (int first = fold.member(); first < parts; first += BATCH * fold.team) {
            Total loaded[BATCH];
            unrolled<BATCH>([&](int b) {
                const int index = first + b * fold.team;
                loaded[b] = index < parts ? partials[Long(index) * channels] : Total{};
            });
            total.merge(loaded);
        }
#pragma unroll 1
        for (int distance = 1; distance < fold.team; distance *= 2) total.merge(total.of_lane(distance));
        return total;
    }

    // Hands each lane the table entry of its slot.
    template <class Entry>
    INLINE void distribute(const Entry* table, Entry (&entries)[LANES]) const {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < LANES; ++i)
            entries[i] = table[active ? tiling.fold.width.quotient(thread_column + i) : 0];
    }

    INLINE Spot spot(int step) const {
        const int own_steps = active ? steps : 0;
        Spot spot = {step, 0, 0};
        if constexpr (V == 1) {
            spot.pixel = tiling.image_steps.split(spot.image);
            spot.lanes = spot.pixel < length;
        } else if constexpr (COLUMNS) {
            spot.lanes = (1u << clamp(room - dense_offset(spot), 0, V)) - 1;
        } else if (on_packs) {
            spot.pixel = tiling.image_steps.split(spot.image) * V;
            spot.lanes = spot.pixel < length ? ALL_LANES<V> : 0;
        } else {
            const int pack = tiling.image_steps.split(spot.image);
            spot.pixel = pack * V - (mask_bit(spot) & 7);
            spot.lanes = lanes_within<V>(spot.pixel, length);
        }
        spot.lanes &= step < own_steps ? ~0u : 0;
        return spot;
    }

    // Calls `load` for BATCH packs, so that they are in flight together, then `use` for each, then
    // `settle(batches so far)` if more follow. All threads make the same number of calls, with no lanes
    // where they have no work.
    template <int BATCH, class Load, class Use, class Settle>
    INLINE void sweep(Load load, Use use, Settle settle) const {
        const int rows = tiling.fold.rows;
#pragma unroll 1
        for (int first = 0, batches = 1; first < steps; first += BATCH * rows, ++batches) {
            Spot spots[BATCH];
            decltype(load(spots[0])) loaded[BATCH];
#pragma unroll
            for (int b = 0; b < BATCH; ++b) loaded[b] = load(spots[b] = spot(first + b * rows + row));
#pragma unroll
            for (int b = 0; b < BATCH; ++b) use(spots[b], loaded[b]);
            if (first + BATCH * rows < steps) settle(batches);
        }
    }
};

// Shared memory holds a table with an entry per slot, and then the scratch space of a fold.
constexpr int TABLE_VALUES = 5;

template <class Entry>
INLINE Entry* slot_table() {
    return reinterpret_cast<Entry*>(shared_memory());
}

template <class Total, class A>
INLINE Total* fold_scratch() {
    return reinterpret_cast<Total*>(shared_memory() + blockDim.x * TABLE_VALUES * sizeof(A));
}

// Plans a launch that merges `parts` totals of each channel. A block owns `fold.slots` channels.
struct Merging {
    Long channels, parts;
    Divisor slots;
    Fold fold;

    // Calls `conclude(channel, total)` once for each of the block's channels.
    template <class Total, class A, class Read, class Conclude>
    INLINE void run(Read read, Conclude conclude) const {
        const Long first = Long(blockIdx.x) * fold.slots;
        int row = threadIdx.x;
        const Long channel = first + slots.split(row);
        Total totals[1] = {};
        if (channel < channels) {
#pragma unroll 2
            for (Long part = row; part < parts; part += fold.rows) totals[0].merge(read(part, channel));
        }
        const Total total = fold(totals, fold_scratch<Total, A>());
        if (fold.member() == 0 && fold.slot() < fold.slots && first + fold.slot() < channels)
            conclude(first + fold.slot(), total);
    }
};

// A per-channel tensor holds either the image's type or its accumulator's.
template <class T>
struct Vector {
    void* data;

    INLINE Acc<T> read(Long c, bool as_image, Acc<T> absent = 0) const {
        if (!data) return absent;
        return as_image ? widen(static_cast<T*>(data)[c]) : static_cast<Acc<T>*>(data)[c];
    }
    INLINE void write(Long c, bool as_image, Acc<T> value) const {
        if (data && as_image) assign(static_cast<T*>(data)[c], value);
        if (data && !as_image) static_cast<Acc<T>*>(data)[c] = value;
    }
};
