// Loads and stores a vector: the V elements of one 16-byte access, or a single element where V is 1.
//
// Vectors start at multiples of 16 bytes, but planes and rows start and end anywhere. So a vector comes
// with a bit set, always called `valid`, whose bit i says that element i belongs to the caller. For
// float32 (V = 4) and a range of 6 elements that starts 3 elements into a vector:
//
//     elements    | . . . x | x x x x | x . . . |
//     start          -3        1         5          of the vector, counted from the start of the range
//     valid         0b1000    0b1111    0b0001      valid_within<4>(start, 6)
//
// A load may read the other elements too, if they are inside the tensor. A store never writes them.

#include "common/numeric.cuh"

template <class T>
constexpr int VECTOR_SIZE = 16 / sizeof(T);

template <int V>
constexpr unsigned ALL_VALID = (1u << V) - 1;

// Which of the elements start, start + 1, ..., start + V - 1 fall in [0, length).
template <int V>
INLINE unsigned valid_within(int start, int length) {
    const unsigned before_end = (1u << clamp(length - start, 0, V)) - 1;
    const unsigned from_zero = ~0u << clamp(-start, 0, V);
    return before_end & from_zero;
}

// How many elements `address` lies past a multiple of 16 bytes.
template <class T>
INLINE int misalignment(const T* address) {
    return unsigned(reinterpret_cast<unsigned long long>(address)) % 16 / sizeof(T);
}

// Conversions between two floats and one register that holds two 2-byte elements.
INLINE void widen_pair(Half, unsigned word, float* values) {
    values[0] = half_to_float(word), values[1] = half_to_float(word >> 16);
}
INLINE void widen_pair(BFloat, unsigned word, float* values) {
    values[0] = __uint_as_float(word << 16), values[1] = __uint_as_float(word & 0xffff0000u);
}
INLINE unsigned round_pair(Half, const float* values) { return two_halves(values[0], values[1]); }
INLINE unsigned round_pair(BFloat, const float* values) { return two_bfloats(values[0], values[1]); }

// Loads the valid elements one by one, and gives zero for the others. It is not inlined, because only the
// ends of a tensor and unusual strides need it.
template <class T>
__device__ __noinline__ uint4 load_elements(const T* address, unsigned valid, Long stride = 1) {
    T elements[VECTOR_SIZE<T>] = {};
#pragma unroll
    for (int i = 0; i < VECTOR_SIZE<T>; ++i)
        if (valid >> i & 1) elements[i] = address[i * stride];
    uint4 bits;
    memcpy(&bits, elements, 16);
    return bits;
}

// Holds the elements as they are in memory. `get` and `set` convert to and from the accumulator type.
template <class T, int V = VECTOR_SIZE<T>>
struct Vector {
    uint4 bits = {};

    // Reads at least the valid elements. `in_bounds` says that all 16 bytes lie within the tensor.
    INLINE void load(const T* address, unsigned valid = ALL_VALID<V>, bool in_bounds = true) {
        if (valid) bits = in_bounds ? load_16(address) : load_elements(address, valid);
    }

    INLINE void store(T* address, unsigned valid) const {
        if (valid == ALL_VALID<V>) return store_16(address, bits);
        if (valid) store_elements(address, valid);
    }

    INLINE void store_elements(T* address, unsigned valid) const {
        // Exactly half a vector takes one 8-byte store. Every 14x14 plane of a half type has such an end.
        if (valid == ALL_VALID<V / 2> || valid == ALL_VALID<V / 2> << V / 2) {
            const bool low = valid & 1;
            reinterpret_cast<uint2*>(address)[!low] = low ? uint2{bits.x, bits.y} : uint2{bits.z, bits.w};
            return;
        }
        T elements[V];
        memcpy(elements, &bits, 16);
        unrolled<V>([&](int i) {
            if (valid >> i & 1) address[i] = elements[i];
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

// The scalar form, for tensors whose strides or alignment rule out 16-byte accesses.
template <class T>
struct Vector<T, 1> {
    T element = {};

    INLINE void load(const T* address, unsigned valid = 1, bool = true) {
        if (valid) element = *address;
    }
    INLINE void store(T* address, unsigned valid) const {
        if (valid) *address = element;
    }
    INLINE void get(Acc<T> (&values)[1]) const { values[0] = widen(element); }
    INLINE void set(const Acc<T> (&values)[1]) { assign(element, values[0]); }
};

template <class T, int V>
INLINE void store_rounded(T* address, const Acc<T> (&values)[V], unsigned valid = ALL_VALID<V>) {
    Vector<T, V> vector;
    vector.set(values);
    vector.store(address, valid);
}

// Where half input gives float32 output, 8 floats go with each vector of the input. They fill one 32-byte
// sector, and take two accesses.
template <>
struct Vector<float, 8> {
    Vector<float> low, high;

    INLINE void load(const float* address, unsigned valid, bool in_bounds) {
        low.load(address, valid & ALL_VALID<4>, in_bounds);
        high.load(address + 4, valid >> 4, in_bounds);
    }
    INLINE void get(float (&values)[8]) const {
        memcpy(values, &low.bits, 16), memcpy(values + 4, &high.bits, 16);
    }
};

// Stores such 8 floats. The whole warp must call it.
//
// L1 passes each store on to L2 separately, so a thread that stored its own two halves would send its sector
// twice, half empty each time. Instead two neighbouring lanes swap a half, and each store fills a sector:
//
//                   even lane's floats    odd lane's floats
//     stored by     |  even  |  odd  |    |  even  |  odd  |
//                       first store          second store
INLINE void store_rounded(float* address, const float (&values)[8], unsigned valid) {
    const bool odd = threadIdx.x & 1;
    float first[4], second[4];
    unrolled<4>([&](int i) {
        const float received = shuffle_xor(odd ? values[i] : values[4 + i], 1);
        first[i] = odd ? received : values[i], second[i] = odd ? values[4 + i] : received;
    });
    float* other_address = shuffle_xor_global(address, 1);
    const unsigned other_valid = shuffle_xor(valid, 1);
    const int half = odd ? 4 : 0;
    store_rounded((odd ? other_address : address) + half, first,
                  (odd ? other_valid : valid) >> half & ALL_VALID<4>);
    store_rounded((odd ? address : other_address) + half, second,
                  (odd ? valid : other_valid) >> half & ALL_VALID<4>);
}
