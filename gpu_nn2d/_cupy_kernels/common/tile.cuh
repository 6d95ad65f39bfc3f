// Copies a [channels, pixels] tile between a tensor and shared memory, 16 bytes at a time. This is called
// "staging" the tile. Once it is staged, threads can address single elements in any order while global
// memory sees only coalesced vectors. That is also how an NCHW input becomes a channels_last output.
//
// A tile is a set of equally long "runs", each contiguous in the tensor. In NCHW a run is the tile's pixels
// of one channel, and in channels_last it is the tile's channels of one pixel. The runs may start anywhere
// within a vector. The copy in shared memory gives each run the same misalignment as it has in the tensor,
// so that an aligned vector there is an aligned vector here, whatever the sizes and the pointer.
//
// For example, take float32 (4 elements to a vector), NCHW planes of 35 pixels, and a tile with the first
// 4 pixels of channels a, b and c. The runs start at elements 0, 35 and 70:
//
//                     0             32      36            68      72
//     tensor          |a a a a| ... |. . . b|b b b .| ... |. . c c|c c . .|
//
//                     0       4       8       12      16
//     shared memory   |a a a a|. . . b|b b b .|. . c c|c c . .|
//
// In shared memory the runs are `pitch` = 7 apart. The difference from the tensor's stride, `gap` = 28, is a
// multiple of the vector size, and element i of shared memory is element `i + run * gap` of the tensor. The
// dots are neighbouring elements, which `load` brings along and `store` leaves out.

#include "common/vector.cuh"

// How one tensor's tiles are laid out in shared memory. tile_plan.py fills it in.
struct Staging {
    Strides strides;
    Long gap;                        // the distance between runs in the tensor, minus `pitch`
    Long element_stride;             // within a run, in the tensor. Only 1 allows vectorized loads.
    INT channels_last;               // whether each pixel is a run, rather than each channel
    INT single_run;                  // whether the runs follow each other directly, and move as one
    INT pitch;                       // the distance between runs in shared memory
    INT shared_offset;               // in bytes: where this tile starts in the block's shared memory
    INT channel_bytes, pixel_bytes;  // the strides in shared memory
    Divisor vectors_per_run;         // enough for the worst misalignment
};

// A cheaper way to copy a tile whose runs all start and end on vectors. The threads form a rectangle that
// spans either all of a run or all the runs, and move it in the other direction. So a thread's vectors are
// evenly spaced, and each takes about a quarter of the instructions. tile_plan.py fills it in.
struct AlignedCopy {
    INT applies;          // whether the runs are such
    INT along_runs;       // whether the rectangle moves along the runs, and not from run to run
    INT runs;             // that the rectangle covers
    Divisor run_threads;  // and the vectors that it covers of each
    INT shared_step;      // how far it moves, in bytes
    Long tensor_step;
};

// Element access to a [channels, pixels] array. With `Index` = int the array is a staged tile, and with
// `Index` = Long it is the tensor itself. So an op is written once, and also serves tiles that are too large
// for shared memory. Strides are in bytes, which saves a shift in each access.
template <class T, class Index>
struct View {
    static constexpr bool STAGED = sizeof(Index) == sizeof(int);

    Index start;  // the address of channel 0 of pixel 0
    Index channel_bytes, pixel_bytes;

    // Points to an unsigned integer of the size of T, through which an element's bits move unchanged.
    INLINE static auto* global_pointer(Index address) {
        void* pointer = __cvta_global_to_generic(address);
        if constexpr (sizeof(T) == 2) return static_cast<unsigned short*>(pointer);
        else return static_cast<Bits<T>*>(pointer);
    }

    INLINE Bits<T> read_bits(Index address) const {
        if constexpr (STAGED) return load_shared<sizeof(T)>(address);
        else return *global_pointer(address);
    }
    INLINE void write_bits(Index address, Bits<T> bits) const {
        if constexpr (STAGED) store_shared<sizeof(T)>(address, bits);
        else *global_pointer(address) = bits;
    }
    INLINE Index address_of(int c) const {
        if constexpr (STAGED) return strided_address(start, c, channel_bytes);
        else return start + c * channel_bytes;
    }

    // Reads channel c of the view's first pixel.
    INLINE Acc<T> operator()(int c) const { return widen_bits(T(), read_bits(address_of(c))); }

    // The same for channel 0. The compiler cannot see through `address_of`, to leave out the multiplication.
    INLINE Acc<T> first() const { return widen_bits(T(), read_bits(start)); }

    // Writes channel c of the first pixel, if `wanted`. The value is rounded in any case, so that the
    // condition becomes a predicate on the store and not a branch.
    INLINE void set(int c, Acc<T> value, bool wanted = true) const {
        const Bits<T> bits = round_to_bits(T(), value);
        const Index address = address_of(c);
        if (wanted) write_bits(address, bits);
    }

    // In Python's notation, these return view[first::stride, :] and view[:, p:].
    INLINE View slice_channels(int first, int stride) const {
        return {start + first * channel_bytes, stride * channel_bytes, pixel_bytes};
    }
    INLINE View from_pixel(Index p) const { return {start + p * pixel_bytes, channel_bytes, pixel_bytes}; }
};

// A view of the tensor itself that starts at channel c and pixel p of image n.
template <class T>
INLINE View<T, Long> global_view(const T* tensor, const Strides& strides, Long n, Long c, Long p) {
    const Long address = __cvta_generic_to_global(tensor + strides.offset(n, c, p));
    return {address, strides.channel * Long(sizeof(T)), strides.pixel * Long(sizeof(T))};
}

// One block's tile of one tensor. All threads of the block call `load` or `store` together.
template <class T>
struct Tile {
    static constexpr int V = VECTOR_SIZE<T>;

    const Staging& staging;
    Long origin;  // the tensor offset of the aligned vector that holds the tile's first element
    T* shared;    // where that vector goes
    int lead;     // the elements in that vector before the tile's first
    int runs, run_length;

    // The tile has `channels` channels from c, and `pixels` pixels from p, of image n. A caller that knows it
    // to start on a vector may say so, which saves finding that out.
    INLINE Tile(const T* tensor, const Staging& s, Long n, Long c, Long p, int channels, int pixels,
                bool is_aligned = false)
        : staging(s) {
        origin = s.strides.offset(n, c, p);
        lead = s.element_stride == 1 && !is_aligned ? misalignment(tensor + origin) : 0;
        origin -= lead;
        shared = reinterpret_cast<T*>(shared_memory() + s.shared_offset);
        runs = s.channels_last ? pixels : channels;
        run_length = s.channels_last ? channels : pixels;
        if (s.single_run) run_length += (runs - 1) * s.pitch, runs = 1;
    }

    INLINE View<T, int> view() const {
        return {int(__cvta_generic_to_shared(shared + lead)), staging.channel_bytes, staging.pixel_bytes};
    }

    // Deals the tile's vectors out to the threads, and calls `move(run, index, start)` for each. `index` is
    // the vector's offset in `shared`. `start` is its offset from the run's first element, which is negative
    // for the first vector of a misaligned run. Run b above gives (1, 4, -3) and (1, 8, 1).
    template <class Move>
    INLINE void for_each_vector(Move move) const {
        const int count = runs * int(staging.vectors_per_run.value);
#pragma unroll 1
        for (int i = threadIdx.x; i < count; i += blockDim.x) {
            int run = i;
            const int vector = staging.vectors_per_run.divmod(run);
            const int run_start = lead + run * staging.pitch;
            const int index = (run_start & -V) + vector * V;
            if (index - run_start < run_length) move(run, index, index - run_start);
        }
    }

    // The address in the tensor that corresponds to `shared + index`. `base` is `tensor + origin`.
    template <class Element>
    INLINE Element* tensor_address(Element* base, unsigned run, int index) const {
        return advance((Element*)((const char*)base + run * (staging.gap * sizeof(T))), index);
    }

    INLINE bool is_inside_run(int start) const { return start >= 0 && start <= run_length - V; }

    // Starts the copy to shared memory. It is complete after `finish_copies` and a barrier.
    INLINE void load(const T* tensor) const {
        const T* base = tensor + origin;
        // The usual case: even the vectors that stick out of the runs are inside the tensor.
        const Long end = origin + lead + (runs - 1) * (staging.gap + staging.pitch) + run_length;
        if (staging.element_stride == 1 && origin >= 0 && end + V <= staging.strides.span) {
            for_each_vector([&](int run, int index, int) {
                start_copy(shared + index, tensor_address(base, run, index));
            });
            return;
        }
        // The tile touches an end of the tensor, or its runs are strided. Read nothing outside the runs.
        for_each_vector([&](int run, int index, int start) {
            const T* run_source = base + run * staging.gap + (index - start);
            const T* source = run_source + start * staging.element_stride;
            const bool vectorized = staging.element_stride == 1 && is_inside_run(start);
            if (vectorized) return start_copy(shared + index, source);
            const unsigned valid = valid_within<V>(start, run_length);
            *reinterpret_cast<uint4*>(shared + index) = load_elements(source, valid, staging.element_stride);
        });
    }

    // Copies the tile to the tensor, which is dense. Call it after a barrier. Only the ends of a run are
    // written element by element.
    INLINE void store(T* tensor) const {
        T* base = tensor + origin;
        for_each_vector([&](int run, int index, int start) {
            const Vector<T> vector = {*reinterpret_cast<const uint4*>(shared + index)};
            T* target = tensor_address(base, run, index);
            if (is_inside_run(start)) return store_16(target, vector.bits);
            vector.store_elements(target, valid_within<V>(start, run_length));
        });
    }

    // Where `copy.applies`, these do the work of `load` and `store`.
    INLINE void load_aligned(const T* tensor, const AlignedCopy& copy) const {
        // Without asynchronous copies a thread waits for each load, unless it issues several together.
        constexpr int UNROLL = __CUDA_ARCH__ >= 800 ? 1 : 4;
        AlignedCursor at = first_aligned(tensor, copy);
#pragma unroll 1
        while (at.shared < at.end) {
            if constexpr (UNROLL == 1) {
                start_copy(__cvta_shared_to_generic(at.shared), at.global), at.advance(copy);
            } else {
                uint4 loaded[UNROLL] = {};
                AlignedCursor ahead = at;
                unrolled<UNROLL>([&](int u) {
                    if (ahead.shared < at.end) loaded[u] = load_16(ahead.global);
                    ahead.advance(copy);
                });
                unrolled<UNROLL>([&](int u) {
                    if (at.shared < at.end) store_shared<16>(at.shared, loaded[u]);
                    at.advance(copy);
                });
            }
        }
    }
    INLINE void store_aligned(T* tensor, const AlignedCopy& copy) const {
#pragma unroll 1
        for (AlignedCursor at = first_aligned(tensor, copy); at.shared < at.end; at.advance(copy))
            store_16(const_cast<char*>(at.global), load_shared<16>(at.shared));
    }

    // The addresses of a thread's current vector, and the address in shared memory at which it stops.
    struct AlignedCursor {
        const char* global;
        int shared, end;

        INLINE void advance(const AlignedCopy& copy) {
            global += copy.tensor_step, shared += copy.shared_step;
        }
    };

    INLINE AlignedCursor first_aligned(const T* tensor, const AlignedCopy& copy) const {
        int run = threadIdx.x;
        const int start = copy.run_threads.divmod(run) * V, index = run * staging.pitch + start;
        const bool idle = run >= min_of(copy.runs, runs) || start >= run_length;
        const int end = idle ? 0 : copy.along_runs ? index - start + run_length : runs * staging.pitch;
        const int base = __cvta_generic_to_shared(shared), size = sizeof(T);
        const T* global = tensor_address(tensor + origin, run, index);
        return {reinterpret_cast<const char*>(global), base + index * size, base + end * size};
    }
};
