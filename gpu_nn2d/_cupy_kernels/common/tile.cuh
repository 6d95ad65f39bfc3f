// Moves a [channels, pixels] tile between a tensor and shared memory, 16 bytes at a time.
//
// A tile is a set of runs that are contiguous in the tensor: planes' pieces in NCHW, pixels in
// channels_last. Its copy keeps that order and each run's misalignment, so odd sizes and unaligned
// pointers still move in whole packs. Threads then address single elements in any order, which is also
// how one layout turns into the other.

#include "common/vector.cuh"

struct Staging {
    Strides strides;
    Long gap;                        // the distance between runs in the tensor, less `pitch`
    Long step;                       // the distance between a run's elements in the tensor
    INT by_pixel;                    // whether each pixel is a run, rather than each channel
    INT joined;                      // whether the runs follow each other directly, and move as one
    INT pitch;                       // the distance between runs in shared memory
    INT offset;                      // bytes before this tile in shared memory
    INT channel_bytes, pixel_bytes;  // the strides there
    Divisor packs;                   // that cover a run
};

// A [channels, pixels] array in shared memory if `Index` is int, and else in global memory. Strides are in
// bytes, which saves a shift.
template <class T, class Index>
struct View {
    static constexpr bool STAGED = sizeof(Index) == sizeof(int);

    Index start;  // its address
    Index channel, pixel;

    INLINE Bits<T> read(Index address) const {
        if constexpr (STAGED) return load_shared<sizeof(T)>(address);
        else if constexpr (sizeof(T) == 2) return *static_cast<unsigned short*>(__cvta_global_to_generic(address));
        else return *static_cast<Bits<T>*>(__cvta_global_to_generic(address));
    }
    INLINE void write(Index address, Bits<T> bits) const {
        if constexpr (STAGED) store_shared<sizeof(T)>(address, bits);
        else if constexpr (sizeof(T) == 2) *static_cast<unsigned short*>(__cvta_global_to_generic(address)) = bits;
        else *static_cast<Bits<T>*>(__cvta_global_to_generic(address)) = bits;
    }
    INLINE Index address_of(int c) const {
        if constexpr (STAGED) return step_to(start, c, channel);
        else return start + c * channel;
    }
    INLINE Acc<T> operator()(int c) const { return widen_bits(T(), read(address_of(c))); }

    // Rounds in any case, so that only the store is conditional and needs no branch.
    INLINE void set(int c, Acc<T> value, bool wanted = true) const {
        const Bits<T> bits = round_to_bits(T(), value);
        const Index address = address_of(c);
        if (wanted) write(address, bits);
    }
    INLINE View channels(int first, int step) const { return {start + first * channel, step * channel, pixel}; }
    INLINE View from(Index p) const { return {start + p * pixel, channel, pixel}; }
};

template <class T>
INLINE View<T, Long> global_view(const T* tensor, const Strides& strides, Long n, Long c, Long p) {
    const Long address = __cvta_generic_to_global(tensor + strides.at(n, c, p));
    return {address, strides.channel * Long(sizeof(T)), strides.pixel * Long(sizeof(T))};
}

template <class T>
struct Tile {
    static constexpr int V = WIDE<T>;

    const Staging& staging;
    Long origin;  // of the pack that holds the tile's first element
    T* shared;
    int lead, runs, length;

    INLINE Tile(const T* tensor, const Staging& s, Long n, Long c, Long p, int channels, int pixels)
        : staging(s) {
        origin = s.strides.at(n, c, p);
        lead = s.step == 1 ? misalignment(tensor + origin) : 0;
        origin -= lead;
        shared = reinterpret_cast<T*>(shared_memory() + s.offset);
        runs = s.by_pixel ? pixels : channels;
        length = s.by_pixel ? channels : pixels;
        if (s.joined) length += (runs - 1) * s.pitch, runs = 1;
    }

    INLINE View<T, int> view() const {
        return {int(__cvta_generic_to_shared(shared + lead)), staging.channel_bytes, staging.pixel_bytes};
    }

    // Calls `move(run, offset in shared memory, start within the run)` for each pack.
    template <class Move>
    INLINE void each_pack(Move move) const {
        const int count = runs * int(staging.packs.value);
#pragma unroll 1
        for (int t = threadIdx.x; t < count; t += blockDim.x) {
            int run = t;
            const int pack = staging.packs.split(run), first = lead + run * staging.pitch;
            const int at = (first & -V) + pack * V;
            if (at - first < length) move(run, at, at - first);
        }
    }

    template <class Element>
    INLINE Element* address(Element* base, unsigned run, int at) const {
        return advance((Element*)((const char*)base + run * (staging.gap * sizeof(T))), at);
    }

    INLINE bool is_whole(int start) const { return start >= 0 && start <= length - V; }

    // The copy is complete after `finish_copies` and a barrier.
    INLINE void fetch(const T* tensor) const {
        const T* base = tensor + origin;
        // Packs at the ends of runs take in neighbouring elements, unless that could leave the tensor.
        const Long end = origin + lead + (runs - 1) * (staging.gap + staging.pitch) + length;
        if (staging.step == 1 && origin >= 0 && end + V <= staging.strides.span) {
            each_pack([&](int run, int at, int) { start_copy(shared + at, address(base, run, at)); });
            return;
        }
        each_pack([&](int run, int at, int start) {
            const T* source = base + run * staging.gap + (at - start) + start * staging.step;
            if (staging.step == 1 && is_whole(start)) return start_copy(shared + at, source);
            const unsigned lanes = lanes_within<V>(start, length);
            *reinterpret_cast<uint4*>(shared + at) = load_lanes(source, lanes, staging.step);
        });
    }

    // Call after a barrier. Only the ends of a run are written element by element.
    INLINE void flush(T* tensor) const {
        T* base = tensor + origin;
        each_pack([&](int run, int at, int start) {
            const Pack<T> pack = {*reinterpret_cast<const uint4*>(shared + at)};
            T* target = address(base, run, at);
            if (is_whole(start)) return store_16(target, pack.bits);
            pack.store_lanes(target, lanes_within<V>(start, length));
        });
    }
};
