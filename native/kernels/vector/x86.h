// What the x86 vector layers share.
#pragma once

#if defined(TREADLE_EMULATED)
#include TREADLE_EMULATED  // for tests: the same intrinsics, on a processor that lacks them
#else
// GCC 12 takes the deliberately undefined operands in its own intrinsics for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

namespace treadle::TREADLE_ISA {

// Keeps GCC from regrouping a tile's sums, and then spilling them.
inline void pin([[maybe_unused]] auto& sum) {
#if !defined(TREADLE_EMULATED)
  asm("" : "+v"(sum));
#endif
}

inline __m128i load128(const void* from) { return _mm_loadu_si128((const __m128i*)from); }
inline __m256i load256(const void* from) { return _mm256_loadu_si256((const __m256i*)from); }
inline void store128(void* to, __m128i v) { _mm_storeu_si128((__m128i*)to, v); }
inline void store256(void* to, __m256i v) { _mm256_storeu_si256((__m256i*)to, v); }

inline __m256i e4m3_as_halves(const int8_t* from) {
  return _mm256_slli_epi16(_mm256_cvtepi8_epi16(load128(from)), 7) & _mm256_set1_epi16(-0x4080);
}

// Broadcasts and blends, as the gather instruction is slow on Zen and on patched Intel processors.
inline __m256i gather_eight(const uint32_t* table, const uint32_t* indices) {
  const auto at = [&](int i) { return _mm256_set1_epi32(int32_t(table[indices[i]])); };
  const auto two = [&](int i) { return _mm256_blend_epi32(at(i), at(i + 1), 0xAA); };
  const auto four = [&](int i) { return _mm256_blend_epi32(two(i), two(i + 2), 0xCC); };
  return _mm256_blend_epi32(four(0), four(4), 0xF0);
}

inline float sum_of_eight(__m256 v) {
  const __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}

inline float max_of_eight(__m256 v) {
  const __m128 four = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
  const __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
  return _mm_max_ss(two, _mm_movehdup_ps(two))[0];
}

}  // namespace treadle::TREADLE_ISA
