// The light ops, each of which makes an output row from one row of its inputs.
#pragma once

#include <cmath>

#include "kernels/activations.h"
#include "kernels/kernels.h"
#include "runtime/row_ops.h"

namespace treadle::TREADLE_ISA {

// A norm, with the statistics of one run of features.
struct Normalizer {
  const Norm& norm;
  F32 mean = splat(0), inverse;

  Normalizer(const Norm& norm, const float* run) : norm(norm) {
    const int width = norm.weight.size;
    F32 sum = splat(0), squares = splat(0);
    if (norm.centered) {
      for (int i = 0; i < width; i += kLanes) sum = sum + load_first(run + i, width - i);
      mean = splat(sum_lanes(sum) / float(width));
    }
    for (int i = 0; i < width; i += kLanes) {
      const F32 v = keep_first(load_first(run + i, width - i) - mean, width - i, 0);
      squares = fma(v, v, squares);
    }
    inverse = splat(1 / std::sqrt(sum_lanes(squares) / float(width) + norm.eps));
  }

  // Lanes beyond the run's end come out as zero.
  F32 operator()(F32 v, int feature) const {
    const int left = norm.weight.size - feature;
    v = (v - mean) * inverse * load_first(norm.weight.data + feature, left);
    return norm.bias.data ? v + load_first(norm.bias.data + feature, left) : v;
  }
};

inline void run_row(const NormOp& op, const Step&, int row, float* to) {
  const int width = op.norm.weight.size;
  for (int first = 0; first < op.input.width; first += width) {
    const float* from = op.input.row(row) + first;
    const Normalizer normalize(op.norm, from);
    for (int i = 0; i < width; i += kLanes) {
      store_first(to + first + i, width - i, normalize(load_first(from + i, width - i), i));
    }
  }
}

inline void run_row(const ActivateOp& op, const Step&, int row, float* to) {
  const float* from = op.input.row(row);
  for (int i = 0, left = op.output.width; left > 0; i += kLanes, left -= kLanes) {
    const F32 v =
        activate(op.function, op.input.width == 1 ? splat(*from) : load_first(from + i, left));
    store_first(to + i, left, op.factor ? v * load_first(op.factor->row(row) + i, left) : v);
  }
}

inline void run_row(const ColumnsOp& op, const Step&, int row, float* to) {
  for (const auto& [input, first, count] : op.runs) {
    const float* from = op.inputs[input].row(row) + first;
    if (count == 1) {  // as all are in activation order, and far cheaper than a call
      *to++ = *from;
    } else {
      to = std::copy_n(from, count, to);
    }
  }
}

inline std::span<const float> operand_row(const Operand& operand, int row) {
  if (const auto* buffer = std::get_if<Buffer>(&operand))
    return {buffer->row(row), size_t(buffer->width)};
  const auto* constant = std::get_if<Floats>(&operand);
  return {constant->data, size_t(constant->size)};
}

inline void run_row(const ArithmeticOp& op, const Step&, int row, float* to) {
  const auto a = operand_row(op.left, row), b = operand_row(op.right, row);
  const auto apply = [&](const auto& function) {
    for (int i = 0, left = op.output.width; left > 0; i += kLanes, left -= kLanes) {
      const auto lanes = [&](std::span<const float> from) {
        return from.size() == 1 ? splat(from[0]) : load_first(from.data() + i, left);
      };
      store_first(to + i, left, function(lanes(a), lanes(b)));
    }
  };
  if (op.operation == Operator::kAdd) apply([](F32 x, F32 y) { return x + y; });
  if (op.operation == Operator::kSubtract) apply([](F32 x, F32 y) { return x - y; });
  if (op.operation == Operator::kMultiply) apply([](F32 x, F32 y) { return x * y; });
  if (op.operation == Operator::kDivide) apply([](F32 x, F32 y) { return x / y; });
  if (op.operation == Operator::kMinimum) apply([](F32 x, F32 y) { return min(y, x); });
  if (op.operation == Operator::kMaximum) apply([](F32 x, F32 y) { return max(y, x); });
}

inline void run_row(const AnglesOp& op, const Step& step, int row, float* to) {
  const int pairs = op.frequencies.size;
  for (int i = 0; i < pairs; ++i) {
    // The angle is rounded to float32, as it was when the model was trained.
    const double angle = float(step.position(op.axes[i], row)) * op.frequencies.data[i];
    to[i] = float(std::cos(angle)) * op.magnitude;
    to[pairs + i] = float(std::sin(angle)) * op.magnitude;
  }
}

inline void run_row(const PositionScaleOp& op, const Step& step, int row, float* to) {
  *to = 1 + op.beta * float(std::log(1.0 + step.position(0, row) / op.period));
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

inline void run_row(const RopeOp& op, const Step&, int row, float* to) {
  const int dims = op.angles.width;
  for (int head = 0; head < op.input.width; head += op.head_dim) {
    const float* from = op.input.row(row) + head;
    if (op.interleaved) {
      rotate<2>(from, op.angles.row(row), dims / 2, 1, to + head);
    } else {
      rotate<1>(from, op.angles.row(row), dims / 2, dims / 2, to + head);
    }
    std::copy(from + dims, from + op.head_dim, to + head + dims);
  }
}

[[gnu::noinline]] inline void run_row_ops(std::span<const Op> ops, const Step& step, int row) {
  const auto run_one = [&]<class T>(const T& op) {
    if constexpr (RowOp<T>) run_row(op, step, row, op.output.row(row));
  };
  for (const Op& op : ops) std::visit(run_one, op);
}

// Rows that are worth handing to another thread.
inline int row_grain(const Buffer& buffer) { return ceil_div(8192, buffer.width); }

inline void for_rows(const Buffer& output, const Step& step, ThreadPool& pool, const auto& body) {
  pool.for_each(step.count(output.rows), row_grain(output),
                [&](int row, int) { body(row, output.row(row)); });
}

// An op's first loop: takes each row through the row ops before that op, and then calls body(row).
inline void first_loop(int rows, int grain, const Step& step, const Workspace& workspace,
                       ThreadPool& pool, const auto& body) {
  for (const Op& op : workspace.row_ops) grain = std::min(grain, row_grain(*row_output(op)));
  pool.for_each(rows, grain, [&](int row, int) {
    run_row_ops(workspace.row_ops, step, row);
    body(row);
  });
}

inline void run(const RowOp auto& op, const Step& step, const Workspace& workspace,
                ThreadPool& pool) {
  first_loop(step.count(op.output.rows), row_grain(op.output), step, workspace, pool,
             [&](int row) { run_row(op, step, row, op.output.row(row)); });
}

inline void run(const SelectOp& op, const Step& step, const Workspace&, ThreadPool& pool) {
  for_rows(op.output, step, pool, [&](int row, float* to) {
    std::copy_n(op.input.row(step.logit_rows[row]), op.output.width, to);
  });
}

}  // namespace treadle::TREADLE_ISA
