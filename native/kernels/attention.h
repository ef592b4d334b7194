// Attention over the paged cache.
//
// Prefill and decode are one code. A query's history is cut into segments, and those into chunks,
// at fixed absolute positions. Each segment has a softmax of its own, and they are merged in
// ascending order, whichever threads computed them. So pages, tiles and threads change no bit.
#pragma once

#include "kernels/attention_tiles.h"
#include "kernels/rowwise.h"

namespace treadle::TREADLE_ISA {

constexpr int kSegment = 8 * kChunk;

// Queries of one sequence that share a KV head, numbered row by row and then by their own head.
struct QueryBlock {
  const AttentionOp& op;
  const Step& step;
  const Sequence& sequence;
  int head, first;
  int group = op.heads_per_kv_head();
  int count = std::min(kQueryBlock, sequence.count* group - first);

  int row_of(int q) const { return (first + q) / group; }
  int head_of(int q) const { return head * group + (first + q) % group; }
  // Query q sees the positions [first_seen, end_seen).
  int end_seen(int q) const {
    if (!op.causal) {
      const int left = sequence.count - row_of(q);
      return position(q) + (op.window ? std::min(op.window, left) : left);
    }
    if (!op.lookahead) return position(q) + 1;
    return position(q) + 1 + step.ahead(op.query.rows, sequence.first_row + row_of(q));
  }
  int first_seen(int q) const { return op.window ? std::max(0, position(q) + 1 - op.window) : 0; }
  int position(int q) const { return sequence.start + row_of(q); }
  int first_segment() const { return first_seen(0) / kSegment; }
  int segments() const { return ceil_div(end_seen(count - 1), kSegment) - first_segment(); }
  float* output(int q) const {
    return op.output.row(sequence.first_row + row_of(q)) + head_of(q) * op.cache.value_dim;
  }
};

inline void load_queries(const QueryBlock& block, AttentionScratch& s) {
  const AttentionOp& op = block.op;
  const int dim = op.cache.head_dim;
  for (int q = 0; q < block.count; ++q) {
    const int head = block.head_of(q);
    const float* query = op.query.row(block.sequence.first_row + block.row_of(q)) + head * dim;
    for (int k = 0; k < dim; ++k) s.queries[q * dim + k] = query[k] * op.scale;
    for (int k = 0; op.key_scale.data && k < dim; ++k)
      s.queries[q * dim + k] /= op.key_scale.data[block.head * dim + k];
    const float slope = op.alibi_slopes.data ? op.alibi_slopes.data[head] : 0;
    s.states[q].alibi_slope = max_lanes(round_to_bf16(splat(slope)));
    s.states[q].first = block.first_seen(q), s.states[q].end = block.end_seen(q);
    if (op.distance_bias.data) {
      const int distances = int(op.distance_bias.size) / (op.query.width / dim);
      s.states[q].bias = {op.distance_bias.data + head * distances,
                          distances / 2 - block.position(q), distances - kLanes};
    }
  }
}

// What one segment gives for a block of queries, as a view of floats.
struct SegmentSums {
  float *peaks, *totals;  // of the scores, and of the weights: [query]
  float* outputs;         // [query][value width], not yet divided by the total

  static size_t size(int queries, int width) {
    return 2 * round_up(queries, kLanes) + queries * width;
  }
  SegmentSums(float* memory, int queries)
      : peaks(memory),
        totals(peaks + round_up(queries, kLanes)),
        outputs(totals + round_up(queries, kLanes)) {}
};

inline void attend_segment(const QueryBlock& block, int segment, SegmentSums sums,
                           AttentionScratch& s) {
  const KvCache& cache = block.op.cache;
  for (int q = 0; q < block.count; ++q) s.states[q].total = splat(0), s.states[q].peak = kNoPeak;
  std::fill_n(sums.outputs, block.count * cache.value_width(), 0.0f);

  const History history{cache,      block.step,        block.sequence.tables[block.op.table],
                        block.head, s.states[0].first, s.states[block.count - 1].end};
  const bool is_f32 = cache.key_type == CacheType::kF32 && cache.value_type == CacheType::kF32;
  const bool in_place = history.is_readable_in_place() && (is_f32 || block.count <= 2 * kQueryTile);
  const int begin = (block.first_segment() + segment) * kSegment;
  const int end = std::min(begin + kSegment, history.length);
  for (int start = std::max(begin, history.first / kChunk * kChunk); start < end; start += kChunk) {
    const Chunk chunk = in_place ? history.in_place(start) : history.staged(start, s.stage);
    attend_chunk(block.op, chunk, block.count, sums.outputs, s);
  }
  for (int q = 0; q < block.count; ++q) {
    sums.peaks[q] = s.states[q].peak, sums.totals[q] = sum_lanes(s.states[q].total);
  }
}

// Merges the block's segments into its output rows. `sums_of(segment)` is called in order.
inline void merge_segments(const QueryBlock& block, const auto& sums_of) {
  const int dim = block.op.cache.value_dim, width = block.op.cache.value_width();
  float peaks[kQueryBlock], totals[kQueryBlock] = {};
  std::fill_n(peaks, kQueryBlock, kNoPeak);
  for (int q = 0; block.op.sinks.data && q < block.count; ++q)
    peaks[q] = block.op.sinks.data[block.head_of(q)], totals[q] = 1;
  for (int segment = 0, last = block.segments() - 1; segment <= last; ++segment) {
    const SegmentSums sums = sums_of(segment);
    float old_factors[kQueryBlock], new_factors[kQueryBlock];
    for (int q = 0; q < block.count; q += kLanes) {
      const F32 old_peak = load(peaks + q), new_peak = load_first(sums.peaks + q, block.count - q);
      const F32 peak = max(old_peak, new_peak), a = exp(old_peak - peak), b = exp(new_peak - peak);
      store(totals + q, fma(load_first(sums.totals + q, block.count - q), b, load(totals + q) * a));
      store(peaks + q, peak), store(old_factors + q, a), store(new_factors + q, b);
    }
    for (int q = 0; q < block.count; ++q) {
      float* to = block.output(q);
      const F32 inverse = splat(segment == last ? 1 / totals[q] : 1);
      for (int i = 0; i < dim; i += kLanes) {
        const F32 old = segment ? load_first(to + i, dim - i) * splat(old_factors[q]) : splat(0);
        const F32 merged = fma(load(sums.outputs + q * width + i), splat(new_factors[q]), old);
        store_first(to + i, dim - i, merged * inverse);
      }
    }
  }
}

// Numbers a step's query blocks: by KV head, then by sequence.
struct QueryBlocks {
  const AttentionOp& op;
  const Step& step;
  const std::vector<Sequence>& sequences = step.runs(op.query.rows);
  int* before;  // the blocks of one KV head in the sequences before each

  QueryBlocks(const AttentionOp& op, const Step& step, int* memory)
      : op(op), step(step), before(memory) {
    const int group = op.heads_per_kv_head();
    before[0] = 0;
    for (size_t i = 0; i < sequences.size(); ++i) {
      before[i + 1] = before[i] + ceil_div(sequences[i].count * group, kQueryBlock);
    }
  }
  int per_head() const { return before[sequences.size()]; }
  int size() const { return op.cache.heads * per_head(); }
  QueryBlock operator[](int index) const {
    const int block = index % per_head();
    const auto i = std::upper_bound(before, before + sequences.size(), block) - before - 1;
    return {op, step, sequences[i], index / per_head(), (block - before[i]) * kQueryBlock};
  }
};

// With too few blocks to occupy the threads, they share segments instead. False if not worthwhile.
inline bool share_segments(const QueryBlocks& blocks, const Workspace& workspace,
                           ThreadPool& pool) {
  if (pool.size() == 1 || blocks.size() >= 4 * pool.size()) return false;
  int segments = 0, queries = 0;  // the most that a block has
  for (int i = 0; i < blocks.per_head(); ++i) {
    segments = std::max(segments, blocks[i].segments()),
    queries = std::max(queries, blocks[i].count);
  }
  const size_t size = SegmentSums::size(queries, blocks.op.cache.value_width());
  const size_t room = pool.size() * kScratchBytes / sizeof(float);
  if (segments < 2 || size * segments * blocks.size() > room) return false;

  const auto sums_at = [&](int item) {
    return SegmentSums(workspace.shared + item * size, queries);
  };
  pool.for_each(blocks.size() * segments, 1, [&](int item, int thread) {
    const QueryBlock block = blocks[item / segments];
    if (item % segments >= block.segments()) return;
    AttentionScratch& s = workspace.scratch_as<AttentionScratch>(thread);
    load_queries(block, s);
    attend_segment(block, item % segments, sums_at(item), s);
  });
  pool.for_each(blocks.size(), 1, [&](int index, int) {
    merge_segments(blocks[index], [&](int segment) { return sums_at(index * segments + segment); });
  });
  return true;
}

inline void run(const AttentionOp& op, const Step& step, const Workspace& workspace,
                ThreadPool& pool) {
  const int rows = step.count(Rows::kTokens);
  if (op.key) {
    first_loop(rows, ceil_div(2 * kLanes, op.cache.heads), step, workspace, pool, [&](int row) {
      for (int head = 0; head < op.cache.heads; ++head)
        store_in_cache(op, head, row, step.slots[op.table][row]);
    });
  }

  const QueryBlocks blocks(op, step, workspace.integers);
  if (share_segments(blocks, workspace, pool)) return;
  pool.for_each(blocks.size(), 1, [&](int index, int thread) {
    const QueryBlock block = blocks[index];
    AttentionScratch& s = workspace.scratch_as<AttentionScratch>(thread);
    const SegmentSums sums(s.sums, block.count);
    load_queries(block, s);
    merge_segments(block, [&](int segment) {
      attend_segment(block, segment, sums, s);
      return sums;
    });
  });
}

}  // namespace treadle::TREADLE_ISA
