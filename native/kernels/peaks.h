// Loops that do nothing but read, or nothing but multiply, to measure a machine's ceilings.
#pragma once

#include "kernels/kernels.h"
#include "kernels/vector.h"

namespace treadle::TREADLE_ISA {

// Reads `size` bytes at each of `streams` places side by side, which lie `stride` bytes apart.
inline float read_memory(const uint8_t* from, size_t size, int streams, size_t stride,
                         bool prefetching) {
  I32 seen = splat_int(0);
  for (size_t offset = 0; offset < size; offset += sizeof(int32_t) * kLanes) {
    for (int stream = 0; stream < streams; ++stream) {
      const uint8_t* line = from + stream * stride + offset;
      if (prefetching) prefetch(line + kFarAhead), prefetch_near(line + kNearAhead);
      seen = seen | load_words(line);
    }
  }
  return sum_lanes(to_float(seen));
}

// Multiplies each quad of bytes by a vector of 16 quads that stays in registers, `rounds` times.
// The count of quads is a multiple of the tile.
TREADLE_TILE inline float multiply_bytes(std::span<const int32_t> quads, int rounds) {
  static_assert(kPeakQuads % kFloatTile == 0);
  const I32 weights = load_words(quads.data());
  I32 sums[kFloatTile];  // as many as the registers hold, so that none waits for another
  TREADLE_EACH (i, kFloatTile) sums[i] = splat_int(0);
  for (int round = 0; round < rounds; ++round) {
    for (size_t first = 0; first < quads.size(); first += kFloatTile) {
      TREADLE_EACH (i, kFloatTile)
        sums[i] = dot<false>(sums[i], weights, splat_word(&quads[first + i]));
    }
  }
  I32 all = splat_int(0);
  TREADLE_EACH (i, kFloatTile) all = all ^ sums[i];
  return sum_lanes(to_float(all));
}

}  // namespace treadle::TREADLE_ISA
