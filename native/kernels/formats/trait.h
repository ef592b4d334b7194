// A format is a trait that says how a packed block's bits become numbers, for 16 rows at once.
//
// A quantised block is cut into groups of kGroup weights, and a group into quads. `quad` gives four
// small integers q per lane, and a weight is
//   blocks of up to 128:  scale * (q - kOffset) + min
//   blocks of 256:        scale * group_scale * (q - kOffset) + min * group_min
// Where groups of 16 are scaled once, a trait gives `scale_and_multiples` in place of `scale`.
// In place of `quad`, a trait may have `expand`, which writes all the quads of a block of 256.
#pragma once

#include "kernels/formats/panel.h"

namespace treadle::TREADLE_ISA::formats {

using Quads = I32[kSpan / 4][kPanels];

template <WeightType kType>
struct Format {
  static constexpr int kSize = info(kType).block_size, kBytes = info(kType).block_bytes;
  static constexpr Encoding kEncoding = info(kType).encoding;
  static constexpr int kWords = kBytes / 4;
  static constexpr bool kRestFirst = false;  // the bytes beyond whole words lead in the file
  static constexpr int kGroup = 32, kLargest = 15, kOffset = 0;
  static constexpr bool kSigned = false, kHasMin = false;
  // Whether a block's groups are summed before its scale is applied, which saves a multiplication.
  static constexpr bool kScaledOnce = kSize == kSpan;
  // Up to this many input rows read the packed bits, and more share an unpacked copy. Each count is
  // one more tile to compile, so only common types have four, and rare ones have none.
  static constexpr int kPackedRows = 1;
  // Unrolling a block of 256 makes its shifts constants, and takes several times as long to
  // compile.
  static constexpr bool kUnrolled = false;

  // Rearranges a panel's words once, as it is packed.
  static void arrange(uint8_t* /*first_word*/) {}
};

// An f16 scale, then whole words.
template <WeightType kType>
struct Scaled : Format<kType> {
  static constexpr bool kRestFirst = true;
  static auto scale(Panel p, int) { return p.last_half(Format<kType>::kWords); }
};

// Word kPair holds two f16, of which the first is the scale.
template <WeightType kType, int kPair = 0>
struct Paired : Format<kType> {
  static constexpr bool kHasMin = true;
  static void arrange(uint8_t* words) { split_halves(words + kPair * kWordStride); }
  static auto scale(Panel p, int) { return load(p.half(kPair, 0)); }
  static auto second(Panel p) { return load(p.half(kPair, 1)); }
};

// 32 weights in four words: the low nibbles are the first 16.
inline I32 nibbles(Panel p, int first_word, int j) {
  return p.fields(first_word + j % 4, j / 4 * 4, 4);
}

// The levels of IQ4_NL and IQ4_XS.
inline I32 nonlinear(I32 nibbles) {
  static constexpr int8_t kLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                         1,    13,   25,  38,  53,  69,  89,  113};
  return look_up(kLevels, nibbles);
}

}  // namespace treadle::TREADLE_ISA::formats
