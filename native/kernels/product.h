// The parts of every matrix product: a block of encoded rows times one strip of weights.
#pragma once

#include "kernels/encoding.h"
#include "kernels/rowwise.h"
#include "kernels/strips.h"

namespace treadle::TREADLE_ISA {

// Input rows meet the weights in blocks, whose encoded form and sums stay in cache.
constexpr int kBlockRows = 192;

// The size of a block, such that blocks are about equal and are made of whole tiles.
inline int block_rows_for(int rows) {
  return round_up(ceil_div(rows, ceil_div(rows, kBlockRows)), 12);
}

// Encoded rows lie as [block][span][row of the block], the order in which tiles read them.
struct Block {
  int first, rows;

  // The block that holds `row`, among the rows [first, first + count).
  static Block around(int row, int first, int count) {
    const int size = block_rows_for(count), start = (row - first) / size * size;
    return {first + start, std::min(size, count - start)};
  }
  size_t index(int row, int span, int columns) const {
    return size_t(first) * ceil_div(columns, kSpan) + size_t(span) * rows + (row - first);
  }
};

struct ProductScratch {
  StripSums sums[2][kBlockRows];
  StripScratch strip;
};

template <Encoding kEncoding>
inline Encoded<kEncoding>* encoded_rows(const Workspace& workspace) {
  static_assert(sizeof(Encoded<kEncoding>) <= kEncodedSpanBytes);
  return reinterpret_cast<Encoded<kEncoding>*>(workspace.encoded[int(kEncoding)]);
}

// A set of encodings, one bit for each.
inline unsigned encoding_of(const Matrix& matrix) { return 1u << int(info(matrix.type).encoding); }

inline void encode_row(const float* input, int columns, const std::optional<Norm>& norm,
                       unsigned encodings, Block block, int row, const Workspace& workspace) {
  std::optional<Normalizer> normalize;
  if (norm) normalize.emplace(*norm, input);
  for (int span = 0; span * kSpan < columns; ++span) {
    float values[kSpan];
    for (int i = 0; i < kSpan; i += kLanes) {
      const int column = span * kSpan + i, left = columns - column;
      const F32 v = left > 0 ? load_first(input + column, left) : splat(0);
      store(values + i, left > 0 && normalize ? (*normalize)(v, column) : v);
    }
    const size_t index = block.index(row, span, columns);
    using enum Encoding;
    if (encodings >> int(kFloat) & 1) encoded_rows<kFloat>(workspace)[index].set(values);
    if (encodings >> int(kInt8By32) & 1) encoded_rows<kInt8By32>(workspace)[index].set(values);
    if (encodings >> int(kInt8By256) & 1) encoded_rows<kInt8By256>(workspace)[index].set(values);
  }
}

// Multiplies a block of rows by one strip, and leaves the results in scratch.sums[part].
inline void multiply(const Matrix& matrix, int strip, Block block, const Workspace& workspace,
                     ProductScratch& scratch, int part = 0) {
  const size_t index = block.index(block.first, 0, matrix.columns);
  const auto input = [&]() -> const void* {
    using enum Encoding;
    const Encoding encoding = info(matrix.type).encoding;
    if (encoding == kFloat) return encoded_rows<kFloat>(workspace) + index;
    if (encoding == kInt8By32) return encoded_rows<kInt8By32>(workspace) + index;
    return encoded_rows<kInt8By256>(workspace) + index;
  };
  multiply_strip(matrix, strip, input(), block.rows, scratch.sums[part], scratch.strip);
}

inline F32 plus_bias(F32 sum, const Projection& projection, int column, int left) {
  return projection.bias.data ? sum + load_first(projection.bias.data + column, left) : sum;
}

// Calls body(row of the block, panel, column, columns left) for each vector of a strip's results.
// Unless it is inlined, those calls take several hundredths of a prefill.
[[gnu::flatten]] inline void for_results(const Matrix& matrix, int strip, Block block,
                                         const auto& body) {
  for (int row = 0; row < block.rows; ++row) {
    for (int p = 0; p < kPanels; ++p) {
      const int column = strip * kStrip + p * kLanes;
      if (column < matrix.rows) body(row, p, column, matrix.rows - column);
    }
  }
}

}  // namespace treadle::TREADLE_ISA
