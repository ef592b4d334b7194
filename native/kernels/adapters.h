// Applies each row's adapter to the results of a product or a lookup. A row's sums have one order
// whatever its group, and a row without an adapter is not touched.
#pragma once

#include "kernels/kernels.h"
#include "kernels/vector.h"

namespace treadle::TREADLE_ISA {

constexpr int kReplacedRows = 256;  // of a replaced matrix, in one item of work

struct AdapterScratch {
  float hidden[kGroupRows][kMaxRank];
};

// Multiplies each input by the rows [first, end) of `down`, into the start of its `hidden`.
template <class T, int kRows>
TREADLE_TILE void project_down(const WeightUpdate& update, int first, int end,
                               const float* const* inputs, AdapterScratch& scratch) {
  const T* weights = static_cast<const T*>(update.down) + first / 2 * update.pair_size();
  for (int rank = first; rank < end; rank += 2) {
    F32 sums[kRows][2];
    TREADLE_EACH (row, kRows) sums[row][0] = sums[row][1] = splat(0);
    const auto add = [&](const auto& input) {
      prefetch_near(reinterpret_cast<const char*>(weights) + kNearAhead);
      TREADLE_EACH (half, 2) {
        const F32 w = load(weights + half * kLanes);
        TREADLE_EACH (row, kRows) sums[row][half] = fma(w, input(row), sums[row][half]);
      }
      weights += 2 * kLanes;
    };
    int column = 0;
    for (; column + kLanes <= update.columns; column += kLanes)
      add([&](int row) { return load(inputs[row] + column); });
    if (const int left = update.columns - column)
      add([&](int row) { return load_first(inputs[row] + column, left); });
    TREADLE_EACH (row, kRows) {
      TREADLE_EACH (half, 2) {
        scratch.hidden[row][rank - first + half] = sum_lanes(sums[row][half]) * update.scale;
      }
    }
  }
}

// Adds each row's `hidden` times a matrix of [strip][rank][kStrip] to its output.
template <class T, int kRows>
TREADLE_TILE void project_up(const T* weights, int rank, int width, const AdapterScratch& scratch,
                             float* const* outputs) {
  for (int first = 0; first < width; first += kStrip) {
    F32 sums[kRows][kPanels];
    TREADLE_EACH (row, kRows)
      TREADLE_EACH (p, kPanels) sums[row][p] = splat(0);
    for (int r = 0; r < rank; ++r, weights += kStrip) {
      prefetch_near(reinterpret_cast<const char*>(weights) + kNearAhead);
      TREADLE_EACH (p, kPanels) {
        const F32 w = load(weights + p * kLanes);
        TREADLE_EACH (row, kRows)
          sums[row][p] = fma(w, splat(scratch.hidden[row][r]), sums[row][p]);
      }
    }
    TREADLE_EACH (row, kRows) {
      TREADLE_EACH (p, kPanels) {
        const int column = first + p * kLanes, left = width - column;
        float* to = outputs[row] + column;
        if (left > 0) store_first(to, left, load_first(to, left) + sums[row][p]);
      }
    }
  }
}

template <class T, int kRows>
inline void adapt_product(const WeightUpdate& update, int part, const float* const* inputs,
                          float* const* outputs, AdapterScratch& scratch) {
  const int first = part * kReplacedRows;
  const int end = update.up ? update.rank : std::min(first + kReplacedRows, update.rank);
  project_down<T, kRows>(update, first, end, inputs, scratch);
  if (update.up) {
    return project_up<T, kRows>(static_cast<const T*>(update.up), update.rank, update.rows, scratch,
                                outputs);
  }
  for (int row = 0; row < kRows; ++row) {
    for (int i = first; i < std::min(end, update.rows); ++i)
      outputs[row][i] = scratch.hidden[row][i - first] + (update.bias ? update.bias[i] : 0);
  }
}

// A table's update is held as that of its transpose, so a token picks a column of `down`.
template <class T>
inline void adapt_lookup(const WeightUpdate& update, int token, float* output,
                         AdapterScratch& scratch) {
  const T* vectors = static_cast<const T*>(update.down) + token / kLanes * 2 * kLanes;
  for (int r = 0; r < (update.up ? update.rank : update.rows); ++r) {
    float lanes[kLanes];
    store(lanes, load(vectors + r / 2 * update.pair_size() + r % 2 * kLanes));
    (update.up ? scratch.hidden[0] : output)[r] = lanes[token % kLanes] * update.scale;
  }
  if (update.up)
    project_up<T, 1>(static_cast<const T*>(update.up), update.rank, update.rows, scratch, &output);
}

template <class T>
inline void adapt_group(const AdaptOp& op, const WeightUpdate& update, const Buffer& output,
                        const AdapterRows::Group& group, int part, const Step& step,
                        AdapterScratch& scratch) {
  const float* inputs[kGroupRows];
  float* outputs[kGroupRows];
  for (int i = 0; i < group.count; ++i) {
    const int row = group.rows[i];
    if (row >= step.count(output.rows)) return;
    outputs[i] = output.row(row);
    if (op.input) {
      inputs[i] = op.input->row(row);
    } else if (step.tokens[row] >= 0) {  // the others' embeddings were supplied
      adapt_lookup<T>(update, step.tokens[row], outputs[i], scratch);
    }
  }
  if (!op.input) return;
  with_constant<kGroupRows>(group.count, [&](auto rows) {
    adapt_product<T, decltype(rows)::value>(update, part, inputs, outputs, scratch);
  });
}

inline void run(const AdaptOp& op, const Step& step, const Workspace& workspace, ThreadPool& pool) {
  const auto& groups = op.adapters->groups[op.outputs[0].rows == Rows::kLogits];
  const auto parts_of = [&](const std::optional<WeightUpdate>& update) {
    return !update ? 0 : update->up || !op.input ? 1 : ceil_div(update->rows, kReplacedRows);
  };
  int parts = 0;
  for (const AdapterRows::Group& group : groups) {
    for (const int site : op.sites) parts = std::max(parts, parts_of(group.adapter->updates[site]));
  }
  // Neighbouring items read the same weights, which are then in their thread's cache.
  const int count = int(groups.size());
  pool.for_each(int(op.sites.size()) * parts * count, 1, [&](int item, int thread) {
    const AdapterRows::Group& group = groups[item % count];
    const int part = item / count % parts, output = item / count / parts;
    const std::optional<WeightUpdate>& update = group.adapter->updates[op.sites[output]];
    if (part >= parts_of(update)) return;
    (update->halves ? adapt_group<uint16_t>
                    : adapt_group<float>)(op, *update, op.outputs[output], group, part, step,
                                          workspace.scratch_as<AdapterScratch>(thread));
  });
}

}  // namespace treadle::TREADLE_ISA
