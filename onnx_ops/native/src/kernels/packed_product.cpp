// Products with the weight of a MatMulNBits, which is unpacked one cache-sized strip at a time.
#include "products.h"

namespace onnx_ops::INSTRUCTIONS {
namespace {

constexpr Index kWidth = kPanelWidth<float>, kDepth = kStripDepth<float>, kStripWidth = 192;

// A matrix whose rows are blocks of levels, each with a scale and perhaps a zero point.
template <int Bits>
struct Packed {
  // `height` rows from `first` on, each with `count` values from `column` on, in whole vectors.
  void unpack(float* to, Index to_step, Index first, Index height, Index column,
              Index count) const {
    const Index row_bytes = (blocks << block_shift) * Bits / 8;
    for (Index row = first; row < first + height; ++row, to += to_step) {
      const uint8_t* from = levels + row * row_bytes + column * Bits / 8;
      __builtin_prefetch(from + 8 * row_bytes);
      __builtin_prefetch(scales + (row + 8) * blocks + (column >> block_shift));
      for (Index i = 0; i < count; i += kLanes<float>, from += kLanes<float> * Bits / 8) {
        const Index block = (column + i) >> block_shift;
        const Floats centred = __builtin_convertvector(spread(from) - zero(row, block), Floats);
        store(to + i, centred * scales[row * blocks + block]);
      }
    }
  }

  INLINE int zero(Index row, Index block) const {
    if (!zeros) return 1 << (Bits - 1);
    const uint8_t byte = zeros[row * divide_up(blocks * Bits, 8) + block * Bits / 8];
    return byte >> (block * Bits % 8) & kMask;
  }

  // One level in each lane. The lowest bits of a byte come first.
  static INLINE Words spread(const uint8_t* from) {
    constexpr Index bytes = kLanes<float> * Bits / 8;
    const Words first_bit = lane_numbers<float>() * Bits;
    Words words{};
    UNROLL for (int i = 0; 4 * i < bytes; ++i) {
      int word = 0;
      std::memcpy(&word, from + 4 * i, std::min<Index>(bytes, 4));
      words = first_bit / 32 == i ? splat(word) : words;
    }
    return words >> (first_bit % 32) & kMask;
  }

  static constexpr int kMask = (1 << Bits) - 1;
  const uint8_t *levels, *zeros;
  const float* scales;
  Index blocks;
  int block_shift;
};

template <int Bits>
void multiply_packed(Call& call, int block_shift) {
  const Packed<Bits> weight{call.bytes("levels"), call.bytes("zeros"), call.values<float>("scales"),
                            call.size("B"), block_shift};
  const bool transposed = call.integer("transposed");
  const Index rows = call.size("..."), depth = call.size("D");
  const Index columns = transposed ? call.size("N") : call.integer("K");
  Shape shape = call.shape("x");
  shape.back() = columns;
  const Matrix<float> x{call.values<float>("x"), depth};
  float* result = call.output<float>(0, shape);
  const Index strips = divide_up(columns, kStripWidth), bands = divide_up(rows, kMostBandRows);
  const Index band_rows = bands ? divide_up(rows, bands) : 0;

  call.parallel(bands * strips, band_rows * depth * kStripWidth / 16, [&](Index begin, Index end) {
    const Buffer<float> strip(kDepth * kStripWidth), unturned(kWidth * kDepth);
    for (Index item = begin; item < end; ++item) {
      const Index row = item / strips * band_rows, height = std::min(band_rows, rows - row);
      const Index first = item % strips * kStripWidth,
                  last = std::min(columns, first + kStripWidth);
      for (Index k = 0; k < depth; k += kDepth) {
        const Index part = std::min(kDepth, depth - k);
        for (Index column = first; column < last; column += kWidth) {
          const Index n = std::min(kWidth, last - column);
          float* panel = strip + (column - first) * part;
          if (transposed) {
            weight.unpack(unturned, kDepth, column, n, k, part);
            pack_panel<float>(panel, {unturned, 1, kDepth}, part, n);
          } else {
            weight.unpack(panel, kWidth, k, part, column, n);
          }
        }
        multiply_strip<float>(result + row * columns + first, columns, x.from(row, k), strip,
                              height, part, last - first, k ? Write::kAdd : Write::kOver);
      }
    }
  });
}

// `x` times the [N, K] weight, or times its transpose.
void packed_product(Call& call) {
  const Index bits = call.integer("bits"), columns = call.integer("K"), blocks = call.size("B");
  require(bits == 2 || bits == 4 || bits == 8, "bits must be 2, 4 or 8");
  const Index block = checked_product(call.size("S"), 8 / bits);
  require(block >= 16 && !(block & (block - 1)), "a block must hold 16, 32, 64... levels");
  require(call.size("N") > 0 && columns > 0 && blocks == (columns - 1) / block + 1,
          "levels must have rows, each with the blocks for K values");
  require(!call.has("zeros") || call.size("Z") == divide_up(blocks * bits, 8),
          "zeros must hold one level for each block");
  require(call.size("D") == (call.integer("transposed") ? columns : call.size("N")),
          "the last axis of x must fit the weight");
  const auto kernel = bits == 2   ? multiply_packed<2>
                      : bits == 4 ? multiply_packed<4>
                                  : multiply_packed<8>;
  kernel(call, __builtin_ctzll(block));
}

}  // namespace

void list_packed_product(Catalogue& fused) {
  fused.add("PackedProduct",
            {"x: float[...,D]", "levels: int64[N,B,S]", "scales: float[N,B]",
             "zeros: optional int64[N,Z]"},
            {"float"}, {"K", "bits", "transposed"}, {packed_product});
}

}  // namespace onnx_ops::INSTRUCTIONS
