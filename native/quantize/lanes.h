// Four floats side by side, which is SSE2 on x86-64 and NEON on Arm. Only correctly rounded
// operations are used, so results do not depend on the instruction set.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace treadle::quantize {

inline constexpr int kLanes = 4;
using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));

inline constexpr float kLargestHalf = 65504.0f;
inline constexpr float kSmallestHalf = 0x1p-24f;

inline Floats splat(float value) { return Floats{value, value, value, value}; }
inline Floats min(Floats a, Floats b) { return a < b ? a : b; }
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }
inline Floats abs(Floats a) { return max(a, -a); }
inline float sum(Floats a) { return a[0] + a[1] + a[2] + a[3]; }

// Zero where the divisor is too small to mean anything, as in a block of zeros.
inline Floats ratio(Floats a, Floats b) { return abs(b) > 1e-30f ? a / b : Floats{}; }

// The nearest integer in [low, high]. Adding 1.5 * 2^23 pushes the fraction out of the mantissa.
inline Floats round_within(Floats a, Floats low, Floats high) {
  constexpr float kShift = 0x1.8p23f;
  return (min(max(a, low), high) + kShift) - kShift;
}

// The nearest finite float16, as a float.
inline float round_to_half(float value) {
  const float size = std::min(std::abs(value), kLargestHalf);
  const float binade = std::bit_cast<float>(std::bit_cast<uint32_t>(size) & 0x7f800000);
  const float shift = std::max(binade, 0x1p-14f) * 0x1p13f;  // its last bit is the half's last bit
  return std::copysign((size + shift) - shift, value);
}

inline Floats round_to_half(Floats a) {
  return Floats{round_to_half(a[0]), round_to_half(a[1]), round_to_half(a[2]), round_to_half(a[3])};
}

// The bits of a value that `round_to_half` gave.
inline uint16_t half_bits(float value) {
  const uint32_t sign = std::signbit(value) ? 0x8000 : 0;
  const float size = std::abs(value);
  if (size < 0x1p-14f) return sign | static_cast<uint32_t>(size / kSmallestHalf);
  return sign | ((std::bit_cast<uint32_t>(size) >> 13) - ((127 - 15) << 10));
}

}  // namespace treadle::quantize
