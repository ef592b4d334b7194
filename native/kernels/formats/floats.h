// Formats whose weights meet float32 activations.
#pragma once

#include "kernels/formats/trait.h"

namespace treadle::TREADLE_ISA::formats {

struct F32 : Format<WeightType::F32> {
  static constexpr int kPackedRows = 4;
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

struct FP8 : Format<WeightType::FP8> {
  static void arrange(uint8_t* words) {
    for (int word = 1; word < kWords; ++word) split_bytes(words + word * kWordStride);
  }
  static auto weight(Panel p, int k) {
    return load_e4m3(p.byte(1 + k / 4, k % 4)) * (as_float(p.word(0)) * splat(256));
  }
};

}  // namespace treadle::TREADLE_ISA::formats
