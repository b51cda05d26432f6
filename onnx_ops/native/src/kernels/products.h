// Matrix products for kernels that need them between other steps, such as a recurrent cell's.
// Each element is summed in one fixed order, however the work is shared between threads.
#pragma once

#include "simd.h"

namespace onnx_ops::INSTRUCTIONS {

// A tile of the result that stays in registers.
constexpr int kTileRows = 6, kTileVectors = kVectorBytes == 64 ? 4 : 2;
template <class T>
constexpr Index kPanelWidth = kTileVectors * kLanes<T>;

template <class T>
struct Matrix {
  const T* at(Index row, Index column) const {
    return data + row * row_step + column * column_step;
  }
  Matrix from(Index row, Index column) const { return {at(row, column), row_step, column_step}; }
  Matrix transposed() const { return {data, column_step, row_step}; }

  const T* data;
  Index row_step, column_step = 1;
};

enum class Write { kOver, kAdd };

// Copies at most `kPanelWidth` columns of `b` into rows of that width. One step of `b` must be 1.
template <class T>
void pack_panel(T* panel, Matrix<T> b, Index depth, Index columns);

// `c[rows, columns]` from `a[rows, depth]` times a panel.
template <class T>
void multiply_panel(T* c, Index c_step, Matrix<T> a, const T* panel, Index rows, Index depth,
                    Index columns, Write write);

// A strip is panels that lie end to end. It stays in the second-level cache while each tile of
// rows passes over all of it, which suits many rows and columns.
template <class T>
constexpr Index kStripDepth = 1280 / sizeof(T);
// More rows than this are cut into bands, each of which packs the strip for itself.
constexpr Index kMostBandRows = 44 * kTileRows;

// As `multiply_panel`, for a strip that is `depth` deep, and at most `kStripDepth`.
template <class T>
void multiply_strip(T* c, Index c_step, Matrix<T> a, const T* strip, Index rows, Index depth,
                    Index columns, Write write);

// `c[rows, columns]` from `a[rows, depth]` times `b[depth, columns]`, on the session's threads.
template <class T>
void multiply(const Call& call, T* c, Index c_step, Matrix<T> a, Matrix<T> b, Index rows,
              Index depth, Index columns, Write write);

// Calls `work` with `count`, which is from 1 to `Most`, as a constant.
template <int Most, class Work>
INLINE void with_constant(Index count, const Work& work) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, work);
  }
  work(std::integral_constant<int, Most>());
}

}  // namespace onnx_ops::INSTRUCTIONS
