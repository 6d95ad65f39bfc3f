// Element types, their accumulators, and the arithmetic that all kernels share.
//
// A kernel takes one struct, made of 8-byte fields only: pointers, then doubles, then the plan's
// integers. `Launch.pack` in plan.py writes them in that order.

#include "common/intrinsics.cuh"

using Long = long long;

// The low half of an 8-byte field.
#define INT alignas(8) int

constexpr int THREADS = 256;  // the most in a block, as in plan.py
constexpr int WARP = 32;
constexpr double LOG2_E = 1.4426950408889634;

// Promises room for this many full blocks on a processor: 2 allow 128 registers a thread, 3 allow 80 and
// 4 allow 64. With no such figure the assembler picks a limit itself, and sometimes spills to meet it.
// Kernels on doubles get twice the registers.
#define KERNEL(BLOCKS) __global__ __launch_bounds__(THREADS, sizeof(T) == 8 ? (BLOCKS) / 2 : (BLOCKS)) void

struct Half {
    unsigned short bits;
};
struct BFloat {
    unsigned short bits;
};

INLINE float widen(Half value) { return half_to_float(value.bits); }
INLINE float widen(BFloat value) { return __uint_as_float(unsigned(value.bits) << 16); }
INLINE float widen(float value) { return value; }
INLINE double widen(double value) { return value; }

template <class T>
using Acc = decltype(widen(T()));

INLINE void assign(Half& target, float value) { target = Half{float_to_half(value)}; }
INLINE void assign(BFloat& target, float value) { target = BFloat{(unsigned short)two_bfloats(value, 0)}; }
INLINE void assign(float& target, float value) { target = value; }
INLINE void assign(double& target, double value) { target = value; }

// An element as the bits of a register, and back.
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

INLINE double fast_exp2(double x) { return exp2(x); }
INLINE double fast_log2(double x) { return log2(x); }
INLINE double fast_reciprocal(double x) { return 1 / x; }

template <class N>
INLINE N least(N a, N b) {
    return b < a ? b : a;
}

template <class N>
INLINE N greatest(N a, N b) {
    return b > a ? b : a;
}

template <class N>
INLINE N clamp(N value, N low, N high) {
    return least(greatest(value, low), high);
}

__device__ __noinline__ Long long_quotient(Long a, Long b) { return (unsigned long long)a / b; }

// Division of a non-negative number by a multiplication and a shift.
struct Divisor {
    Long value;
    INT multiplier, shift;

    INLINE int quotient(int n) const { return (__umulhi(n, multiplier) + unsigned(n)) >> shift; }
    INLINE Long quotient(Long n) const {
        return (n | value) >> 31 ? long_quotient(n, value) : quotient(int(n));
    }

    // Divides `n` in place, and returns the remainder.
    template <class Index>
    INLINE Index split(Index& n) const {
        const Index whole = n;
        n = quotient(n);
        return whole - n * Index(value);
    }
};

// Where a tensor's elements lie. `span` counts from its first to just past its last.
struct Strides {
    Long image, channel, pixel, span;

    INLINE Long at(Long n, Long c, Long p) const { return n * image + c * channel + p * pixel; }
    INLINE int room(Long offset) const { return clamp<Long>(span - offset, 0, 1 << 30); }
};

// Calls `function(0)` to `function(COUNT - 1)` with constant indices, which keeps arrays in registers.
template <int COUNT, class F>
INLINE void unrolled(F function) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) function(i);
}

INLINE int log2_of(int power_of_two) { return 31 - __clz(power_of_two); }

template <class A>
INLINE A from_lane(A value, int distance) {
    return __shfl_xor_sync(0xffffffffu, value, distance);
}

// Sums over `team` lanes that lie `spread` apart. The whole warp must call it.
template <class A>
INLINE A team_sum(A value, int team, int spread = 1) {
#pragma unroll 1
    for (int distance = spread; distance < spread * team; distance *= 2) value += from_lane(value, distance);
    return value;
}
