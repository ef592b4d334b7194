// The vector layer of the instruction set being compiled, and the helpers built on any of them.
// Every layer has 16 lanes and rounds alike, so every instruction set gives the same bits.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "runtime/matrix.h"

// A header in kernels/vector/, which the build names.
#include TREADLE_LAYER

// Tiles live in registers only if their loops are unrolled, and their helpers inlined.
#if !defined(TREADLE_PLAIN_LOOPS)
#define TREADLE_UNROLL _Pragma("GCC unroll 16")
#define TREADLE_TILE [[gnu::flatten, gnu::noinline]]
#else
#define TREADLE_UNROLL _Pragma("GCC unroll 1")
#define TREADLE_TILE [[gnu::noinline]]
#endif
#define TREADLE_EACH(index, count) \
  TREADLE_UNROLL                   \
  for (int index = 0; index < count; ++index)

namespace treadle::TREADLE_ISA {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Calls body with `count`, from 1 to kMost, as a compile-time constant.
template <int kMost, class Body>
inline void with_constant(int count, const Body& body) {
  if (count >= kMost) return body(std::integral_constant<int, kMost>{});
  if constexpr (kMost > 1) with_constant<kMost - 1>(count, body);
}

// Hides a loop's counter. GCC compiles a loop of two turns twice, whatever a pragma says.
inline int opaque(int counter) {
  asm("" : "+r"(counter));
  return counter;
}

// Prefetches into the second-level cache, which can wait for more lines at once than the first.
inline void prefetch(const void* line) { __builtin_prefetch(line, 0, 2); }
// Prefetches into the first-level cache.
inline void prefetch_near(const void* line) { __builtin_prefetch(line, 0, 3); }

// How many bytes ahead a stream prefetches into each cache. These measured best, and asking twice
// measured an eighth faster than asking once.
constexpr size_t kFarAhead = 24576, kNearAhead = 2048;

// A row's tail goes through the same vector code as its body, so it rounds the same.
inline F32 load_first(const float* from, int count, float fill = 0) {
  if (count >= kLanes) [[likely]]
    return load(from);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? from[i] : fill;
  return load(lanes);
}

inline void store_first(float* to, int count, F32 v) {
  if (count >= kLanes) [[likely]]
    return store(to, v);
  float lanes[kLanes];
  store(lanes, v);
  for (int i = 0; i < count; ++i) to[i] = lanes[i];
}

inline F32 lane_numbers() {
  static constexpr float kNumbers[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers);
}

inline F32 keep_first(F32 v, int count, float fill) {
  return if_greater(splat(float(count)), lane_numbers(), v, splat(fill));
}

inline I32 splat_word(const void* from) {
  int32_t word;
  std::memcpy(&word, from, sizeof word);
  return splat_int(word);
}

inline I32 operator&(I32 v, uint32_t mask) { return v & splat_int(int32_t(mask)); }
inline F32 abs(F32 v) { return max(splat(0) - v, v); }

// e^x, within 3e-7 of the true value, exactly 1 at 0, and exactly 0 from -88 down.
inline F32 exp(F32 x) {
  x = min(splat(88), max(splat(-88), x));
  const I32 power = to_int(x * splat(1.44269504f));
  // x = power * ln 2 + rest, with ln 2 in two parts so that the first product is exact.
  const F32 rest =
      fma(to_float(power), splat(2.12194440e-4f), fma(to_float(power), splat(-0.693359375f), x));
  F32 series = splat(1.0f / 720);
  for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, rest, splat(term));
  }
  return series * as_float((power + splat_int(127)) << 23);
}

// Rounds to nearest even. NaN stays NaN, unless only its lowest bits say so.
inline F32 round_to_bf16(F32 v) {
  const I32 bits = as_int(v);
  return as_float((bits + splat_int(0x7FFF) + (bits >> 16 & 1)) & 0xFFFF0000);
}

}  // namespace treadle::TREADLE_ISA
