// The parts of every matrix product: a block of encoded rows times one strip of weights.
#pragma once

#include "kernels/rowwise.h"
#include "kernels/tiles.h"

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
  UnpackedStorage unpacked;
  SpanStorage packed;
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

// The shapes of a format's tiles. With few rows, a tile takes both panels, to keep the ALUs busy.
template <class F>
struct Tiling {
  static constexpr int kVectors = F::kEncoding == Encoding::kFloat ? kFloatTile : kIntTile;
  static constexpr int kRows = kVectors >= 12 ? kVectors / kPanels : kVectors;
  static constexpr int panels(int rows) { return rows * kPanels <= kVectors ? kPanels : 1; }
  static constexpr int kPackedRows = std::min(kRows, 4);  // beyond, unpacking once is cheaper

  static int calls(int rows) {
    return ceil_div(rows, kRows) * (kPanels / panels(std::min(rows, kRows)));
  }
};

template <class F, int kMostRows, class Span>
inline void run_tiles(TileArgs<F, Span> args, int rows, Prefetcher ahead) {
  for (int row = 0; row < rows; row += kMostRows, args.rows += kMostRows, args.sums += kMostRows) {
    with_constant<kMostRows>(rows - row, [&](auto count) {
      constexpr int kTilePanels = Tiling<F>::panels(count);
      for (args.first_panel = 0; args.first_panel < kPanels; args.first_panel += kTilePanels) {
        tile<F, kTilePanels, count>(args, ahead);
        ahead.next += ahead.lines * Prefetcher::kStepsPerSpan * 64;
      }
    });
  }
}

template <class F>
void multiply_strip(const Matrix& matrix, int strip, const InputOf<F>* input, int rows,
                    StripSums* sums, ProductScratch& scratch) {
  const bool direct = rows <= Tiling<F>::kPackedRows;
  const int lines =
      ceil_div(kPackedSpanBytes<F> / 64, Tiling<F>::calls(rows) * Prefetcher::kStepsPerSpan);
  // Rows in a file are read a whole strip abreast, so they are fetched a strip ahead.
  const size_t strip_bytes =
      matrix.packed ? matrix.packed_strip_bytes() : kStrip * matrix.row_bytes();
  const size_t distance = matrix.packed ? std::max(kFarAhead, kPackedSpanBytes<F>) : strip_bytes;
  const bool twice = direct && matrix.packed && F::kEncoding != Encoding::kFloat;

  for (int row = 0; row < rows; ++row) std::fill_n(sums[row], kPanels, splat(0));
  for (int span = 0; span * kSpan < matrix.columns; ++span, input += rows) {
    const int groups = ceil_div(std::min(kSpan, matrix.columns - span * kSpan), F::kGroup);
    const PackedSpan<F> packed{packed_span<F>(matrix, strip, span, scratch.packed)};
    const Prefetcher ahead{
        matrix.data + strip * strip_bytes + span * kPackedSpanBytes<F> + distance, lines, twice};
    if (direct) {
      run_tiles<F, Tiling<F>::kPackedRows, PackedSpan<F>>({packed, groups, 0, input, sums}, rows,
                                                          ahead);
    } else {
      const auto unpacked = unpack(packed, groups, scratch.unpacked);
      run_tiles<F, Tiling<F>::kRows, UnpackedSpan<F::kGroup>>({unpacked, groups, 0, input, sums},
                                                              rows, ahead);
    }
  }
}

// Multiplies a block of rows by one strip, and leaves the results in scratch.sums[part].
inline void multiply(const Matrix& matrix, int strip, Block block, const Workspace& workspace,
                     ProductScratch& scratch, int part = 0) {
  with_format(matrix.type, [&]<class F>(F) {
    const InputOf<F>* input =
        encoded_rows<F::kEncoding>(workspace) + block.index(block.first, 0, matrix.columns);
    multiply_strip<F>(matrix, strip, input, block.rows, scratch.sums[part], scratch);
  });
}

inline F32 plus_bias(F32 sum, const Projection& projection, int column, int left) {
  return projection.bias.data ? sum + load_first(projection.bias.data + column, left) : sum;
}

// Calls body(row of the block, panel, column, columns left) for each vector of a strip's results.
inline void for_results(const Matrix& matrix, int strip, Block block, const auto& body) {
  for (int row = 0; row < block.rows; ++row) {
    for (int p = 0; p < kPanels; ++p) {
      const int column = strip * kStrip + p * kLanes;
      if (column < matrix.rows) body(row, p, column, matrix.rows - column);
    }
  }
}

}  // namespace treadle::TREADLE_ISA
