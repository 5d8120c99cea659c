// Preloaded by .ci/nvfuser: answers nvFuser's questions about the device, so that it can
// schedule a definition and write its CUDA source on a machine with no GPU. Nothing can launch.
// The symbols are private to torch, which is why that script pins its versions.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>

static cudaDeviceProp* h100() {
  static cudaDeviceProp properties = [] {
    cudaDeviceProp p{};
    std::strcpy(p.name, "Pretend H100");
    p.major = 9;
    p.multiProcessorCount = 132;
    p.warpSize = 32;
    p.maxThreadsPerBlock = 1024;
    p.maxThreadsPerMultiProcessor = 2048;
    p.maxBlocksPerMultiProcessor = 32;
    p.regsPerBlock = p.regsPerMultiprocessor = 65536;
    p.sharedMemPerBlock = 48 << 10;
    p.sharedMemPerBlockOptin = 227 << 10;
    p.sharedMemPerMultiprocessor = 228 << 10;
    p.reservedSharedMemPerBlock = 1 << 10;
    p.l2CacheSize = 50 << 20;
    p.memoryBusWidth = 5120;
    p.totalGlobalMem = 80ull << 30;
    p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
    p.maxThreadsDim[2] = 64;
    p.maxGridSize[0] = 2147483647;
    p.maxGridSize[1] = p.maxGridSize[2] = 65535;
    return p;
  }();
  return &properties;
}

namespace at::cuda {
cudaDeviceProp* getCurrentDeviceProperties() { return h100(); }
cudaDeviceProp* getDeviceProperties(signed char) { return h100(); }
int warp_size() { return 32; }
}  // namespace at::cuda

namespace c10::cuda {
signed char current_device() { return 0; }
signed char ExchangeDevice(signed char) { return 0; }
signed char MaybeExchangeDevice(signed char) { return 0; }
cudaError_t GetDevice(signed char* device) { return *device = 0, cudaSuccess; }
cudaError_t SetDevice(signed char, bool) { return cudaSuccess; }
cudaError_t MaybeSetDevice(signed char) { return cudaSuccess; }
signed char device_count() { return 1; }
}  // namespace c10::cuda

static int attribute(int which) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return h100()->maxThreadsPerBlock;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return h100()->multiProcessorCount;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 2619000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return h100()->memoryBusWidth;
    default: return 1;
  }
}

static CUresult driver_attribute(int* value, int which, int) {
  return *value = attribute(which), CUDA_SUCCESS;
}

extern "C" {
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  return *value = attribute(which), cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  if (std::strcmp(symbol, "cuDeviceGetAttribute") != 0) return cudaErrorInsufficientDriver;
  if (status) *status = cudaDriverEntryPointSuccess;
  return *function = reinterpret_cast<void*>(driver_attribute), cudaSuccess;
}
}
