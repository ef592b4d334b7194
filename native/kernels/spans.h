// Two ways for a tile to read one span of a strip: from its packed bits, or from a copy that was
// unpacked once for many tiles. Arguments are panel p, group g of the span, and quad j of the
// group.
#pragma once

#include "kernels/packing.h"
#include "kernels/strips.h"

namespace treadle::TREADLE_ISA {

// A 16-bit partial sum takes its weights unsigned, so their signs must move to the activations.
// Flipping an activation's bits is cheaper than negating it, and gives one less. So an unpacked
// span keeps sizes and sign masks apart, and each group's correction: the sum of its negative
// sizes.
template <class F>
constexpr bool kSignsApart = F::kSigned && !kWidePartials;

// A 16-bit partial sum that starts with a large offset already taken out may wrap round on its way,
// but ends in range after twice as many quads. `Encoded` holds those starting values.
template <class F>
constexpr bool kOffsetFirst = !kWidePartials && F::kOffset >= (F::kSize == kSpan ? 32 : 16);

template <class F>
constexpr bool kHasMultiples = F::kScaledOnce && F::kGroup == 16 && F::kSize < kSpan;

// The halves of a 16-bit partial sum can each take a group of 16, and one product then applies both
// groups' multiples. So an unpacked span interleaves two groups, two weights at a time. That gives
// the bits of the float arithmetic, but is usable only if the span's multiples are whole numbers.
template <class F>
constexpr bool kInterleaved = kHasMultiples<F> && !kWidePartials;

// What must be subtracted from a quad, as the vector layer's `dot` sees it.
template <class F>
constexpr int kDotOffset = F::kSigned ? kSignedBias : F::kOffset;

template <class F>
struct PackedSpan {
  static constexpr bool kPacked = true;
  static constexpr int kGroups = F::kSize / F::kGroup;  // in one block
  static constexpr int kBlockBytes = F::kBytes;
  static constexpr bool kUnrolled = F::kUnrolled;
  const uint8_t* data;

  Panel panel(int p, unsigned g) const { return {data + g / kGroups * kPackedBlockBytes<F>, p}; }

  F32 weight(int p, int g, int k) const { return F::weight(panel(p, g), k); }
  F32 scale(int p, unsigned g) const { return F::scale(panel(p, g), g % kGroups); }
  F32 min(int p, int g) const { return F::min(panel(p, g)); }
  F32 scale_and_multiples(int p, int g, F32 (&multiples)[4]) const {
    return F::scale_and_multiples(panel(p, g), multiples);
  }
  int offset() const { return kDotOffset<F>; }
  I32 quad(int p, unsigned g, int j) const {
    const I32 quad = F::quad(panel(p, g), g % kGroups, j);
    return F::kSigned && kSignedBias ? quad ^ splat_int(int32_t(0x80808080)) : quad;
  }
  I32 factor(int p, int g) const { return as_factor(F::group_scale(panel(p, 0), g)); }
  I32 group_scale(int p, int g) const { return F::group_scale(panel(p, 0), g); }
  I32 group_min(int p, int g) const { return F::group_min(panel(p, 0), g); }
  // What multiplies the activations' sums over groups g and g + 1, as two int16.
  I32 sum_factors(int p, int g) const {
    const auto of = [&](int group) {
      if constexpr (F::kHasMin) {
        return F::group_min(panel(p, 0), group);
      } else {
        return F::group_scale(panel(p, 0), group) * splat_int(-kDotOffset<F>);
      }
    };
    return (of(g) & 0xFFFF) | of(g + 1) << 16;
  }
};

template <int kGroup>
struct UnpackedSpan {
  static constexpr bool kPacked = false;
  const UnpackedStorage* data;

  F32 weight(int p, int g, int k) const { return data->weights[p][g * kGroup + k]; }
  F32 scale(int p, int g) const { return data->scales[g][p]; }
  F32 min(int p, int g) const { return data->mins[g][p]; }
  F32 scale_and_multiples(int p, int g, F32 (&multiples)[4]) const {
    TREADLE_EACH (i, 4) multiples[i] = data->multiples[(g & ~3) + i][p];
    return scale(p, g);
  }
  int offset() const { return data->offset; }
  I32 quad(int p, int g, int j) const { return data->quads[g * (kGroup / 4) + j][p]; }
  I32 signs(int p, int g, int j) const { return data->signs[g * (kGroup / 4) + j][p]; }
  I32 correction(int p, int g) const { return data->corrections[g][p]; }
  I32 factor(int p, int g) const { return data->factors[g][p]; }
  I32 group_scale(int p, int g) const { return shift_signed(factor(p, g) << 16, 16); }
  I32 group_min(int p, int g) const {
    return shift_signed(sum_factors(p, g) << (16 - g % 2 * 16), 16);
  }
  I32 sum_factors(int p, int g) const { return data->sum_factors[g / 2][p]; }
};

template <class F>
inline void unpack_quads(PackedSpan<F> span, int p, int g, UnpackedStorage& to) {
  static constexpr int8_t kMasks[16] = {0, -1};
  I32 negatives = splat_int(0);
  TREADLE_EACH (j, F::kGroup / 4) {
    const int index = g * (F::kGroup / 4) + j;
    I32 quad = span.quad(p, g, j);
    if constexpr (kSignsApart<F>) {
      const I32 is_negative = quad >> 7 & 0x01010101, mask = look_up(kMasks, is_negative);
      quad = (quad ^ mask) + is_negative;
      negatives = dot<false>(negatives, quad, is_negative);
      to.signs[index][p] = mask;
    }
    to.quads[index][p] = quad;
  }
  if constexpr (kSignsApart<F> && F::kSize == kSpan) {  // one for the block, with group scales
    const I32 so_far = g == 0 ? splat_int(0) : to.corrections[0][p];
    to.corrections[0][p] = add_partial(so_far, negatives, span.factor(p, g));
  } else if constexpr (kSignsApart<F>) {
    to.corrections[g][p] = add_partial(splat_int(0), negatives, as_factor(splat_int(1)));
  }
}

// Unpacks the block of four groups that begins with group `first`.
template <class F>
inline void unpack_with_multiples(PackedSpan<F> span, int p, int first, UnpackedStorage& to) {
  F32 multiples[4], fractions = splat(0);
  const F32 scale = span.scale_and_multiples(p, first, multiples);
  TREADLE_EACH (i, 4) {
    to.scales[first + i][p] = scale, to.multiples[first + i][p] = multiples[i];
    fractions = fractions + abs(multiples[i] - to_float(to_int(multiples[i])));
  }
  if constexpr (kInterleaved<F>) to.usable &= !greater_lanes(fractions, splat(0));
  const PackedSpan<F> block{span.panel(p, first).block};
  TREADLE_EACH (pair, 2) {
    I32 quads[2][4];
    TREADLE_EACH (j, 8) quads[j / 4][j % 4] = block.quad(p, 2 * pair + j / 4, j % 4);
    const int g = first + 2 * pair;
    TREADLE_EACH (j, 8) {
      const I32 a = quads[0][j / 2], b = quads[1][j / 2];
      const I32 mixed = j % 2 ? a >> 16 | (b & 0xFFFF0000) : (a & 0xFFFF) | b << 16;
      to.quads[4 * g + j][p] = kInterleaved<F> ? mixed : quads[j / 4][j % 4];
    }
    if constexpr (kInterleaved<F>)
      to.factors[g][p] = to_int(multiples[2 * pair]) | to_int(multiples[2 * pair + 1]) << 16;
  }
}

template <class F>
TREADLE_TILE void unpack(const uint8_t* packed, int groups, UnpackedStorage& to) {
  const PackedSpan<F> span{packed};
  to.offset = span.offset(), to.usable = true;
  for (int p = 0; p < kPanels; p = opaque(p + 1)) {
    if constexpr (F::kEncoding == Encoding::kFloat) {
      for (int g = 0; g < groups; ++g) {
#pragma GCC unroll 2
        for (int k = 0; k < F::kGroup; ++k) to.weights[p][g * F::kGroup + k] = span.weight(p, g, k);
      }
    } else if constexpr (kHasMultiples<F>) {
      for (int first = 0; first < groups; first += 4) unpack_with_multiples(span, p, first, to);
    } else if constexpr (F::kEncoding == Encoding::kInt8By32) {
      for (int g = 0; g < groups; ++g) {
        unpack_quads(span, p, g, to);
        to.scales[g][p] = span.scale(p, g);
        if constexpr (F::kHasMin) to.mins[g][p] = span.min(p, g);
      }
    } else {
      constexpr bool kExpands = requires { F::expand; };
      if constexpr (kExpands) F::expand(span.panel(p, 0), to.quads);
      to.scales[0][p] = span.scale(p, 0);
      if constexpr (F::kHasMin) to.mins[0][p] = span.min(p, 0);
      const auto unpack_pair = [&](unsigned pair) {
        // Both are read before a store, so that a scale which they share is worked out once.
        const I32 factors[] = {span.factor(p, 2 * pair), span.factor(p, 2 * pair + 1)};
        TREADLE_EACH (half, 2) {
          const int g = int(2 * pair) | half;
          if constexpr (!kExpands) unpack_quads(span, p, g, to);
          to.factors[g][p] = factors[half];
        }
        if constexpr (F::kHasMin || (kDotOffset<F> && !kOffsetFirst<F>)) {
          to.sum_factors[pair][p] = span.sum_factors(p, 2 * pair);
        }
      };
      constexpr int kPairs = kSpan / F::kGroup / 2;
      if constexpr (F::kUnrolled) {
        TREADLE_EACH (pair, kPairs) unpack_pair(pair);
      } else {
#pragma GCC unroll 1
        for (int pair = 0; pair < kPairs; ++pair) unpack_pair(pair);
      }
    }
  }
}

#if defined(TREADLE_ROW_PAIRS)
inline void pair_quads(int columns, UnpackedStorage& span) {
  for (int i = 0; i < columns / 8; ++i) {
    TREADLE_EACH (p, kPanels)
      span.octets[i][p] = as_octets(span.quads[2 * i][p], span.quads[2 * i + 1][p]);
  }
}
#endif

}  // namespace treadle::TREADLE_ISA
