// Formats of 4-bit floats (E2M1).
#pragma once

#include "kernels/formats/trait.h"

namespace treadle::TREADLE_ISA::formats {

// Doubled the numbers are whole, and with 16 added they are unsigned.
template <WeightType kType>
struct Fp4 : Format<kType> {
  static constexpr int kLargest = 28, kOffset = 16;
  static I32 levels(I32 nibbles) {
    static constexpr int8_t kLevels[16] = {16, 17, 18, 19, 20, 22, 24, 28,
                                           16, 15, 14, 13, 12, 10, 8,  4};
    return look_up(kLevels, nibbles);
  }
};

// The scale is a power of two, in one byte.
struct MXFP4 : Fp4<WeightType::MXFP4> {
  static constexpr bool kRestFirst = true;
  static constexpr int kPackedRows = 4;
  static auto scale(Panel p, int) { return as_float(p.last_byte(kWords) << 23) * splat(0.5f); }
  static I32 quad(Panel p, int, int j) { return levels(nibbles(p, 0, j)); }
};

using Floats = TREADLE_ISA::F32;  // here that name is a format's

// Word kScales holds an unsigned E4M3 for each 16 weights. A word before it is a float32 factor.
template <WeightType kType, int kScales>
struct Nvfp4 : Fp4<kType> {
  static constexpr int kGroup = 16;
  static constexpr bool kScaledOnce = true;
  static constexpr int kPackedRows = 2;
  static void arrange(uint8_t* words) {  // the code for NaN counts as zero
    uint8_t* word = words + kScales * kWordStride;
    const I32 codes = load_words(word), sizes = codes & 0x7F7F7F7F;
    const I32 is_nan =
        ((sizes + splat_int(0x01010101)) & (codes ^ splat_int(-1))) >> 7 & 0x01010101;
    store_words(word, sizes ^ is_nan * splat_int(0x7F));
    split_bytes(word);
  }
  // Gives the block's scale, and each group's multiple of it. The largest multiple is from 2^14 to
  // 2^15, so the others are whole numbers too, unless they are thousands of times smaller.
  static Floats scale_and_multiples(Panel p, Floats (&multiples)[4]) {
    Floats largest = splat(0x1p-17f);
    TREADLE_EACH (g, 4) largest = max(largest, multiples[g] = load_e4m3(p.byte(kScales, g)));
    const I32 power = as_int(largest) & 0x7F800000;
    const Floats factor = as_float((power ^ splat_int(0x7F800000)) + splat_int(13 << 23));
    TREADLE_EACH (g, 4) multiples[g] = multiples[g] * factor;
    return as_float(power) * splat(0x1p-7f) * (kScales ? as_float(p.word(0)) : splat(1));
  }
  static I32 quad(Panel p, int g, int j) {
    return Nvfp4::levels(p.fields(kScales + 1 + 2 * g + j % 2, j / 2 * 4, 4));
  }
};
using NVFP4 = Nvfp4<WeightType::NVFP4, 0>;
using NVFP4_SCALED = Nvfp4<WeightType::NVFP4_SCALED, 1>;

}  // namespace treadle::TREADLE_ISA::formats
