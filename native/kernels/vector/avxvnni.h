// The vector layer for AVX-VNNI: AVX2 with dot products straight into 32 bits.
#pragma once

#include "kernels/vector/ymm.h"

namespace treadle::TREADLE_ISA {

constexpr int kSignedBias = 128;  // VNNI takes its weights unsigned
constexpr bool kWidePartials = true;
constexpr int quads_per_partial(int /*largest*/) { return 8; }

template <bool kSigned>
inline I32 dot(I32 partial, I32 weights, I32 activations) {
  partial = {_mm256_dpbusd_avx_epi32(partial.lo, weights.lo, activations.lo),
             _mm256_dpbusd_avx_epi32(partial.hi, weights.hi, activations.hi)};
  pin(partial.lo), pin(partial.hi);
  return partial;
}
// Written out, because GCC copies the accumulator around the intrinsic.
#if defined(TREADLE_EMULATED)
#define TREADLE_ACCUMULATE_PAIRS(sum, a, b) sum = _mm256_dpwssd_avx_epi32(sum, a, b)
#else
#define TREADLE_ACCUMULATE_PAIRS(sum, a, b) \
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif
inline I32 dot_pairs(I32 sum, I32 a, I32 b) {
  TREADLE_ACCUMULATE_PAIRS(sum.lo, a.lo, b.lo);
  TREADLE_ACCUMULATE_PAIRS(sum.hi, a.hi, b.hi);
  return sum;
}
inline I32 as_factor(I32 a) { return a; }
inline I32 add_partial(I32 sum, I32 partial, I32 factor) {
  sum = sum + partial * factor;
  pin(sum.lo), pin(sum.hi);
  return sum;
}

}  // namespace treadle::TREADLE_ISA
