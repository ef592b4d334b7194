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

// Half of `gather`. The instruction of that name is slow on Zen and on patched Intel processors.
// Loads bound this, so indices are read in pairs and parted in a register.
template <class Index, int N>
inline void gather_eight(const uint32_t* table, const uint8_t* words, __m256i (&to)[N]) {
  __m128i fours[2][N];
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) {
    size_t indices[N];
#pragma GCC unroll 2
    for (int k = 0; k < N; k += 2) {
      std::conditional_t<N == 4, uint16_t, uint32_t> stored;
      std::memcpy(&stored, words + 4 * i + k * sizeof(Index), sizeof stored);
      size_t pair = stored;
      asm("" : "+r"(pair));  // or GCC would load each index
      indices[k] = Index(pair), indices[k + 1] = pair >> 8 * sizeof(Index);
    }
#pragma GCC unroll 4
    for (int k = 0; k < N; ++k) {
      const int entry = int(table[indices[k]]);
      __m128i& four = fours[i / 4][k];
      four = i % 4 == 0   ? _mm_cvtsi32_si128(entry)
             : i % 4 == 1 ? _mm_insert_epi32(four, entry, 1)
             : i % 4 == 2 ? _mm_insert_epi32(four, entry, 2)
                          : _mm_insert_epi32(four, entry, 3);
    }
  }
#pragma GCC unroll 4
  for (int k = 0; k < N; ++k) to[k] = _mm256_setr_m128i(fours[0][k], fours[1][k]);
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
