// The vector layer in plain C++. It is also the definition of what each operation means.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#define TREADLE_PLAIN_LOOPS  // these vectors live in memory, so unrolling would gain nothing

namespace treadle::TREADLE_ISA {

constexpr int kIntTile = 2;    // integer accumulators, in vectors, that a tile may keep
constexpr int kFloatTile = 2;  // float accumulators that a tile may keep

struct F32 {
  float lane[kLanes];
};
struct I32 {
  int32_t lane[kLanes];
};

template <class Lane>
inline auto each_lane(const Lane& lane) {
  std::conditional_t<std::is_same_v<decltype(lane(0)), float>, F32, I32> result;
#pragma GCC unroll 1  // left as a loop, the compiler vectorises it
  for (int i = 0; i < kLanes; ++i) result.lane[i] = lane(i);
  return result;
}
#define TREADLE_LANES(expression) \
  return each_lane([&]([[maybe_unused]] int i) { return expression; })

template <class T>
inline T read(const void* from, int index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(from) + index * sizeof(T), sizeof(T));
  return value;
}

inline float half_to_float(uint32_t half) {
  const uint32_t exponent = half & 0x7C00, shifted = (half & 0x7FFF) << 13;
  const uint32_t normal = shifted + ((exponent == 0x7C00 ? 224u : 112u) << 23);
  const uint32_t tiny = std::bit_cast<uint32_t>(float(int32_t(half & 0x3FF)) * 0x1p-24f);
  const uint32_t is_tiny = -uint32_t(exponent == 0);
  return std::bit_cast<float>((tiny & is_tiny) | (normal & ~is_tiny) | (half & 0x8000) << 16);
}

// Rounds to nearest even. The value is NaN or within the range of f16.
inline uint16_t float_to_half(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value), size = bits & 0x7FFFFFFF;
  const uint32_t sign = (bits >> 16) & 0x8000;
  if (size > 0x7F800000) return sign | 0x7E00;
  if (size < (113u << 23)) return sign | std::lrint(std::fabs(value) * 0x1p24f);
  return sign | (size - (112u << 23) + 0xFFF + ((size >> 13) & 1)) >> 13;
}

inline float fused(float a, float b, float c) {
#if defined(__FP_FAST_FMAF) || defined(__aarch64__)
  return __builtin_fmaf(a, b, c);
#else
  // The product is exact in double. Rounding the sum to odd makes the second rounding harmless.
  const double product = double(a) * b, sum = product + c;
  const double from_c = sum - product, error = (product - (sum - from_c)) + (c - from_c);
  const uint64_t bits = std::bit_cast<uint64_t>(sum), error_bits = std::bit_cast<uint64_t>(error);
  const uint64_t error_size = error_bits << 1 >> 1;  // infinite sums have a NaN error
  const uint64_t inexact = (-error_size & (error_size - (uint64_t{0x7FF} << 52))) >> 63;
  const uint64_t overshot = ((bits ^ error_bits) >> 63) & inexact;
  return float(std::bit_cast<double>((bits - overshot) | inexact));
#endif
}

inline F32 splat(float value) { TREADLE_LANES(value); }
inline F32 load(const float* from) { TREADLE_LANES(from[i]); }
inline F32 load(const uint16_t* halves) { TREADLE_LANES(half_to_float(read<uint16_t>(halves, i))); }
// E4M3 floats, divided by 256. Their bits are then those of an f16, and NaN's code is a number.
inline F32 load_e4m3(const int8_t* from) { TREADLE_LANES(half_to_float(from[i] * 128 & 0xBF80)); }
inline void store(float* to, F32 v) { std::memcpy(to, &v, sizeof v); }
inline void store(uint16_t* halves, F32 v) {
  for (int i = 0; i < kLanes; ++i) halves[i] = float_to_half(v.lane[i]);
}
inline F32 operator+(F32 a, F32 b) { TREADLE_LANES(a.lane[i] + b.lane[i]); }
inline F32 operator-(F32 a, F32 b) { TREADLE_LANES(a.lane[i] - b.lane[i]); }
inline F32 operator*(F32 a, F32 b) { TREADLE_LANES(a.lane[i] * b.lane[i]); }
inline F32 operator/(F32 a, F32 b) { TREADLE_LANES(a.lane[i] / b.lane[i]); }
inline F32 fma(F32 a, F32 b, F32 c) { TREADLE_LANES(fused(a.lane[i], b.lane[i], c.lane[i])); }
// `max` and `min` give `b` if either is NaN.
inline F32 max(F32 a, F32 b) { TREADLE_LANES(a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]); }
inline F32 min(F32 a, F32 b) { TREADLE_LANES(a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]); }
inline F32 if_greater(F32 a, F32 b, F32 yes, F32 no) {
  TREADLE_LANES(a.lane[i] > b.lane[i] ? yes.lane[i] : no.lane[i]);
}
// A bit for each lane in which a > b.
inline unsigned greater_lanes(F32 a, F32 b) {
  unsigned bits = 0;
  for (int i = 0; i < kLanes; ++i) bits |= unsigned(a.lane[i] > b.lane[i]) << i;
  return bits;
}
inline float sum_lanes(F32 v) {
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) v.lane[i] += v.lane[i + half];
  }
  return v.lane[0];
}
inline float max_lanes(F32 v) { return *std::max_element(v.lane, v.lane + kLanes); }

inline F32 to_float(I32 v) { TREADLE_LANES(float(v.lane[i])); }
// To nearest even, for values under 2^22 in size: adding 1.5 * 2^23 leaves them in the low bits.
inline I32 to_int(F32 v) {
  TREADLE_LANES(std::bit_cast<uint32_t>(v.lane[i] + 0x1.8p23f) - 0x4B400000u);
}
inline F32 as_float(I32 v) { return std::bit_cast<F32>(v); }
inline I32 as_int(F32 v) { return std::bit_cast<I32>(v); }

inline I32 splat_int(int32_t value) { TREADLE_LANES(value); }
inline I32 load_words(const void* from) { return read<I32>(from, 0); }
inline I32 load_shorts(const void* from) { TREADLE_LANES(read<uint16_t>(from, i)); }
inline I32 load_bytes(const int8_t* from) { TREADLE_LANES(from[i]); }
inline void store_words(void* to, I32 v) { std::memcpy(to, &v, sizeof v); }
inline void store_shorts(void* to, I32 v) {
  uint16_t shorts[kLanes];
  std::copy_n(v.lane, kLanes, shorts);
  std::memcpy(to, shorts, sizeof shorts);
}
inline void store_bytes(int8_t* to, I32 v) { std::copy_n(v.lane, kLanes, to); }
inline I32 operator+(I32 a, I32 b) { TREADLE_LANES(a.lane[i] + uint32_t(b.lane[i])); }
inline I32 operator*(I32 a, I32 b) { TREADLE_LANES(a.lane[i] * uint32_t(b.lane[i])); }
inline I32 operator&(I32 a, I32 b) { TREADLE_LANES(a.lane[i] & b.lane[i]); }
inline I32 operator|(I32 a, I32 b) { TREADLE_LANES(a.lane[i] | b.lane[i]); }
inline I32 operator^(I32 a, I32 b) { TREADLE_LANES(a.lane[i] ^ b.lane[i]); }
inline I32 operator<<(I32 v, int bits) { TREADLE_LANES(uint32_t(v.lane[i]) << bits); }
inline I32 operator>>(I32 v, int bits) { TREADLE_LANES(uint32_t(v.lane[i]) >> bits); }
inline I32 operator>>(I32 v, I32 bits) { TREADLE_LANES(uint32_t(v.lane[i]) >> bits.lane[i]); }
inline I32 shift_signed(I32 v, int bits) { TREADLE_LANES(v.lane[i] >> bits); }

// Replaces each byte, which is under 16, by its entry in the table.
inline I32 look_up(const int8_t (&table)[16], I32 v) {
  int8_t bytes[sizeof v];
  for (size_t i = 0; i < sizeof v; ++i) bytes[i] = table[read<uint8_t>(&v, i)];
  return load_words(bytes);
}

// Each of 16 words is N indices. Lane i of to[k] becomes the entry for index k of word i.
template <class Index, int N>
inline void gather(const uint32_t* table, const uint8_t* words, I32 (&to)[N]) {
  for (int i = 0; i < kLanes; ++i) {
    for (int k = 0; k < N; ++k) to[k].lane[i] = table[read<Index>(words, N * i + k)];
  }
}

// Lane i of words[w] becomes word w of row i, for 16 rows `stride` bytes apart.
inline void transpose(const uint8_t* rows, size_t stride, I32 (&words)[4]) {
  for (int i = 0; i < kLanes; ++i) {
    for (int w = 0; w < 4; ++w) words[w].lane[i] = read<int32_t>(rows + i * stride, w);
  }
}

// Integer dot products. A "quad" is four bytes in a lane; `dot` adds the products of each lane's
// quad of weights and one quad of activations to a partial sum, whose form is the layer's own.

// What is added to signed weights before `dot` sees them.
constexpr int kSignedBias = 0;
// Whether a partial sum is a plain I32, so that it can start from any value.
constexpr bool kWidePartials = true;
// How many quads of weights up to this size one partial sum can take.
constexpr int quads_per_partial(int /*largest*/) { return 8; }

template <bool kSigned>
inline I32 dot(I32 partial, I32 weights, I32 activations) {
  const auto product = [&](int i, int byte) {
    return int16_t(int8_t(weights.lane[i] >> 8 * byte) * int8_t(activations.lane[0] >> 8 * byte));
  };
  TREADLE_LANES(partial.lane[i] + product(i, 0) + product(i, 1) + product(i, 2) + product(i, 3));
}
// Prepares a factor, which fits 16 bits, for `add_partial`.
inline I32 as_factor(I32 v) { return v; }
inline I32 add_partial(I32 sum, I32 partial, I32 factor) { return sum + partial * factor; }
// Adds the products of two pairs of signed 16-bit halves.
inline I32 dot_pairs(I32 sum, I32 a, I32 b) {
  TREADLE_LANES(sum.lane[i] + int16_t(a.lane[i]) * int16_t(b.lane[i]) +
                (a.lane[i] >> 16) * (b.lane[i] >> 16));
}

#undef TREADLE_LANES

}  // namespace treadle::TREADLE_ISA
