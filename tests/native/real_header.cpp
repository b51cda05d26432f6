// This compiles only if our declarations agree with onnxruntime's own header.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "../../onnx_ops/native/src/onnxruntime_api.h"

namespace ours = onnx_ops::ort;

template <class T>
struct Is {
  using Type = T;
};

// One of onnxruntime's types, as we spell it.
template <class T>
struct Spelling : Is<T> {};
template <class T>
using Spelt = typename Spelling<T>::Type;

template <class T>
struct Spelling<T*> : Is<Spelt<T>*> {};
template <class T>
struct Spelling<const T> : Is<const Spelt<T>> {};
template <class Result, class... Arguments>
struct Spelling<Result(Arguments...)> : Is<Spelt<Result>(Spelt<Arguments>...)> {};
template <class Result, class... Arguments>
struct Spelling<Result(Arguments...) noexcept> : Spelling<Result(Arguments...)> {};
template <>
struct Spelling<OrtErrorCode> : Is<ours::ErrorCode> {};
template <>
struct Spelling<ONNXTensorElementDataType> : Is<ours::Type> {};
template <>
struct Spelling<OrtCustomOpInputOutputCharacteristic> : Is<ours::Presence> {};
template <>
struct Spelling<OrtMemType> : Is<int> {};
template <>
struct Spelling<OrtCustomOp> : Is<ours::CustomOp> {};

#define ENTRY(name)                                                            \
  static_assert(offsetof(OrtApi, name) == ours::name.kIndex * sizeof(void*) && \
                std::is_same_v<Spelt<decltype(OrtApi::name)>, decltype(ours::name)::Function>)
#define FIELD(Struct, name)                                                    \
  static_assert(offsetof(Ort##Struct, name) == offsetof(ours::Struct, name) && \
                std::is_same_v<Spelt<decltype(Ort##Struct::name)>, decltype(ours::Struct::name)>)
#define CONSTANT(name, real) \
  static_assert(int(ours::name) == int(real) && sizeof(real) == sizeof(int))

ENTRY(CreateStatus);
ENTRY(GetErrorMessage);
ENTRY(CreateCustomOpDomain);
ENTRY(CustomOpDomain_Add);
ENTRY(AddCustomOpDomain);
ENTRY(GetTensorMutableData);
ENTRY(GetTensorElementType);
ENTRY(GetDimensionsCount);
ENTRY(GetDimensions);
ENTRY(GetTensorTypeAndShape);
ENTRY(GetAllocatorWithDefaultOptions);
ENTRY(KernelInfoGetAttribute_float);
ENTRY(KernelInfoGetAttribute_int64);
ENTRY(KernelInfoGetAttribute_string);
ENTRY(KernelContext_GetInputCount);
ENTRY(KernelContext_GetOutputCount);
ENTRY(KernelContext_GetInput);
ENTRY(KernelContext_GetOutput);
ENTRY(ReleaseStatus);
ENTRY(ReleaseValue);
ENTRY(ReleaseTensorTypeAndShapeInfo);
ENTRY(AddSessionConfigEntry);
ENTRY(KernelInfoGetAttributeArray_int64);
ENTRY(KernelInfoGetAttribute_tensor);
ENTRY(GetSessionConfigEntry);
ENTRY(KernelContext_ParallelFor);

FIELD(ApiBase, GetApi);
FIELD(CustomOp, version);
FIELD(CustomOp, CreateKernel);
FIELD(CustomOp, GetName);
FIELD(CustomOp, GetExecutionProviderType);
FIELD(CustomOp, GetInputType);
FIELD(CustomOp, GetInputTypeCount);
FIELD(CustomOp, GetOutputType);
FIELD(CustomOp, GetOutputTypeCount);
FIELD(CustomOp, KernelCompute);
FIELD(CustomOp, KernelDestroy);
FIELD(CustomOp, GetInputCharacteristic);
FIELD(CustomOp, GetOutputCharacteristic);
FIELD(CustomOp, GetInputMemoryType);
FIELD(CustomOp, CreateKernelV2);
FIELD(CustomOp, KernelComputeV2);
FIELD(CustomOp, GetStartVersion);
FIELD(CustomOp, GetEndVersion);

CONSTANT(kFail, ORT_FAIL);
CONSTANT(kInvalidArgument, ORT_INVALID_ARGUMENT);
CONSTANT(kRequired, INPUT_OUTPUT_REQUIRED);
CONSTANT(kOptional, INPUT_OUTPUT_OPTIONAL);
CONSTANT(kAnyType, ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED);
CONSTANT(kFloat32, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
CONSTANT(kUint8, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8);
CONSTANT(kInt8, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8);
CONSTANT(kUint16, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16);
CONSTANT(kInt16, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16);
CONSTANT(kInt32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32);
CONSTANT(kInt64, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);
CONSTANT(kFloat64, ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE);
CONSTANT(kUint32, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32);
CONSTANT(kUint64, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64);
