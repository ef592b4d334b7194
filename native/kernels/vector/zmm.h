// What the AVX-512 layers share: a vector is one register. portable.h says what each operation
// means.
#pragma once

#include "kernels/vector/x86.h"

namespace treadle::TREADLE_ISA {

constexpr int kIntTile = 12;  // each also needs a partial sum: 24 of the 32 registers
constexpr int kFloatTile = 24;

struct F32 {
  __m512 v;
};
struct I32 {
  __m512i v;
};

inline F32 splat(float value) { return {_mm512_set1_ps(value)}; }
inline F32 load(const float* from) { return {_mm512_loadu_ps(from)}; }
inline F32 load(const uint16_t* halves) { return {_mm512_cvtph_ps(load256(halves))}; }
inline F32 load_e4m3(const int8_t* from) { return {_mm512_cvtph_ps(e4m3_as_halves(from))}; }
inline void store(float* to, F32 a) { _mm512_storeu_ps(to, a.v); }
inline void store(uint16_t* halves, F32 a) { store256(halves, _mm512_cvtps_ph(a.v, 0)); }
inline F32 operator+(F32 a, F32 b) { return {a.v + b.v}; }
inline F32 operator-(F32 a, F32 b) { return {a.v - b.v}; }
inline F32 operator*(F32 a, F32 b) { return {a.v * b.v}; }
inline F32 operator/(F32 a, F32 b) { return {a.v / b.v}; }
inline F32 fma(F32 a, F32 b, F32 c) { return {_mm512_fmadd_ps(a.v, b.v, c.v)}; }
inline F32 max(F32 a, F32 b) { return {_mm512_max_ps(a.v, b.v)}; }
inline F32 min(F32 a, F32 b) { return {_mm512_min_ps(a.v, b.v)}; }
inline unsigned greater_lanes(F32 a, F32 b) { return _mm512_cmp_ps_mask(a.v, b.v, _CMP_GT_OQ); }
inline F32 if_greater(F32 a, F32 b, F32 yes, F32 no) {
  return {_mm512_mask_blend_ps(greater_lanes(a, b), no.v, yes.v)};
}
inline float sum_lanes(F32 a) {
  return sum_of_eight(_mm512_castps512_ps256(a.v) + _mm512_extractf32x8_ps(a.v, 1));
}
inline float max_lanes(F32 a) {
  return max_of_eight(_mm256_max_ps(_mm512_castps512_ps256(a.v), _mm512_extractf32x8_ps(a.v, 1)));
}

inline F32 to_float(I32 a) { return {_mm512_cvtepi32_ps(a.v)}; }
inline I32 to_int(F32 a) { return {_mm512_cvtps_epi32(a.v)}; }
inline F32 as_float(I32 a) { return {_mm512_castsi512_ps(a.v)}; }
inline I32 as_int(F32 a) { return {_mm512_castps_si512(a.v)}; }

inline I32 splat_int(int32_t value) { return {_mm512_set1_epi32(value)}; }
inline I32 load_words(const void* from) { return {_mm512_loadu_si512(from)}; }
inline I32 load_shorts(const void* from) { return {_mm512_cvtepu16_epi32(load256(from))}; }
inline I32 load_bytes(const int8_t* from) { return {_mm512_cvtepi8_epi32(load128(from))}; }
inline void store_words(void* to, I32 a) { _mm512_storeu_si512(to, a.v); }
inline void store_shorts(void* to, I32 a) { store256(to, _mm512_cvtepi32_epi16(a.v)); }
inline void store_bytes(int8_t* to, I32 a) { store128(to, _mm512_cvtepi32_epi8(a.v)); }
inline I32 operator+(I32 a, I32 b) { return {_mm512_add_epi32(a.v, b.v)}; }
inline I32 operator*(I32 a, I32 b) { return {_mm512_mullo_epi32(a.v, b.v)}; }
inline I32 operator&(I32 a, I32 b) { return {a.v & b.v}; }
inline I32 operator|(I32 a, I32 b) { return {a.v | b.v}; }
inline I32 operator^(I32 a, I32 b) { return {a.v ^ b.v}; }
inline I32 operator<<(I32 a, int bits) { return {_mm512_slli_epi32(a.v, bits)}; }
inline I32 operator>>(I32 a, int bits) { return {_mm512_srli_epi32(a.v, bits)}; }
inline I32 operator>>(I32 a, I32 bits) { return {_mm512_srlv_epi32(a.v, bits.v)}; }
inline I32 shift_signed(I32 a, int bits) { return {_mm512_srai_epi32(a.v, bits)}; }

inline I32 look_up(const int8_t (&table)[16], I32 a) {
  return {_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load128(table)), a.v)};
}

template <class Index, int N>
inline void gather(const uint32_t* table, const uint8_t* words, I32 (&to)[N]) {
  __m256i low[N], high[N];
  gather_eight<Index>(table, words, low), gather_eight<Index>(table, words + 32, high);
#pragma GCC unroll 4
  for (int k = 0; k < N; ++k)
    to[k] = {_mm512_inserti64x4(_mm512_castsi256_si512(low[k]), high[k], 1)};
}

inline void transpose(const uint8_t* rows, size_t stride, I32 (&words)[4]) {
  __m512i r[4];  // r[i] holds rows i, i + 4, i + 8 and i + 12
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    r[i] = _mm512_broadcast_i32x4(load128(rows + i * stride));
#pragma GCC unroll 4
    for (int part = 1; part < 4; ++part) {
      const __m128i row = load128(rows + (i + 4 * part) * stride);
      r[i] = _mm512_mask_broadcast_i32x4(r[i], 0xF << 4 * part, row);
    }
  }
  const __m512i a = _mm512_unpacklo_epi32(r[0], r[1]), b = _mm512_unpacklo_epi32(r[2], r[3]);
  const __m512i c = _mm512_unpackhi_epi32(r[0], r[1]), d = _mm512_unpackhi_epi32(r[2], r[3]);
  words[0] = {_mm512_unpacklo_epi64(a, b)};
  words[1] = {_mm512_unpackhi_epi64(a, b)};
  words[2] = {_mm512_unpacklo_epi64(c, d)};
  words[3] = {_mm512_unpackhi_epi64(c, d)};
}

}  // namespace treadle::TREADLE_ISA
