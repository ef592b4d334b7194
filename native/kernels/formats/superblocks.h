// GGUF's K types and IQ4_XS: blocks of 256, whose groups have small integer scales.
#pragma once

#include "kernels/formats/trait.h"

namespace treadle::TREADLE_ISA::formats {

// 256 two-bit fields in 16 words, in groups of 16.
inline I32 crumbs(Panel p, int first_word, int g, int j, int to = 0) {
  return p.fields(first_word + g / 8 * 8 + g % 2 * 4 + j, g % 8 / 2 * 2, 2, to);
}

struct Q2_K : Paired<WeightType::Q2_K, 20> {
  static constexpr int kPackedRows = 2;
  static constexpr int kGroup = 16, kLargest = 3;
  static I32 quad(Panel p, int g, int j) { return crumbs(p, 4, g, j); }
  static I32 group_scale(Panel p, int g) { return p.bits(g, 0, 4); }
  static I32 group_min(Panel p, int g) { return p.bits(g, 4, 4); }
  static auto min(Panel p) { return splat(0) - second(p); }
};

struct Q3_K : Format<WeightType::Q3_K> {
  static constexpr int kPackedRows = 2;
  static constexpr int kGroup = 16, kLargest = 7, kOffset = 4;
  static I32 quad(Panel p, int g, int j) {
    return crumbs(p, 8, g, j) | p.fields(g % 2 * 4 + j, g / 2, 1, 2);
  }
  static I32 group_scale(Panel p, int g) {
    return (p.bits(96 + g % 8, g / 8 * 4, 4) | p.bits(104 + g % 4, g / 4 * 2, 2) << 4) +
           splat_int(-32);
  }
  static auto scale(Panel p, int) { return p.last_half(kWords); }
};

// Eight 6-bit scales and as many mins, in bytes 4 to 15.
template <WeightType kType>
struct SixBitGroups : Paired<kType> {
  static I32 group_scale(Panel p, int g) {
    return g < 4 ? p.bits(4 + g, 0, 6) : p.bits(8 + g, 0, 4) | p.bits(g, 6, 2) << 4;
  }
  static I32 group_min(Panel p, int g) {
    return g < 4 ? p.bits(8 + g, 0, 6) : p.bits(8 + g, 4, 4) | p.bits(4 + g, 6, 2) << 4;
  }
  static auto min(Panel p) { return splat(0) - SixBitGroups::second(p); }
};

struct Q4_K : SixBitGroups<WeightType::Q4_K> {
  static constexpr int kPackedRows = 4;
  static I32 quad(Panel p, int g, int j) { return p.fields(4 + g / 2 * 8 + j, g % 2 * 4, 4); }
};

struct Q5_K : SixBitGroups<WeightType::Q5_K> {
  static constexpr int kPackedRows = 4;
  static constexpr int kLargest = 31;
  static I32 quad(Panel p, int g, int j) {
    return p.fields(12 + g / 2 * 8 + j, g % 2 * 4, 4) | p.fields(4 + j, g, 1, 4);
  }
};

struct Q6_K : Format<WeightType::Q6_K> {
  static constexpr int kPackedRows = 4;
  static constexpr int kGroup = 16, kLargest = 63, kOffset = 32;
  static I32 quad(Panel p, int g, int j) {
    return p.fields(g / 8 * 16 + g % 4 * 4 + j, g % 8 / 4 * 4, 4) | crumbs(p, 32, g, j, 4);
  }
  static I32 group_scale(Panel p, int g) {
    return shift_signed(p.word(48 + g / 4) << (24 - g % 4 * 8), 24);
  }
  static auto scale(Panel p, int) { return p.last_half(kWords); }
};

struct IQ4_XS : Paired<WeightType::IQ4_XS> {
  static constexpr int kPackedRows = 2;
  static constexpr int kLargest = 127;
  static constexpr bool kSigned = true, kHasMin = false;
  static I32 quad(Panel p, int g, int j) { return nonlinear(nibbles(p, 2 + 4 * g, j)); }
  static I32 group_scale(Panel p, int g) {
    const I32 high = load_shorts(p.half(0, 1)) >> 2 * g & 3;
    return (p.bits(4, 4 * g, 4) | high << 4) + splat_int(-32);
  }
};

}  // namespace treadle::TREADLE_ISA::formats
