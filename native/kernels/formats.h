// One trait per weight format: how a packed block's bits become numbers, for 16 rows at once.
//
// A quantised block is cut into groups of kGroup weights, and a group into quads. `quad` gives four
// small integers q per lane, and a weight is
//   blocks of up to 128:  scale * (q - kOffset) + min
//   blocks of 256:        scale * group_scale * (q - kOffset) + min * group_min
#pragma once

#include "kernels/vector.h"

namespace treadle::TREADLE_ISA {

constexpr int kWordStride = kStrip * 4;  // bytes from one word of a packed block to the next

// 16 rows of a packed block, one to a lane.
struct Panel {
  const uint8_t* block;
  int index;

  const uint8_t* at(int word) const { return block + word * kWordStride + index * kLanes * 4; }
  I32 word(int word) const { return load_words(at(word)); }
  // `width` bits, starting `shift` bits into the block's byte `byte`, counted from its first word.
  I32 bits(int byte, int shift, int width) const {
    return word(byte / 4) >> (byte % 4 * 8 + shift) & ((1u << width) - 1);
  }
  // The same bits of each of a word's four bytes, moved from bit `from` to bit `to`.
  I32 fields(int index, int from, int width, int to = 0) const {
    const I32 moved = from >= to ? word(index) >> (from - to) : word(index) << (to - from);
    return moved & 0x01010101u * ((1u << width) - 1) << to;
  }
  // One half of a word that `split_halves` has rearranged.
  const uint16_t* half(int word, int which) const {
    return reinterpret_cast<const uint16_t*>(at(word)) + which * kLanes;
  }
  // The f16 that follows a block's whole words.
  F32 last_half(int words) const {
    return load(reinterpret_cast<const uint16_t*>(block + words * kWordStride) + index * kLanes);
  }
  // The lone byte that follows them. A lane's bytes for the two panels lie side by side.
  I32 last_byte(int words) const {
    return load_shorts(block + words * kWordStride) >> 8 * index & 0xFF;
  }
};

// Puts the 16 low halves first, then the 16 high ones, so that each converts in one load.
inline void split_halves(uint8_t* word) {
  const I32 pairs = load_words(word);
  store_shorts(word, pairs);
  store_shorts(word + 2 * kLanes, pairs >> 16);
}

// Moves the fifth bit of weight 4j + b to bit j of byte b, so that a quad needs only one shift.
inline void spread_fifth_bits(uint8_t* word) {
  const I32 bits = load_words(word);
  I32 spread = splat_int(0);
  TREADLE_UNROLL
  for (int j = 0; j < 8; ++j) {
    spread = spread | ((bits >> 4 * j & 0xF) * splat_int(0x00204081) & 0x01010101) << j;
  }
  store_words(word, spread);
}

template <WeightType kType>
struct Format {
  static constexpr int kSize = info(kType).block_size, kBytes = info(kType).block_bytes;
  static constexpr Encoding kEncoding = info(kType).encoding;
  static constexpr int kWords = kBytes / 4;
  static constexpr bool kRestFirst = false;  // the bytes beyond whole words lead in the file
  static constexpr int kGroup = 32, kLargest = 15, kOffset = 0;
  static constexpr bool kSigned = false, kHasMin = false, kHasZero = false;
  // Up to this many input rows read the packed bits, and more share an unpacked copy. Each count is
  // one more tile to compile, so only the commonest types go beyond two.
  static constexpr int kPackedRows = 2;

  // Rearranges a panel's words once, as it is packed.
  static void arrange(uint8_t* /*first_word*/) {}
};

namespace formats {

struct F32 : Format<WeightType::F32> {
  static auto weight(Panel p, int k) { return as_float(p.word(k)); }
};

struct F16 : Format<WeightType::F16> {
  static constexpr int kPackedRows = 4;
  static void arrange(uint8_t* words) {
    for (int word = 0; word < kWords; ++word) split_halves(words + word * kWordStride);
  }
  static auto weight(Panel p, int k) { return load(p.half(k / 2, k % 2)); }
};

struct BF16 : Format<WeightType::BF16> {
  static constexpr int kPackedRows = 4;
  static auto weight(Panel p, int k) {
    return as_float(k % 2 ? p.word(k / 2) & 0xFFFF0000 : p.word(k / 2) << 16);
  }
};

// 32 weights in four words: the low nibbles are the first 16.
inline I32 nibbles(Panel p, int first_word, int j) {
  return p.fields(first_word + j % 4, j / 4 * 4, 4);
}

inline I32 nonlinear(I32 nibbles) {
  static constexpr int8_t kLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                         1,    13,   25,  38,  53,  69,  89,  113};
  return look_up(kLevels, nibbles);
}

// An f16 scale, then whole words.
template <WeightType kType>
struct Scaled : Format<kType> {
  static constexpr bool kRestFirst = true;
  static auto scale(Panel p) { return p.last_half(Format<kType>::kWords); }
};

// Word kPair holds two f16, of which the first is the scale.
template <WeightType kType, int kPair = 0>
struct Paired : Format<kType> {
  static constexpr bool kHasMin = true;
  static void arrange(uint8_t* words) { split_halves(words + kPair * kWordStride); }
  static auto scale(Panel p) { return load(p.half(kPair, 0)); }
  static auto second(Panel p) { return load(p.half(kPair, 1)); }
};

struct Q4_0 : Scaled<WeightType::Q4_0> {
  static constexpr int kPackedRows = 4;
  static constexpr int kOffset = 8;
  static I32 quad(Panel p, int, int j) { return nibbles(p, 0, j); }
};

struct Q4_1 : Paired<WeightType::Q4_1> {
  static I32 quad(Panel p, int, int j) { return nibbles(p, 1, j); }
  static auto min(Panel p) { return second(p); }
};

struct Q5_0 : Scaled<WeightType::Q5_0> {
  static constexpr int kLargest = 31, kOffset = 16;
  static void arrange(uint8_t* words) { spread_fifth_bits(words); }
  static I32 quad(Panel p, int, int j) { return nibbles(p, 1, j) | p.fields(0, j, 1, 4); }
};

struct Q5_1 : Paired<WeightType::Q5_1> {
  static constexpr int kLargest = 31;
  static void arrange(uint8_t* words) {
    split_halves(words);
    spread_fifth_bits(words + kWordStride);
  }
  static I32 quad(Panel p, int, int j) { return nibbles(p, 2, j) | p.fields(1, j, 1, 4); }
  static auto min(Panel p) { return second(p); }
};

struct Q8_0 : Scaled<WeightType::Q8_0> {
  static constexpr int kPackedRows = 4;
  static constexpr int kLargest = 128;
  static constexpr bool kSigned = true;
  static I32 quad(Panel p, int, int j) { return p.word(j); }
};

struct IQ4_NL : Scaled<WeightType::IQ4_NL> {
  static constexpr int kLargest = 127;
  static constexpr bool kSigned = true;
  static I32 quad(Panel p, int, int j) { return nonlinear(nibbles(p, 0, j)); }
};

// A power of two, then 4-bit floats. Doubled they are whole, and with 16 added they are unsigned.
struct MXFP4 : Format<WeightType::MXFP4> {
  static constexpr int kPackedRows = 4;
  static constexpr bool kRestFirst = true;
  static constexpr int kLargest = 28, kOffset = 16;
  static auto scale(Panel p) { return as_float(p.last_byte(kWords) << 23) * splat(0.5f); }
  static I32 quad(Panel p, int, int j) {
    static constexpr int8_t kLevels[16] = {16, 17, 18, 19, 20, 22, 24, 28,
                                           16, 15, 14, 13, 12, 10, 8,  4};
    return look_up(kLevels, nibbles(p, 0, j));
  }
};

// Each block has a zero point. Adding 16 less that to its bytes gives them all one offset.
template <WeightType kType>
struct Awq : Paired<kType> {
  static constexpr int kLargest = 31, kOffset = 16;
  static constexpr bool kHasMin = false, kHasZero = true;
  static void arrange(uint8_t* words) {
    split_halves(words);
    const auto zeros = load(reinterpret_cast<const uint16_t*>(words) + kLanes);
    const I32 shifts = to_int(splat(16) - min(max(zeros, splat(0)), splat(16)));
    store_shorts(words + 2 * kLanes, shifts | shifts << 8);
  }
  static I32 quad(Panel p, int g, int j) {
    const I32 shifts = load_shorts(p.half(0, 1));
    return stored_quad(p, g, j) + (shifts | shifts << 16);
  }
  static I32 stored_quad(Panel p, int g, int j) { return nibbles(p, 1 + 4 * g, j); }
  static I32 zero(Panel p) {
    return splat_int(16) + (load_shorts(p.half(0, 1)) & 0xFF) * splat_int(-1);
  }
};
using AWQ32 = Awq<WeightType::AWQ32>;
using AWQ64 = Awq<WeightType::AWQ64>;
using AWQ128 = Awq<WeightType::AWQ128>;

// 256 two-bit fields in 16 words, in groups of 16.
inline I32 crumbs(Panel p, int first_word, int g, int j, int to = 0) {
  return p.fields(first_word + g / 8 * 8 + g % 2 * 4 + j, g % 8 / 2 * 2, 2, to);
}

struct Q2_K : Paired<WeightType::Q2_K, 20> {
  static constexpr int kGroup = 16, kLargest = 3;
  static I32 quad(Panel p, int g, int j) { return crumbs(p, 4, g, j); }
  static I32 group_scale(Panel p, int g) { return p.bits(g, 0, 4); }
  static I32 group_min(Panel p, int g) { return p.bits(g, 4, 4); }
  static auto min(Panel p) { return splat(0) - second(p); }
};

struct Q3_K : Format<WeightType::Q3_K> {
  static constexpr int kGroup = 16, kLargest = 7, kOffset = 4;
  static I32 quad(Panel p, int g, int j) {
    return crumbs(p, 8, g, j) | p.fields(g % 2 * 4 + j, g / 2, 1, 2);
  }
  static I32 group_scale(Panel p, int g) {
    return (p.bits(96 + g % 8, g / 8 * 4, 4) | p.bits(104 + g % 4, g / 4 * 2, 2) << 4) +
           splat_int(-32);
  }
  static auto scale(Panel p) { return p.last_half(kWords); }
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
  static auto scale(Panel p) { return p.last_half(kWords); }
};

struct IQ4_XS : Paired<WeightType::IQ4_XS> {
  static constexpr int kLargest = 127;
  static constexpr bool kSigned = true, kHasMin = false;
  static I32 quad(Panel p, int g, int j) { return nonlinear(nibbles(p, 2 + 4 * g, j)); }
  static I32 group_scale(Panel p, int g) {
    const I32 high = load_shorts(p.half(0, 1)) >> 2 * g & 3;
    return (p.bits(4, 4 * g, 4) | high << 4) + splat_int(-32);
  }
};

}  // namespace formats

}  // namespace treadle::TREADLE_ISA
