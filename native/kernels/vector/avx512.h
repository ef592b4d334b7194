// The vector layer for AVX-512 with VNNI: dot products straight into 32 bits.
#pragma once

#include "kernels/vector/zmm.h"

namespace treadle::TREADLE_ISA {

constexpr int kSignedBias = 128;  // VNNI takes its weights unsigned
constexpr bool kWidePartials = true;
constexpr int quads_per_partial(int /*largest*/) { return 8; }

// Written out, because GCC copies the accumulator around each of these intrinsics.
#if defined(TREADLE_EMULATED)
#define TREADLE_ACCUMULATE(op, sum, a, b) sum = _mm512_##op##_epi32(sum, a, b)
#else
#define TREADLE_ACCUMULATE(op, sum, a, b) asm("vp" #op " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#endif

template <bool kSigned>
inline I32 dot(I32 partial, I32 weights, I32 activations) {
  TREADLE_ACCUMULATE(dpbusd, partial.v, weights.v, activations.v);
  return partial;
}
inline I32 dot_pairs(I32 sum, I32 a, I32 b) {
  TREADLE_ACCUMULATE(dpwssd, sum.v, a.v, b.v);
  return sum;
}
inline I32 as_factor(I32 a) { return a; }
inline I32 add_partial(I32 sum, I32 partial, I32 factor) {
  sum = sum + partial * factor;
  pin(sum.v);
  return sum;
}

}  // namespace treadle::TREADLE_ISA
