// A pretend H100: CUDA's driver, its runtime and cuBLAS, preloaded under a CUDA build of torch.
//
// Everything on the host is real: torch's allocator, streams and graphs, autograd's threads, and
// the compilers of Triton and nvFuser. But no kernel runs, device memory is only addresses, and all
// that is read from it is zero. Work is counted, and what a stream capture forbids is refused.
// Under a CPU build of torch, ../driver/launch.py gives it to Triton alone.
#include <dlfcn.h>
#include <driver_types.h>
#include <stdint.h>
#include <string.h>

// Tests read and set these. Work that a capture takes counts as a node, and not as a launch.
long launches, graph_nodes, graph_launches, synchronizations, unloads;
long capacity = 80L << 30, allocated;
uintptr_t blas_workspace;  // the latest that cuBLAS was given

#define SUCCEEDS(name) \
  int name() { return 0; }
#define GIVES(name, type, value) \
  int name(type* result) { return *result = (value), 0; }
#define FRESH(name) GIVES(name, uintptr_t, __atomic_add_fetch(&handles, 16, __ATOMIC_RELAXED))

static uintptr_t handles = 1 << 20;

// Stream capture, in torch's thread-local mode.

static struct { void* stream; long id; int is_spoiled; } capture;
static __thread int is_capturing, is_relaxed;
static __thread void *blas_stream, *configured_stream;

static int captures(void* stream) { return capture.stream && stream == capture.stream; }
static int spoil(void) { return capture.is_spoiled = 1, cudaErrorStreamCaptureUnsupported; }
static int unless_capturing(void) { return is_capturing && !is_relaxed ? spoil() : 0; }
static int work(void* stream) { return ++*(captures(stream) ? &graph_nodes : &launches), 0; }
static int wait(int is_refused) { return is_refused ? spoil() : (synchronizations++, 0); }

int cudaStreamBeginCapture(void* stream) {
  if (!stream || capture.stream) return cudaErrorIllegalState;
  capture.stream = stream, capture.id++, capture.is_spoiled = 0, is_capturing = 1;
  return 0;
}
int cudaStreamEndCapture(void* stream, long* graph) {
  capture.stream = 0, is_capturing = 0, *graph = capture.is_spoiled ? 0 : capture.id;
  return capture.is_spoiled ? cudaErrorStreamCaptureInvalidated : 0;
}
int cudaStreamIsCapturing(void* stream, int* status) { return *status = captures(stream), 0; }
int cuStreamIsCapturing(void* stream, int* status) { return cudaStreamIsCapturing(stream, status); }
int cudaStreamGetCaptureInfo_v2(void* stream, int* status, long* id) {
  if (id) *id = capture.id;
  return cudaStreamIsCapturing(stream, status);
}
int cudaThreadExchangeStreamCaptureMode(int* mode) {
  int before = is_relaxed ? cudaStreamCaptureModeRelaxed : cudaStreamCaptureModeThreadLocal;
  is_relaxed = *mode == cudaStreamCaptureModeRelaxed;
  return *mode = before, 0;
}
int cudaGraphGetNodes(void* graph, void* nodes, size_t* count) { return *count = 1, 0; }
int cudaGraphLaunch() { return graph_launches++, 0; }
int cudaGraphExecDestroy() { return unless_capturing(); }
int cuModuleUnload() { return unloads++, unless_capturing(); }
int cudaStreamSynchronize(void* stream) { return wait(captures(stream)); }
int cudaDeviceSynchronize() { return wait(capture.stream != 0); }
int cudaEventSynchronize() { return wait(is_capturing); }

// Memory. No address is used twice, so one that was freed can be told.

static struct { uintptr_t start, size; } blocks[1 << 16];
static int block_count;
static uintptr_t next_address = 1L << 52;

int cudaMalloc(uintptr_t* address, size_t size) {
  if (allocated + size > capacity) return cudaErrorMemoryAllocation;
  blocks[block_count].start = *address = next_address, blocks[block_count++].size = size;
  next_address += (size | 0x1fffff) + 1, allocated += size;
  return unless_capturing();
}
int cudaFree(uintptr_t address) {
  for (int i = 0; i < block_count; i++)
    if (blocks[i].start == address) allocated -= blocks[i].size, blocks[i].size = 0;
  return unless_capturing();
}
int is_allocated(uintptr_t address) {
  for (int i = 0; i < block_count; i++)
    if (address - blocks[i].start < blocks[i].size) return 1;
  return 0;
}
int cudaMemGetInfo(size_t* unused, size_t* total) {
  return *unused = capacity - allocated, *total = capacity, 0;
}
int cudaMemcpyAsync(void* to, void* from, size_t size, int kind, void* stream) {
  if (kind == cudaMemcpyDeviceToHost) memset(to, 0, size);
  return work(stream);
}
int cudaMemsetAsync(void* to, int value, size_t size, void* stream) { return work(stream); }
int cudaHostAlloc(void** address, size_t size) {
  int posix_memalign(void**, size_t, size_t);
  return posix_memalign(address, 4096, size) || unless_capturing();
}
int cudaPointerGetAttributes(struct cudaPointerAttributes* attributes) {
  return attributes->type = cudaMemoryTypeUnregistered, 0;
}
int cuPointerGetAttribute(uintptr_t* result, int which, uintptr_t address) {
  return *result = address, 0;
}

// Launches

typedef struct { unsigned x, y, z; } Grid;
typedef struct { Grid grid, block; unsigned shared_bytes; void* stream; } LaunchConfig;

int __cudaPushCallConfiguration(Grid grid, Grid block, size_t shared_bytes, void* stream) {
  return configured_stream = stream, 0;
}
int __cudaPopCallConfiguration(Grid* grid, Grid* block, size_t* shared_bytes, void** stream) {
  return *stream = configured_stream, 0;
}
int cudaLaunchKernel(void* kernel, Grid grid, Grid block, void** arguments, size_t shared_bytes,
                     void* stream) {
  return work(stream);
}
int cudaLaunchKernelExC(LaunchConfig* config) { return work(config->stream); }

// Triton's latest launches, for a test that says how many arguments they have: two addresses, and
// then 32-bit sizes.
struct { uint64_t programs, threads, stream, arguments[8]; } launch_log[256];
long logged_arguments;

int cuLaunchKernelEx(LaunchConfig* config, void* kernel, void** arguments) {
  typeof(*launch_log)* entry = &launch_log[launches % 256];
  entry->programs = config->grid.x, entry->threads = config->block.x;
  entry->stream = (uintptr_t)config->stream;
  for (int i = 0; i < logged_arguments; i++)
    entry->arguments[i] = i < 2 ? *(uint64_t*)arguments[i] : *(uint32_t*)arguments[i];
  return kernel ? work(config->stream) : cudaErrorInvalidValue;
}
int cuLaunchKernel(void* kernel, int gx, int gy, int gz, int bx, int by, int bz, int shared_bytes,
                   void* stream) {
  return work(stream);
}

// cuBLAS. The descriptors of cuBLASLt need no device, and stay the library's own.

int cublasSetStream_v2(void* handle, void* stream) { return blas_stream = stream, 0; }
int cublasSetWorkspace_v2(void* handle, uintptr_t address) { return blas_workspace = address, 0; }
int cublasGetMathMode(void* handle, int* mode) { return *mode = 0, 0; }
int cublasLtMatmulAlgoGetHeuristic(void* handle, void* operation, void* a, void* b, void* c,
                                   void* d, void* preference, int most, void* results, int* count) {
  return *count = 1, 0;
}
#define MULTIPLIES(name) \
  int name() { return work(blas_stream); }
MULTIPLIES(cublasGemmEx)
MULTIPLIES(cublasGemmStridedBatchedEx)
MULTIPLIES(cublasSgemmEx)
MULTIPLIES(cublasSgemmStridedBatched)
MULTIPLIES(cublasSgemm_v2)
int cublasLtMatmul(void* handle, void* operation, void* alpha, void* a, void* a_layout, void* b,
                   void* b_layout, void* beta, void* c, void* c_layout, void* d, void* d_layout,
                   void* algorithm, void* workspace, size_t workspace_bytes, void* stream) {
  return work(stream);
}

// The device

static const struct cudaDeviceProp h100 = {
    .name = "Pretend H100",
    .major = 9,
    .multiProcessorCount = 132,
    .warpSize = 32,
    .maxThreadsPerBlock = 1024,
    .maxThreadsPerMultiProcessor = 2048,
    .maxBlocksPerMultiProcessor = 32,
    .regsPerBlock = 65536,
    .regsPerMultiprocessor = 65536,
    .sharedMemPerBlock = 48 << 10,
    .sharedMemPerBlockOptin = 227 << 10,
    .sharedMemPerMultiprocessor = 228 << 10,
    .reservedSharedMemPerBlock = 1 << 10,
    .l2CacheSize = 50 << 20,
    .memoryBusWidth = 5120,
    .totalGlobalMem = 80L << 30,
    .maxThreadsDim = {1024, 1024, 64},
    .maxGridSize = {2147483647, 65535, 65535},
};

static int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock: return h100.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return h100.maxThreadsPerMultiProcessor;
    case cudaDevAttrMultiProcessorCount: return h100.multiProcessorCount;
    case cudaDevAttrWarpSize: return h100.warpSize;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return h100.regsPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlock: return h100.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return h100.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return h100.sharedMemPerMultiprocessor;
    case cudaDevAttrMaxGridDimX: return h100.maxGridSize[0];
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return h100.memoryBusWidth;
    case cudaDevAttrComputeCapabilityMajor: return h100.major;
    case cudaDevAttrComputeCapabilityMinor: return h100.minor;
    default: return 1;
  }
}

int cudaDeviceGetAttribute(int* value, int which) { return *value = attribute(which), 0; }
int cuDeviceGetAttribute(int* value, int which) { return *value = attribute(which), 0; }
int cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, *most = -5, 0; }
int cuDevicePrimaryCtxGetState(int device, int* flags, int* active) { return *active = 1, 0; }
int cudaFuncGetAttributes(struct cudaFuncAttributes* result) {
  struct cudaFuncAttributes any = {
      .maxThreadsPerBlock = 1024, .binaryVersion = 90, .ptxVersion = 90};
  return *result = any, 0;
}
// Attribute 0 is the most threads of a block. The others count registers and bytes.
int cuFuncGetAttribute(int* value, int which) { return *value = which ? 0 : 1024, 0; }
int cuGetErrorString(int error, const char** text) { return *text = "refused", 0; }

static int not_pretended() { return cudaErrorNotSupported; }
int cudaGetDriverEntryPoint(const char* name, void** function, long flags, int* status) {
  *function = dlsym(RTLD_DEFAULT, name) ?: not_pretended;
  return status ? (*status = 0) : 0;
}
int cudaGetDriverEntryPointByVersion(const char* name, void** function, int version, long flags,
                                     int* status) {
  return cudaGetDriverEntryPoint(name, function, flags, status);
}

GIVES(cudaGetDeviceProperties_v2, struct cudaDeviceProp, h100)
GIVES(cudaGetDeviceCount, int, 1)
GIVES(cudaGetDevice, int, 0)
GIVES(cudaDriverGetVersion, int, 12080)
GIVES(cudaRuntimeGetVersion, int, 12080)
GIVES(cudaEventElapsedTime, float, 0.01f)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
GIVES(cuCtxGetCurrent, uintptr_t, 1)
GIVES(cuCtxGetDevice, int, 0)
GIVES(cuDeviceGet, int, 0)
GIVES(cuDeviceGetCount, int, 1)
GIVES(cuDriverGetVersion, int, 12080)
FRESH(cudaEventCreate)
FRESH(cudaEventCreateWithFlags)
FRESH(cudaGraphInstantiateWithFlags)
FRESH(cudaStreamCreateWithPriority)
FRESH(cuModuleGetFunction)
FRESH(cuModuleLoadData)
FRESH(cuModuleLoadDataEx)
FRESH(cublasCreate_v2)
SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaEventRecord)
SUCCEEDS(cudaEventRecordWithFlags)
SUCCEEDS(cudaFreeHost)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaGetLastError)
SUCCEEDS(cudaGraphDestroy)
SUCCEEDS(cudaPeekAtLastError)
SUCCEEDS(cudaSetDevice)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuInit)
SUCCEEDS(cuPointerGetAttributes)
SUCCEEDS(cublasSetMathMode)
