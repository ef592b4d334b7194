// GGUF's K types and IQ4_XS: blocks of 256, whose groups have small integer scales.
#pragma once

#include "kernels/formats/trait.h"

namespace treadle::TREADLE_ISA::formats {

// 256 two-bit fields in 16 words, in groups of 16.
inline I32 crumbs(Panel p, int first_word, int g, int j, int to = 0) {
  return p.fields(first_word + g / 8 * 8 + g % 2 * 4 + j, g % 8 / 2 * 2, 2, to);
}

// Four quads of 6-bit numbers in three words. Three are the low bits of the words' bytes. The top
// bits are chosen so that the fourth is `folded`, which needs no mask for each word.
inline I32 folded(I32 a, I32 b, I32 c) { return a >> 2 ^ b >> 4 ^ c >> 6; }

inline void store_six_bits(uint8_t* words, const I32 (&quads)[4]) {
  const I32 missing = quads[3] ^ folded(quads[0], quads[1], quads[2]);
  TREADLE_EACH (i, 3)
    store_words(words + i * kWordStride, quads[i] | (missing << (2 + 2 * i) & 0xC0C0C0C0));
}

// Quad j, with any bits above each six.
inline I32 six_bits(Panel p, int first_word, int j) {
  return j < 3 ? p.word(first_word + j)
               : folded(p.word(first_word), p.word(first_word + 1), p.word(first_word + 2));
}

struct Q2_K : Paired<WeightType::Q2_K, 20> {
  static constexpr int kPackedRows = 4;
  static constexpr int kGroup = 16, kLargest = 3;
  static I32 quad(Panel p, int g, int j) { return crumbs(p, 4, g, j); }
  static I32 group_scale(Panel p, int g) { return p.bits(g, 0, 4); }
  static I32 group_min(Panel p, int g) { return p.bits(g, 4, 4); }
  static auto min(Panel p) { return splat(0) - second(p); }
};

// A file keeps the third bits apart. Packed, 32 weights are three words: a byte has two weights,
// and above them two bits of the seventh or eighth. Read as eight times their size, they share
// Q6_K's tiles.
struct Q3_K : Format<WeightType::Q3_K> {
  static constexpr int kGroup = 16, kLargest = 56, kOffset = 32, kPackedRows = 2;
  static void arrange(uint8_t* words) {
    I32 stored[24];
    for (int i = 0; i < 24; ++i) stored[i] = load_words(words + i * kWordStride);
#pragma GCC unroll 1
    for (unsigned r = 0; r < 8; ++r, words += 3 * kWordStride) {
      const auto low = [&](int j) { return stored[8 + r / 4 * 8 + j] >> r % 4 * 2 & 0x03030303; };
      const auto high = [&](int j) { return stored[j] >> r & 0x01010101; };
      TREADLE_EACH (i, 3) {
        const I32 two = low(2 * i) | high(2 * i) << 2 | low(2 * i + 1) << 3 | high(2 * i + 1) << 5;
        store_words(words + i * kWordStride, two | (i < 2 ? low(6 + i) : high(6) | high(7) << 1)
                                                       << 6);
      }
    }
  }
  static I32 quad(Panel p, int g, int j) {
    const int first = g / 2 * 3, n = g % 2 * 4 + j;
    return n < 6 ? p.fields(first + n / 2, n % 2 * 3, 3, 3)
                 : p.fields(first + n - 6, 6, 2, 3) | p.fields(first + 2, n, 1, 5);
  }
  static I32 group_scale(Panel p, int g) {
    return (p.bits(96 + g % 8, g / 8 * 4, 4) | p.bits(104 + g % 4, g / 4 * 2, 2) << 4) +
           splat_int(-32);
  }
  static auto scale(Panel p, int) { return p.last_half(kWords) * splat(0.125f); }
};

// Eight 6-bit scales and as many mins, in bytes 4 to 15.
template <WeightType kType>
struct SixBitGroups : Paired<kType> {
  static constexpr bool kUnrolled = true;
  static void arrange(uint8_t* words) {
    split_halves(words);
    const Panel p{words, 0};
    store_six_bits(words + kWordStride,
                   {p.fields(1, 0, 6), p.fields(3, 0, 4) | p.fields(1, 6, 2, 4), p.fields(2, 0, 6),
                    p.fields(3, 4, 4) | p.fields(2, 6, 2, 4)});
  }
  static I32 group_scale(Panel p, unsigned g) { return p.word(1 + g / 4) >> g % 4 * 8 & 63; }
  static I32 group_min(Panel p, unsigned g) { return six_bits(p, 1, 2 + g / 4) >> g % 4 * 8 & 63; }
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
  static constexpr bool kUnrolled = true;
  static constexpr int kPackedRows = 4;
  static constexpr int kGroup = 16, kLargest = 63, kOffset = 32;
  // A file keeps the top two bits apart. Packed, a group is three words.
  static void arrange(uint8_t* words) {
    I32 stored[48];
    for (int i = 0; i < 48; ++i) stored[i] = load_words(words + i * kWordStride);
#pragma GCC unroll 1
    for (unsigned g = 0; g < 16; ++g) {
      I32 quads[4];
      TREADLE_EACH (j, 4) {
        const I32 low = stored[g / 8 * 16 + g % 4 * 4 + j] >> g % 8 / 4 * 4;
        const I32 high = stored[32 + g / 8 * 8 + g % 2 * 4 + j] >> g % 8 / 2 * 2;
        quads[j] = (low & 0x0F0F0F0F) | (high << 4 & 0x30303030);
      }
      store_six_bits(words + 3 * g * kWordStride, quads);
    }
  }
  static I32 quad(Panel p, int g, int j) { return six_bits(p, 3 * g, j) & 0x3F3F3F3F; }
  static I32 group_scale(Panel p, int g) {
    return shift_signed(p.word(48 + g / 4) << (24 - g % 4 * 8), 24);
  }
  static auto scale(Panel p, int) { return p.last_half(kWords); }
};

struct IQ4_XS : Paired<WeightType::IQ4_XS> {
  static constexpr int kPackedRows = 4;
  static constexpr int kLargest = 127;
  static constexpr bool kSigned = true, kHasMin = false;
  static I32 quad(Panel p, int g, int j) { return nonlinear(nibbles(p, 2 + 4 * g, j)); }
  static I32 group_scale(Panel p, int g) {
    const I32 high = load_shorts(p.half(0, 1)) >> 2 * g & 3;
    return (p.bits(4, 4 * g, 4) | high << 4) + splat_int(-32);
  }
};

}  // namespace treadle::TREADLE_ISA::formats
