// The vector layer for AVX-512 without VNNI: its dot products, which go through 16 bits.
#pragma once

#include "kernels/vector/zmm.h"

namespace treadle::TREADLE_ISA {

template <bool kSigned>
inline I32 dot(I32 partial, I32 weights, I32 activations) {
  __m512i w = weights.v, x = activations.v;
  if constexpr (kSigned) {  // weights must be unsigned, so their signs move to the activations
    x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), _mm512_setzero_si512(), x);
    w = _mm512_abs_epi8(w);
  }
  partial.v = _mm512_add_epi16(partial.v, _mm512_maddubs_epi16(w, x));
  if (!kSigned) pin(partial.v);
  return partial;
}
inline I32 dot_pairs(I32 sum, I32 a, I32 b) {
  sum = sum + I32{_mm512_madd_epi16(a.v, b.v)};
  pin(sum.v);
  return sum;
}

}  // namespace treadle::TREADLE_ISA

#include "kernels/vector/short_partials.h"
