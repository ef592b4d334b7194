// Attention in which a sequence's positions all see each other, as two int16 products.
//
// Keys and values are rounded a chunk at a time, counted from the sequence's start, and the softmax
// rescales between chunks. Each query is rounded on its own. So threads and batches change no bit.
#pragma once

#include "kernels/int16_product.h"
#include "kernels/kernels.h"

namespace treadle::TREADLE_ISA::int16 {

constexpr int kChunkSpans = 3, kChunk = kChunkSpans * kInt16Span;  // also a whole number of bands
constexpr int kChunkPanels = kChunk / kLanes, kHeadPanels = kInt16Span / kLanes;
constexpr int kOutputVectors = 4096;  // for all the queries that share the rounding of a chunk
constexpr int kMostQueries = 1024;
constexpr int kBlockQueries = 96;                                // whose scores are held at once
constexpr float kNoPeak = std::numeric_limits<float>::lowest();  // finite, so differences are too
// Each span of the softmax's weights takes the integers' whole range, and so needs no second pass.
// Its norm can then be four times kNorm, which the values make up for.
constexpr float kValueNorm = 11570;

struct AttenderScratch {
  F32 outputs[kOutputVectors];  // [query][panel], not yet divided by the totals
  F32 scores[kBlockQueries * kChunkPanels];
  alignas(64) uint8_t keys[kChunkPanels * Band::kPanelSpan];
  alignas(64) uint8_t values[kChunkSpans * kHeadPanels * Band::kPanelSpan];
  RowSpan queries[kMostQueries], weights[kChunkSpans][kBlockQueries];
  float peaks[kMostQueries], totals[kMostQueries];  // of the scores, and of the weights
};

// kLargest * 2^x for x <= 0, within 4e-6 of the true value, and exactly 0 from -127 down.
inline F32 weight_of(F32 x) {
  x = max(splat(-127), x);
  const F32 shift = splat(0x1.8p23f + 127), sum = x + shift;  // its low bits are the exponent
  const F32 rest = x - (sum - shift);
  F32 series = splat(kLargest * 9.5828e-3f);
  for (const float term : {5.590643e-2f, 0.24024099f, 0.69312419f, 1.0f})
    series = fma(series, rest, splat(kLargest * term));
  return series * as_float(as_int(sum) << 23);
}

// Some queries of one head of one sequence.
class Attender {
 public:
  Attender(const Int16AttentionOp& op, int head, AttenderScratch& scratch)
      : op_(op),
        s_(scratch),
        dim_(op.head_dim),
        panels_(ceil_div(dim_, kLanes)),
        column_(head * dim_),
        kv_column_(head / (op.query.width / op.key.width) * dim_) {}

  // The rows [first, first + count) attend to their sequence.
  void run(const Sequence& sequence, int first, int count) {
    load_queries(first, count);
    for (int start = 0; start < sequence.count; start += kChunk) {
      const int length = std::min(kChunk, sequence.count - start);
      load_chunk(sequence.first_row + start, length);
      for (int q = 0; q < count; q += kBlockQueries)
        attend(q, std::min(kBlockQueries, count - q), length);
    }
    for (int q = 0; q < count; ++q) {
      const F32 inverse = splat(1 / s_.totals[q]);
      float* to = op_.output.row(first + q) + column_;
      for (int i = 0; i < dim_; i += kLanes) {
        prefetch(to + i + kLanes * op_.output.width);
        store_first(to + i, dim_ - i, s_.outputs[q * panels_ + i / kLanes] * inverse);
      }
    }
  }

 private:
  // The bands of a chunk's keys, whose rows are positions, and of its values, whose columns are.
  Band keys(int panel, int length) const {
    return {s_.keys + panel * Band::kPanelSpan,
            std::min(kBandPanels, ceil_div(length, kLanes) - panel), dim_};
  }
  Band values(int panel, int length) const {
    return {s_.values + panel * kChunkSpans * Band::kPanelSpan,
            std::min(kBandPanels, panels_ - panel), length};
  }

  // 16 features of a head. Rows lie too far apart for the processor to foresee them.
  F32 read(const Buffer& from, int row, int column, int feature) const {
    const float* features = from.row(row) + column + feature;
    prefetch(features + kLanes * from.width);
    return load_first(features, dim_ - feature);
  }

  void load_queries(int first, int count) {
    const F32 scale = splat(op_.scale * 1.44269504f);  // scores are then powers of two
    for (int q = 0; q < count; ++q) {
      float query[kInt16Span];
      for (int i = 0; i < dim_; i += kLanes)
        store(query + i, read(op_.query, first + q, column_, i) * scale);
      s_.queries[q].set(query, dim_);
    }
    for (int q = 0; q < count; ++q) s_.queries[q].find_start();
    std::fill_n(s_.peaks, round_up(count, kLanes), kNoPeak);
    std::fill_n(s_.totals, round_up(count, kLanes), 0.0f);
    std::fill_n(s_.outputs, count * panels_, splat(0));
  }

  void load_chunk(int first, int length) {
    for (int panel = 0; panel * kLanes < length; ++panel) {
      const int within = panel % kBandPanels;
      keys(panel - within, length).set_rows(0, within, [&](int lane, int feature) {
        const int position = panel * kLanes + lane;
        return position < length ? read(op_.key, first + position, kv_column_, feature) : splat(0);
      });
    }
    for (int start = 0; start < length; start += kInt16Span) {
      for (int panel = 0; panel < panels_; ++panel) {
        F32 columns[kInt16Span];
        for (int k = 0; k < kInt16Span; ++k) {
          columns[k] = start + k < length
                           ? read(op_.value, first + start + k, kv_column_, panel * kLanes)
                           : splat(0);
        }
        const int within = panel % kBandPanels;
        values(panel - within, length).set(start / kInt16Span, within, columns, kValueNorm);
      }
    }
  }

  // The queries [first, first + count) meet the chunk.
  void attend(int first, int count, int length) {
    for (int panel = 0; panel * kLanes < length; panel += kBandPanels) {
      multiply(keys(panel, length), s_.queries + first, 0, count,
               {s_.scores + panel, kChunkPanels, false});
    }
    for (int row = 0; row < count; row += kLanes)
      soften(first, row, std::min(kLanes, count - row), length);
    for (int span = 0; span * kInt16Span < length; ++span) {
      for (int row = 0; row < count; ++row) s_.weights[span][row].find_start();
    }
    for (int panel = 0; panel < panels_; panel += kBandPanels) {
      multiply(values(panel, length), s_.weights[0], kBlockQueries, count,
               {s_.outputs + first * panels_ + panel, panels_, true});
    }
  }

  // Turns the scores of `count` rows of the block that starts at query `first` into weights. Where
  // a row has one number, lanes are rows.
  TREADLE_TILE void soften(int first, int row, int count, int length) {
    constexpr int kVectors = kInt16Span / kLanes;
    const int spans = ceil_div(length, kInt16Span), q = first + row;
    float highest[kChunkSpans][kLanes] = {}, totals[kChunkSpans][kLanes] = {};
    for (int r = 0; r < count; ++r) {
      F32* scores = s_.scores + (row + r) * kChunkPanels;
      for (int v = length / kLanes; v < spans * kVectors; ++v)
        scores[v] = keep_first(scores[v], length - v * kLanes, -kInfinity);
      for (int span = 0; span < spans; ++span, scores += kVectors) {
        F32 most = splat(kNoPeak);
        TREADLE_EACH (v, kVectors) most = max(scores[v], most);
        highest[span][r] = max_lanes(most);
      }
    }
    for (int r = 0; r < count; ++r) {
      const F32* scores = s_.scores + (row + r) * kChunkPanels;
      for (int span = 0; span < spans; ++span, scores += kVectors) {
        int16_t* quants = s_.weights[span][row + r].quants;
        F32 total = splat(0);
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v) {
          const F32 weight = weight_of(scores[v] - splat(highest[span][r]));
          store_shorts(quants + v * kLanes, to_int(weight));
          total = total + weight;
        }
        totals[span][r] = sum_lanes(total);
        if (std::isnan(totals[span][r])) std::fill_n(quants, kInt16Span, 0);
      }
    }

    const F32 earlier = load(s_.peaks + q), unit = splat(1 / kLargest);
    F32 peak = earlier;
    for (int span = 0; span < spans; ++span) peak = max(load(highest[span]), peak);
    float shrinks[kLanes], scales[kLanes];
    store(shrinks, weight_of(earlier - peak) * unit);
    F32 total = load(s_.totals + q) * load(shrinks);
    for (int span = 0; span < spans; ++span) {
      store(scales, weight_of(load(highest[span]) - peak) * unit * unit);
      total = fma(load(totals[span]), load(scales), total);
      for (int r = 0; r < count; ++r) s_.weights[span][row + r].scale = scales[r];
    }
    store(s_.peaks + q, peak), store(s_.totals + q, total);
    for (int r = 0; r < count; ++r) {
      F32* outputs = s_.outputs + (q + r) * panels_;
      for (int p = 0; p < panels_; ++p) outputs[p] = outputs[p] * splat(shrinks[r]);
    }
  }

  const Int16AttentionOp& op_;
  AttenderScratch& s_;
  const int dim_, panels_, column_, kv_column_;
};

}  // namespace treadle::TREADLE_ISA::int16

namespace treadle::TREADLE_ISA {

inline void run(const Int16AttentionOp& op, const Step& step, const Workspace& workspace,
                ThreadPool& pool) {
  // Larger groups of queries round each chunk less often, but all threads must have work.
  const int heads = op.query.width / op.head_dim, sequences = int(step.sequences.size());
  const int fair = int(int64_t(step.count(Rows::kTokens)) * heads / (4 * pool.size()));
  const int room = int16::kOutputVectors / ceil_div(op.head_dim, kLanes);
  const int most = std::clamp(fair, int16::kBlockQueries, std::min(room, int16::kMostQueries));
  int* before = workspace.integers;  // the groups in the sequences before each
  before[0] = 0;
  for (int i = 0; i < sequences; ++i)
    before[i + 1] = before[i] + ceil_div(step.sequences[i].count, most);
  pool.for_each(before[sequences] * heads, 1, [&](int item, int thread) {
    const int group = item / heads;
    const auto i = std::upper_bound(before, before + sequences, group) - before - 1;
    const Sequence& sequence = step.sequences[i];
    const auto edge = [&](int next) {
      return int(int64_t(sequence.count) * (next - before[i]) / (before[i + 1] - before[i]));
    };
    int16::Attender(op, item % heads, workspace.scratch_as<int16::AttenderScratch>(thread))
        .run(sequence, sequence.first_row + edge(group), edge(group + 1) - edge(group));
  });
}

}  // namespace treadle::TREADLE_ISA
