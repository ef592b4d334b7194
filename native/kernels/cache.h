// Rounds keys and values into the cache, and gives them back in chunks for attention to read.
#pragma once

#include "kernels/encoding.h"
#include "kernels/kernels.h"

namespace treadle::TREADLE_ISA {

constexpr int kChunkTiles = 4;
constexpr int kChunk = kChunkTiles * kLanes;  // positions between two rescalings of the softmax

// One token's features in a cache type.
struct Rounded {
  union {
    float floats[kMaxHeadDim];
    uint16_t shorts[kMaxHeadDim];
    int8_t bytes[kMaxHeadDim];
  };
  uint16_t scales[round_up(kMaxHeadDim / kCacheBlock, kLanes)];

  Rounded(const float* from, int count, CacheType type, const float* offset = nullptr,
          const float* scale = nullptr) {
    const int padded = round_up(count, kCacheBlock);
    float values[kMaxHeadDim], steps[std::extent_v<decltype(scales)>] = {};
    std::fill(std::copy_n(from, count, values), values + padded, 0.0f);
    for (int i = 0; offset && i < count; ++i) values[i] -= offset[i];
    for (int i = 0; scale && i < count; ++i) values[i] *= scale[i];
    const auto to_f16 = [](uint16_t* to, F32 v) {
      store(to, min(splat(65504), max(splat(-65504), v)));
    };
    for (int i = 0; i < padded; i += kLanes) {
      if (type == CacheType::kF32) store(floats + i, load(values + i));
      if (type == CacheType::kF16) to_f16(shorts + i, load(values + i));
      if (type == CacheType::kBF16)
        store_shorts(shorts + i, as_int(round_to_bf16(load(values + i))) >> 16);
    }
    if (type != CacheType::kQ8) return;
    int sums[kCacheBlock / kLanes];
    for (int i = 0; i < padded; i += kCacheBlock)
      steps[i / kCacheBlock] = quantize(values + i, bytes + i, sums);
    for (size_t i = 0; i < std::size(scales); i += kLanes) to_f16(scales + i, load(steps + i));
  }
};

template <class T>
inline void store_in_lane(void* planes, int lane, const T* from, int count) {
  for (int k = 0; k < count; ++k) static_cast<T*>(planes)[k * kLanes + lane] = from[k];
}

inline void store_in_cache(const AttentionOp& op, int head, int row, int slot) {
  const KvCache& cache = op.cache;
  const CachePart keys = cache.keys(), values = cache.values();
  const int lane = slot % kLanes;
  uint8_t* tile = cache.tile(head, slot / kLanes);

  const int column = head * cache.head_dim;
  const auto own = [&](Floats all) { return all.data ? all.data + column : nullptr; };
  const Rounded key(op.key->row(row) + column, cache.head_dim, keys.type, own(op.key_offset),
                    own(op.key_scale));
  if (keys.element_bytes() == 4) store_in_lane(tile, lane, key.floats, keys.width);
  if (keys.element_bytes() == 2) store_in_lane(tile, lane, key.shorts, keys.width);
  if (keys.element_bytes() == 1) store_in_lane(tile, lane, key.bytes, keys.width);
  store_in_lane(tile + keys.scales_offset(), lane, key.scales, keys.scales());
  if (cache.latent) return;

  tile += cache.values_offset();
  const Rounded value(op.value->row(row) + head * cache.value_dim, cache.value_dim, values.type);
  const size_t bytes = values.width * values.element_bytes();
  std::memcpy(tile + lane * bytes, value.bytes, bytes);
  store_in_lane(tile + values.scales_offset(), lane, value.scales, values.scales());
}

// A tile's keys or values as float32, in the same layout.
inline void widen(const uint8_t* from, CachePart part, bool are_keys, float* to) {
  const auto* shorts = reinterpret_cast<const uint16_t*>(from);
  const int count = kLanes * part.width;
  if (part.type == CacheType::kF32) {
    std::memcpy(to, from, count * sizeof(float));
  } else if (part.type == CacheType::kF16) {
    for (int i = 0; i < count; i += kLanes) store(to + i, load(shorts + i));
  } else if (part.type == CacheType::kBF16) {
    for (int i = 0; i < count; i += kLanes) store(to + i, as_float(load_shorts(shorts + i) << 16));
  } else {
    const auto scale_vector = [&](int i, F32 scale) {
      store(to + i, to_float(load_bytes(reinterpret_cast<const int8_t*>(from) + i)) * scale);
    };
    for (int first = 0; first < part.width; first += kCacheBlock) {
      float scales[kLanes];
      store(scales, load(shorts + part.scales_offset() / 2 + first / kCacheBlock * kLanes));
      const int last = std::min(first + kCacheBlock, part.width);
      for (int k = first; are_keys && k < last; ++k) scale_vector(k * kLanes, load(scales));
      for (int slot = 0; !are_keys && slot < kLanes; ++slot) {
        for (int k = first; k < last; k += kLanes)
          scale_vector(slot * part.width + k, splat(scales[slot]));
      }
    }
  }
}

// 64 positions of one KV head, in f16 or f32.
struct Chunk {
  int start;
  bool half_keys, half_values;
  const void *keys[kChunkTiles], *values[kChunkTiles];
  // From each tile to the next chunk's, in f16s. Every load prefetches its counterpart there, so
  // that memory is evenly busy.
  ptrdiff_t to_next[kChunkTiles];
  // A staged chunk has the next one's tiles instead, which are asked for a part at a time.
  const uint8_t* coming[kChunkTiles] = {};
  int coming_lines = 0;  // in each

  void prefetch_coming(int first, int end, int parts) const {
    for (const uint8_t* tile : coming) {
      for (int i = coming_lines * first / parts; i < coming_lines * end / parts; ++i)
        prefetch(tile + 64 * i);
    }
  }
};

// One tile in float32. Keys are padded, since a latent's values are read from them by whole
// vectors.
struct WideTile {
  float keys[kLanes * kMaxHeadDim], values[kLanes * kMaxHeadDim];
};

struct Stage {
  WideTile tiles[kChunkTiles], source;
};

// The positions [first, length) of one KV head of one sequence.
struct History {
  const KvCache& cache;
  const Step& step;
  std::span<const int> pages;
  int head, first, length;

  bool has_whole_tiles() const { return step.page_size % kLanes == 0; }
  bool is_readable_in_place() const {
    const auto is_plain = [](CacheType type) {
      return type == CacheType::kF32 || type == CacheType::kF16;
    };
    return has_whole_tiles() && !cache.latent && is_plain(cache.key_type) &&
           is_plain(cache.value_type);
  }

  // Positions outside the history are masked, so any slot that exists will do for them.
  int slot(int position) const { return step.slot(pages, std::clamp(position, first, length - 1)); }
  const uint8_t* tile(int position) const { return cache.tile(head, slot(position) / kLanes); }

  Chunk in_place(int start) const {
    Chunk chunk{
        start, cache.key_type == CacheType::kF16, cache.value_type == CacheType::kF16, {}, {}, {}};
    for (int c = 0; c < kChunkTiles; ++c) {
      const uint8_t* keys = tile(start + c * kLanes);
      chunk.keys[c] = keys;
      chunk.values[c] = keys + cache.values_offset();
      chunk.to_next[c] = (tile(start + kChunk + c * kLanes) - keys) / 2;
    }
    return chunk;
  }

  // A float32 copy of one chunk, so that many queries share the cost of converting it.
  Chunk staged(int start, Stage& stage) const {
    Chunk chunk{start, false, false, {}, {}, {}};
    for (int c = 0; c < kChunkTiles; ++c) {
      WideTile& to = stage.tiles[c];
      if (has_whole_tiles()) {
        widen_tile(tile(start + c * kLanes), to);
      } else {
        gather(start + c * kLanes, stage.source, to);
      }
      chunk.keys[c] = to.keys;
      chunk.values[c] = to.values;
      chunk.coming[c] = tile(start + kChunk + c * kLanes);
    }
    chunk.coming_lines = ceil_div(kLanes * cache.slot_bytes(), 64);
    return chunk;
  }

 private:
  void widen_tile(const uint8_t* from, WideTile& to) const {
    widen(from, cache.keys(), true, to.keys);
    if (!cache.latent) return widen(from + cache.values_offset(), cache.values(), false, to.values);
    const int width = cache.value_width();
    for (int feature = 0; feature < width; feature += kLanes) {
      for (int slot = 0; slot < kLanes; slot += 4) {
        I32 rows[4];
        transpose(reinterpret_cast<const uint8_t*>(to.keys + feature * kLanes + slot), sizeof(F32),
                  rows);
        TREADLE_EACH (i, 4) store_words(to.values + (slot + i) * width + feature, rows[i]);
      }
    }
  }

  // Collects 16 positions from pages that do not end where tiles do.
  void gather(int start, WideTile& source, WideTile& to) const {
    const int width = cache.value_width();
    const uint8_t* widened = nullptr;
    for (int i = 0; i < kLanes; ++i) {
      const int lane = slot(start + i) % kLanes;
      if (widened != tile(start + i)) widen_tile(widened = tile(start + i), source);
      for (int k = 0; k < cache.head_dim; ++k)
        to.keys[k * kLanes + i] = source.keys[k * kLanes + lane];
      std::copy_n(source.values + lane * width, width, to.values + i * width);
    }
  }
};

}  // namespace treadle::TREADLE_ISA
