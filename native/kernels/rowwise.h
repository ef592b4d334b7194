// The light ops, each of which makes an output row from one row of its inputs.
#pragma once

#include <cmath>

#include "kernels/vector.h"

namespace treadle::TREADLE_ISA {

// Rows that are worth handing to another thread.
inline int row_grain(const Buffer& buffer) { return ceil_div(8192, buffer.width); }

inline void for_rows(const Buffer& output, const Step& step, ThreadPool& pool, const auto& body) {
  pool.for_each(step.count(output.rows), row_grain(output),
                [&](int row, int) { body(row, output.row(row)); });
}

// to = combine(a, b), lane by lane.
inline void map(float* to, const float* a, const float* b, int count, const auto& combine) {
  for (int i = 0; i < count; i += kLanes) {
    store_first(to + i, count - i,
                combine(load_first(a + i, count - i), load_first(b + i, count - i)));
  }
}

inline float inverse_rms_of(const float* row, int width, float eps) {
  F32 squares = splat(0);
  for (int i = 0; i < width; i += kLanes) {
    const F32 v = load_first(row + i, width - i);
    squares = fma(v, v, squares);
  }
  return 1 / std::sqrt(sum_lanes(squares) / float(width) + eps);
}

inline void run(const NormOp& op, const Step& step, const Workspace&, ThreadPool& pool) {
  for_rows(op.output, step, pool, [&](int row, float* to) {
    const F32 inverse_rms = splat(inverse_rms_of(op.input.row(row), op.input.width, op.norm.eps));
    map(to, op.input.row(row), op.norm.weight.data, op.input.width,
        [&](F32 v, F32 weight) { return v * inverse_rms * weight; });
  });
}

inline void run(const GateOp& op, const Step& step, const Workspace&, ThreadPool& pool) {
  for_rows(op.output, step, pool, [&](int row, float* to) {
    map(to, op.gate.row(row), op.input.row(row), op.input.width,
        [](F32 gate, F32 v) { return silu(gate) * v; });
  });
}

inline void run(const AddOp& op, const Step& step, const Workspace&, ThreadPool& pool) {
  for_rows(op.output, step, pool, [&](int row, float* to) {
    map(to, op.left.row(row), op.right.row(row), op.left.width, [](F32 a, F32 b) { return a + b; });
  });
}

inline void run(const SelectOp& op, const Step& step, const Workspace&, ThreadPool& pool) {
  for_rows(op.output, step, pool, [&](int row, float* to) {
    std::copy_n(op.input.row(step.logit_rows[row]), op.input.width, to);
  });
}

inline void run(const AnglesOp& op, const Step& step, const Workspace&, ThreadPool& pool) {
  for_rows(op.output, step, pool, [&](int row, float* to) {
    const int pairs = op.frequencies.size;
    for (int i = 0; i < pairs; ++i) {
      // The angle is rounded to float32, as it was when the model was trained.
      const double angle = float(step.positions[row]) * op.frequencies.data[i];
      to[i] = float(std::cos(angle)) * op.magnitude;
      to[pairs + i] = float(std::sin(angle)) * op.magnitude;
    }
  });
}

// Pair i is the features (i * kStride, i * kStride + partner).
template <int kStride>
inline void rotate(const float* __restrict from, const float* angles, int pairs, int partner,
                   float* __restrict to) {
  for (int i = 0; i < pairs; ++i) {
    const float x = from[i * kStride], y = from[i * kStride + partner];
    const float cos = angles[i], sin = angles[pairs + i];
    to[i * kStride] = x * cos + y * -sin;
    to[i * kStride + partner] = y * cos + x * sin;
  }
}

inline void run(const RopeOp& op, const Step& step, const Workspace&, ThreadPool& pool) {
  const int dims = op.angles.width;
  for_rows(op.output, step, pool, [&](int row, float* to) {
    for (int head = 0; head < op.input.width; head += op.head_dim) {
      const float* from = op.input.row(row) + head;
      if (op.interleaved) {
        rotate<2>(from, op.angles.row(row), dims / 2, 1, to + head);
      } else {
        rotate<1>(from, op.angles.row(row), dims / 2, dims / 2, to + head);
      }
      std::copy(from + dims, from + op.head_dim, to + head + dims);
    }
  });
}

}  // namespace treadle::TREADLE_ISA
