// GGUF's IQ1, IQ2 and IQ3 formats, in which an index picks 8 or 4 weights from a codebook.
//
// A block is 8 runs of 32 weights. For run r, a trait gives `signs`: a word whose bit 8b + 4h + i
// belongs to weight 8i + 4h + b, so that one shift lines a quad's signs up.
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
  static constexpr bool kUnrolled = true;  // which concerns only the scales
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
};

// An entry has eight weights. Indices of over a byte have their `high_bits` side by side.
template <class F, class Book, WeightType kType>
struct CodedEights : Coded<F, Book, kType> {
  static constexpr int kEntries = std::size(Book::kEntries);
  static constexpr bool kOneSign = false;             // for all of a run
  static constexpr int low_word(int r) { return r; }  // holds the low bytes of a run's indices

  // A run's indices as two words of 16-bit halves: the even ones, and the odd ones.
  static void widen(Panel p, unsigned r, uint8_t (&to)[2][4 * kLanes]) {
    constexpr int kApart = F::kHighApart;  // bits from one index's high bits to the next's
    constexpr uint32_t kHigh = 0x01000100 * (kEntries / 256 - 1);
    const I32 low = p.word(F::low_word(r)), bits = F::high_bits(p, r);
    const I32 high = bits | bits << (16 - 2 * kApart);
    store_words(to[0], (low & 0x00FF00FF) | (high << 8 & kHigh));
    store_words(to[1], (low >> 8 & 0x00FF00FF) | (high << (8 - kApart) & kHigh));
  }

  static void expand(Panel p, Quads& quads) {
    // These are all stored first, as a gather would wait for a store that came just before it.
    [[maybe_unused]] alignas(64) uint8_t wide[8][2][4 * kLanes];
    if constexpr (kEntries > 256) {
      TREADLE_EACH (r, 8) widen(p, r, wide[r]);
    }
#pragma GCC unroll 1
    for (unsigned r = 0; r < 8; ++r) {
      const I32 signs = F::signs(p, r);
      const auto put = [&](int i, I32 entries) {
        const I32 both = entries | ((F::kOneSign ? signs : signs << (3 - i)) & 0x88888888);
        quads[8 * r + 2 * i][p.index] = F::levels(both & 0x0F0F0F0F);
        quads[8 * r + 2 * i + 1][p.index] = F::levels(both >> 4 & 0x0F0F0F0F);
      };
      if constexpr (kEntries > 256) {
        TREADLE_EACH (odd, 2) {
          I32 entries[2];
          gather<uint16_t>(Book::kEntries, wide[r][odd], entries);
          put(odd, entries[0]), put(odd + 2, entries[1]);
        }
      } else {
        I32 entries[4];
        gather<uint8_t>(Book::kEntries, p.at(F::low_word(r)), entries);
        TREADLE_EACH (i, 4) put(i, entries[i]);
      }
    }
  }
};

// An entry has four weights. A ninth bit of its index picks the high nibbles of a word.
template <class F, class Book, WeightType kType>
struct CodedFours : Coded<F, Book, kType> {
  static void expand(Panel p, Quads& quads) {
#pragma GCC unroll 1
    for (unsigned r = 0; r < 8; ++r) {
      const I32 signs = F::signs(p, r), ninths = F::ninth_bits(p, r);
      TREADLE_EACH (half, 2) {
        I32 entries[4];
        gather<uint8_t>(Book::kEntries, p.at(2 * r + half), entries);
        TREADLE_EACH (i, 4) {
          const int j = 4 * half + i;
          I32 sizes = entries[i];
          if constexpr (F::kHasNinth) sizes = sizes >> (moved(ninths, j, 2) & 4) & 0x07070707;
          const I32 negative = moved(signs, j % 2 * 4 + j / 2, 3) & 0x08080808;
          quads[8 * r + j][p.index] = F::levels(sizes | negative);
        }
      }
    }
  }
};

struct IQ2_XXS : CodedEights<IQ2_XXS, codebooks::IQ2_XXS, WeightType::IQ2_XXS> {
  static constexpr float kUnit = 0.125f;
  static void arrange(uint8_t* words) {
    for (int r = 0; r < 8; ++r) arrange_sevens(words + (2 * r + 1) * kWordStride);
  }
  static constexpr int low_word(int r) { return 2 * r; }
  static I32 signs(Panel p, unsigned r) { return with_parity(p.word(2 * r + 1)); }
  static I32 group_scale(Panel p, unsigned g) { return odd_scale(p.word(g | 1) >> 28); }
};

// A file has 9 bits of index and 7 signs in each 16 bits. They are packed like IQ2_XXS's, with the
// ninth bits where that has its scale.
struct IQ2_XS : CodedEights<IQ2_XS, codebooks::IQ2_XS, WeightType::IQ2_XS> {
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
  static constexpr int low_word(int r) { return 2 * r; }
  static constexpr int kHighApart = 1;
  static I32 high_bits(Panel p, unsigned r) { return p.word(2 * r + 1) >> 28; }
  static I32 signs(Panel p, unsigned r) { return with_parity(p.word(2 * r + 1)); }
  static I32 group_scale(Panel p, unsigned g) {
    return odd_scale(p.bits(64 + g / 2, g % 2 * 4, 4));
  }
};

// Rearranges a word of 32 signs for each run.
inline void arrange_signs(uint8_t* words) {
  for (uint8_t* word = words; word < words + 8 * kWordStride; word += kWordStride) {
    store_words(word, transpose_signs(load_words(word)));
  }
}

struct IQ2_S : CodedEights<IQ2_S, codebooks::IQ2_S, WeightType::IQ2_S> {
  static constexpr float kUnit = 0.125f;
  static void arrange(uint8_t* words) { arrange_signs(words + 8 * kWordStride); }
  static constexpr int kHighApart = 2;
  static I32 high_bits(Panel p, unsigned r) { return p.bits(64 + r, 0, 8); }
  static I32 signs(Panel p, unsigned r) { return p.word(8 + r); }
  static I32 group_scale(Panel p, unsigned g) {
    return odd_scale(p.bits(72 + g / 2, g % 2 * 4, 4));
  }
};

struct IQ3_XXS : CodedFours<IQ3_XXS, codebooks::IQ3_XXS, WeightType::IQ3_XXS> {
  static constexpr float kUnit = 0.25f;
  static void arrange(uint8_t* words) {
    for (int r = 0; r < 8; ++r) arrange_sevens(words + (16 + r) * kWordStride);
  }
  static constexpr bool kHasNinth = false;
  static I32 ninth_bits(Panel, unsigned) { return splat_int(0); }
  static I32 signs(Panel p, unsigned r) { return with_parity(p.word(16 + r)); }
  static I32 group_scale(Panel p, unsigned g) { return odd_scale(p.word(16 + g / 2) >> 28); }
};

struct IQ3_S : CodedFours<IQ3_S, codebooks::IQ3_S, WeightType::IQ3_S> {
  static constexpr float kUnit = 1;
  static constexpr int kOffset = 32, kLargest = 63;
  static void arrange(uint8_t* words) { arrange_signs(words + 18 * kWordStride); }
  static constexpr bool kHasNinth = true;
  static I32 ninth_bits(Panel p, unsigned r) { return p.word(16 + r / 4) >> r % 4 * 8; }
  static I32 signs(Panel p, unsigned r) { return p.word(18 + r); }
  static I32 group_scale(Panel p, unsigned g) {
    return odd_scale(p.bits(104 + g / 4, g / 2 % 2 * 4, 4));
  }
};

// A weight is -1, 0 or 1, plus or minus an eighth. `signs` gives the sign of that eighth.
template <class F, WeightType kType>
struct Shifted : CodedEights<F, codebooks::IQ1_S, kType> {
  static constexpr float kUnit = 0.125f;
  static constexpr int kOffset = 32, kLargest = 63;
  static constexpr int level(int size, bool negative) { return 8 * size + (negative ? -1 : 1); }
  static I32 high_bits(Panel p, unsigned r) { return p.bits(32 + 2 * r, 0, 16); }
};

// A run has 16 more bits: three for each index, three of scale, and one sign.
struct IQ1_S : Shifted<IQ1_S, WeightType::IQ1_S> {
  static constexpr int kHighApart = 3;
  static constexpr bool kOneSign = true;
  static I32 signs(Panel p, unsigned r) {
    return shift_signed(p.bits(32 + 2 * r, 0, 16) << 16, 31);
  }
  static I32 group_scale(Panel p, unsigned g) { return odd_scale(p.bits(32 + g / 2 * 2, 12, 3)); }
};

// An index has a nibble more: three bits and a sign. The f16 scale is spread over four nibbles.
struct IQ1_M : Shifted<IQ1_M, WeightType::IQ1_M> {
  static constexpr int kHighApart = 4;
  static I32 signs(Panel p, unsigned r) {
    const I32 together = ((p.bits(32 + 2 * r, 0, 16) & 0x8888) * splat_int(0x249)) >> 12 & 0xF;
    return together * splat_int(0x11111111);
  }
  static I32 group_scale(Panel p, unsigned g) {
    return odd_scale(p.bits(48 + g / 4 * 2, g % 4 * 3, 3));
  }
  static auto scale(Panel p, int) {
    I32 bits = splat_int(0);
    TREADLE_EACH (i, 4) bits = bits | p.bits(48 + 2 * i, 12, 4) << 4 * i;
    uint16_t halves[kLanes];
    store_shorts(halves, bits);
    return load(halves) * splat(kUnit);
  }
};

}  // namespace treadle::TREADLE_ISA::formats
