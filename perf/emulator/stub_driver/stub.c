// Two H100s that run nothing: as much of CUDA 13's driver and runtime as torch, Triton and CuPy need to
// launch a kernel and capture a graph. Device memory is host memory that no kernel touches.
//
// Like the real driver, it refuses a launch from a thread with no context, a kernel or stream of another
// device, more shared memory than the kernel has asked for, and a synchronisation during a capture.
#include <cuda.h>
#include <driver_types.h>
#include <elf.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

// cuda.h supplies the structs and error codes, but it also declares every function with all its arguments. So
// each function here has another C name, and is exported under the real one. That lets it declare only the
// leading arguments that it uses. The three shorter macros define functions that do nothing, that fail, and
// that only return a fixed value.
#define API(name, ...)                            \
    int stub_##name(__VA_ARGS__) __asm__(#name); \
    int stub_##name(__VA_ARGS__)
#define SUCCEEDS(name) API(name, void) { return 0; }
#define UNSUPPORTED(name) API(name, void) { return CUDA_ERROR_NOT_SUPPORTED; }
#define GIVES(name, type, value) API(name, type* out) { return *out = (type)(value), 0; }

enum { DEVICES = 2, DEFAULT_SHARED_BYTES = 48 << 10, MAX_SHARED_BYTES = 227 << 10 };
#define MEMORY_BYTES (80ul << 30)

// This thread's context: its device plus one, or 0 if it has none. A new thread, such as autograd's, starts
// with none.
static __thread long context;

static long current_device(void) { return context ? context - 1 : 0; }

// Any call of the runtime that needs a context makes one. The driver's calls do not.
static int ensure_context(void) { return context = current_device() + 1, 0; }

// `Kernel` and `Launch` are mirrored in __init__.py. A loaded module is a `Kernel` that has no name yet.
typedef struct {
    const char *image, *name;
    long image_bytes, device, max_shared_bytes;
} Kernel;

typedef struct {
    long device;
} Stream;

typedef struct {
    const Kernel* kernel;
    const Stream* stream;
    void** parameters;
    long grid[3], block[3], shared_bytes, captured;
} Launch;

long launches;                     // counts the launches of all kernels, including torch's
void (*on_launch)(const Launch*);  // If set, it is shown each launch of Triton's and CuPy's.

static const Stream* capturing;
static unsigned long long capture_id;

static int is_capturing(const Stream* stream) { return stream && stream == capturing; }

static int attribute(int which) {
    switch (which) {
        case cudaDevAttrComputeCapabilityMajor: return 9;
        case cudaDevAttrMultiProcessorCount: return 132;
        case cudaDevAttrWarpSize: return 32;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return MAX_SHARED_BYTES;
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 228 << 10;
        default: return 0;
    }
}

// ---- The driver, for Triton and CuPy.

static int launch(Launch request) {
    const Kernel* kernel = request.kernel;
    if (!context) return CUDA_ERROR_INVALID_CONTEXT;
    if (kernel->device != current_device() || (request.stream && request.stream->device != kernel->device))
        return CUDA_ERROR_INVALID_HANDLE;
    if (request.shared_bytes > kernel->max_shared_bytes) return CUDA_ERROR_INVALID_VALUE;
    request.captured = is_capturing(request.stream);
    ++launches;
    if (on_launch) on_launch(&request);
    return 0;
}

API(cuLaunchKernel, Kernel* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
    unsigned block_y, unsigned block_z, unsigned shared_bytes, Stream* stream, void** parameters) {
    return launch((Launch){
        kernel, stream, parameters, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes});
}

API(cuLaunchKernelEx, const CUlaunchConfig* c, Kernel* kernel, void** parameters) {
    return launch((Launch){
        kernel, (Stream*)c->hStream, parameters, {c->gridDimX, c->gridDimY, c->gridDimZ},
        {c->blockDimX, c->blockDimY, c->blockDimZ}, c->sharedMemBytes});
}

// The caller gives no size. But a cubin is an ELF file, which ends with either its section headers or its
// program headers, so the size is where the later of those two tables ends.
API(cuModuleLoadData, Kernel** out, const Elf64_Ehdr* elf) {
    if (!context) return CUDA_ERROR_INVALID_CONTEXT;
    if (memcmp(elf, ELFMAG, SELFMAG)) return CUDA_ERROR_INVALID_IMAGE;
    const long sections = elf->e_shoff + elf->e_shnum * elf->e_shentsize;
    const long segments = elf->e_phoff + elf->e_phnum * elf->e_phentsize;
    const long bytes = sections > segments ? sections : segments;
    *out = malloc(sizeof(Kernel));
    **out = (Kernel){memcpy(malloc(bytes), elf, bytes), NULL, bytes, current_device(), DEFAULT_SHARED_BYTES};
    return 0;
}

API(cuModuleGetFunction, Kernel** out, const Kernel* module, const char* name) {
    *out = memcpy(malloc(sizeof(Kernel)), module, sizeof(Kernel));
    return (*out)->name = strdup(name), 0;
}

API(cuFuncSetAttribute, Kernel* kernel, int which, int value) {
    // Triton 3.8 first tries an attribute of later drivers, and raises the limit only if that is refused.
    if (which >= CU_FUNC_ATTRIBUTE_MAX) return CUDA_ERROR_INVALID_VALUE;
    if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return 0;
    return value > MAX_SHARED_BYTES ? CUDA_ERROR_INVALID_VALUE : (kernel->max_shared_bytes = value, 0);
}

API(cuFuncGetAttribute, int* out, int which) {
    return *out = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, 0;
}

API(cuCtxSetCurrent, long handle) { return context = handle, 0; }
API(cuDeviceGet, int* out, int device) { return *out = device, 0; }
API(cuDeviceGetAttribute, int* out, int which) { return *out = attribute(which), 0; }
API(cuDevicePrimaryCtxRetain, long* out, int device) { return *out = device + 1, 0; }
API(cuDevicePrimaryCtxGetState, int device, unsigned* flags, int* active) { return *active = 1, 0; }
API(cuGetErrorString, int error, const char** out) { return *out = "refused by the stub driver", 0; }
API(cuGetErrorName, int error, const char** out) { return stub_cuGetErrorString(error, out); }
API(cuPointerGetAttribute, long* out, int which, long pointer) { return *out = pointer, 0; }
GIVES(cuCtxGetCurrent, long, context)
GIVES(cuCtxGetDevice, int, current_device())
GIVES(cuDriverGetVersion, int, 13000)
SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuModuleUnload)
UNSUPPORTED(cuCtxGetLimit) UNSUPPORTED(cuCtxSetLimit) UNSUPPORTED(cuStreamIsCapturing)
// There is no cuInit, on purpose: NVRTC takes it as a sign of a real driver, and crashes.

// ---- The runtime, for torch. These take the place of libcudart's because this library is preloaded.

API(cudaGetDeviceProperties, struct cudaDeviceProp* out) {
    *out = (struct cudaDeviceProp){
        .name = "Stub H100", .major = 9, .multiProcessorCount = 132, .warpSize = 32, .l2CacheSize = 50 << 20,
        .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {0x7fffffff, 65535, 65535}, .totalGlobalMem = MEMORY_BYTES,
        .sharedMemPerBlock = DEFAULT_SHARED_BYTES, .sharedMemPerBlockOptin = MAX_SHARED_BYTES,
        .sharedMemPerMultiprocessor = 228 << 10, .regsPerMultiprocessor = 65536};
    return 0;
}

API(cudaFuncGetAttributes, struct cudaFuncAttributes* out) {
    *out = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90};
    return 0;
}

API(cudaMalloc, void** out, size_t bytes) {
    *out = mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return *out == MAP_FAILED ? cudaErrorMemoryAllocation : ensure_context();
}

API(cudaHostAlloc, void** out, size_t bytes) { return stub_cudaMalloc(out, bytes); }

API(cudaLaunchKernel, void) { return ++launches, ensure_context(); }
API(__cudaLaunchKernel, void) { return stub_cudaLaunchKernel(); }
API(cudaMemsetAsync, void) { return stub_cudaLaunchKernel(); }

// Copies to and from the host are real. One within a device stands for a kernel, and is dropped.
API(cudaMemcpyAsync, void* to, const void* from, size_t bytes, int kind) {
    if (kind != cudaMemcpyDeviceToDevice) memcpy(to, from, bytes);
    return stub_cudaLaunchKernel();
}

API(cudaStreamCreateWithPriority, Stream** out) {
    *out = malloc(sizeof(Stream));
    return (*out)->device = current_device(), ensure_context();
}

// One stream can be capturing at a time, and a graph holds nothing.
API(cudaStreamBeginCapture, Stream* stream) { return capturing = stream, ++capture_id, 0; }
API(cudaStreamEndCapture, Stream* stream, long* graph) { return capturing = NULL, *graph = 1, 0; }
API(cudaStreamIsCapturing, Stream* stream, int* out) { return *out = is_capturing(stream), 0; }
API(cudaGraphGetNodes, long graph, void* nodes, size_t* count) { return *count = 1, 0; }
API(cudaGraphLaunch, void) { return stub_cudaLaunchKernel(); }
GIVES(cudaGraphInstantiateWithFlags, long, 1)
SUCCEEDS(cudaGraphDestroy) SUCCEEDS(cudaGraphExecDestroy) SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

API(cudaStreamGetCaptureInfo, Stream* stream, int* status, unsigned long long* id, long* graph) {
    if (id) *id = capture_id;
    if (graph) *graph = 1;
    return *status = is_capturing(stream), 0;
}

API(cudaStreamSynchronize, Stream* stream) {
    return is_capturing(stream) ? cudaErrorStreamCaptureUnsupported : 0;
}
API(cudaDeviceSynchronize, void) { return stub_cudaStreamSynchronize((Stream*)capturing); }

API(cudaSetDevice, int device) { return context = device + 1, 0; }
API(cudaDeviceGetAttribute, int* out, int which) { return *out = attribute(which), 0; }
API(cudaDeviceGetStreamPriorityRange, int* least, int* greatest) { return *least = *greatest = 0, 0; }
API(cudaMemGetInfo, size_t* unused, size_t* total) {
    return *unused = *total = MEMORY_BYTES, ensure_context();
}
GIVES(cudaGetDevice, int, current_device())
GIVES(cudaGetDeviceCount, int, DEVICES)
GIVES(cudaDeviceCanAccessPeer, int, 0)
GIVES(cudaDriverGetVersion, int, 13000)
GIVES(cudaRuntimeGetVersion, int, 13000)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
GIVES(cudaEventCreateWithFlags, long, 1)
GIVES(cudaEventElapsedTime, float, 1)  // Any two events are a millisecond apart.
SUCCEEDS(cudaEventRecord) SUCCEEDS(cudaEventRecordWithFlags) SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaEventSynchronize) SUCCEEDS(cudaEventDestroy) SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(__cudaGetKernel) SUCCEEDS(__cudaPushCallConfiguration) SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(cudaFree) SUCCEEDS(cudaFreeHost)
SUCCEEDS(cudaFuncSetAttribute) SUCCEEDS(cudaGetLastError) SUCCEEDS(cudaPeekAtLastError)

// ---- CuPy has a private copy of the runtime. startup/sitecustomize.py puts these in its place.

extern char _Py_NoneStruct[] __attribute__((weak));
extern void Py_IncRef(void*) __attribute__((weak));

void* cupy__ensure_context(void) { return ensure_context(), Py_IncRef(_Py_NoneStruct), _Py_NoneStruct; }
void* cupy_setDevice(int device) { return context = device + 1, cupy__ensure_context(); }
int cupy_getDevice(void) { return current_device(); }
int cupy_getDeviceCount(void) { return DEVICES; }
int cupy_deviceGetAttribute(int which) { return attribute(which); }
int cupy_runtimeGetVersion(void) { return 13000; }
