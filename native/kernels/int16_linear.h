// Dense products with matrices of floats that were rounded to int16 as they were packed.
#pragma once

#include "kernels/int16_product.h"
#include "kernels/kernels.h"
#include "kernels/rowwise.h"

namespace treadle::TREADLE_ISA::int16 {

constexpr int kBandStrips = kBand / kStrip;
constexpr int kBlockRows = 192;  // input rows that meet a band together

inline Band band_of(const Matrix& matrix, const uint8_t* packed, int band) {
  const int first = band * kBandStrips;
  return {const_cast<uint8_t*>(packed) + first * matrix.packed_strip_bytes(),
          std::min(kBandStrips, matrix.strips() - first) * kPanels, matrix.columns};
}

// 16 weights of a matrix as its file has it, and zeros beyond its edges.
inline F32 read_weights(const Matrix& source, int row, int column) {
  if (row >= source.rows) return splat(0);
  const int size = source.type == WeightType::F32 ? 4 : 2, left = source.columns - column;
  const uint8_t* from = source.data + (size_t(row) * source.columns + column) * size;
  uint16_t halves[2 * kLanes] = {};
  if (left >= kLanes && size == 2) {
    std::memcpy(halves, from, 2 * kLanes);
  } else {
    std::memcpy(halves, from, std::min(left, kLanes) * size);
  }
  if (source.type == WeightType::F16) return load(halves);
  return as_float(size == 4 ? load_words(halves) : load_shorts(halves) << 16);
}

inline void pack_strip(const Matrix& source, int strip, uint8_t* packed) {
  const Band band = band_of(source, packed, strip / kBandStrips);
  for (int panel = strip * kPanels; panel < (strip + 1) * kPanels; ++panel) {
    for (int span = 0; span < band.spans(); ++span) {
      band.set_rows(span, panel % kBandPanels, [&](int lane, int column) {
        return read_weights(source, panel * kLanes + lane, column);
      });
    }
  }
}

// Rounds an input row into spans that lie `stride` apart.
inline void encode_row(const LinearOp& op, int row, RowSpan* to, size_t stride) {
  const float* input = op.input.row(row);
  std::optional<Normalizer> normalize;
  if (op.norm) normalize.emplace(*op.norm, input);
  const int width = op.input.width, spans = ceil_div(width, kInt16Span);
  for (int span = 0; span < spans; ++span) {
    const int first = span * kInt16Span, count = std::min(kInt16Span, width - first);
    float values[kInt16Span];
    const bool is_ready = !normalize && count == kInt16Span;
    for (int i = 0; !is_ready && i < count; i += kLanes) {
      const F32 v = load_first(input + first + i, count - i);
      store(values + i, normalize ? (*normalize)(v, first + i) : v);
    }
    to[span * stride].set(is_ready ? input + first : values, count);
  }
  for (int span = 0; span < spans; ++span) to[span * stride].find_start();
}

struct LinearScratch {
  F32 sums[2][kBlockRows * kBandPanels];
};

// Computes one band of one output, for the rows [first, first + count) of all `rows`.
inline void compute_band(const LinearOp& op, int output, int band, const RowSpan* spans, int rows,
                         int first, int count, LinearScratch& scratch) {
  const Buffer& to = op.outputs[output];
  const int start = band * kBand, width = std::min(kBand, to.width - start);
  const ComingRows written{to.row(first) + start, to.width};
  const ComingRows read{op.residual ? op.residual->row(first) + start : nullptr, to.width};
  for (int part = 0; part < (op.gate ? 2 : 1); ++part) {
    const Matrix& matrix = op.projections[output + part].matrix;
    multiply(band_of(matrix, matrix.data, band), spans + first, rows, count,
             {scratch.sums[part], kBandPanels, false}, {written, read});
  }
  for (int row = 0; row < count; ++row) {
    float* results = to.row(first + row) + start;
    const float* residual = op.residual ? op.residual->row(first + row) + start : nullptr;
    for (int i = 0; i < width; i += kLanes) {
      const auto result = [&](int part) {
        const F32 sum = scratch.sums[part][row * kBandPanels + i / kLanes];
        const float* bias = op.projections[output + part].bias.data;
        return bias ? sum + load_first(bias + start + i, width - i) : sum;
      };
      const F32 v = op.gate ? activate(*op.gate, result(0)) * result(1) : result(0);
      store_first(results + i, width - i, residual ? v + load_first(residual + i, width - i) : v);
    }
  }
}

inline void run(const LinearOp& op, const Step& step, const Workspace& workspace,
                ThreadPool& pool) {
  const int rows = step.count(op.input.rows);
  if (rows == 0) return;
  static_assert(kSpan / kInt16Span * sizeof(RowSpan) <= kEncodedSpanBytes);
  RowSpan* spans = reinterpret_cast<RowSpan*>(workspace.encoded[int(Encoding::kFloat)]);
  first_loop(rows, row_grain(op.input), step, workspace, pool,
             [&](int row) { encode_row(op, row, spans + row, rows); });

  int bands = 0;
  for (const Buffer& output : op.outputs) bands += ceil_div(output.width, kBand);
  const int block_rows = round_up(ceil_div(rows, ceil_div(rows, kBlockRows)), kTileRows);
  pool.for_each(ceil_div(rows, block_rows) * bands, 1, [&](int item, int thread) {
    int output = 0, band = item % bands;
    while (band * kBand >= op.outputs[output].width)
      band -= ceil_div(op.outputs[output++].width, kBand);
    const int first = item / bands * block_rows;
    compute_band(op, output, band, spans, rows, first, std::min(block_rows, rows - first),
                 workspace.scratch_as<LinearScratch>(thread));
  });
}

}  // namespace treadle::TREADLE_ISA::int16
