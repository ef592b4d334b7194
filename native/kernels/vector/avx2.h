// The vector layer for AVX2: its dot products, which go through 16 bits.
#pragma once

#include "kernels/vector/ymm.h"

// On Zen 3, decoding is a tenth faster if 16-bit floats are prefetched only into the first-level
// cache, and F32 is left to the hardware. Zen 4, which takes the AVX-512 layer, needs kFarAhead.
#define TREADLE_FLOATS_STREAM_NEAR

namespace treadle::TREADLE_ISA {

template <bool kSigned>
inline I32 dot(I32 partial, I32 weights, I32 activations) {
  const auto add = [](__m256i sum, __m256i w, __m256i x) {
    // The instruction takes its weights unsigned, so their signs move to the activations.
    const __m256i products = kSigned
                                 ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w))
                                 : _mm256_maddubs_epi16(w, x);
    sum = _mm256_add_epi16(sum, products);
    if (!kSigned) pin(sum);
    return sum;
  };
  return {add(partial.lo, weights.lo, activations.lo), add(partial.hi, weights.hi, activations.hi)};
}
inline I32 dot_pairs(I32 sum, I32 a, I32 b) {
  sum = sum + I32{_mm256_madd_epi16(a.lo, b.lo), _mm256_madd_epi16(a.hi, b.hi)};
  pin(sum.lo), pin(sum.hi);
  return sum;
}
// dot_pairs(sum, x0 + w1, x1 + w0), with sums of 16-bit halves, for two vectors at `w` and two
// splats. No other layer gains by it. Written out, because GCC would spill the accumulators.
inline I32 dot_crossed(I32 sum, I32 x0, I32 x1, const uint8_t* w) {
  const auto add = [&](__m256i& to, const __m256i_u* half) {
    __m256i a, b;
    asm("vpaddw %5, %4, %1; vpaddw %6, %3, %2; vpmaddwd %1, %2, %1; vpaddd %1, %0, %0"
        : "+x"(to), "=&x"(a), "=&x"(b)
        : "x"(x0.lo), "x"(x1.lo), "m"(half[0]), "m"(half[2]));
  };
  add(sum.lo, (const __m256i_u*)w), add(sum.hi, (const __m256i_u*)w + 1);
  return sum;
}

}  // namespace treadle::TREADLE_ISA

#include "kernels/vector/short_partials.h"
