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
