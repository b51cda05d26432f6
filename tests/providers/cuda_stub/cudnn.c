// The few functions of cuDNN whose results onnxruntime reads while a session starts.
#include <stddef.h>

long cudnnCreate(long* handle) { return *handle = 8, 0; }
long cudnnGetVersion(void) { return 91400; }
long cudnnGetCudartVersion(void) { return 13000; }
const char* cudnnGetErrorString(int status) { return "stub"; }

// A recurrent layer's weights are copied into cuDNN's layout, which here has no elements.
long cudnnGetRNNWeightSpaceSize(void* handle, void* layer, size_t* size) { return *size = 8, 0; }
long cudnnDropoutGetStatesSize(void* handle, size_t* size) { return *size = 8, 0; }

long cudnnGetTensorNdDescriptor(void* x, int most, int* type, int* rank, int* sizes, int* strides) {
  for (int axis = 0; axis < most; axis++) sizes[axis] = strides[axis] = 0;
  return *rank = most, 0;
}
