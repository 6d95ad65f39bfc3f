// What the kernels need of CUDA, for g++. machine.cpp holds the other side.

#pragma once

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__ static inline
#define __launch_bounds__(...)

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

extern "C" {
unsigned thread_index() __attribute__((const));
unsigned block_index() __attribute__((const));
unsigned block_size() __attribute__((const));
unsigned grid_size() __attribute__((const));
char* shared_memory() __attribute__((const));
void __syncthreads();
unsigned long long exchange(unsigned long long bits, int distance);
uint4 load_16(const void* global);
void store_16(void* global, uint4 bits);
void atomicAnd(unsigned* word, unsigned bits);
void atomicOr(unsigned* word, unsigned bits);
float half_to_float(unsigned short bits);
unsigned short float_to_half(float value);
}

#ifndef MACHINE

struct Dimension {
    unsigned x;
};
#define threadIdx (Dimension{thread_index()})
#define blockIdx (Dimension{block_index()})
#define blockDim (Dimension{block_size()})
#define gridDim (Dimension{grid_size()})
#define memcpy __builtin_memcpy
#define fabsf __builtin_fabsf
#define __clz __builtin_clz

template <class T>
inline T __shfl_xor_sync(unsigned, T value, int distance) {
    unsigned long long bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = exchange(bits, distance);
    memcpy(&value, &bits, sizeof value);
    return value;
}

template <class T>
inline T* advance(T* global, int count) {
    return global + count;
}
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

// The GPU's approximations are off by a unit or two in the last place, and so are these, so that no
// test passes only thanks to exact arithmetic. Like the GPU's, they are exact at powers of two.
inline float roughen(float value) {
    const unsigned bits = __float_as_uint(value);
    return __uint_as_float(bits & 0x7fffff ? bits ^ 1 : bits);
}
inline float fast_exp2(float x) { return roughen(__builtin_exp2f(x)); }
inline float fast_log2(float x) { return roughen(__builtin_log2f(x)); }
inline float fast_reciprocal(float x) { return roughen(1 / x); }

#define OVERLOAD(name)                           \
    template <class... Rest>                     \
    inline float name(float x, Rest... rest) {   \
        return __builtin_##name##f(x, rest...);  \
    }                                            \
    template <class... Rest>                     \
    inline double name(double x, Rest... rest) { \
        return __builtin_##name(x, rest...);     \
    }
OVERLOAD(sqrt)
OVERLOAD(exp2)
OVERLOAD(log2)
OVERLOAD(erf)
OVERLOAD(pow)
OVERLOAD(fmin)
OVERLOAD(fmax)

template <class Argument>
Argument argument_of(void (*)(Argument));

#define EXPORT_KERNEL(...)                                       \
    using Argument = decltype(argument_of(__VA_ARGS__));         \
    extern "C" int argument_bytes() { return sizeof(Argument); } \
    extern "C" void entry(const Argument* argument) { __VA_ARGS__(*argument); }

#endif
