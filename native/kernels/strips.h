// What the ops ask of a matrix, whatever its type. strips.cpp defines it, and is compiled apart
// from the ops, since it holds all the code that is particular to a weight type.
#pragma once

#include "kernels/vector.h"

namespace treadle::TREADLE_ISA {

using StripSums = F32[kPanels];  // one input row's results

// One span of a strip, with its bits turned into numbers.
struct UnpackedStorage {
  F32 weights[kPanels][kSpan];  // a panel lies together, so that it uses every set of the cache
  I32 quads[kSpan / 4][kPanels], factors[16][kPanels], sum_factors[8][kPanels];
  F32 scales[16][kPanels], mins[8][kPanels], multiples[16][kPanels];
  I32 signs[kSpan / 4][kPanels], corrections[8][kPanels];  // see kSignsApart
  int offset;                                              // see kDotOffset
  bool usable;                                             // by tiles: see kInterleaved
#if defined(TREADLE_ROW_PAIRS)
  Octets octets[kSpan / 8][kPanels];  // the quads again, two by two
#endif
};

struct StripScratch {
  UnpackedStorage unpacked;
  alignas(64) uint8_t packed[kSpan * kStrip * sizeof(float)];  // a span from a matrix's file
};

void pack_strip(const Matrix& source, int strip, uint8_t* packed);

// `input` is the rows in the matrix's encoding, as [span][row].
void multiply_strip(const Matrix& matrix, int strip, const void* input, int rows, StripSums* sums,
                    StripScratch& scratch);

// Gives one row's weights, rounded as the format's definition rounds them.
void decode_row(const Matrix& matrix, int row, float* to, StripScratch& scratch);

}  // namespace treadle::TREADLE_ISA
