// All the inline PTX. Some of it replaces cuda_fp16.h and cuda_bf16.h, which would add their parsing time
// to every compilation, and which need more headers than torch's wheels bring. The rest pins down
// instructions where the compiler's own choice is slower.

#define INLINE __device__ __forceinline__

INLINE char* shared_memory() {
    extern __shared__ uint4 dynamic_shared[];
    return reinterpret_cast<char*>(dynamic_shared);
}

// A 16-byte load and store. Written in C++, they are split into smaller accesses whenever a neighbouring
// branch moves the same data element by element. The load goes through the read-only cache (`nc`), which
// is safe because no launch reads an image that it also writes.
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

// `start + index * stride` in one instruction. In an unrolled loop the compiler would derive each address
// from the others, at a cost of several instructions and a register for each.
INLINE int strided_address(int start, int index, int stride) {
    asm("mad.lo.s32 %0, %1, %2, %0;" : "+r"(start) : "r"(index), "r"(stride));
    return start;
}

// Loads the bits of one element or vector from shared memory. The address is an int, because arithmetic on a
// pointer would be done in 64 bits. A 2-byte element arrives in the low half of a 32-bit register.
template <int BYTES>
INLINE auto load_shared(int address) {
    if constexpr (BYTES == 16) {
        uint4 bits;
        asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
                     : "r"(address));
        return bits;
    } else if constexpr (BYTES == 8) {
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
    else if constexpr (BYTES == 8) asm volatile("st.shared.u64 [%0], %1;" ::"r"(address), "l"(bits));
    else
        asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};"
                     :
                     : "r"(address), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w));
}

// `global + count` in one instruction. The compiler would add up 64-bit offsets first, in four instructions.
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

// One instruction each, with an error of about 2 ulp.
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

// Rounds two floats, and returns them in the low and high halves of one register.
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

// Starts an asynchronous copy of 16 bytes. It holds no register, so a block can have all the loads of its
// tile in flight at once. `finish_copies` waits for the copies of the calling thread.
INLINE void start_copy(void* shared, const void* global) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :
                 : "r"(unsigned(__cvta_generic_to_shared(shared))), "l"(__cvta_generic_to_global(global))
                 : "memory");
}

INLINE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#else  // Older GPUs have no paired conversions, no conversion to bfloat16 and no asynchronous copies.

INLINE unsigned two_halves(float low, float high) {
    return float_to_half(low) | unsigned(float_to_half(high)) << 16;
}

// Rounds to nearest, with ties to even.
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
