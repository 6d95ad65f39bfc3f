// Element types, their accumulators, and the arithmetic that all kernels use.
//
// Conventions of every kernel:
//   - T is the element type of a tensor, and A = Acc<T> the type of the arithmetic: double for double, and
//     float for the others. V is the number of elements in one access.
//   - A kernel has one argument, a struct made only of 8-byte fields: pointers, then doubles, then the
//     plan's integers. So Python can write it without knowing any padding rules (`Launch` in planning.py).
//     An absent tensor is a null pointer.
//   - A "team" is a group of 1, 2, 4, ... or 32 lanes of one warp that compute one result together, and
//     combine their values by shuffles. A lane's "rank" is its index in its team.
//   - Names for a shape follow `ImageBatch` in planning.py: a tensor is [images, channels, plane], and a
//     "pixel" is an index into the flattened H x W plane.

#include "common/intrinsics.cuh"

using Long = long long;

// An 8-byte field of a kernel's argument whose value fits in 32 bits. Only its low half is read.
#define INT alignas(8) int

constexpr int MAX_THREADS = 256;  // in a block, as in planning.py
constexpr int WARP = 32;
constexpr double LOG2_E = 1.4426950408889634;

// Declares a kernel whose registers must let BLOCKS blocks of MAX_THREADS be resident on an SM. 2 blocks
// allow 128 registers a thread, 3 allow 80 and 4 allow 64. Without this bound the assembler picks a limit
// itself, and sometimes spills to meet it. Kernels on doubles ask for half the blocks, to get more registers.
#define KERNEL(BLOCKS) \
    __global__ __launch_bounds__(MAX_THREADS, sizeof(T) == 8 ? (BLOCKS) / 2 : (BLOCKS)) void

struct Half {
    unsigned short bits;
};
struct BFloat {
    unsigned short bits;
};

// Converts an element to its accumulator type.
INLINE float widen(Half value) { return half_to_float(value.bits); }
INLINE float widen(BFloat value) { return __uint_as_float(unsigned(value.bits) << 16); }
INLINE float widen(float value) { return value; }
INLINE double widen(double value) { return value; }

template <class T>
using Acc = decltype(widen(T()));

// Rounds an accumulator to the type of `target`.
INLINE void assign(Half& target, float value) { target = Half{float_to_half(value)}; }
INLINE void assign(BFloat& target, float value) { target = BFloat{(unsigned short)two_bfloats(value, 0)}; }
INLINE void assign(float& target, float value) { target = value; }
INLINE void assign(double& target, double value) { target = value; }

// The same two conversions, for an element that is held as the raw bits of a register. The first argument
// only selects the element type.
INLINE unsigned round_to_bits(Half, float value) { return float_to_half(value); }
INLINE unsigned round_to_bits(BFloat, float value) { return two_bfloats(value, 0); }
INLINE unsigned round_to_bits(float, float value) { return __float_as_uint(value); }
INLINE unsigned long long round_to_bits(double, double value) { return __double_as_longlong(value); }

INLINE float widen_bits(Half, unsigned bits) { return half_to_float(bits); }
INLINE float widen_bits(BFloat, unsigned bits) { return __uint_as_float(bits << 16); }
INLINE float widen_bits(float, unsigned bits) { return __uint_as_float(bits); }
INLINE double widen_bits(double, unsigned long long bits) { return __longlong_as_double(bits); }

template <class T>
using Bits = decltype(round_to_bits(T(), Acc<T>()));

// Doubles get the accurate functions. The approximate ones for floats are in intrinsics.cuh.
INLINE double fast_exp2(double x) { return exp2(x); }
INLINE double fast_log2(double x) { return log2(x); }
INLINE double fast_reciprocal(double x) { return 1 / x; }

template <class N>
INLINE N min_of(N a, N b) {
    return b < a ? b : a;
}

template <class N>
INLINE N max_of(N a, N b) {
    return b > a ? b : a;
}

template <class N>
INLINE N clamp(N value, N low, N high) {
    return min_of(max_of(value, low), high);
}

__device__ __noinline__ Long long_quotient(Long a, Long b) { return (unsigned long long)a / b; }

// Divides non-negative numbers by `value`, with a multiplication and a shift (`magic_number` in
// _plan_tools.py). The true multiplier has 33 bits. The field holds the low 32, and adding n supplies the
// term of the top bit. Numbers of 2^31 and above take a real division.
struct Divisor {
    Long value;
    INT multiplier, shift;

    INLINE int quotient(int n) const { return (__umulhi(n, multiplier) + unsigned(n)) >> shift; }
    INLINE Long quotient(Long n) const {
        return (n | value) >> 31 ? long_quotient(n, value) : quotient(int(n));
    }

    // Replaces `n` with its quotient, and returns the remainder. Successive calls turn a flat index into
    // coordinates, innermost first. With width.value = 5:
    //
    //     int row = 17;
    //     const int column = width.divmod(row);  // row = 3, column = 2
    template <class Index>
    INLINE Index divmod(Index& n) const {
        const Index dividend = n;
        n = quotient(n);
        return dividend - n * Index(value);
    }
};

// A tensor's strides in elements. `span` is the offset just past its last element.
struct Strides {
    Long image, channel, pixel, span;

    INLINE Long offset(Long n, Long c, Long p) const { return n * image + c * channel + p * pixel; }

    // The number of elements from `start` to the tensor's end, capped so that it fits an int.
    INLINE int remaining(Long start) const { return clamp<Long>(span - start, 0, 1 << 30); }
};

// Calls `function(0)` to `function(COUNT - 1)`. The indices are constants, which keeps arrays in registers.
template <int COUNT, class F>
INLINE void unrolled(F function) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) function(i);
}

INLINE int log2_of(int power_of_two) { return 31 - __clz(power_of_two); }

// Returns `value` as lane `this lane ^ distance` holds it. The whole warp must call it.
template <class A>
INLINE A shuffle_xor(A value, int distance) {
    return __shfl_xor_sync(0xffffffffu, value, distance);
}

// The same for a pointer, which the compiler still knows to be a global one afterwards.
template <class T>
INLINE T* shuffle_xor_global(T* global, int distance) {
    const unsigned long long address = __cvta_generic_to_global(global);
    return static_cast<T*>(__cvta_global_to_generic(shuffle_xor(address, distance)));
}

// Gives each lane the sum over its team, whose lanes are `lane_stride` apart. The whole warp must call it.
template <class A>
INLINE A team_sum(A value, int team_size, int lane_stride = 1) {
#pragma unroll 1
    for (int distance = lane_stride; distance < lane_stride * team_size; distance *= 2)
        value += shuffle_xor(value, distance);
    return value;
}
