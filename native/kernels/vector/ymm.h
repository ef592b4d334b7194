// What AVX2 and AVX-VNNI share: a vector is two 256-bit registers. portable.h says what each
// operation means.
#pragma once

#include "kernels/vector/x86.h"

namespace treadle::TREADLE_ISA {

constexpr int kIntTile = 4;  // partial sums take 8 of the 16 registers; whole sums stay in memory
constexpr int kFloatTile = 6;

// Left to itself, GCC copies such a struct through the stack in 16-byte pieces, and the wider load
// that follows has to wait for them.
#define TREADLE_TWO_REGISTERS(Name, Register)               \
  struct Name {                                             \
    Register lo, hi;                                        \
    Name() = default;                                       \
    Name(Register lo, Register hi) : lo(lo), hi(hi) {}      \
    Name(const Name& other) : lo(other.lo), hi(other.hi) {} \
    Name& operator=(const Name& other) {                    \
      lo = other.lo, hi = other.hi;                         \
      return *this;                                         \
    }                                                       \
  }
TREADLE_TWO_REGISTERS(F32, __m256);
TREADLE_TWO_REGISTERS(I32, __m256i);
#undef TREADLE_TWO_REGISTERS

#define TREADLE_BOTH(op, a, b) \
  return { op(a.lo, b.lo), op(a.hi, b.hi) }

inline F32 splat(float value) { return {_mm256_set1_ps(value), _mm256_set1_ps(value)}; }
inline F32 load(const float* from) { return {_mm256_loadu_ps(from), _mm256_loadu_ps(from + 8)}; }
inline F32 load(const uint16_t* halves) {
  return {_mm256_cvtph_ps(load128(halves)), _mm256_cvtph_ps(load128(halves + 8))};
}
inline F32 load_e4m3(const int8_t* from) {
  const __m256i halves = e4m3_as_halves(from);
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
          _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
}
inline void store(float* to, F32 a) {
  _mm256_storeu_ps(to, a.lo);
  _mm256_storeu_ps(to + 8, a.hi);
}
inline void store(uint16_t* halves, F32 a) {
  store128(halves, _mm256_cvtps_ph(a.lo, 0));
  store128(halves + 8, _mm256_cvtps_ph(a.hi, 0));
}
inline F32 operator+(F32 a, F32 b) { TREADLE_BOTH(_mm256_add_ps, a, b); }
inline F32 operator-(F32 a, F32 b) { TREADLE_BOTH(_mm256_sub_ps, a, b); }
inline F32 operator*(F32 a, F32 b) { TREADLE_BOTH(_mm256_mul_ps, a, b); }
inline F32 operator/(F32 a, F32 b) { TREADLE_BOTH(_mm256_div_ps, a, b); }
inline F32 fma(F32 a, F32 b, F32 c) {
  return {_mm256_fmadd_ps(a.lo, b.lo, c.lo), _mm256_fmadd_ps(a.hi, b.hi, c.hi)};
}
inline F32 max(F32 a, F32 b) { TREADLE_BOTH(_mm256_max_ps, a, b); }
inline F32 min(F32 a, F32 b) { TREADLE_BOTH(_mm256_min_ps, a, b); }
inline __m256 greater(__m256 a, __m256 b) { return _mm256_cmp_ps(a, b, _CMP_GT_OQ); }
inline F32 if_greater(F32 a, F32 b, F32 yes, F32 no) {
  return {_mm256_blendv_ps(no.lo, yes.lo, greater(a.lo, b.lo)),
          _mm256_blendv_ps(no.hi, yes.hi, greater(a.hi, b.hi))};
}
inline unsigned greater_lanes(F32 a, F32 b) {
  return _mm256_movemask_ps(greater(a.lo, b.lo)) | _mm256_movemask_ps(greater(a.hi, b.hi)) << 8;
}
inline float sum_lanes(F32 a) { return sum_of_eight(a.lo + a.hi); }
inline float max_lanes(F32 a) { return max_of_eight(_mm256_max_ps(a.lo, a.hi)); }

inline F32 to_float(I32 a) { return {_mm256_cvtepi32_ps(a.lo), _mm256_cvtepi32_ps(a.hi)}; }
inline I32 to_int(F32 a) { return {_mm256_cvtps_epi32(a.lo), _mm256_cvtps_epi32(a.hi)}; }
inline F32 as_float(I32 a) { return {_mm256_castsi256_ps(a.lo), _mm256_castsi256_ps(a.hi)}; }
inline I32 as_int(F32 a) { return {_mm256_castps_si256(a.lo), _mm256_castps_si256(a.hi)}; }

inline I32 splat_int(int32_t value) { return {_mm256_set1_epi32(value), _mm256_set1_epi32(value)}; }
inline I32 load_words(const void* from) { return {load256(from), load256((const char*)from + 32)}; }
inline I32 load_shorts(const void* from) {
  return {_mm256_cvtepu16_epi32(load128(from)),
          _mm256_cvtepu16_epi32(load128((const char*)from + 16))};
}
inline I32 load_bytes(const int8_t* from) {
  const __m128i bytes = load128(from);
  return {_mm256_cvtepi8_epi32(bytes), _mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8))};
}
inline void store_words(void* to, I32 a) {
  store256(to, a.lo);
  store256((char*)to + 32, a.hi);
}
inline void store_shorts(void* to, I32 a) {
  const __m256i low = _mm256_set1_epi32(0xFFFF);
  store256(to, _mm256_permute4x64_epi64(_mm256_packus_epi32(a.lo & low, a.hi & low), 0xD8));
}
inline void store_bytes(int8_t* to, I32 a) {
  const __m256i shorts = _mm256_permute4x64_epi64(_mm256_packs_epi32(a.lo, a.hi), 0xD8);
  store128(to,
           _mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1)));
}
inline I32 operator+(I32 a, I32 b) { TREADLE_BOTH(_mm256_add_epi32, a, b); }
inline I32 operator*(I32 a, I32 b) { TREADLE_BOTH(_mm256_mullo_epi32, a, b); }
inline I32 operator&(I32 a, I32 b) { TREADLE_BOTH(_mm256_and_si256, a, b); }
inline I32 operator|(I32 a, I32 b) { TREADLE_BOTH(_mm256_or_si256, a, b); }
inline I32 operator^(I32 a, I32 b) { TREADLE_BOTH(_mm256_xor_si256, a, b); }
inline I32 operator<<(I32 a, int bits) {
  return {_mm256_slli_epi32(a.lo, bits), _mm256_slli_epi32(a.hi, bits)};
}
inline I32 operator>>(I32 a, int bits) {
  return {_mm256_srli_epi32(a.lo, bits), _mm256_srli_epi32(a.hi, bits)};
}
inline I32 operator>>(I32 a, I32 bits) { TREADLE_BOTH(_mm256_srlv_epi32, a, bits); }
inline I32 shift_signed(I32 a, int bits) {
  return {_mm256_srai_epi32(a.lo, bits), _mm256_srai_epi32(a.hi, bits)};
}

inline I32 look_up(const int8_t (&table)[16], I32 a) {
  const __m256i twice = _mm256_broadcastsi128_si256(load128(table));
  return {_mm256_shuffle_epi8(twice, a.lo), _mm256_shuffle_epi8(twice, a.hi)};
}

template <class Index, int N>
inline void gather(const uint32_t* table, const uint8_t* words, I32 (&to)[N]) {
  __m256i low[N], high[N];
  gather_eight<Index>(table, words, low), gather_eight<Index>(table, words + 32, high);
#pragma GCC unroll 4
  for (int k = 0; k < N; ++k) to[k] = {low[k], high[k]};
}

inline void transpose(const uint8_t* rows, size_t stride, I32 (&words)[4]) {
  I32 r[4];  // r[i] holds rows i, i + 4, i + 8 and i + 12
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const auto row = [&](int part) { return load128(rows + (i + 4 * part) * stride); };
    r[i] = {_mm256_setr_m128i(row(0), row(1)), _mm256_setr_m128i(row(2), row(3))};
  }
  const auto low32 = [](I32 a, I32 b) -> I32 { TREADLE_BOTH(_mm256_unpacklo_epi32, a, b); };
  const auto high32 = [](I32 a, I32 b) -> I32 { TREADLE_BOTH(_mm256_unpackhi_epi32, a, b); };
  const auto low64 = [](I32 a, I32 b) -> I32 { TREADLE_BOTH(_mm256_unpacklo_epi64, a, b); };
  const auto high64 = [](I32 a, I32 b) -> I32 { TREADLE_BOTH(_mm256_unpackhi_epi64, a, b); };
  words[0] = low64(low32(r[0], r[1]), low32(r[2], r[3]));
  words[1] = high64(low32(r[0], r[1]), low32(r[2], r[3]));
  words[2] = low64(high32(r[0], r[1]), high32(r[2], r[3]));
  words[3] = high64(high32(r[0], r[1]), high32(r[2], r[3]));
}

#undef TREADLE_BOTH

}  // namespace treadle::TREADLE_ISA
