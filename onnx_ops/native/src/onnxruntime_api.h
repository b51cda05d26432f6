// The few entries of onnxruntime's C interface that we call. That interface is a table of
// functions which only ever grows. `make check-native` holds these against the real header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

struct OrtAllocator;
struct OrtApi;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtSessionOptions;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;

namespace onnx_ops::ort {

// That of onnxruntime 1.17, the first that lends its threads.
constexpr uint32_t kVersion = 17;

enum ErrorCode : int { kFail = 1, kInvalidArgument = 2 };
enum Presence : int { kRequired = 0, kOptional = 1 };
enum Type : int {
  kAnyType = 0,
  kFloat32 = 1,
  kUint8 = 2,
  kInt8 = 3,
  kUint16 = 4,
  kInt16 = 5,
  kInt32 = 6,
  kInt64 = 7,
  kFloat64 = 11,
  kUint32 = 12,
  kUint64 = 13,
};

struct ApiBase {
  const OrtApi* (*GetApi)(uint32_t version);
};

struct CustomOp {
  uint32_t version;
  void* (*CreateKernel)(const CustomOp*, const OrtApi*, const OrtKernelInfo*);
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  Type (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  Type (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void (*KernelCompute)(void*, OrtKernelContext*);
  void (*KernelDestroy)(void*);
  Presence (*GetInputCharacteristic)(const CustomOp*, size_t);
  Presence (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  void* for_variadic_operators[4];
  OrtStatus* (*CreateKernelV2)(const CustomOp*, const OrtApi*, const OrtKernelInfo*, void**);
  OrtStatus* (*KernelComputeV2)(void*, OrtKernelContext*);
  void* InferOutputShapeFn;
  int (*GetStartVersion)(const CustomOp*);
  int (*GetEndVersion)(const CustomOp*);
};

// Set once, when the library is first registered.
inline const OrtApi* api = nullptr;

template <size_t Index, class Signature>
struct Entry;

// The function at `Index` of the table.
template <size_t Index, class Result, class... Arguments>
struct Entry<Index, Result(Arguments...)> {
  using Function = Result (*)(Arguments...);
  static constexpr size_t kIndex = Index;

  Result operator()(Arguments... arguments) const {
    return reinterpret_cast<const Function*>(api)[Index](arguments...);
  }
};

using Status = OrtStatus*;
using Context = OrtKernelContext;
using Info = const OrtKernelInfo*;
using ShapeInfo = OrtTensorTypeAndShapeInfo;
using Name = const char*;

constexpr Entry<0, Status(ErrorCode, const char*)> CreateStatus;
constexpr Entry<2, const char*(const OrtStatus*)> GetErrorMessage;
constexpr Entry<26, Status(Name, OrtCustomOpDomain**)> CreateCustomOpDomain;
constexpr Entry<27, Status(OrtCustomOpDomain*, const CustomOp*)> CustomOpDomain_Add;
constexpr Entry<28, Status(OrtSessionOptions*, OrtCustomOpDomain*)> AddCustomOpDomain;
constexpr Entry<51, Status(OrtValue*, void**)> GetTensorMutableData;
constexpr Entry<60, Status(const ShapeInfo*, Type*)> GetTensorElementType;
constexpr Entry<61, Status(const ShapeInfo*, size_t*)> GetDimensionsCount;
constexpr Entry<62, Status(const ShapeInfo*, int64_t*, size_t)> GetDimensions;
constexpr Entry<65, Status(const OrtValue*, ShapeInfo**)> GetTensorTypeAndShape;
constexpr Entry<78, Status(OrtAllocator**)> GetAllocatorWithDefaultOptions;
constexpr Entry<85, Status(Info, Name, float*)> KernelInfoGetAttribute_float;
constexpr Entry<86, Status(Info, Name, int64_t*)> KernelInfoGetAttribute_int64;
constexpr Entry<87, Status(Info, Name, char*, size_t*)> KernelInfoGetAttribute_string;
constexpr Entry<88, Status(const Context*, size_t*)> KernelContext_GetInputCount;
constexpr Entry<89, Status(const Context*, size_t*)> KernelContext_GetOutputCount;
constexpr Entry<90, Status(const Context*, size_t, const OrtValue**)> KernelContext_GetInput;
constexpr Entry<91, Status(Context*, size_t, const int64_t*, size_t, OrtValue**)>
    KernelContext_GetOutput;
constexpr Entry<93, void(OrtStatus*)> ReleaseStatus;
constexpr Entry<96, void(OrtValue*)> ReleaseValue;
constexpr Entry<99, void(ShapeInfo*)> ReleaseTensorTypeAndShapeInfo;
constexpr Entry<130, Status(OrtSessionOptions*, Name, const char*)> AddSessionConfigEntry;
constexpr Entry<163, Status(Info, Name, int64_t*, size_t*)> KernelInfoGetAttributeArray_int64;
constexpr Entry<236, Status(Info, Name, OrtAllocator*, OrtValue**)> KernelInfoGetAttribute_tensor;
constexpr Entry<238, Status(const OrtSessionOptions*, Name, char*, size_t*)> GetSessionConfigEntry;
constexpr Entry<274, Status(const Context*, void (*)(void*, size_t), size_t, size_t, void*)>
    KernelContext_ParallelFor;

inline bool succeeded(Status status) {
  if (status) ReleaseStatus(status);
  return !status;
}

inline void check(Status status) {
  if (!status) return;
  std::runtime_error error(GetErrorMessage(status));
  ReleaseStatus(status);
  throw error;
}

}  // namespace onnx_ops::ort
