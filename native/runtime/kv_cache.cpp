#include "runtime/kv_cache.h"

#include <cstring>

#include "runtime/require.h"

namespace treadle {
namespace {

// Calls copy(bytes in the cache, offset in the records, size) for every piece of every slot.
void for_pieces(const KvCache& cache, std::span<const int> slots, size_t record_bytes,
                const auto& copy) {
  require(all_below(slots, cache.tiles * kLanes), "no such slot");
  require(record_bytes == slots.size() * cache.heads * cache.slot_bytes(),
          "wrong size for the records");
  const CachePart keys = cache.keys(), values = cache.values();
  for (int head = 0; head < cache.heads; ++head) {
    for (size_t i = 0; i < slots.size(); ++i) {
      uint8_t* tile = cache.tile(head, slots[i] / kLanes);
      const int lane = slots[i] % kLanes;
      size_t at = (i * cache.heads + head) * cache.slot_bytes();
      const auto strided = [&]<size_t kSize>(uint8_t* first, int count) {
        for (int k = 0; k < count; ++k, at += kSize)
          copy(first + (k * kLanes + lane) * kSize, at, kSize);
      };
      if (keys.element_bytes() == 1) strided.template operator()<1>(tile, keys.width);
      if (keys.element_bytes() == 2) strided.template operator()<2>(tile, keys.width);
      if (keys.element_bytes() == 4) strided.template operator()<4>(tile, keys.width);
      strided.template operator()<2>(tile + keys.scales_offset(), keys.scales());
      tile += cache.values_offset();
      strided.template operator()<2>(tile + values.scales_offset(), values.scales());
      const size_t row = size_t(values.width) * values.element_bytes();
      copy(tile + lane * row, at, row);
    }
  }
}

}  // namespace

void KvCache::read(std::span<const int> slots, std::span<uint8_t> records) const {
  for_pieces(*this, slots, records.size(),
             [to = records.data()](uint8_t* piece, size_t at, size_t size) {
               std::memcpy(to + at, piece, size);
             });
}

void KvCache::write(std::span<const int> slots, std::span<const uint8_t> records) const {
  for_pieces(*this, slots, records.size(),
             [from = records.data()](uint8_t* piece, size_t at, size_t size) {
               std::memcpy(piece, from + at, size);
             });
}

}  // namespace treadle
