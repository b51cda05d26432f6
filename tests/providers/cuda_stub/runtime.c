// A stand-in for the CUDA runtime: "device" memory is the host's, and no kernel ever runs.
// build.py adds each other function that onnxruntime needs, as one that only reports success.
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>

enum { ALIGNMENT = 256, VERSION = 13000, PROCESSORS = 108, WARP = 32, BLOCK = 1024 };
static const size_t MEMORY = (size_t)1 << 33, MOST_CLEARED = (size_t)1 << 26;

// Tests read these through ctypes. The index is a cudaMemcpyKind.
long stub_copies[5], stub_bytes[5];

static cudaError_t allocate(void* result, size_t size) {
  if (posix_memalign(result, ALIGNMENT, size ? size : 1)) return cudaErrorMemoryAllocation;
  if (size < MOST_CLEARED) memset(*(void**)result, 0, size);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** p, size_t size) { return allocate(p, size); }
cudaError_t cudaMallocHost(void** p, size_t size) { return allocate(p, size); }
cudaError_t cudaHostAlloc(void** p, size_t size, unsigned flags) { return allocate(p, size); }
cudaError_t cudaFree(void* p) { return free(p), cudaSuccess; }
cudaError_t cudaFreeHost(void* p) { return cudaFree(p); }

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, enum cudaMemcpyKind kind) {
  memmove(to, from, size);
  stub_copies[kind] += 1;
  stub_bytes[kind] += size;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return cudaMemcpy(to, from, size, kind);
}

cudaError_t cudaMemset(void* p, int value, size_t size) {
  return memset(p, value, size), cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* p, int value, size_t size, cudaStream_t stream) {
  return cudaMemset(p, value, size);
}

// One device, with about the limits of an A100.
cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = VERSION, cudaSuccess; }
cudaError_t cudaMemGetInfo(size_t* left, size_t* all) { return *left = *all = MEMORY, cudaSuccess; }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* properties, int device) {
  *properties = (struct cudaDeviceProp){
      .name = "stub",
      .major = 8,
      .warpSize = WARP,
      .multiProcessorCount = PROCESSORS,
      .maxThreadsPerBlock = BLOCK,
      .maxThreadsPerMultiProcessor = 2 * BLOCK,
      .maxThreadsDim = {BLOCK, BLOCK, 64},
      .maxGridSize = {2147483647, 65535, 65535},
      .sharedMemPerBlock = 48 << 10,
      .totalGlobalMem = MEMORY,
  };
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, enum cudaDeviceAttr attribute, int device) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = 8; break;
    case cudaDevAttrComputeCapabilityMinor: *value = 0; break;
    case cudaDevAttrWarpSize: *value = WARP; break;
    case cudaDevAttrMultiProcessorCount: *value = PROCESSORS; break;
    default: *value = BLOCK;
  }
  return cudaSuccess;
}

// Handles need only differ from each other and from null.
cudaError_t cudaStreamCreate(cudaStream_t* s) { return allocate(s, 1); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* s, unsigned flags) { return allocate(s, 1); }
cudaError_t cudaEventCreate(cudaEvent_t* e) { return allocate(e, 1); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* e, unsigned flags) { return allocate(e, 1); }
void** __cudaRegisterFatBinary(void* binary) { return calloc(1, sizeof(void*)); }

cudaError_t cudaStreamIsCapturing(cudaStream_t s, enum cudaStreamCaptureStatus* status) {
  return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t s, cudaHostFn_t function, void* data) {
  return function(data), cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) { return "stub"; }
const char* cudaGetErrorName(cudaError_t error) { return "stub"; }
