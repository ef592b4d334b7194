// The inner loops of attention: a block of queries meets one chunk of keys and values, with an
// online softmax in float32.
#pragma once

#include "kernels/activations.h"
#include "kernels/cache.h"

namespace treadle::TREADLE_ISA {

constexpr int kQueryBlock = 96;  // queries that share one pass over a KV head
constexpr int kQueryTile = std::min(kFloatTile, 6);

constexpr float kNoPeak = std::numeric_limits<float>::lowest();  // finite, so differences are too

// One head's bias by distance, as one query sees it.
struct DistanceBias {
  const float* table;
  int origin, last;  // the index for position 0, and the last at which a vector begins

  F32 from(int position) const { return load(table + std::clamp(origin + position, 0, last)); }
};

struct QueryState {
  F32 total;  // of the softmax's weights, by lane
  float peak, alibi_slope;
  int first, end;  // the positions that it sees
  DistanceBias bias;
};

struct AttentionScratch {
  QueryState states[kQueryBlock];
  alignas(64) float scores[kQueryBlock][kChunk];
  float queries[kQueryBlock * kMaxHeadDim], sums[kQueryBlock * (kMaxHeadDim + 2)];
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
        const Element* from = static_cast<const Element*>(chunk.keys[first + c]) + k * kLanes;
        keys[c] = load(from);
        if (sizeof(Element) == 2) prefetch(from + chunk.to_next[first + c]);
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

// Caps one query's scores, adds their biases, and masks the positions that it does not see.
[[gnu::noinline]] inline void adjust_scores(const AttentionOp& op, int start, float* scores,
                                            const QueryState& q) {
  for (int first = start; first < start + kChunk; first += kLanes, scores += kLanes) {
    F32 v = load(scores);
    if (op.soft_cap > 0) v = tanh(v * splat(1 / op.soft_cap)) * splat(op.soft_cap);
    if (op.alibi_slopes.data) {
      const F32 positions = round_to_bf16(lane_numbers() + splat(float(first)));
      v = fma(round_to_bf16(positions * splat(q.alibi_slope)), splat(op.alibi_factor), v);
    }
    if (op.distance_bias.data) v = v + q.bias.from(first);
    if (q.end < first + kLanes) v = keep_first(v, q.end - first, -kInfinity);
    if (q.first > first)
      v = if_greater(splat(float(q.first - first)), lane_numbers(), splat(-kInfinity), v);
    store(scores, v);
  }
}

// Turns a tile's scores into weights, and gives the factors by which its earlier sums shrink.
// Each stage takes all the queries, and has no branch on a score, so that their latencies overlap.
TREADLE_TILE inline void soften(const AttentionOp& op, int start, int count,
                                float (*scores)[kChunk], QueryState* states, float* shrink) {
  const bool is_plain = op.soft_cap <= 0 && !op.alibi_slopes.data && !op.distance_bias.data;
  F32 falls = splat(0);
  for (int r = 0; r < count; ++r) {
    QueryState& q = states[r];
    if (!is_plain || q.first > start || q.end < start + kChunk)
      adjust_scores(op, start, scores[r], q);
    F32 largest = splat(q.peak);
    TREADLE_EACH (c, kChunkTiles) largest = max(load(scores[r] + c * kLanes), largest);
    const float earlier = std::exchange(q.peak, max_lanes(largest));
    falls = if_greater(splat(float(r)), lane_numbers(), falls, splat(earlier - q.peak));
  }
  store(shrink, exp(falls));
  for (int r = 0; r < count; ++r) {
    const F32 peak = splat(states[r].peak);
    F32 total = states[r].total * splat(shrink[r]);
    TREADLE_EACH (c, kChunkTiles) {
      const F32 weights = exp(load(scores[r] + c * kLanes) - peak);
      store(scores[r] + c * kLanes, weights);
      total = total + weights;
    }
    states[r].total = total;
  }
}

struct Blend {
  int first, end, width;  // positions of the chunk; features of a value
  const float (*weights)[kChunk];
  float shrink[kLanes];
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
    const ptrdiff_t to_next = chunk.to_next[k / kLanes];
    for (const int end = std::min(b.end, round_up(k + 1, kLanes)); k < end; ++k, from += b.width) {
      F32 values[C];
      TREADLE_EACH (c, C) {
        values[c] = load(from + c * kLanes);
        if (sizeof(Element) == 2 && c % 2 == 0) prefetch(from + c * kLanes + to_next);
      }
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

// All the queries meet the keys before any meets the values, as the two would overfill L1.
inline void attend_chunk(const AttentionOp& op, const Chunk& chunk, int queries, float* outputs,
                         AttentionScratch& s) {
  const int dim = op.cache.head_dim, width = op.cache.value_width();
  // Slots that none of a tile's queries sees may hold anything, and are never blended.
  const auto for_tiles = [&](const auto& body) {
    for (int q = 0; q < queries; q += kQueryTile) {
      const int count = std::min(kQueryTile, queries - q);
      const int first = std::max(0, s.states[q].first - chunk.start);
      const int end = std::min(kChunk, s.states[q + count - 1].end - chunk.start);
      if (first < end) body(q, count, first, end);
    }
  };
  for_tiles([&](int q, int count, int, int) {
    chunk.prefetch_coming(q, q + count, queries);
    with_constant<kQueryTile>(count, [&](auto R) {
      (chunk.half_keys ? score_tile<R, uint16_t> : score_tile<R, float>)(s.queries + q * dim, dim,
                                                                         chunk, s.scores + q);
    });
  });
  for_tiles([&](int q, int count, int first, int end) {
    Blend b{first, end, width, s.scores + q, {}, outputs + q * width};
    soften(op, chunk.start, count, s.scores + q, s.states + q, b.shrink);
    with_constant<kQueryTile>(count, [&](auto R) {
      (chunk.half_values ? blend<R, uint16_t> : blend<R, float>)(chunk, b);
    });
  });
}

}  // namespace treadle::TREADLE_ISA
