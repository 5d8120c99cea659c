// A libcuda that loads nothing and runs nothing, but notes each launch. Return code 0 is success.
#include <stdint.h>
#include <string.h>

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
} LaunchConfig;

// For each launch: programs, threads, stream, and the first two arguments.
uint64_t launches[256][5];
int launch_count;
// The latest launch's arguments after those two, as 32-bit numbers. The caller says how many.
int32_t sizes[16];
int size_count;

int cuLaunchKernelEx(const LaunchConfig* config, void* function, uint64_t** arguments) {
  uint64_t seen[] = {config->grid[0], config->block[0], (uint64_t)config->stream, *arguments[0],
                     *arguments[1]};
  memcpy(launches[launch_count++ % 256], seen, sizeof seen);
  for (int i = 0; i < size_count; i++) memcpy(&sizes[i], arguments[2 + i], sizeof sizes[i]);
  return function == 0;
}

int unload_count;
int cuModuleUnload() { return unload_count++, 0; }

#define GIVES(name, type, value) \
  int name(type* result) { return *result = (value), 0; }
#define SUCCEEDS(name) \
  int name() { return 0; }

GIVES(cuCtxGetCurrent, uint64_t, 1)
GIVES(cuCtxGetDevice, int, 0)
GIVES(cuDeviceGet, int, 0)
GIVES(cuDeviceGetAttribute, int, 227 << 10)
GIVES(cuDeviceGetCount, int, 1)
GIVES(cuDriverGetVersion, int, 13000)
GIVES(cuFuncGetAttribute, int, 1024)
GIVES(cuModuleGetFunction, uint64_t, 1)
GIVES(cuModuleLoadData, uint64_t, 1)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuInit)
SUCCEEDS(cuPointerGetAttribute)
SUCCEEDS(cuPointerGetAttributes)
SUCCEEDS(cuStreamIsCapturing)
