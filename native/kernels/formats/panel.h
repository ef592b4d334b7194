// Reads the bits of a packed block, for 16 rows at once, and rearranges them as they are packed.
#pragma once

#include "kernels/vector.h"

namespace treadle::TREADLE_ISA {

constexpr int kWordStride = kStrip * 4;  // bytes from one word of a packed block to the next

inline I32 moved(I32 bits, int from, int to) {
  return from >= to ? bits >> (from - to) : bits << (to - from);
}

// 16 rows of a packed block, one to a lane.
struct Panel {
  const uint8_t* block;
  int index;

  const uint8_t* at(int word) const { return block + word * kWordStride + index * kLanes * 4; }
  I32 word(int word) const { return load_words(at(word)); }
  // `width` bits, starting `shift` bits into the block's byte `byte`, counted from its first word.
  I32 bits(unsigned byte, int shift, int width) const {
    return word(byte / 4) >> (byte % 4 * 8 + shift) & ((1u << width) - 1);
  }
  // The same bits of each of a word's four bytes, moved from bit `from` to bit `to`.
  I32 fields(int index, int from, int width, int to = 0) const {
    return moved(word(index), from, to) & 0x01010101u * ((1u << width) - 1) << to;
  }
  // One half of a word that `split_halves` has rearranged.
  const uint16_t* half(int word, int which) const {
    return reinterpret_cast<const uint16_t*>(at(word)) + which * kLanes;
  }
  // One byte of a word that `split_bytes` has rearranged.
  const int8_t* byte(int word, int which) const {
    return reinterpret_cast<const int8_t*>(at(word)) + which * kLanes;
  }
  // The two bytes that follow a block's whole words, and their value as an f16.
  const uint16_t* rest(int words) const {
    return reinterpret_cast<const uint16_t*>(block + words * kWordStride) + index * kLanes;
  }
  F32 last_half(int words) const { return load(rest(words)); }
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

// Puts the 16 first bytes first, then the 16 second ones, and so on.
inline void split_bytes(uint8_t* word) {
  const I32 quads = load_words(word);
  TREADLE_EACH (byte, 4) {
    store_bytes(reinterpret_cast<int8_t*>(word) + byte * kLanes,
                shift_signed(quads << (24 - 8 * byte), 24));
  }
}

// Exchanges the bits of `mask` with those that lie `distance` above them.
inline I32 swap_bits(I32 v, uint32_t mask, int distance) {
  const I32 differing = (v ^ v >> distance) & mask;
  return v ^ differing ^ differing << distance;
}

// Moves bit 4j + b to bit j of byte b, so that quad j needs only one shift.
inline void spread_bits(uint8_t* word) {
  const I32 bits = load_words(word);
  const I32 odd_apart = swap_bits(swap_bits(bits, 0x22222222, 1), 0x0A0A0A0A, 3);
  store_words(word, swap_bits(swap_bits(odd_apart, 0x00CC00CC, 6), 0x0000F0F0, 12));
}

}  // namespace treadle::TREADLE_ISA
