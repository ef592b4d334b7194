// Looks rows up in a matrix as the products store it, so that a tied head needs no second copy.
#pragma once

#include "kernels/spans.h"

namespace treadle::TREADLE_ISA {

// Decodes one group for all 16 rows of a panel, rounding as the format's definition does.
template <class F>
inline void decode_group(Panel panel, int g, float (&weights)[F::kGroup][kLanes]) {
  if constexpr (F::kEncoding == Encoding::kFloat) {
    for (int k = 0; k < F::kGroup; ++k) store(weights[k], F::weight(panel, k));
  } else {
    F32 scale = F::scale(panel), min = splat(0);
    if constexpr (F::kHasMin) min = F::min(panel);
    if constexpr (F::kEncoding == Encoding::kInt8By256) {
      scale = scale * to_float(F::group_scale(panel, g));
      if constexpr (F::kHasMin) min = min * to_float(F::group_min(panel, g));
    }
    for (int j = 0; j < F::kGroup / 4; ++j) {
      const I32 quad = F::quad(panel, g, j);
      for (int byte = 0; byte < 4; ++byte) {
        const I32 q = shift_signed(quad << (24 - 8 * byte), 24) + splat_int(-F::kOffset);
        store(weights[4 * j + byte], scale * to_float(q) + min);
      }
    }
  }
}

template <class F>
void decode_row(const Matrix& matrix, int row, float* to, SpanStorage& storage) {
  for (int first = 0; first < matrix.columns; first += kSpan) {
    const PackedSpan<F> span{packed_span<F>(matrix, row / kStrip, first / kSpan, storage)};
    const int count = std::min(kSpan, matrix.columns - first);
    for (int g = 0; g * F::kGroup < count; ++g) {
      float weights[F::kGroup][kLanes];
      decode_group<F>(span.panel(row % kStrip / kLanes, g), g % span.kGroups, weights);
      for (int k = 0; k < std::min(F::kGroup, count - g * F::kGroup); ++k) {
        to[first + g * F::kGroup + k] = weights[k][row % kLanes];
      }
    }
  }
}

inline void run(const EmbedOp& op, const Step& step, const Workspace& workspace, ThreadPool& pool) {
  pool.for_each(step.count(Rows::kTokens), 1, [&](int row, int thread) {
    const int token = step.tokens[row];
    if (token < 0 && op.by == Lookup::kUnsuppliedToken) return;
    const int id = token < 0 ? op.supplied_as.value_or(~token) : token;
    const int index = op.by == Lookup::kPosition ? step.position(0, row) : id;
    with_format(op.table.type, [&]<class F>(F) {
      decode_row<F>(op.table, index, op.output.row(row), workspace.scratch_as<SpanStorage>(thread));
    });
  });
}

}  // namespace treadle::TREADLE_ISA
