// All the inline PTX. It stands in for cuda_fp16.h and cuda_bf16.h, which would add their parsing
// time to every first use and need more headers than torch's wheels bring.

#define INLINE __device__ __forceinline__

INLINE char* shared_memory() {
    extern __shared__ uint4 dynamic_shared[];
    return reinterpret_cast<char*>(dynamic_shared);
}

// Spelled out, because the compiler splits a plain copy when a narrower path stands beside it. The
// load takes the read-only path: no launch reads an image that it writes.
INLINE uint4 load_16(const void* global) {
    uint4 bits;
    asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
                 : "l"(__cvta_generic_to_global(global)));
    return bits;
}

INLINE void store_16(void* global, uint4 bits) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(__cvta_generic_to_global(global)), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w));
}

// `start + index * stride` in one instruction. The compiler would share partial sums between unrolled
// indices, at a cost of several instructions and a register for each.
INLINE int step_to(int start, int index, int stride) {
    asm("mad.lo.s32 %0, %1, %2, %0;" : "+r"(start) : "r"(index), "r"(stride));
    return start;
}

// The bits of an element of BYTES bytes, at an address in shared memory. Halves come in the low half of a
// register. Through a pointer, the address would be computed in 64 bits.
template <int BYTES>
INLINE auto load_shared(int address) {
    if constexpr (BYTES == 8) {
        unsigned long long bits;
        asm volatile("ld.shared.u64 %0, [%1];" : "=l"(bits) : "r"(address));
        return bits;
    } else {
        unsigned bits;
        if constexpr (BYTES == 2) asm volatile("ld.shared.u16 %0, [%1];" : "=r"(bits) : "r"(address));
        else asm volatile("ld.shared.u32 %0, [%1];" : "=r"(bits) : "r"(address));
        return bits;
    }
}

template <int BYTES, class Bits>
INLINE void store_shared(int address, Bits bits) {
    if constexpr (BYTES == 2) asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "r"(bits));
    else if constexpr (BYTES == 4) asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(bits));
    else asm volatile("st.shared.u64 [%0], %1;" ::"r"(address), "l"(bits));
}

// `global + count` in one instruction. The compiler would add up 64-bit offsets first, which takes four.
template <class T>
INLINE T* advance(T* global, int count) {
    unsigned long long address;
    asm("mad.wide.s32 %0, %1, %2, %3;"
        : "=l"(address)
        : "r"(count), "n"(int(sizeof(T))), "l"(__cvta_generic_to_global(global)));
    return static_cast<T*>(__cvta_global_to_generic(address));
}

INLINE float half_to_float(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE unsigned short float_to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// One instruction each, good to about two units in the last place.
INLINE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float fast_log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

#if __CUDA_ARCH__ >= 800

INLINE unsigned two_halves(float low, float high) {
    unsigned bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

INLINE unsigned two_bfloats(float low, float high) {
    unsigned bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

// Copies 16 bytes without holding a register, so a block has its whole tile in flight at once.
INLINE void start_copy(void* shared, const void* global) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :
                 : "r"(unsigned(__cvta_generic_to_shared(shared))), "l"(__cvta_generic_to_global(global))
                 : "memory");
}

INLINE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#else

INLINE unsigned two_halves(float low, float high) {
    return float_to_half(low) | unsigned(float_to_half(high)) << 16;
}

INLINE unsigned round_to_bfloat(float value) {
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

INLINE unsigned two_bfloats(float low, float high) {
    return round_to_bfloat(low) | round_to_bfloat(high) << 16;
}

INLINE void start_copy(void* shared, const void* global) { *static_cast<uint4*>(shared) = load_16(global); }

INLINE void finish_copies() {}

#endif
