// A stand-in for libcuda.so.1. It checks its arguments as the real driver's manual says, and reports each
// launch to `on_launch`. A real binary is accepted and not run. An image that reads "emulate PATH" names a
// kernel that was compiled against this folder's hopper.h, which runs on the CPU.
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <string>
#include <vector>

#include "device.h"

namespace {

enum Status { SUCCESS = 0, INVALID_VALUE = 1, INVALID_CONTEXT = 201, NOT_FOUND = 500, LAUNCH_FAILED = 719 };
constexpr int MAX_SHARED_BYTES = 232448;
constexpr int MAX_THREADS_ATTRIBUTE = 0, DYNAMIC_SHARED_ATTRIBUTE = 8;

struct Function {
  std::string name;
  void (*emulated)(void**);
  u64 context;
  u32 shared_limit = 48 * 1024;
};

thread_local std::vector<u64> contexts = {0};  // a device's is its number plus one

}  // namespace

extern "C" {

struct LaunchConfig {  // the start of CUlaunchConfig
  u32 grid[3], block[3], shared_bytes;
  u64 stream;
};

void (*on_launch)(const char* name, const LaunchConfig* config, void** parameters) = nullptr;

int cuLaunchKernelEx(const LaunchConfig* config, Function* function, void** parameters, void**) {
  if (function->context != contexts.back()) return INVALID_CONTEXT;
  if (config->shared_bytes > function->shared_limit || config->grid[0] == 0) return INVALID_VALUE;
  if (on_launch) on_launch(function->name.c_str(), config, parameters);
  if (!function->emulated) return SUCCESS;
  const char* fault =
      device::launch(function->emulated, config->grid[0], config->block[0], config->shared_bytes, parameters);
  if (fault) std::fprintf(stderr, "%s: %s\n", function->name.c_str(), fault);
  return fault ? LAUNCH_FAILED : SUCCESS;
}

int cuLaunchKernel(Function* function, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x, u32 block_y,
                   u32 block_z, u32 shared_bytes, u64 stream, void** parameters, void** extra) {
  const LaunchConfig config = {{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream};
  return cuLaunchKernelEx(&config, function, parameters, extra);
}

int cuModuleLoadData(void** module, const char* image) {
  if (!contexts.back()) return INVALID_CONTEXT;
  const bool emulated = std::strncmp(image, "emulate ", 8) == 0;
  *module = dlopen(emulated ? image + 8 : nullptr, RTLD_NOW);
  return *module ? SUCCESS : NOT_FOUND;
}

int cuModuleGetFunction(Function** function, void* module, const char* name) {
  *function = new Function{name, (void (*)(void**))dlsym(module, "emulated_kernel"), contexts.back()};
  return SUCCESS;
}

int cuFuncSetAttribute(Function* function, int attribute, int value) {
  if (attribute != DYNAMIC_SHARED_ATTRIBUTE) return INVALID_VALUE;
  function->shared_limit = value;
  return value <= MAX_SHARED_BYTES ? SUCCESS : INVALID_VALUE;
}

int cuTensorMapEncodeTiled(TensorMap* out, u32 data_type, u32 rank, u64 address, const u64* sizes,
                           const u64* strides, const u32* box, const u32* steps, u32 interleave, u32 swizzle,
                           u32 promotion, u32 fill) {
  if (!contexts.back()) return INVALID_CONTEXT;
  const u32 item = data_type == 6 || data_type == 9 ? 2 : 4;
  TensorMap map = {};
  map.address = address;
  map.flags = 1 << 21 | promotion;  // the bit that real drivers set wrongly for small tensors
  map.data_type = data_type;
  map.swizzle_bytes = 16 << swizzle;
  bool valid = rank == 4 && address % 16 == 0 && !interleave && !fill && box[0] * item == map.swizzle_bytes;
  for (u32 axis = 0; valid && axis < rank; axis++) {
    map.sizes[axis] = sizes[axis];
    map.strides[axis] = axis ? strides[axis - 1] : item;
    map.box[axis] = box[axis];
    valid =
        sizes[axis] > 0 && sizes[axis] <= 1ull << 32 && box[axis] > 0 && box[axis] <= 256 && steps[axis] == 1;
    if (axis) valid = valid && map.strides[axis] % 16 == 0 && map.strides[axis] < 1ull << 40;
  }
  std::memcpy(out, &map, sizeof map);
  return valid ? SUCCESS : INVALID_VALUE;
}

#define ANSWER(signature, statement) \
  int signature {                    \
    statement;                       \
    return SUCCESS;                  \
  }

int cuGetExportTable() { return NOT_FOUND; }  // NVRTC asks, for a cache of its own

ANSWER(cuInit(), )
ANSWER(cuDriverGetVersion(int* version), *version = 13000)
ANSWER(cuDeviceGet(int* device, int number), *device = number)
ANSWER(cuDevicePrimaryCtxRetain(u64* context, int device), *context = device + 1)
ANSWER(cuCtxGetCurrent(u64* context), *context = contexts.back())
ANSWER(cuCtxSetCurrent(u64 context), contexts.back() = context)
ANSWER(cuCtxPushCurrent(u64 context), contexts.push_back(context))
ANSWER(cuCtxPopCurrent(u64* context), *context = contexts.back(); contexts.pop_back())

// The rest serves Triton's own launcher, with which the tests compare ours.
ANSWER(cuDeviceGetCount(int* count), *count = 0)  // so that nothing else in the process takes this for a GPU
ANSWER(cuCtxGetDevice(int* device), *device = 0)
ANSWER(cuDeviceGetAttribute(int* value), *value = MAX_SHARED_BYTES)
ANSWER(cuFuncGetAttribute(int* value, int attribute), *value = attribute == MAX_THREADS_ATTRIBUTE ? 1024 : 0)
ANSWER(cuGetErrorString(int, const char** text), *text = "an error of the stand-in driver")
ANSWER(cuPointerGetAttribute(u64* value, int, u64 address), *value = address)
ANSWER(cuFuncSetCacheConfig(), )
ANSWER(cuCtxGetLimit(), )
ANSWER(cuCtxSetLimit(), )
ANSWER(cuModuleUnload(), )
ANSWER(cuOccupancyMaxActiveClusters(), )
ANSWER(cuStreamIsCapturing(), )
ANSWER(cuTensorMapEncodeIm2col(), )

int cuPointerGetAttributes(u32 count, const int* attributes, void** values, u64 address) {
  constexpr int MEMORY_TYPE = 2, DEVICE_POINTER = 3, ON_DEVICE = 2;
  for (u32 n = 0; n < count; n++) {
    if (attributes[n] == DEVICE_POINTER) {
      *(u64*)values[n] = address;
    } else {
      *(int*)values[n] = attributes[n] == MEMORY_TYPE ? ON_DEVICE : 0;
    }
  }
  return SUCCESS;
}

int cuGetProcAddress_v2(const char* name, void** function) {
  static void* const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, name);
  return SUCCESS;
}

}  // extern "C"
