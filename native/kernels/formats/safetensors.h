// The formats that quantised safetensors are rearranged into. weights.py gives their layouts.
#pragma once

#include "kernels/formats/trait.h"

namespace treadle::TREADLE_ISA::formats {

// The low bits of all of a block's weights come first, and then any high ones.
template <WeightType kType, int kBits>
struct Affine : Paired<kType> {
  static constexpr int kLargest = (1 << kBits) - 1, kPackedRows = kBits == 4 ? 4 : 0;
  static constexpr bool kScaledOnce = true;
  static constexpr int kGroups = Affine::kSize / 32, kHigh = 1 + kGroups * (kBits < 4 ? 2 : 4);
  static void arrange(uint8_t* words) {
    split_halves(words);
    for (int g = 0; kBits == 3 && g < kGroups; ++g) spread_bits(words + (kHigh + g) * kWordStride);
  }
  static I32 quad(Panel p, int g, int j) {
    const auto two_bits = [&](int first_word, int to) {
      return p.fields(first_word + 2 * g + j % 2, j / 2 * 2, 2, to);
    };
    const I32 low = kBits < 4 ? two_bits(1, 0) : nibbles(p, 1 + 4 * g, j);
    if constexpr (kBits == 3) return low | p.fields(kHigh + g, j, 1, 2);
    if constexpr (kBits == 6) return low | two_bits(kHigh, 4);
    return low;
  }
  static auto min(Panel p) { return Affine::second(p); }
};
using AFFINE2_32 = Affine<WeightType::AFFINE2_32, 2>;
using AFFINE2 = Affine<WeightType::AFFINE2, 2>;
using AFFINE3_32 = Affine<WeightType::AFFINE3_32, 3>;
using AFFINE3 = Affine<WeightType::AFFINE3, 3>;
using AFFINE4 = Affine<WeightType::AFFINE4, 4>;
using AFFINE6 = Affine<WeightType::AFFINE6, 6>;

// A zero point, times the scale, is exactly a min.
template <WeightType kType>
struct Awq : Affine<kType, 4> {
  static auto min(Panel p) { return splat(0) - Awq::scale(p, 0) * Awq::second(p); }
};
using AWQ32 = Awq<WeightType::AWQ32>;
using AWQ64 = Awq<WeightType::AWQ64>;
using AWQ128 = Awq<WeightType::AWQ128>;

// Adding 16 less its zero point to a group gives all the groups one offset.
struct AWQ16 : Format<WeightType::AWQ16> {
  static constexpr int kGroup = 16, kLargest = 31, kOffset = 16;
  static void arrange(uint8_t* words) { split_halves(words); }
  static auto scale(Panel p, int g) { return load(p.half(0, g)); }
  static I32 quad(Panel p, int g, int j) {
    const I32 zero = load_shorts(p.rest(kWords)) >> 8 * g & 15;
    const I32 shift = zero * splat_int(-0x01010101) + splat_int(0x10101010);
    return p.fields(1 + j, 4 * g, 4) + shift;
  }
};

// Unsigned bytes would overflow a partial sum, so 128 moves from each of them into the min.
template <WeightType kType>
struct Bytes : Paired<kType> {
  static constexpr int kLargest = 128;
  static constexpr bool kSigned = true;
  static I32 quad(Panel p, int, int j) { return p.word(1 + j) ^ splat_int(int32_t(0x80808080)); }
};

struct AFFINE8 : Bytes<WeightType::AFFINE8> {
  static auto min(Panel p) { return scale(p, 0) * splat(128) + second(p); }
};

struct INT8 : Bytes<WeightType::INT8> {
  static auto min(Panel p) { return scale(p, 0) * (splat(128) - second(p)); }
};

// The levels are quantiles of a normal distribution, here rounded to 127ths.
struct NF4 : Format<WeightType::NF4> {
  static constexpr int kLargest = 127;
  static constexpr bool kSigned = true;
  static auto scale(Panel p, int) { return as_float(p.word(0)) * splat(1.0f / 127); }
  static I32 quad(Panel p, int g, int j) {
    static constexpr int8_t kLevels[16] = {-127, -88, -67, -50, -36, -23, -12, 0,
                                           10,   20,  31,  43,  56,  71,  92,  127};
    return look_up(kLevels, nibbles(p, 1 + 4 * g, j));
  }
};

}  // namespace treadle::TREADLE_ISA::formats
