// The vector layer for Arm's int8 matrix instructions: NEON, and products of two rows at once.
#pragma once

#include "kernels/vector/neon.h"

#define TREADLE_ROW_PAIRS

namespace treadle::TREADLE_ISA {

// Two quads for each of 16 lanes. A register has all eight bytes of two lanes.
struct Octets {
  int8x16_t part[8];
};

// The sums of two input rows. A register has two lanes of the first row, then those of the second.
struct PairSums {
  int32x4_t part[8];
};

inline Octets as_octets(I32 first, I32 second) {
  Octets octets;
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    octets.part[2 * i] = as_bytes(vzip1q_s32(first.part[i], second.part[i]));
    octets.part[2 * i + 1] = as_bytes(vzip2q_s32(first.part[i], second.part[i]));
  }
  return octets;
}

// Adds the products of each lane's weights and eight activations of each row.
inline void dot_row_pair(PairSums& sums, const Octets& weights, const int8_t* first,
                         const int8_t* second) {
  const int8x16_t rows = vcombine_s8(vld1_s8(first), vld1_s8(second));
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) sums.part[i] = vmmlaq_s32(sums.part[i], rows, weights.part[i]);
}

inline void add_row_pair(const PairSums& sums, I32& first, I32& second) {
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const int64x2_t a = vreinterpretq_s64_s32(sums.part[2 * i]);
    const int64x2_t b = vreinterpretq_s64_s32(sums.part[2 * i + 1]);
    first.part[i] += vreinterpretq_s32_s64(vzip1q_s64(a, b));
    second.part[i] += vreinterpretq_s32_s64(vzip2q_s64(a, b));
  }
}

}  // namespace treadle::TREADLE_ISA
