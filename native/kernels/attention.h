// Attention over the paged cache, with an online softmax in float32.
//
// Prefill and decode are one code: a query meets its history in chunks that start at fixed absolute
// positions, and every sum runs in ascending order. Pages, tiles and threads change no bit.
#pragma once

#include "kernels/cache.h"

namespace treadle::TREADLE_ISA {

constexpr int kQueryBlock = 96;  // queries that share one pass over a KV head
constexpr int kQueryTile = std::min(kFloatTile, 6);

struct QueryState {
  F32 total;  // of the softmax's weights, by lane
  float peak, alibi_slope;
  int first, end;  // the positions that it sees
};

struct AttentionScratch {
  QueryState states[kQueryBlock];
  float scores[kQueryTile][kChunk];
  float queries[kQueryBlock * kMaxHeadDim], outputs[kQueryBlock * kMaxHeadDim];
  Stage stage;
};

// The widest tile, in vectors, that leaves room for this many queries.
constexpr int tile_vectors(int queries) {
  return std::bit_floor(unsigned(std::min(4, kFloatTile / queries)));
}

// scores[query][position] = query . key
template <int R, class Element>
TREADLE_TILE void score_tile(const float* queries, int dim, const Chunk& chunk,
                             float (*scores)[kChunk]) {
  constexpr int C = tile_vectors(R);
  for (int first = 0; first < kChunkTiles; first += C) {
    F32 sums[R][C];
    TREADLE_EACH (r, R)
      TREADLE_EACH (c, C) sums[r][c] = splat(0);
    for (int k = 0; k < dim; ++k) {
      F32 keys[C];
      TREADLE_EACH (c, C) {
        keys[c] = load(static_cast<const Element*>(chunk.keys[first + c]) + k * kLanes);
        if (sizeof(Element) == 2) __builtin_prefetch(chunk.coming[first + c] + k * 64);
      }
      TREADLE_EACH (r, R) {
        const F32 query = splat(queries[r * dim + k]);
        TREADLE_EACH (c, C) sums[r][c] = fma(keys[c], query, sums[r][c]);
      }
    }
    TREADLE_EACH (r, R)
      TREADLE_EACH (c, C) store(scores[r] + (first + c) * kLanes, sums[r][c]);
  }
}

// Turns one query's scores into weights. Gives the factor by which its earlier sums shrink.
inline float soften(const AttentionOp& op, int start, float* scores, QueryState& q) {
  F32 lanes[kChunkTiles], largest = splat(q.peak);
  TREADLE_EACH (c, kChunkTiles) {
    const int first = start + c * kLanes;
    lanes[c] = load(scores + c * kLanes);
    if (op.alibi_slopes.data) [[unlikely]] {
      const F32 positions = round_to_bf16(lane_numbers() + splat(float(first)));
      lanes[c] =
          fma(round_to_bf16(positions * splat(q.alibi_slope)), splat(op.alibi_factor), lanes[c]);
    }
    if (q.end < start + kChunk) lanes[c] = keep_first(lanes[c], q.end - first, -kInfinity);
    if (q.first > start)
      lanes[c] =
          if_greater(splat(float(q.first - first)), lane_numbers(), splat(-kInfinity), lanes[c]);
    largest = max(largest, lanes[c]);
  }
  float shrink = 1;
  if (greater_lanes(largest, splat(q.peak))) {
    const float earlier = std::exchange(q.peak, max_lanes(largest));
    shrink = max_lanes(exp(splat(earlier - q.peak)));
    q.total = q.total * splat(shrink);
  }
  TREADLE_EACH (c, kChunkTiles) {
    const F32 weights = exp(lanes[c] - splat(q.peak));
    store(scores + c * kLanes, weights);
    q.total = q.total + weights;
  }
  return shrink;
}

struct Blend {
  int first, end, width;  // positions of the chunk; features of a value
  const float (*weights)[kChunk];
  float shrink[kQueryTile];
  float* outputs;
};

// outputs[query] = outputs[query] * shrink + weights[query] . values, for C vectors from `feature`.
template <int R, int C, class Element>
TREADLE_TILE void blend_tile(const Chunk& chunk, const Blend& b, int feature) {
  F32 sums[R][C];
  TREADLE_EACH (r, R)
    TREADLE_EACH (c, C) {
      sums[r][c] = load(b.outputs + r * b.width + feature + c * kLanes) * splat(b.shrink[r]);
    }
  for (int k = b.first; k < b.end;) {
    const Element* from =
        static_cast<const Element*>(chunk.values[k / kLanes]) + k % kLanes * b.width + feature;
    for (const int end = std::min(b.end, round_up(k + 1, kLanes)); k < end; ++k, from += b.width) {
      F32 values[C];
      TREADLE_EACH (c, C) values[c] = load(from + c * kLanes);
      TREADLE_EACH (r, R) {
        const F32 weight = splat(b.weights[r][k]);
        TREADLE_EACH (c, C) sums[r][c] = fma(values[c], weight, sums[r][c]);
      }
    }
  }
  TREADLE_EACH (r, R)
    TREADLE_EACH (c, C) store(b.outputs + r * b.width + feature + c * kLanes, sums[r][c]);
}

template <int R, class Element>
inline void blend(const Chunk& chunk, const Blend& b) {
  constexpr int C = tile_vectors(R);
  int feature = 0;
  for (; feature + C * kLanes <= b.width; feature += C * kLanes)
    blend_tile<R, C, Element>(chunk, b, feature);
  for (; feature < b.width; feature += kLanes) blend_tile<R, 1, Element>(chunk, b, feature);
}

inline void attend_chunk(const AttentionOp& op, const Chunk& chunk, int queries,
                         AttentionScratch& s) {
  const int dim = op.cache.head_dim, width = op.cache.value_width();
  for (int first = 0; first < queries; first += kQueryTile) {
    with_constant<kQueryTile>(queries - first, [&](auto count) {
      constexpr int R = count;
      QueryState* states = s.states + first;
      // Slots that none of these queries sees may hold anything, and are never blended.
      Blend b{std::max(0, states[0].first - chunk.start),
              std::min(kChunk, states[R - 1].end - chunk.start),
              width,
              s.scores,
              {},
              s.outputs + first * width};
      if (b.first >= b.end) return;
      (chunk.half_keys ? score_tile<R, uint16_t> : score_tile<R, float>)(s.queries + first * dim,
                                                                         dim, chunk, s.scores);
      for (int r = 0; r < R; ++r) b.shrink[r] = soften(op, chunk.start, s.scores[r], states[r]);
      (chunk.half_values ? blend<R, uint16_t> : blend<R, float>)(chunk, b);
    });
  }
}

// The queries of one KV head are numbered row by row, then by the heads that share it.
inline void attend(const AttentionOp& op, const Step& step, const Sequence& sequence, int head,
                   int first, AttentionScratch& s) {
  const KvCache& cache = op.cache;
  const int dim = cache.head_dim, width = cache.value_width(),
            group = op.query.width / op.key.width;
  const int queries = std::min(kQueryBlock, sequence.count * group - first);
  const auto row_of = [&](int q) { return (first + q) / group; };
  const auto head_of = [&](int q) { return head * group + (first + q) % group; };

  for (int q = 0; q < queries; ++q) {
    const float* query = op.query.row(sequence.first_row + row_of(q)) + head_of(q) * dim;
    for (int k = 0; k < dim; ++k) s.queries[q * dim + k] = query[k] * op.scale;
    const int end = sequence.start + (op.causal ? row_of(q) + 1 : sequence.count);
    const float slope = op.alibi_slopes.data ? op.alibi_slopes.data[head_of(q)] : 0;
    s.states[q] = {splat(0), std::numeric_limits<float>::lowest(),
                   max_lanes(round_to_bf16(splat(slope))),
                   op.window ? std::max(0, end - op.window) : 0, end};
  }
  std::fill_n(s.outputs, queries * width, 0.0f);

  const History history{cache, step, sequence, head, s.states[0].first, s.states[queries - 1].end};
  const bool is_f32 = cache.key_type == CacheType::kF32 && cache.value_type == CacheType::kF32;
  const bool in_place = history.is_readable_in_place() && (is_f32 || queries <= 2 * kQueryTile);
  for (int start = history.first / kChunk * kChunk; start < history.length; start += kChunk) {
    attend_chunk(op, in_place ? history.in_place(start) : history.staged(start, s.stage), queries,
                 s);
  }

  for (int q = 0; q < queries; ++q) {
    const F32 inverse = splat(1 / sum_lanes(s.states[q].total));
    float* to = op.output.row(sequence.first_row + row_of(q)) + head_of(q) * cache.value_dim;
    for (int i = 0; i < cache.value_dim; i += kLanes) {
      store_first(to + i, cache.value_dim - i, load(s.outputs + q * width + i) * inverse);
    }
  }
}

inline void run(const AttentionOp& op, const Step& step, const Workspace& workspace,
                ThreadPool& pool) {
  const int rows = step.count(Rows::kTokens), heads = op.cache.heads;
  pool.for_each(heads * rows, 2 * kLanes, [&](int item, int) {
    store_in_cache(op, item / rows, item % rows, step.slots[item % rows]);
  });

  // before[i] is the number of query blocks, for one KV head, in the sequences before i.
  const int sequences = int(step.sequences.size()), group = op.query.width / op.key.width;
  int* before = workspace.integers;
  before[0] = 0;
  for (int i = 0; i < sequences; ++i)
    before[i + 1] = before[i] + ceil_div(step.sequences[i].count * group, kQueryBlock);
  const int blocks = before[sequences];
  pool.for_each(heads * blocks, 1, [&](int item, int thread) {
    const int block = item % blocks;
    const int i = int(std::upper_bound(before, before + sequences, block) - before) - 1;
    attend(op, step, step.sequences[i], item / blocks, (block - before[i]) * kQueryBlock,
           workspace.scratch_as<AttentionScratch>(thread));
  });
}

}  // namespace treadle::TREADLE_ISA
