// The vector layer for Arm NEON with dot products, four registers to a vector. portable.h says what
// each operation means.
#pragma once

#include <arm_neon.h>

namespace treadle::TREADLE_ISA {

constexpr int kIntTile = 4;  // partial sums take 16 of the 32 registers
constexpr int kFloatTile = 6;

struct F32 {
  float32x4_t part[4];
};
struct I32 {
  int32x4_t part[4];
};

#define TREADLE_PARTS(expression)                                       \
  const auto part = [&]([[maybe_unused]] int i) { return expression; }; \
  return {                                                              \
    {                                                                   \
      part(0), part(1), part(2), part(3)                                \
    }                                                                   \
  }

inline int8x16_t as_bytes(int32x4_t v) { return vreinterpretq_s8_s32(v); }
inline int16x8_t as_shorts(int32x4_t v) { return vreinterpretq_s16_s32(v); }
inline int32x4_t load128(const void* from) {
  return vreinterpretq_s32_s8(vld1q_s8(static_cast<const int8_t*>(from)));
}
// The low halves of two registers' lanes.
inline int16x8_t narrow(int32x4_t a, int32x4_t b) { return vuzp1q_s16(as_shorts(a), as_shorts(b)); }

inline F32 splat(float value) { TREADLE_PARTS(vdupq_n_f32(value)); }
inline F32 load(const float* from) { TREADLE_PARTS(vld1q_f32(from + 4 * i)); }
inline F32 load(const uint16_t* halves) {
  TREADLE_PARTS(vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves + 4 * i))));
}
inline F32 load_e4m3(const int8_t* from) {
  uint16_t halves[kLanes];
  for (int i = 0; i < kLanes; i += 8) {
    vst1q_u16(halves + i, vreinterpretq_u16_s16(vshll_n_s8(vld1_s8(from + i), 7)) & 0xBF80);
  }
  return load(halves);
}
inline void store(float* to, F32 a) {
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) vst1q_f32(to + 4 * i, a.part[i]);
}
inline void store(uint16_t* halves, F32 a) {
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i)
    vst1_u16(halves + 4 * i, vreinterpret_u16_f16(vcvt_f16_f32(a.part[i])));
}
inline F32 operator+(F32 a, F32 b) { TREADLE_PARTS(a.part[i] + b.part[i]); }
inline F32 operator-(F32 a, F32 b) { TREADLE_PARTS(a.part[i] - b.part[i]); }
inline F32 operator*(F32 a, F32 b) { TREADLE_PARTS(a.part[i] * b.part[i]); }
inline F32 operator/(F32 a, F32 b) { TREADLE_PARTS(a.part[i] / b.part[i]); }
inline F32 fma(F32 a, F32 b, F32 c) { TREADLE_PARTS(vfmaq_f32(c.part[i], a.part[i], b.part[i])); }
inline F32 if_greater(F32 a, F32 b, F32 yes, F32 no) {
  TREADLE_PARTS(vbslq_f32(vcgtq_f32(a.part[i], b.part[i]), yes.part[i], no.part[i]));
}
// NEON's own minimum and maximum treat NaN otherwise.
inline F32 max(F32 a, F32 b) { return if_greater(a, b, a, b); }
inline F32 min(F32 a, F32 b) { return if_greater(b, a, a, b); }
inline unsigned greater_lanes(F32 a, F32 b) {
  uint32x4_t bits = vdupq_n_u32(0);
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i)
    bits |= vcgtq_f32(a.part[i], b.part[i]) & uint32x4_t{1, 2, 4, 8} << 4 * i;
  return vaddvq_u32(bits);
}
inline float sum_lanes(F32 a) {
  const float32x4_t four = (a.part[0] + a.part[2]) + (a.part[1] + a.part[3]);
  return vaddv_f32(vget_low_f32(four) + vget_high_f32(four));
}
inline float max_lanes(F32 a) {
  return vmaxvq_f32(vmaxq_f32(vmaxq_f32(a.part[0], a.part[1]), vmaxq_f32(a.part[2], a.part[3])));
}

inline F32 to_float(I32 a) { TREADLE_PARTS(vcvtq_f32_s32(a.part[i])); }
inline I32 to_int(F32 a) { TREADLE_PARTS(vcvtnq_s32_f32(a.part[i])); }
inline F32 as_float(I32 a) { TREADLE_PARTS(vreinterpretq_f32_s32(a.part[i])); }
inline I32 as_int(F32 a) { TREADLE_PARTS(vreinterpretq_s32_f32(a.part[i])); }

inline I32 splat_int(int32_t value) { TREADLE_PARTS(vdupq_n_s32(value)); }
inline I32 load_words(const void* from) { TREADLE_PARTS(load128((const char*)from + 16 * i)); }
inline I32 load_shorts(const void* from) {
  TREADLE_PARTS(vreinterpretq_s32_u32(vmovl_u16(vld1_u16((const uint16_t*)from + 4 * i))));
}
inline I32 load_bytes(const int8_t* from) {
  const int16x8_t low = vmovl_s8(vld1_s8(from)), high = vmovl_s8(vld1_s8(from + 8));
  return {{vmovl_s16(vget_low_s16(low)), vmovl_high_s16(low), vmovl_s16(vget_low_s16(high)),
           vmovl_high_s16(high)}};
}
inline void store_words(void* to, I32 a) {
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) vst1q_s8((int8_t*)to + 16 * i, as_bytes(a.part[i]));
}
inline void store_shorts(void* to, I32 a) {
  vst1q_s8((int8_t*)to, vreinterpretq_s8_s16(narrow(a.part[0], a.part[1])));
  vst1q_s8((int8_t*)to + 16, vreinterpretq_s8_s16(narrow(a.part[2], a.part[3])));
}
inline void store_bytes(int8_t* to, I32 a) {
  vst1q_s8(to,
           vmovn_high_s16(vmovn_s16(narrow(a.part[0], a.part[1])), narrow(a.part[2], a.part[3])));
}
inline I32 operator+(I32 a, I32 b) { TREADLE_PARTS(vaddq_s32(a.part[i], b.part[i])); }
inline I32 operator*(I32 a, I32 b) { TREADLE_PARTS(vmulq_s32(a.part[i], b.part[i])); }
inline I32 operator&(I32 a, I32 b) { TREADLE_PARTS(a.part[i] & b.part[i]); }
inline I32 operator|(I32 a, I32 b) { TREADLE_PARTS(a.part[i] | b.part[i]); }
inline I32 operator^(I32 a, I32 b) { TREADLE_PARTS(a.part[i] ^ b.part[i]); }
inline I32 operator<<(I32 a, int bits) { TREADLE_PARTS(a.part[i] << bits); }
inline I32 operator>>(I32 a, int bits) {
  TREADLE_PARTS(vreinterpretq_s32_u32(vreinterpretq_u32_s32(a.part[i]) >> bits));
}
inline I32 operator>>(I32 a, I32 bits) {
  TREADLE_PARTS(vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(a.part[i]), -bits.part[i])));
}
inline I32 shift_signed(I32 a, int bits) { TREADLE_PARTS(a.part[i] >> bits); }

inline I32 look_up(const int8_t (&table)[16], I32 a) {
  TREADLE_PARTS(vreinterpretq_s32_s8(vqtbl1q_s8(vld1q_s8(table), vreinterpretq_u8_s32(a.part[i]))));
}

template <class Index, int N>
inline void gather(const uint32_t* table, const uint8_t* words, I32 (&to)[N]) {
  uint32_t entries[N][kLanes];
  for (int i = 0; i < kLanes; ++i) {
    uint32_t word;
    __builtin_memcpy(&word, words + 4 * i, sizeof word);
#pragma GCC unroll 4
    for (int k = 0; k < N; ++k) entries[k][i] = table[Index(word >> 8 * sizeof(Index) * k)];
  }
#pragma GCC unroll 4
  for (int k = 0; k < N; ++k) to[k] = load_words(entries[k]);
}

inline void transpose(const uint8_t* rows, size_t stride, I32 (&words)[4]) {
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i, rows += 4 * stride) {
    const int32x4x2_t even = vzipq_s32(load128(rows), load128(rows + 2 * stride));
    const int32x4x2_t odd = vzipq_s32(load128(rows + stride), load128(rows + 3 * stride));
#pragma GCC unroll 4
    for (int half = 0; half < 2; ++half) {
      words[2 * half].part[i] = vzip1q_s32(even.val[half], odd.val[half]);
      words[2 * half + 1].part[i] = vzip2q_s32(even.val[half], odd.val[half]);
    }
  }
}

constexpr int kSignedBias = 0;  // both sides are signed, and unsigned weights are under 128
constexpr bool kWidePartials = true;
constexpr int quads_per_partial(int /*largest*/) { return 8; }

template <bool kSigned>
inline I32 dot(I32 partial, I32 weights, I32 activations) {
  TREADLE_PARTS(
      vdotq_s32(partial.part[i], as_bytes(weights.part[i]), as_bytes(activations.part[i])));
}
inline I32 dot_pairs(I32 sum, I32 a, I32 b) {
  const auto pairs = [](int16x8_t x, int16x8_t y) {
    return vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
  };
  TREADLE_PARTS(vaddq_s32(sum.part[i], pairs(as_shorts(a.part[i]), as_shorts(b.part[i]))));
}
// The same with one pair for all lanes. A tile's rows share the unzipping of the weights.
inline I32 dot_one_pair(I32 sum, I32 weights, const int16_t* pair) {
  int32_t word;
  __builtin_memcpy(&word, pair, sizeof word);
  const int16x4_t x = vreinterpret_s16_s32(vdup_n_s32(word));
#pragma GCC unroll 2
  for (int i = 0; i < 4; i += 2) {
    const int16x8_t a = as_shorts(weights.part[i]), b = as_shorts(weights.part[i + 1]);
    const int16x8_t first = vuzp1q_s16(a, b), second = vuzp2q_s16(a, b);
    sum.part[i] = vmlal_lane_s16(sum.part[i], vget_low_s16(first), x, 0);
    sum.part[i] = vmlal_lane_s16(sum.part[i], vget_low_s16(second), x, 1);
    sum.part[i + 1] = vmlal_high_lane_s16(sum.part[i + 1], first, x, 0);
    sum.part[i + 1] = vmlal_high_lane_s16(sum.part[i + 1], second, x, 1);
  }
  return sum;
}
inline I32 as_factor(I32 a) { return a; }
inline I32 add_partial(I32 sum, I32 partial, I32 factor) {
  TREADLE_PARTS(vmlaq_s32(sum.part[i], partial.part[i], factor.part[i]));
}

#undef TREADLE_PARTS

}  // namespace treadle::TREADLE_ISA
