// Moves a [channels, pixels] tile between a tensor and shared memory, 16 bytes at a time.
//
// A tile is a set of runs that are contiguous in the tensor: planes' pieces in NCHW, pixels in
// channels_last. Its copy keeps that order and each run's misalignment, so odd sizes and unaligned
// pointers still move in whole packs. Threads then address single elements in any order, which is also
// how one layout turns into the other.

#include "pack.cuh"

struct Staging {
    Strides strides;
    Long by_pixel;  // whether each pixel is a run, rather than each channel
    Long joined;    // whether the runs follow each other with no gap, and move as one
    Long pitch;     // elements between runs in shared memory
    Long offset;    // bytes before this tile in shared memory
    Divisor steps;  // accesses that cover a run
};

// A [channels, pixels] array in either kind of memory.
template <class T, class Index>
struct View {
    T* data;
    Index channel, pixel;

    INLINE T& operator()(int c, Index p = 0) const { return data[c * channel + p * pixel]; }
    INLINE View from(Index p) const { return {data + p * pixel, channel, pixel}; }
};

template <class T>
INLINE View<T, Long> global_view(T* tensor, const Strides& strides, Long n, Long c, Long p) {
    return {tensor + strides.at(n, c, p), strides.channel, strides.pixel};
}

template <class T>
struct Tile {
    static constexpr int V = WIDE<T>;

    const Staging& staging;
    Long origin, run_stride, step;
    T* shared;
    int lead, runs, length;

    INLINE Tile(const T* tensor, const Staging& s, Long n, Long c, Long p, int channels, int pixels) : staging(s) {
        origin = s.strides.at(n, c, p);
        run_stride = s.by_pixel ? s.strides.pixel : s.strides.channel;
        step = s.by_pixel ? s.strides.channel : s.strides.pixel;
        runs = s.by_pixel ? pixels : channels;
        length = s.by_pixel ? channels : pixels;
        if (s.joined) length += (runs - 1) * int(s.pitch), runs = 1;
        lead = misalignment(tensor + origin);
        shared = reinterpret_cast<T*>(shared_memory() + int(s.offset)) + lead;
    }

    INLINE View<T, int> view() const {
        const int pitch = staging.pitch;
        return {shared, staging.by_pixel ? 1 : pitch, staging.by_pixel ? pitch : 1};
    }

    // Calls `move(offset in the tensor, address in shared memory, start within the run)` for each pack.
    template <class Move>
    INLINE void each_pack(Move move) const {
#pragma unroll 2
        for (int t = threadIdx.x; t < runs * int(staging.steps.value); t += THREADS) {
            int run = t;
            const int pack = staging.steps.split(run), first = run * int(staging.pitch);
            const int start = pack * V - ((lead + first) & (V - 1));
            if (start < length) move(origin + run * run_stride + start, shared + first + start, start);
        }
    }

    // The copy is complete after `finish_copies` and a barrier.
    INLINE void fetch(const T* tensor) const {
        if (step != 1) {
#pragma unroll 1
            for (int t = threadIdx.x; t < runs * int(staging.steps.value); t += THREADS) {
                int run = t;
                const int i = staging.steps.split(run);
                if (i < length) shared[run * int(staging.pitch) + i] = tensor[origin + run * run_stride + i * step];
            }
            return;
        }
        each_pack([&](Long at, T* copy, int start) {
            if (at >= 0 && at <= staging.strides.span - V) {
                start_copy(copy, tensor + at);
            } else {
                *reinterpret_cast<uint4*>(copy) = load_lanes(tensor + at, lanes_within<V>(start, length));
            }
        });
    }

    // Call after a barrier. Only the ends of a run are written element by element.
    INLINE void flush(T* tensor) const {
        each_pack([&](Long at, const T* copy, int start) {
            const Pack<T> pack = {*reinterpret_cast<const uint4*>(copy)};
            if (start >= 0 && start <= length - V) {
                pack.store(tensor + at);
            } else {
                pack.store(tensor + at, lanes_within<V>(start, length));
            }
        });
    }
};
