// Causal attention over the paged cache, with an online softmax in float32.
//
// Prefill and decode are one code: a query meets its history in chunks that start at fixed absolute
// positions, and every sum runs in ascending order. Pages, tiles and threads change no bit.
#pragma once

#include "kernels/vector.h"

namespace treadle::TREADLE_ISA {

constexpr int kChunkTiles = 4;
constexpr int kChunk = kChunkTiles * kLanes;  // positions between two rescalings of the softmax
constexpr int kQueryBlock = 96;               // queries that share one pass over a KV head
constexpr int kQueryTile = std::min(kFloatTile, 6);

struct AttentionScratch {
  F32 totals[kQueryBlock];  // of the softmax's weights, by lane
  float scores[kQueryTile][kChunk];
  float queries[kQueryBlock * kMaxHeadDim], outputs[kQueryBlock * kMaxHeadDim];
  float staged[kChunk * 2 * kMaxHeadDim];
  float peaks[kQueryBlock];
  int visible[kQueryBlock];  // positions that a query may see
};

template <class Element>
struct Chunk {
  const Element* tiles[kChunkTiles];
  const char* coming[kChunkTiles];  // the next chunk's tiles, to prefetch
  int start;
};

template <class Element>
void store_in_cache(const AttentionOp& op, int head, int row, int slot) {
  const int dim = op.cache.head_dim, lane = slot % kLanes;
  Element* keys = op.cache.tile<Element>(head, slot / kLanes);
  Element* values = keys + kLanes * dim + lane * op.cache.value_width();
  for (int i = 0; i < dim; i += kLanes) {
    const auto read = [&](const Buffer& buffer) {
      const F32 v = load_first(buffer.row(row) + head * dim + i, dim - i);
      return op.cache.half ? min(splat(65504), max(splat(-65504), v)) : v;  // the range of f16
    };
    Element key[kLanes];
    store(key, read(op.key));
    for (int k = 0; k < std::min(kLanes, dim - i); ++k) keys[(i + k) * kLanes + lane] = key[k];
    store(values + i, read(op.value));
  }
}

// The widest tile, in vectors, that leaves room for this many queries.
constexpr int tile_vectors(int queries) {
  return std::bit_floor(unsigned(std::min(4, kFloatTile / queries)));
}

// scores[query][position] = query . key
template <int R, class Element>
TREADLE_TILE void score_tile(const float* queries, int dim, const Chunk<Element>& chunk,
                             float (*scores)[kChunk]) {
  constexpr int C = tile_vectors(R);
  for (int first = 0; first < kChunkTiles; first += C) {
    F32 sums[R][C];
    TREADLE_EACH (r, R)
      TREADLE_EACH (c, C) sums[r][c] = splat(0);
    for (int k = 0; k < dim; ++k) {
      F32 keys[C];
      TREADLE_EACH (c, C) {
        keys[c] = load(chunk.tiles[first + c] + k * kLanes);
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
inline float soften(float* scores, int visible, float& peak, F32& total) {
  F32 lanes[kChunkTiles], largest = splat(peak);
  TREADLE_EACH (c, kChunkTiles) {
    lanes[c] = load(scores + c * kLanes);
    if (visible < kChunk) lanes[c] = keep_first(lanes[c], visible - c * kLanes, -kInfinity);
    largest = max(largest, lanes[c]);
  }
  float shrink = 1;
  if (greater_lanes(largest, splat(peak))) {
    const float earlier = std::exchange(peak, max_lanes(largest));
    shrink = max_lanes(exp(splat(earlier - peak)));
    total = total * splat(shrink);
  }
  TREADLE_EACH (c, kChunkTiles) {
    const F32 weights = exp(lanes[c] - splat(peak));
    store(scores + c * kLanes, weights);
    total = total + weights;
  }
  return shrink;
}

// outputs[query] = outputs[query] * shrink + weights[query] . values, for C vectors from `feature`.
template <int R, int C, class Element>
TREADLE_TILE void blend_tile(const KvCache& cache, const Chunk<Element>& chunk, int count,
                             int feature, const float (*weights)[kChunk], const float* shrink,
                             float* outputs) {
  const int width = cache.value_width();
  F32 sums[R][C];
  TREADLE_EACH (r, R)
    TREADLE_EACH (c, C) {
      sums[r][c] = load(outputs + r * width + feature + c * kLanes) * splat(shrink[r]);
    }
  for (int first = 0; first < count; first += kLanes) {
    const Element* from = chunk.tiles[first / kLanes] + kLanes * cache.head_dim + feature;
    for (int k = first; k < std::min(count, first + kLanes); ++k, from += width) {
      F32 values[C];
      TREADLE_EACH (c, C) values[c] = load(from + c * kLanes);
      TREADLE_EACH (r, R) {
        const F32 weight = splat(weights[r][k]);
        TREADLE_EACH (c, C) sums[r][c] = fma(values[c], weight, sums[r][c]);
      }
    }
  }
  TREADLE_EACH (r, R)
    TREADLE_EACH (c, C) store(outputs + r * width + feature + c * kLanes, sums[r][c]);
}

template <class Element>
void attend_chunk(const KvCache& cache, const Chunk<Element>& chunk, int queries,
                  AttentionScratch& s) {
  const int width = cache.value_width();
  for (int first = 0; first < queries; first += kQueryTile) {
    with_constant<kQueryTile>(queries - first, [&](auto count) {
      constexpr int R = count, C = tile_vectors(R);
      // The last query sees the most. Slots beyond that hold anything, and are never blended.
      const int positions = std::min(kChunk, s.visible[first + R - 1] - chunk.start);
      if (positions <= 0) return;
      score_tile<R>(s.queries + first * cache.head_dim, cache.head_dim, chunk, s.scores);
      float shrink[R];
      for (int r = 0; r < R; ++r) {
        const int query = first + r;
        shrink[r] =
            soften(s.scores[r], s.visible[query] - chunk.start, s.peaks[query], s.totals[query]);
      }
      float* outputs = s.outputs + first * width;
      int feature = 0;
      for (; feature + C * kLanes <= width; feature += C * kLanes) {
        blend_tile<R, C>(cache, chunk, positions, feature, s.scores, shrink, outputs);
      }
      for (; feature < width; feature += kLanes) {
        blend_tile<R, 1>(cache, chunk, positions, feature, s.scores, shrink, outputs);
      }
    });
  }
}

// One KV head of one sequence, up to the last position that a block of queries may see.
template <class Element>
struct History {
  const KvCache& cache;
  const Step& step;
  const Sequence& sequence;
  int head, length;

  bool has_whole_tiles() const { return step.page_size % kLanes == 0; }

  const Element* tile(int position) const {
    return cache.tile<Element>(head, step.slot(sequence, std::min(position, length - 1)) / kLanes);
  }

  Chunk<Element> in_place(int start) const {
    Chunk<Element> chunk{{}, {}, start};
    for (int c = 0; c < kChunkTiles; ++c) {
      chunk.tiles[c] = tile(start + c * kLanes);
      chunk.coming[c] = reinterpret_cast<const char*>(tile(start + kChunk + c * kLanes));
    }
    return chunk;
  }

  // Collects 16 positions from pages that do not end where tiles do.
  void gather(int start, Element* to) const {
    const int dim = cache.head_dim, width = cache.value_width();
    for (int i = 0; i < kLanes; ++i) {
      const int position = std::min(start + i, length - 1);
      const int lane = step.slot(sequence, position) % kLanes;
      const Element* from = tile(position);
      for (int k = 0; k < dim; ++k) to[k * kLanes + i] = from[k * kLanes + lane];
      std::copy_n(from + kLanes * dim + lane * width, width, to + kLanes * dim + i * width);
    }
  }

  // A float32 copy of one chunk, so that many queries share the cost of converting it.
  Chunk<float> staged(int start, float* to) const {
    Chunk<float> chunk{{}, {}, start};
    const int elements = cache.tile_elements();
    for (int c = 0; c < kChunkTiles; ++c, to += elements) {
      Element gathered[kLanes * 2 * kMaxHeadDim];
      if (!has_whole_tiles()) gather(start + c * kLanes, gathered);
      const Element* from = has_whole_tiles() ? tile(start + c * kLanes) : gathered;
      for (int i = 0; i < elements; i += kLanes) store(to + i, load(from + i));
      chunk.tiles[c] = to;
    }
    return chunk;
  }
};

// The queries of one KV head are numbered row by row, then by the heads that share it.
template <class Element>
void attend(const AttentionOp& op, const Step& step, const Sequence& sequence, int head, int first,
            AttentionScratch& s) {
  const int dim = op.cache.head_dim, width = op.cache.value_width();
  const int group = op.query.width / op.key.width;
  const int queries = std::min(kQueryBlock, sequence.count * group - first);
  const auto locate = [&](const Buffer& buffer, int query) {
    return buffer.row(sequence.first_row + query / group) + (head * group + query % group) * dim;
  };

  for (int q = 0; q < queries; ++q) {
    const float* query = locate(op.query, first + q);
    for (int k = 0; k < dim; ++k) s.queries[q * dim + k] = query[k] * op.scale;
    s.visible[q] = sequence.start + (first + q) / group + 1;
    s.peaks[q] = -kInfinity;
    s.totals[q] = splat(0);
  }
  std::fill_n(s.outputs, queries * width, 0.0f);

  const History<Element> history{op.cache, step, sequence, head, s.visible[queries - 1]};
  const bool in_place = history.has_whole_tiles() && (!op.cache.half || queries <= 2 * kQueryTile);
  for (int start = 0; start < history.length; start += kChunk) {
    if (in_place) {
      attend_chunk(op.cache, history.in_place(start), queries, s);
    } else {
      attend_chunk(op.cache, history.staged(start, s.staged), queries, s);
    }
  }

  for (int q = 0; q < queries; ++q) {
    const F32 inverse = splat(1 / sum_lanes(s.totals[q]));
    float* to = locate(op.output, first + q);
    for (int i = 0; i < dim; i += kLanes)
      store_first(to + i, dim - i, load(s.outputs + q * width + i) * inverse);
  }
}

template <class Element>
void run_attention(const AttentionOp& op, const Step& step, const Workspace& workspace,
                   ThreadPool& pool) {
  const int rows = step.count(Rows::kTokens), heads = op.cache.heads;
  pool.for_each(heads * rows, 2 * kLanes, [&](int item, int) {
    store_in_cache<Element>(op, item / rows, item % rows, step.slots[item % rows]);
  });

  // before[i] is the number of query blocks, for one KV head, in the sequences before i.
  const int sequences = int(step.sequences.size()), group = op.query.width / op.key.width;
  int* before = workspace.counts;
  before[0] = 0;
  for (int i = 0; i < sequences; ++i)
    before[i + 1] = before[i] + ceil_div(step.sequences[i].count * group, kQueryBlock);
  const int blocks = before[sequences];
  pool.for_each(heads * blocks, 1, [&](int item, int thread) {
    const int block = item % blocks;
    const int i = int(std::upper_bound(before, before + sequences, block) - before) - 1;
    attend<Element>(op, step, step.sequences[i], item / blocks, (block - before[i]) * kQueryBlock,
                    workspace.scratch_as<AttentionScratch>(thread));
  });
}

inline void run(const AttentionOp& op, const Step& step, const Workspace& workspace,
                ThreadPool& pool) {
  (op.cache.half ? run_attention<uint16_t> : run_attention<float>)(op, step, workspace, pool);
}

}  // namespace treadle::TREADLE_ISA
