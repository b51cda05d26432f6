// The geometry of convolutions and pools over one or two axes.
#pragma once

#include "simd.h"

namespace onnx_ops::INSTRUCTIONS {

// Along one axis, window `o` reads `o * stride + tap * dilation - before`.
struct Slide {
  Index read_by(Index window, Index tap) const { return window * stride + tap * dilation - before; }
  Index span() const { return (taps - 1) * dilation + 1; }

  Index inputs = 1, outputs = 1, taps = 1, stride = 1, dilation = 1, before = 0;
};

// From the attributes `kernel_shape`, `strides`, `dilations` and `pads`, for an input [N, C, ...].
// A single axis is the columns of one row.
struct Window {
  Window(const Call& call, const Shape& input);
  Window(const Call& call, const Shape& input, const Shape& cotangent);

  Index taps() const { return rows.taps * columns.taps; }
  Index inputs() const { return rows.inputs * columns.inputs; }
  Index outputs() const { return rows.outputs * columns.outputs; }
  Shape output_shape(const Shape& input) const;

  Slide rows, columns;
};

// Copies `count` values that lie `step` apart.
void copy_strided(float* to, const float* from, Index count, Index step);

// A padded image, split by the remainders of its rows and columns for the strides. In each of these
// phases, what a tap reads for all windows is one run of memory, with `pitch` places for a row.
class Phases {
 public:
  // Runs are read in whole blocks, so this many places after the last must exist.
  static constexpr Index kSlack = 8 * kLanes<float>;

  explicit Phases(const Window& window);

  // How many places all phases take, and one run.
  Index size() const { return count * phase_size + kSlack; }
  Index run() const { return window_.rows.outputs * pitch; }

  // Neither of these touches the padding.
  void split(float* phases, const float* image) const;
  void merge(float* image, const float* phases) const;
  // Between a run and an image of the output's size.
  void to_run(float* run, const float* image) const;
  void from_run(float* image, const float* run) const;

  Index pitch, height, phase_size, count;
  std::vector<Index> starts;  // of each tap's run

 private:
  // A stretch of one of the image's rows that lies in one phase.
  struct Piece {
    Index in_image, in_phases, count;
  };

  Window window_;
  std::vector<Piece> pieces_;
  bool covers_image_;
};

}  // namespace onnx_ops::INSTRUCTIONS
