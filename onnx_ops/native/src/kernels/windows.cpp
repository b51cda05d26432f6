#include "windows.h"

namespace onnx_ops::INSTRUCTIONS {
namespace {

// Keeps the arithmetic on attributes far from overflow.
constexpr Index kMostAttribute = 1 << 24;

Slide slide_of(const Call& call, const Shape& input, size_t axis) {
  const size_t rank = input.size() - 2;
  auto attribute = [&](const char* name, size_t lists, size_t place, Index least) {
    const Shape& values = call.integers(name);
    if (values.size() != lists * rank || values[place] < least || values[place] > kMostAttribute) {
      fail(std::string(name) + " does not fit the input");
    }
    return values[place];
  };
  Slide slide;
  slide.inputs = input[2 + axis];
  slide.taps = attribute("kernel_shape", 1, axis, 1);
  slide.stride = attribute("strides", 1, axis, 1);
  slide.dilation = attribute("dilations", 1, axis, 1);
  slide.before = attribute("pads", 2, axis, 0);
  const Index padded = slide.inputs + slide.before + attribute("pads", 2, rank + axis, 0);
  // As in onnxruntime, the division rounds towards zero.
  slide.outputs = (padded - slide.span()) / slide.stride + 1;
  return slide;
}

}  // namespace

Window::Window(const Call& call, const Shape& input) {
  require(input.size() == 3 || input.size() == 4, "the input must have a rank of 3 or 4");
  if (input.size() == 4) rows = slide_of(call, input, 0);
  columns = slide_of(call, input, input.size() - 3);
  require(rows.outputs > 0 && columns.outputs > 0, "the input is smaller than the window");
}

Window::Window(const Call& call, const Shape& input, const Shape& cotangent) : Window(call, input) {
  require(joined({}, cotangent, 2) == joined({}, output_shape(input), 2),
          "the cotangent must have one place for each window");
}

Shape Window::output_shape(const Shape& input) const {
  if (input.size() == 3) return {input[0], input[1], columns.outputs};
  return {input[0], input[1], rows.outputs, columns.outputs};
}

void copy_strided(float* to, const float* from, Index count, Index step) {
  constexpr Index lanes = kLanes<float>;
  if (step == 1) return copy(to, from, count);
  if (step > 2) {
    for (Index i = 0; i < count; ++i) to[i] = from[i * step];
    return;
  }
  for_vectors<float>(count, [&](Index i, Index n) INLINED {
    const Index read = 2 * n - 1;
    const Floats second = read > lanes ? load(from + 2 * i + lanes, read - lanes) : Floats{};
    prefetch_stream(from + 2 * i, from + 2 * i + lanes);
    store(to + i, shuffle<Alternate<0>>(load(from + 2 * i, read), second), n);
  });
}

Phases::Phases(const Window& window) : window_(window) {
  const Slide &rows = window.rows, &columns = window.columns;
  pitch = columns.outputs + (columns.span() - 1) / columns.stride;
  height = rows.outputs + (rows.span() - 1) / rows.stride;
  // A run ends with the gap after its last row, which reaches into one more.
  phase_size = checked_product(height + 1, pitch);
  count = rows.stride * columns.stride;
  checked_product(count, phase_size);
  auto place_of = [&](Index row, Index column) {
    const Index phase = row % rows.stride * columns.stride + column % columns.stride;
    return phase * phase_size + row / rows.stride * pitch + column / columns.stride;
  };
  for (Index row = 0; row < rows.taps; ++row) {
    for (Index column = 0; column < columns.taps; ++column) {
      starts.push_back(place_of(row * rows.dilation, column * columns.dilation));
    }
  }
  // What lies past the last window is left out.
  const Index used_rows = std::min(rows.inputs, height * rows.stride - rows.before);
  const Index used_columns = std::min(columns.inputs, pitch * columns.stride - columns.before);
  covers_image_ = used_rows == rows.inputs && used_columns == columns.inputs;
  for (Index row = 0; row < used_rows; ++row) {
    for (Index column = 0; column < std::min(columns.stride, used_columns); ++column) {
      pieces_.push_back({row * columns.inputs + column,
                         place_of(row + rows.before, column + columns.before),
                         divide_up(used_columns - column, columns.stride)});
    }
  }
}

void Phases::split(float* phases, const float* image) const {
  for (const Piece& piece : pieces_) {
    copy_strided(phases + piece.in_phases, image + piece.in_image, piece.count,
                 window_.columns.stride);
  }
}

void Phases::merge(float* image, const float* phases) const {
  const Index step = window_.columns.stride;
  if (!covers_image_) fill(image, window_.inputs());
  for (const Piece& piece : pieces_) {
    float* to = image + piece.in_image;
    const float* from = phases + piece.in_phases;
    if (step == 1) {
      copy(to, from, piece.count);
    } else {
      for (Index i = 0; i < piece.count; ++i) to[i * step] = from[i];
    }
  }
}

void Phases::to_run(float* run, const float* image) const {
  const Index width = window_.columns.outputs;
  for (Index row = 0; row < window_.rows.outputs; ++row) {
    copy(run + row * pitch, image + row * width, width);
  }
}

void Phases::from_run(float* image, const float* run) const {
  const Index width = window_.columns.outputs;
  for (Index row = 0; row < window_.rows.outputs; ++row) {
    copy(image + row * width, run + row * pitch, width);
  }
}

}  // namespace onnx_ops::INSTRUCTIONS
