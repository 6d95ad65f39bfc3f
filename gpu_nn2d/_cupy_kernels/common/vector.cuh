// Moves V elements at a time: 16 bytes, or else a single element.

#include "common/numeric.cuh"

template <class T>
constexpr int WIDE = 16 / sizeof(T);

// Bit i of a lane set stands for element i of a pack.
template <int V>
constexpr unsigned ALL_LANES = (1u << V) - 1;

// The lanes of a pack that starts at `start` which fall in [0, length).
template <int V>
INLINE unsigned lanes_within(int start, int length) {
    return ((1u << clamp(length - start, 0, V)) - 1) & ~0u << clamp(-start, 0, V);
}

// How many elements `address` lies past a multiple of 16 bytes.
template <class T>
INLINE int misalignment(const T* address) {
    return unsigned(reinterpret_cast<unsigned long long>(address)) % 16 / sizeof(T);
}

INLINE void widen_pair(Half, unsigned word, float* values) {
    values[0] = half_to_float(word), values[1] = half_to_float(word >> 16);
}
INLINE void widen_pair(BFloat, unsigned word, float* values) {
    values[0] = __uint_as_float(word << 16), values[1] = __uint_as_float(word & 0xffff0000u);
}
INLINE unsigned round_pair(Half, const float* values) { return two_halves(values[0], values[1]); }
INLINE unsigned round_pair(BFloat, const float* values) { return two_bfloats(values[0], values[1]); }

// Out of line, since only a tensor's ends and unusual strides come here.
template <class T>
__device__ __noinline__ uint4 load_lanes(const T* address, unsigned lanes, Long step = 1) {
    T elements[WIDE<T>] = {};
#pragma unroll
    for (int i = 0; i < WIDE<T>; ++i)
        if (lanes >> i & 1) elements[i] = address[i * step];
    uint4 bits;
    memcpy(&bits, elements, 16);
    return bits;
}

template <class T, int V = WIDE<T>>
struct Pack {
    uint4 bits = {};

    // Reads at least `lanes`. `inside` says that the other lanes, too, lie within the tensor.
    INLINE void load(const T* address, unsigned lanes = ALL_LANES<V>, bool inside = true) {
        if (lanes) bits = inside ? load_16(address) : load_lanes(address, lanes);
    }

    INLINE void store(T* address, unsigned lanes) const {
        if (lanes == ALL_LANES<V>) return store_16(address, bits);
        if (lanes) store_lanes(address, lanes);
    }

    INLINE void store_lanes(T* address, unsigned lanes) const {
        // Half a pack, as at either end of a 14x14 plane, takes one store.
        if (lanes == ALL_LANES<V / 2> || lanes == ALL_LANES<V / 2> << V / 2) {
            const bool low = lanes & 1;
            reinterpret_cast<uint2*>(address)[!low] = low ? uint2{bits.x, bits.y} : uint2{bits.z, bits.w};
            return;
        }
        T elements[V];
        memcpy(elements, &bits, 16);
        unrolled<V>([&](int i) {
            if (lanes >> i & 1) address[i] = elements[i];
        });
    }

    INLINE void get(Acc<T> (&values)[V]) const {
        if constexpr (sizeof(T) == 2) {
            const unsigned words[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
            for (int i = 0; i < 4; ++i) widen_pair(T(), words[i], values + 2 * i);
        } else {
            memcpy(values, &bits, 16);
        }
    }

    INLINE void set(const Acc<T> (&values)[V]) {
        if constexpr (sizeof(T) == 2) {
            bits.x = round_pair(T(), values), bits.y = round_pair(T(), values + 2);
            bits.z = round_pair(T(), values + 4), bits.w = round_pair(T(), values + 6);
        } else {
            memcpy(&bits, values, 16);
        }
    }
};

template <class T>
struct Pack<T, 1> {
    T element = {};

    INLINE void load(const T* address, unsigned lanes = 1, bool = true) {
        if (lanes) element = *address;
    }
    INLINE void store(T* address, unsigned lanes) const {
        if (lanes) *address = element;
    }
    INLINE void get(Acc<T> (&values)[1]) const { values[0] = widen(element); }
    INLINE void set(const Acc<T> (&values)[1]) { assign(element, values[0]); }
};

template <class T, int V>
INLINE void store_rounded(T* address, const Acc<T> (&values)[V], unsigned lanes = ALL_LANES<V>) {
    Pack<T, V> pack;
    pack.set(values);
    pack.store(address, lanes);
}
