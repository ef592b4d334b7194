// GGUF's formats with one f16 scale for a small block.
#pragma once

#include "kernels/formats/trait.h"

namespace treadle::TREADLE_ISA::formats {

struct Q4_0 : Scaled<WeightType::Q4_0> {
  static constexpr int kPackedRows = 4;
  static constexpr int kOffset = 8;
  static I32 quad(Panel p, int, int j) { return nibbles(p, 0, j); }
};

struct Q4_1 : Paired<WeightType::Q4_1> {
  static constexpr int kPackedRows = 4;
  static I32 quad(Panel p, int, int j) { return nibbles(p, 1, j); }
  static auto min(Panel p) { return second(p); }
};

struct Q5_0 : Scaled<WeightType::Q5_0> {
  static constexpr int kPackedRows = 4;
  static constexpr int kLargest = 31, kOffset = 16;
  static void arrange(uint8_t* words) { spread_bits(words); }
  static I32 quad(Panel p, int, int j) { return nibbles(p, 1, j) | p.fields(0, j, 1, 4); }
};

struct Q5_1 : Paired<WeightType::Q5_1> {
  static constexpr int kPackedRows = 4;
  static constexpr int kLargest = 31;
  static void arrange(uint8_t* words) {
    split_halves(words);
    spread_bits(words + kWordStride);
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
  static constexpr int kPackedRows = 4;
  static constexpr int kLargest = 127;
  static constexpr bool kSigned = true;
  static I32 quad(Panel p, int, int j) { return nonlinear(nibbles(p, 0, j)); }
};

// A bit for each weight, which is 1 or -1.
struct Q1_0 : Scaled<WeightType::Q1_0> {
  static constexpr int kLargest = 2, kOffset = 1;
  static void arrange(uint8_t* words) {
    for (int word = 0; word < kWords; ++word) spread_bits(words + word * kWordStride);
  }
  static I32 quad(Panel p, int g, int j) { return p.fields(g, j, 1, 1); }
};

// In the file a byte is one quad. Transposing each word's two-bit fields spreads it over four.
struct Q2_0 : Scaled<WeightType::Q2_0> {
  static constexpr int kLargest = 3, kOffset = 1;
  static void arrange(uint8_t* words) {
    for (uint8_t* word = words; word < words + kWords * kWordStride; word += kWordStride) {
      store_words(word, swap_bits(swap_bits(load_words(word), 0x00CC00CC, 6), 0x0000F0F0, 12));
    }
  }
  static I32 quad(Panel p, int g, int j) { return p.fields(2 * g + j / 4, j % 4 * 2, 2); }
};

}  // namespace treadle::TREADLE_ISA::formats
