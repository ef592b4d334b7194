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
  float scores[kQueryTile][kChunk];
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

[[gnu::noinline]] inline void cap_scores(float cap, float* scores) {
  for (int i = 0; i < kChunk; i += kLanes)
    store(scores + i, tanh(load(scores + i) * splat(1 / cap)) * splat(cap));
}

// Turns one query's scores into weights. Gives the factor by which its earlier sums shrink.
inline float soften(const AttentionOp& op, int start, float* scores, QueryState& q) {
  if (op.soft_cap > 0) cap_scores(op.soft_cap, scores);
  F32 lanes[kChunkTiles], largest = splat(q.peak);
  TREADLE_EACH (c, kChunkTiles) {
    const int first = start + c * kLanes;
    lanes[c] = load(scores + c * kLanes);
    if (op.alibi_slopes.data) [[unlikely]] {
      const F32 positions = round_to_bf16(lane_numbers() + splat(float(first)));
      lanes[c] =
          fma(round_to_bf16(positions * splat(q.alibi_slope)), splat(op.alibi_factor), lanes[c]);
    }
    if (op.distance_bias.data) [[unlikely]]
      lanes[c] = lanes[c] + q.bias.from(first);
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

inline void attend_chunk(const AttentionOp& op, const Chunk& chunk, int queries, float* outputs,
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
              outputs + first * width};
      if (b.first >= b.end) return;
      (chunk.half_keys ? score_tile<R, uint16_t> : score_tile<R, float>)(s.queries + first * dim,
                                                                         dim, chunk, s.scores);
      for (int r = 0; r < R; ++r) b.shrink[r] = soften(op, chunk.start, s.scores[r], states[r]);
      (chunk.half_values ? blend<R, uint16_t> : blend<R, float>)(chunk, b);
    });
  }
}

}  // namespace treadle::TREADLE_ISA
