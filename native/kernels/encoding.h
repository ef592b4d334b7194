// A product's input rows, one span at a time. Each row is encoded on its own, whatever the batch.
#pragma once

#include "kernels/outliers.h"

namespace treadle::TREADLE_ISA {

// Rounds kVectors * 16 values to [-127, 127] and gives their scale, with the sum of each 16.
template <int kVectors>
inline float quantize(const float* values, int8_t* quants, int (&sums)[kVectors]) {
  F32 sizes = splat(0), poison = splat(0);  // the latter turns NaN if a value is not finite
  for (int v = 0; v < kVectors; ++v) {
    sizes = max(sizes, abs(load(values + v * kLanes)));
    poison = poison + load(values + v * kLanes) * splat(0);
  }
  const float largest = max_lanes(sizes);
  const F32 inverse = splat(largest > 1e-30f ? 127 / largest : 0);
  for (int v = 0; v < kVectors; ++v) {
    const F32 scaled = load(values + v * kLanes) * inverse;
    const I32 rounded = to_int(max(scaled, splat(-127)));  // NaN becomes -127
    store_bytes(quants + v * kLanes, rounded);
    sums[v] = int(sum_lanes(to_float(rounded)));
  }
  return largest / 127 + sum_lanes(poison);
}

// Where a column lies once two groups of 16 are interleaved. See kInterleaved in spans.h.
constexpr unsigned interleaved_place(unsigned column) {
  return column / 32 * 32 + column % 16 / 2 * 4 + column % 32 / 16 * 2 + column % 2;
}

template <Encoding>
struct Encoded;

template <>
struct Encoded<Encoding::kFloat> {
  float values[kSpan];

  void set(const float* span) { std::memcpy(values, span, sizeof values); }
};

template <>
struct alignas(64) Encoded<Encoding::kInt8By32> {
  int8_t quants[kSpan];
  float scales[8];
  float totals_of_64[4], totals_of_128[2];  // sum * scale, which a weight's min multiplies
  Outliers outliers;
  float totals[8];
  int32_t negated_sums[8];  // of the quants, to take a weight's offset back out
  // The partial sums that weights of -16 would give. See kOffsetFirst in spans.h.
  int32_t starts_of_32[8], starts_of_16[16];
  // The same for interleaved groups, and their quants. Wide partial sums need neither.
  int32_t starts_of_halves[8];
  int8_t interleaved[kWidePartials ? 4 : kSpan];

  void set(const float* span) {
    float spare[kSpan];
    span = outliers.take(span, spare);
    for (int g = 0; g < 8; ++g) {
      int sums[2];
      scales[g] = quantize(span + 32 * g, quants + 32 * g, sums);
      negated_sums[g] = -(sums[0] + sums[1]);
      if (kWidePartials)
        starts_of_16[2 * g] = -16 * sums[0], starts_of_16[2 * g + 1] = -16 * sums[1];
      starts_of_halves[g] = int32_t(uint16_t(-16 * sums[0]) | uint32_t(-16 * sums[1]) << 16);
      totals[g] = float(sums[0] + sums[1]) * scales[g];
    }
    for (int i = 0; i < 4; ++i) totals_of_64[i] = totals[2 * i] + totals[2 * i + 1];
    for (int i = 0; i < 2; ++i) totals_of_128[i] = totals_of_64[2 * i] + totals_of_64[2 * i + 1];
    if constexpr (!kWidePartials) {
      I32 quads[4], start = splat_int(0);
      transpose(reinterpret_cast<const uint8_t*>(quants), 16, quads);
      TREADLE_EACH (j, 4) start = dot<true>(start, splat_int(int32_t(0xF0F0F0F0)), quads[j]);
      store_words(starts_of_16, start);
      for (int first = 0; first < kSpan; first += 32) {
        TREADLE_EACH (i, 16)
          std::memcpy(interleaved + first + interleaved_place(2 * i), quants + first + 2 * i, 2);
      }
      for (int g = 0; g < 8; ++g) {  // each half is added on its own
        const uint32_t a = starts_of_16[2 * g], b = starts_of_16[2 * g + 1];
        starts_of_32[g] = int32_t(((a + b) & 0xFFFF) | ((a >> 16) + (b >> 16)) << 16);
      }
    }
  }
};

template <>
struct alignas(64) Encoded<Encoding::kInt8By256> {
  int8_t quants[kSpan];
  int16_t sums_of_16[16], sums_of_32[8];
  float scale;
  Outliers outliers;
  // The 16-bit partial sums that weights of -32 would give over each 16 quants, and -64 over their
  // halves. See kOffsetFirst in spans.h.
  int32_t starts_of_16[16], starts_of_8[2][16];

  void set(const float* span) {
    float spare[kSpan];
    span = outliers.take(span, spare);
    int sums[16];
    scale = quantize(span, quants, sums);
    std::copy_n(sums, 16, sums_of_16);
    for (int g = 0; g < 8; ++g) sums_of_32[g] = int16_t(sums[2 * g] + sums[2 * g + 1]);
    if constexpr (!kWidePartials) {
      I32 quads[4], start = splat_int(0);
      transpose(reinterpret_cast<const uint8_t*>(quants), 16, quads);
      const I32 minus_32 = splat_int(int32_t(0xE0E0E0E0)),
                minus_64 = splat_int(int32_t(0xC0C0C0C0));
      TREADLE_EACH (half, 2) {
        const I32 first = quads[2 * half], second = quads[2 * half + 1];
        start = dot<true>(dot<true>(start, minus_32, first), minus_32, second);
        store_words(starts_of_8[half],
                    dot<true>(dot<true>(splat_int(0), minus_64, first), minus_64, second));
      }
      store_words(starts_of_16, start);
    }
  }
};

template <class F>
using InputOf = Encoded<F::kEncoding>;

}  // namespace treadle::TREADLE_ISA
