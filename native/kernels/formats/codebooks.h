// GGUF's IQ1, IQ2 and IQ3 formats, in which an index picks 8 or 4 weights from a codebook.
//
// A block is 8 runs of 32 weights. For run r, a trait gives each `index`, and `signs`: a word whose
// bit 8b + 4h + i belongs to weight 8i + 4h + b, so that one shift lines a quad's signs up.
#pragma once

#include "codebook_tables.h"
#include "kernels/formats/trait.h"

namespace treadle::TREADLE_ISA::formats {

// Turns a bit for each weight, in order, into the layout of `signs`. The top nibble stays on top.
inline I32 transpose_signs(I32 bits) {
  return swap_bits(swap_bits(bits, 0x00AA00AA, 7), 0x0000CCCC, 14);
}

// Four bytes hold seven signs each. Their eighth bits are free, and end up in the top nibble.
inline I32 with_eighth_bits(I32 sevens, I32 nibble) {
  return transpose_signs(sevens & 0x7F7F7F7F) | nibble << 28;
}

// Rearranges a word of four 7-bit fields of signs, under a 4-bit scale.
inline void arrange_sevens(uint8_t* word) {
  const I32 bits = load_words(word), halves = (bits & 0x3FFF) | (bits << 2 & 0x3FFF0000);
  const I32 sevens = (halves & 0x007F007F) | (halves << 1 & 0x7F007F00);
  store_words(word, with_eighth_bits(sevens, bits >> 28));
}

// Replaces the top nibble by the signs that are not stored: they make each 8 signs even.
inline I32 with_parity(I32 signs) {
  I32 parity = signs << 4;
  TREADLE_EACH (i, 3) parity = parity ^ parity << (4 << i);
  return (signs & 0x0FFFFFFF) | (parity & 0xF0000000);
}

inline I32 odd_scale(I32 stored) { return stored << 1 | splat_int(1); }

// `Book` is from codebook_tables.h: a nibble of an entry picks one of its levels.
template <class F, class Book, WeightType kType>
struct Coded : Format<kType> {
  // For the sake of sharing tiles, a scale for 32 weights is given twice, and offsets are round.
  static constexpr int kGroup = 16, kPackedRows = 0;
  static constexpr int kOffset = 64, kLargest = 127;
  static constexpr bool kRestFirst = true;
  static constexpr int level(int size, bool negative) { return negative ? -size : size; }
  static auto scale(Panel p, int) { return p.last_half(Coded::kWords) * splat(F::kUnit); }

  static I32 levels(I32 nibbles) {
    static constexpr struct Table {
      int8_t levels[16];
      constexpr Table() {
        for (int i = 0; i < 16; ++i)
          levels[i] = int8_t(F::kOffset + F::level(Book::kLevels[i % 8], i / 8));
      }
    } kTable;
    return look_up(kTable.levels, nibbles);
  }

  static void expand(Panel p, Quads& quads) {
    constexpr int kIndices = 32 / Book::kWidth;  // in a run
    // They are all stored first, as a gather reads them one at a time.
    alignas(64) uint32_t indices[8][kIndices][kLanes];
#pragma GCC unroll 1
    for (unsigned r = 0; r < 8; ++r) {
      TREADLE_EACH (i, kIndices) store_words(indices[r][i], F::index(p, r, i));
    }
#pragma GCC unroll 1
    for (unsigned r = 0; r < 8; ++r) {
      const I32 signs = F::signs(p, r);
      TREADLE_EACH (i, 4) {
        I32 &first = quads[8 * r + 2 * i][p.index], &second = quads[8 * r + 2 * i + 1][p.index];
        const I32 moved = signs << (3 - i);
        if constexpr (Book::kWidth == 8) {
          const I32 both = gather(Book::kEntries, indices[r][i]) | (moved & 0x88888888);
          first = levels(both & 0x0F0F0F0F), second = levels(both >> 4 & 0x0F0F0F0F);
        } else {
          first = levels(gather(Book::kEntries, indices[r][2 * i]) | (moved & 0x08080808));
          second =
              levels(gather(Book::kEntries, indices[r][2 * i + 1]) | (moved >> 4 & 0x08080808));
        }
      }
    }
  }

  // Byte i of a word.
  static I32 low_index(Panel p, int word, int i) { return p.word(word) >> 8 * i & 0xFF; }
};

struct IQ2_XXS : Coded<IQ2_XXS, codebooks::IQ2_XXS, WeightType::IQ2_XXS> {
  static constexpr float kUnit = 0.125f;
  static void arrange(uint8_t* words) {
    for (int r = 0; r < 8; ++r) arrange_sevens(words + (2 * r + 1) * kWordStride);
  }
  static I32 index(Panel p, int r, int i) { return low_index(p, 2 * r, i); }
  static I32 signs(Panel p, int r) { return with_parity(p.word(2 * r + 1)); }
  static I32 group_scale(Panel p, int g) { return odd_scale(p.word(g | 1) >> 28); }
};

// A file has 9 bits of index and 7 signs in each 16 bits. They are packed like IQ2_XXS's, with the
// ninth bits where that has its scale.
struct IQ2_XS : Coded<IQ2_XS, codebooks::IQ2_XS, WeightType::IQ2_XS> {
  static constexpr float kUnit = 0.125f;
  static void arrange(uint8_t* words) {
    const auto low_bytes = [](I32 v) { return (v & 0xFF) | (v >> 8 & 0xFF00); };
    for (uint8_t* at = words; at < words + 16 * kWordStride; at += 2 * kWordStride) {
      const I32 a = load_words(at), b = load_words(at + kWordStride);
      const I32 high = low_bytes(a >> 8) | low_bytes(b >> 8) << 16;
      const I32 ninths = ((high & 0x01010101) * splat_int(0x10204080)) >> 28;
      store_words(at, low_bytes(a) | low_bytes(b) << 16);
      store_words(at + kWordStride, with_eighth_bits(high >> 1, ninths));
    }
  }
  static I32 index(Panel p, int r, int i) {
    return low_index(p, 2 * r, i) | (p.word(2 * r + 1) >> (20 + i) & 0x100);
  }
  static I32 signs(Panel p, int r) { return with_parity(p.word(2 * r + 1)); }
  static I32 group_scale(Panel p, int g) { return odd_scale(p.bits(64 + g / 2, g % 2 * 4, 4)); }
};

// Rearranges a word of 32 signs for each run.
inline void arrange_signs(uint8_t* words) {
  for (uint8_t* word = words; word < words + 8 * kWordStride; word += kWordStride) {
    store_words(word, transpose_signs(load_words(word)));
  }
}

struct IQ2_S : Coded<IQ2_S, codebooks::IQ2_S, WeightType::IQ2_S> {
  static constexpr float kUnit = 0.125f;
  static void arrange(uint8_t* words) { arrange_signs(words + 8 * kWordStride); }
  static I32 index(Panel p, int r, int i) {
    return low_index(p, r, i) | (p.bits(64 + r, 0, 8) << (8 - 2 * i) & 0x300);
  }
  static I32 signs(Panel p, int r) { return p.word(8 + r); }
  static I32 group_scale(Panel p, int g) { return odd_scale(p.bits(72 + g / 2, g % 2 * 4, 4)); }
};

struct IQ3_XXS : Coded<IQ3_XXS, codebooks::IQ3_XXS, WeightType::IQ3_XXS> {
  static constexpr float kUnit = 0.25f;
  static void arrange(uint8_t* words) {
    for (int r = 0; r < 8; ++r) arrange_sevens(words + (16 + r) * kWordStride);
  }
  static I32 index(Panel p, int r, int i) { return low_index(p, 2 * r + i / 4, i % 4); }
  static I32 signs(Panel p, int r) { return with_parity(p.word(16 + r)); }
  static I32 group_scale(Panel p, int g) { return odd_scale(p.word(16 + g / 2) >> 28); }
};

struct IQ3_S : Coded<IQ3_S, codebooks::IQ3_S, WeightType::IQ3_S> {
  static constexpr float kUnit = 1;
  static constexpr int kOffset = 32, kLargest = 63;
  static void arrange(uint8_t* words) { arrange_signs(words + 18 * kWordStride); }
  static I32 index(Panel p, int r, int i) {
    return low_index(p, 2 * r + i / 4, i % 4) | (p.bits(64 + r, 0, 8) << (8 - i) & 0x100);
  }
  static I32 signs(Panel p, int r) { return p.word(18 + r); }
  static I32 group_scale(Panel p, int g) {
    return odd_scale(p.bits(104 + g / 4, g / 2 % 2 * 4, 4));
  }
};

// A weight is -1, 0 or 1, plus or minus an eighth. `signs` gives the sign of that eighth.
template <class F, WeightType kType>
struct Shifted : Coded<F, codebooks::IQ1_S, kType> {
  static constexpr float kUnit = 0.125f;
  static constexpr int kOffset = 32, kLargest = 63;
  static constexpr int level(int size, bool negative) { return 8 * size + (negative ? -1 : 1); }
};

// A run has 16 more bits: three for each index, three of scale, and one sign.
struct IQ1_S : Shifted<IQ1_S, WeightType::IQ1_S> {
  static I32 index(Panel p, int r, int i) {
    return low_index(p, r, i) | (p.bits(32 + 2 * r, 0, 16) << 8 >> 3 * i & 0x700);
  }
  static I32 signs(Panel p, int r) { return shift_signed(p.bits(32 + 2 * r, 0, 16) << 16, 31); }
  static I32 group_scale(Panel p, int g) { return odd_scale(p.bits(32 + g / 2 * 2, 12, 3)); }
};

// An index has a nibble more: three bits and a sign. The f16 scale is spread over four nibbles.
struct IQ1_M : Shifted<IQ1_M, WeightType::IQ1_M> {
  static I32 index(Panel p, int r, int i) {
    return low_index(p, r, i) | (p.bits(32 + 2 * r, 0, 16) << 8 >> 4 * i & 0x700);
  }
  static I32 signs(Panel p, int r) {
    const I32 together = ((p.bits(32 + 2 * r, 0, 16) & 0x8888) * splat_int(0x249)) >> 12 & 0xF;
    return together * splat_int(0x11111111);
  }
  static I32 group_scale(Panel p, int g) { return odd_scale(p.bits(48 + g / 4 * 2, g % 4 * 3, 3)); }
  static auto scale(Panel p, int) {
    I32 bits = splat_int(0);
    TREADLE_EACH (i, 4) bits = bits | p.bits(48 + 2 * i, 12, 4) << 4 * i;
    uint16_t halves[kLanes];
    store_shorts(halves, bits);
    return load(halves) * splat(kUnit);
  }
};

}  // namespace treadle::TREADLE_ISA::formats
