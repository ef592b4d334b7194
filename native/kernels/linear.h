// Matrix products: encode the input rows, then share strips of weights between the threads.
#pragma once

#include "kernels/rowwise.h"
#include "kernels/tiles.h"

namespace treadle::TREADLE_ISA {

// Input rows meet the weights in blocks, whose encoded form and sums stay in cache.
constexpr int kBlockRows = 192;

// Where the encoded rows are: [block][span][row of the block], the order in which tiles read them.
struct RowBlocks {
  int rows, spans, block_rows;

  RowBlocks(int rows, int columns)
      : rows(rows),
        spans(ceil_div(columns, kSpan)),
        block_rows(round_up(ceil_div(rows, ceil_div(rows, kBlockRows)), 12)) {}  // whole tiles

  int count() const { return ceil_div(rows, block_rows); }
  int size(int block) const { return std::min(block_rows, rows - block * block_rows); }
  size_t index(int row, int span) const {
    const int block = row / block_rows;
    return size_t(block) * block_rows * spans + size_t(span) * size(block) + row % block_rows;
  }
};

struct LinearScratch {
  StripSums sums[2][kBlockRows];
  UnpackedStorage unpacked;
  SpanStorage packed;
};

template <Encoding kEncoding>
inline Encoded<kEncoding>* encoded_rows(const Workspace& workspace) {
  static_assert(sizeof(Encoded<kEncoding>) <= kEncodedSpanBytes);
  return reinterpret_cast<Encoded<kEncoding>*>(workspace.encoded[int(kEncoding)]);
}

inline void encode_row(const LinearOp& op, int row, const RowBlocks& blocks,
                       const Workspace& workspace) {
  bool wanted[kEncodings] = {};
  for (const Projection& each : op.projections) wanted[int(info(each.matrix.type).encoding)] = true;

  const float* input = op.input.row(row);
  const F32 inverse_rms = splat(op.norm ? inverse_rms_of(input, op.input.width, op.norm->eps) : 1);
  for (int span = 0; span < blocks.spans; ++span) {
    float values[kSpan];
    for (int i = 0; i < kSpan; i += kLanes) {
      const int column = span * kSpan + i, left = op.input.width - column;
      F32 v = splat(0);
      if (left > 0) v = load_first(input + column, left);
      if (left > 0 && op.norm)
        v = v * inverse_rms * load_first(op.norm->weight.data + column, left);
      store(values + i, v);
    }
    const size_t index = blocks.index(row, span);
    using enum Encoding;
    if (wanted[int(kFloat)]) encoded_rows<kFloat>(workspace)[index].set(values);
    if (wanted[int(kInt8By32)]) encoded_rows<kInt8By32>(workspace)[index].set(values);
    if (wanted[int(kInt8By256)]) encoded_rows<kInt8By256>(workspace)[index].set(values);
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
                    StripSums* sums, LinearScratch& scratch) {
  const bool direct = rows <= Tiling<F>::kPackedRows;
  const int lines =
      ceil_div(kPackedSpanBytes<F> / 64, Tiling<F>::calls(rows) * Prefetcher::kStepsPerSpan);
  // How far ahead weights are fetched. Rows in a file are read a whole strip abreast; for tiles
  // that wait on memory, 12 KiB measured best.
  const size_t strip_bytes =
      matrix.packed ? matrix.packed_strip_bytes() : kStrip * matrix.row_bytes();
  const size_t distance = !matrix.packed ? strip_bytes : direct ? 12288 : kPackedSpanBytes<F>;

  for (int row = 0; row < rows; ++row) std::fill_n(sums[row], kPanels, splat(0));
  for (int span = 0; span * kSpan < matrix.columns; ++span, input += rows) {
    const int groups = ceil_div(std::min(kSpan, matrix.columns - span * kSpan), F::kGroup);
    const PackedSpan<F> packed{packed_span<F>(matrix, strip, span, scratch.packed)};
    const Prefetcher ahead{
        matrix.data + strip * strip_bytes + span * kPackedSpanBytes<F> + distance, lines};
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

// Computes one strip of one output, for one block of rows.
inline void compute_strip(const LinearOp& op, int output, int strip, const RowBlocks& blocks,
                          int block, const Workspace& workspace, LinearScratch& scratch) {
  const int first_row = block * blocks.block_rows, rows = blocks.size(block);
  const int parts = op.gated ? 2 : 1;
  for (int part = 0; part < parts; ++part) {
    const Matrix& matrix = op.projections[output + part].matrix;
    with_format(matrix.type, [&]<class F>(F) {
      const InputOf<F>* input = encoded_rows<F::kEncoding>(workspace) + blocks.index(first_row, 0);
      multiply_strip<F>(matrix, strip, input, rows, scratch.sums[part], scratch);
    });
  }

  const Buffer& to = op.outputs[output];
  for (int row = 0; row < rows; ++row) {
    for (int p = 0; p < kPanels; ++p) {
      const int column = strip * kStrip + p * kLanes, left = to.width - column;
      if (left <= 0) break;
      const auto result = [&](int part) {
        const float* bias = op.projections[output + part].bias.data;
        const F32 sum = scratch.sums[part][row][p];
        return bias ? sum + load_first(bias + column, left) : sum;
      };
      F32 v = op.gated ? silu(result(0)) * result(1) : result(0);
      if (op.residual) v = v + load_first(op.residual->row(first_row + row) + column, left);
      store_first(to.row(first_row + row) + column, left, v);
    }
  }
}

inline void run(const LinearOp& op, const Step& step, const Workspace& workspace,
                ThreadPool& pool) {
  const int rows = step.count(op.input.rows);
  if (rows == 0) return;
  const RowBlocks blocks(rows, op.input.width);
  pool.for_each(rows, row_grain(op.input),
                [&](int row, int) { encode_row(op, row, blocks, workspace); });

  int strips = 0;
  for (const Buffer& output : op.outputs) strips += ceil_div(output.width, kStrip);
  pool.for_each(blocks.count() * strips, 1, [&](int item, int thread) {
    int output = 0, strip = item % strips;
    while (strip * kStrip >= op.outputs[output].width)
      strip -= ceil_div(op.outputs[output++].width, kStrip);
    compute_strip(op, output, strip, blocks, item / strips, workspace,
                  workspace.scratch_as<LinearScratch>(thread));
  });
}

}  // namespace treadle::TREADLE_ISA
