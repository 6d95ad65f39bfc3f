// Runs a kernel on the host. Each thread of a block is a fiber that yields at barriers and shuffles.
//
// Kernels are built with -fsanitize=thread but linked against this file instead of the sanitizer's
// library, so every access that they make arrives at `touch`.

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <vector>

#define MACHINE
#include "cuda_on_host.h"

// Mirrored in host.py.
struct Buffer {
    char* start;
    int64_t bytes, itemsize;
    int64_t read, written;  // distinct bytes
    int64_t wide, narrow;   // bytes moved by 16-byte accesses, and by all others
};

struct Job {
    void (*entry)(const void*);
    const void* argument;
    int64_t argument_bytes, grid, threads, shared_bytes;
    const int64_t* blocks;
    int64_t block_count;
    Buffer* buffers;
    int64_t buffer_count;
};

namespace {

constexpr int WARP = 32, MAX_THREADS = 256, STACK_BYTES = 64 * 1024 + 320;
constexpr uint32_t SEVERAL = ~0u;

enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };
enum Access { READ, WRITE, ATOMIC };

struct Fiber {
    jmp_buf context;
    State state;
    uint64_t sent, received;
    int distance;
};

// Which thread of the grid, counted from one, has written an element, and which has read it.
struct Owners {
    uint32_t writer, reader;
};

struct Change {
    char* address;
    int bytes;
    char content[32];
};

struct alignas(64) {
    char stacks[MAX_THREADS][STACK_BYTES];
    char argument[4096];
} local;
alignas(16) char shared[228 * 1024];

Fiber fibers[MAX_THREADS];
jmp_buf scheduler;
Job job;
unsigned block, thread;
std::vector<Owners*> owners;
std::vector<Change> changes;
char fault[256];

void yield(State state) {
    fibers[thread].state = state;
    if (!_setjmp(fibers[thread].context)) _longjmp(scheduler, 1);
}

void fiber_main() {
    for (;;) {
        yield(DONE);
        job.entry(local.argument);
    }
}

void resume(int index) {
    thread = index;
    if (!_setjmp(scheduler)) _longjmp(fibers[index].context, 1);
}

void start_fiber(int index) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {local.stacks[index], 0, STACK_BYTES};
    makecontext(&context, fiber_main, 0);
    thread = index;
    if (!_setjmp(scheduler)) setcontext(&context);
}

void fail(const char* what, int64_t buffer = -1) {
    const int length = snprintf(fault, sizeof fault, "%s (block %u, thread %u)", what, block, thread);
    if (buffer >= 0) snprintf(fault + length, sizeof fault - length, " in tensor %ld", long(buffer));
    yield(DONE);
}

void claim(int64_t index, char* address, int bytes, Access access) {
    Buffer& buffer = job.buffers[index];
    const uint32_t self = access == ATOMIC ? SEVERAL : block * MAX_THREADS + thread + 1;
    Owners* element = owners[index] + (address - buffer.start) / buffer.itemsize;
    for (int done = 0; done < bytes; done += buffer.itemsize, ++element) {
        // An atomic changes only its own bits of a word, so it may meet plain stores of other bytes.
        const bool mixed = self == SEVERAL || element->writer == SEVERAL;
        if (element->writer && element->writer != self && !(mixed && access != READ))
            fail("race with another thread's write", index);
        if (access == READ) {
            if (!element->reader) buffer.read += buffer.itemsize;
            element->reader = !element->reader || element->reader == self ? self : SEVERAL;
        } else {
            if (element->reader && element->reader != self) fail("race with another thread's read", index);
            if (!element->writer) buffer.written += buffer.itemsize;
            if (!element->writer || access == WRITE) element->writer = self;
        }
    }
    if (access != READ) {
        changes.push_back({address, bytes, {}});
        memcpy(changes.back().content, address, bytes);
    }
}

inline void touch(const void* pointer, size_t bytes, Access access, bool wide = false) {
    char* address = (char*)pointer;
    if (size_t(address - (char*)&local) < sizeof local) return;
    if (bytes <= 16 && !(bytes & (bytes - 1)) && uintptr_t(address) % bytes) fail("misaligned access");
    if (address >= shared && address + bytes <= shared + job.shared_bytes) return;
    for (int64_t index = 0; index < job.buffer_count; ++index) {
        Buffer& buffer = job.buffers[index];
        if (address >= buffer.start && address + bytes <= buffer.start + buffer.bytes) {
            (wide ? buffer.wide : buffer.narrow) += bytes;
            return claim(index, address, bytes, access);
        }
    }
    fail(access == READ ? "read out of bounds" : "write out of bounds");
}

// Runs one warp until all its lanes wait at a barrier or are done.
void run_warp(int first, bool reversed) {
    for (;;) {
        int shuffling = 0;
        for (int i = 0; i < WARP && !*fault; ++i) {
            const int index = first + (reversed ? WARP - 1 - i : i);
            if (fibers[index].state == READY) resume(index);
            shuffling += fibers[index].state == AT_SHUFFLE;
        }
        if (!shuffling || *fault) return;
        if (shuffling < WARP) return void(strcpy(fault, "a shuffle that only part of a warp reaches"));
        for (int index = first; index < first + WARP; ++index) {
            fibers[index].received = fibers[index ^ fibers[index].distance].sent;
            fibers[index].state = READY;
        }
    }
}

void run_block(bool reversed) {
    memset(shared, 0xff, job.shared_bytes);  // NaN in every type
    const int warps = job.threads / WARP;
    for (int waiting = job.threads; waiting && !*fault;) {
        for (int index = 0; index < job.threads; ++index) fibers[index].state = READY;
        for (int i = 0; i < warps; ++i) run_warp((reversed ? warps - 1 - i : i) * WARP, reversed);
        waiting = 0;
        for (int index = 0; index < job.threads; ++index) waiting += fibers[index].state == AT_BARRIER;
        if (waiting && waiting < job.threads && !*fault)
            strcpy(fault, "a barrier that only part of a block reaches");
    }
}

void run_grid(bool reversed) {
    const auto shadow_bytes = [](const Buffer& b) { return (b.bytes / b.itemsize + 1) * sizeof(Owners); };
    owners.clear(), changes.clear();
    for (Buffer* b = job.buffers; b < job.buffers + job.buffer_count; ++b) {
        b->read = b->written = b->wide = b->narrow = 0;
        const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        owners.push_back((Owners*)mmap(nullptr, shadow_bytes(*b), PROT_READ | PROT_WRITE, flags, -1, 0));
    }
    for (int64_t i = 0; i < job.block_count && !*fault; ++i) {
        block = job.blocks[reversed ? job.block_count - 1 - i : i];
        run_block(reversed);
    }
    for (int64_t index = 0; index < job.buffer_count; ++index)
        munmap(owners[index], shadow_bytes(job.buffers[index]));
}

}  // namespace

extern "C" {

// Runs the blocks and their threads last to first, undoes that, and runs them first to last. Returns
// what went wrong, or an empty string.
const char* run(const Job* request) {
    static bool started = false;
    if (!started || *fault)
        for (int index = 0; index < MAX_THREADS; ++index) start_fiber(index);
    started = true, *fault = 0, job = *request;
    memcpy(local.argument, job.argument, job.argument_bytes);

    run_grid(true);
    std::vector<Change> results = changes;
    for (Change& result : results) memcpy(result.content, result.address, result.bytes);
    for (auto change = changes.rbegin(); change != changes.rend(); ++change)
        memcpy(change->address, change->content, change->bytes);
    if (!*fault) run_grid(false);
    for (const Change& result : results)
        if (!*fault && memcmp(result.content, result.address, result.bytes))
            strcpy(fault, "the result depends on the order of threads");
    return fault;
}

unsigned thread_index() { return thread; }
unsigned block_index() { return block; }
unsigned block_size() { return job.threads; }
unsigned grid_size() { return job.grid; }
char* shared_memory() { return shared; }
void __syncthreads() { yield(AT_BARRIER); }

unsigned long long exchange(unsigned long long bits, int distance) {
    if (distance >= WARP) fail("a shuffle beyond the warp");
    fibers[thread].sent = bits, fibers[thread].distance = distance;
    yield(AT_SHUFFLE);
    return fibers[thread].received;
}

uint4 load_16(const void* global) { return touch(global, 16, READ, true), *(const uint4*)global; }
void store_16(void* global, uint4 bits) { touch(global, 16, WRITE, true), *(uint4*)global = bits; }
void atomicAnd(unsigned* word, unsigned bits) { touch(word, 4, ATOMIC), *word &= bits; }
void atomicOr(unsigned* word, unsigned bits) { touch(word, 4, ATOMIC), *word |= bits; }
float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
unsigned short float_to_half(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }

#define HOOKS(bytes)                                                        \
    void __tsan_read##bytes(void* address) { touch(address, bytes, READ); } \
    void __tsan_write##bytes(void* address) { touch(address, bytes, WRITE); }
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)
void __tsan_read_range(void* address, size_t bytes) { touch(address, bytes, READ); }
void __tsan_write_range(void* address, size_t bytes) { touch(address, bytes, WRITE); }
void __tsan_init() {}
}
