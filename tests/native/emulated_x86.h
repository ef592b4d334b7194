// x86 intrinsics through SIMDe, with those that Debian's release of it lacks.
#pragma once

#define TREADLE_PLAIN_LOOPS
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

#include <array>
#include <bit>
#include <cmath>

namespace emulated {

// Sixteen lanes of type From become sixteen of type To.
template <class Result, class To, class From, class Vector>
Result convert(Vector v, auto each) {
  const auto from = std::bit_cast<std::array<From, 16>>(v);
  std::array<To, 16> to;
  for (int i = 0; i < 16; ++i) to[i] = To(each(from[i]));
  return std::bit_cast<Result>(to);
}
inline constexpr auto same = [](auto lane) { return lane; };

template <class Half, class Vector>
Half half(Vector v, int index) {
  return std::bit_cast<std::array<Half, 2>>(v)[index];
}

inline simde__m512 widen_halves(simde__m256i v) {
  return std::bit_cast<simde__m512>(std::array{simde_mm256_cvtph_ps(half<simde__m128i>(v, 0)),
                                               simde_mm256_cvtph_ps(half<simde__m128i>(v, 1))});
}

inline simde__m256i narrow_floats(simde__m512 v) {
  return std::bit_cast<simde__m256i>(std::array{simde_mm256_cvtps_ph(half<simde__m256>(v, 0), 0),
                                                simde_mm256_cvtps_ph(half<simde__m256>(v, 1), 0)});
}

}  // namespace emulated

#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#define _mm512_cvtepi32_epi16(v) emulated::convert<__m256i, int16_t, int32_t>(v, emulated::same)
#define _mm512_cvtepi32_epi8(v) emulated::convert<__m128i, int8_t, int32_t>(v, emulated::same)
#define _mm512_cvtepi32_ps(v) emulated::convert<__m512, float, int32_t>(v, emulated::same)
#define _mm512_cvtepi8_epi32(v) emulated::convert<__m512i, int32_t, int8_t>(v, emulated::same)
#define _mm512_cvtepu16_epi32(v) emulated::convert<__m512i, int32_t, uint16_t>(v, emulated::same)
#define _mm512_cvtps_epi32(v) \
  emulated::convert<__m512i, int32_t, float>(v, [](float x) { return std::lrint(x); })
#define _mm512_srai_epi32(v, bits) \
  emulated::convert<__m512i, int32_t, int32_t>(v, [&](int32_t x) { return x >> bits; })
#define _mm512_cvtph_ps emulated::widen_halves
#define _mm512_cvtps_ph(v, rounding) emulated::narrow_floats(v)
#define _mm512_extractf32x8_ps emulated::half<__m256>
#undef _mm512_madd_epi16  // its alias there has the wrong arguments
#define _mm512_madd_epi16 simde_mm512_madd_epi16
