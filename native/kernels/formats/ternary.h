// GGUF's formats for models whose weights are -1, 0 or 1 times a scale.
#pragma once

#include "kernels/formats/trait.h"

namespace treadle::TREADLE_ISA::formats {

template <WeightType kType>
struct Ternary : Format<kType> {
  static constexpr int kLargest = 3, kOffset = 1;
  static auto scale(Panel p, int) { return p.last_half(Ternary::kWords); }
  static I32 group_scale(Panel, int) { return splat_int(1); }
};

struct TQ2_0 : Ternary<WeightType::TQ2_0> {
  static I32 quad(Panel p, int g, int j) { return p.fields(g / 4 * 8 + j, g % 4 * 2, 2); }
};

// A byte is a fraction of 256, whose first digits in base 3 are weights.
struct TQ1_0 : Ternary<WeightType::TQ1_0> {
  static constexpr int kPackedRows = 0;

  // Each digit of `count` words comes before the next digit of any.
  template <int kDigits>
  static void expand_words(Panel p, int first, int count, Quads& quads) {
    static constexpr int8_t kFirst[16] = {0, 0, 0, 1, 1, 1, 2, 2, 2};
    static constexpr int8_t kSecond[16] = {0, 1, 2, 0, 1, 2, 0, 1, 2};
#pragma GCC unroll 1
    for (int word = 0; word < count; ++word) {
      I32 even = p.word(first + word), odd = even >> 8;
      TREADLE_EACH (pair, (kDigits + 1) / 2) {  // nine times a fraction carries out two digits
        even = (even & 0x00FF00FF) * splat_int(9), odd = (odd & 0x00FF00FF) * splat_int(9);
        const I32 digits = (even >> 8 & 0x00FF00FF) | (odd & 0xFF00FF00);
        const int quad = 5 * first + 2 * pair * count + word;
        quads[quad][p.index] = look_up(kFirst, digits);
        if (2 * pair + 1 < kDigits) quads[quad + count][p.index] = look_up(kSecond, digits);
      }
    }
  }
  static void expand(Panel p, Quads& quads) {
    expand_words<5>(p, 0, 8, quads);
    expand_words<5>(p, 8, 4, quads);
    expand_words<4>(p, 12, 1, quads);
  }
};

}  // namespace treadle::TREADLE_ISA::formats
