// The layout of one layer's keys and values.
#pragma once

#include <span>

#include "runtime/matrix.h"

namespace treadle {

constexpr int kMaxHeadDim = 640;
constexpr int kCacheBlock = 32;  // features of one token that share a q8_0 scale

enum class CacheType { kF32, kF16, kBF16, kQ8 };

// The keys, or the values, of 16 slots: their elements, then for q8_0 their f16 scales.
struct CachePart {
  CacheType type;
  int width;  // features, with any padding

  int element_bytes() const { return type == CacheType::kF32 ? 4 : type == CacheType::kQ8 ? 1 : 2; }
  int scales() const { return type == CacheType::kQ8 ? ceil_div(width, kCacheBlock) : 0; }
  int slot_bytes() const { return width * element_bytes() + 2 * scales(); }
  int scales_offset() const { return kLanes * width * element_bytes(); }
};

// [kv head][tile]. A tile holds 16 slots: keys as [feature][slot], so that lanes are positions,
// then values as [slot][feature]. Scales are [block][slot]. Slot = page * page size + offset.
struct KvCache {
  uint8_t* data;
  int heads, tiles, head_dim, value_dim;
  CacheType key_type, value_type;
  bool latent;  // a value is the start of its key, and takes no room

  int value_width() const { return round_up(value_dim, kLanes); }
  CachePart keys() const { return {key_type, head_dim}; }
  CachePart values() const { return {value_type, latent ? 0 : value_width()}; }
  int slot_bytes() const { return keys().slot_bytes() + values().slot_bytes(); }
  int values_offset() const { return kLanes * keys().slot_bytes(); }
  uint8_t* tile(int head, int index) const {
    return data + (size_t(head) * tiles + index) * kLanes * slot_bytes();
  }

  // Copy slots to and from records, [slot][head][slot_bytes], which are the same for any page size.
  void read(std::span<const int> slots, std::span<uint8_t> records) const;
  void write(std::span<const int> slots, std::span<const uint8_t> records) const;
};

}  // namespace treadle
