// Turns a file's rows into strips, in which each lane is one output row, so that a product never
// sums across lanes. It is a transposition of 32-bit words and takes no more room than the file:
// a packed block is word 0 of 32 rows, then word 1, ..., then any bytes left over.
#pragma once

#include "kernels/formats.h"

namespace treadle::TREADLE_ISA {

template <class F>
constexpr size_t kPackedBlockBytes = F::kBytes * kStrip;
template <class F>
constexpr size_t kPackedSpanBytes = kSpan / F::kSize * kPackedBlockBytes<F>;

// Packs one block of a strip's rows, and meanwhile prefetches as many bytes from `coming`.
template <class F>
TREADLE_TILE void pack_block(const uint8_t* rows, size_t stride, uint8_t* block,
                             const uint8_t* coming) {
  constexpr int kRest = F::kBytes % 4;
  for (int panel = 0; panel < kPanels; ++panel) {
    const uint8_t* from = rows + panel * kLanes * stride;
    uint8_t* to = block + panel * kLanes * 4;
    for (int next = 0; next < F::kWords; next += 4) {
      const int word = std::min(next, F::kWords - 4);  // the last four may overlap those before
      I32 words[4];
      TREADLE_EACH (line, 4) prefetch(coming + (panel * F::kWords + word + line) * 64);
      transpose(from + (F::kRestFirst ? kRest : 0) + word * 4, stride, words);
      TREADLE_UNROLL
      for (int i = 0; i < 4; ++i) store_words(to + (word + i) * kWordStride, words[i]);
    }
    if constexpr (kRest != 0) {
      const uint8_t* rest = from + (F::kRestFirst ? 0 : F::kBytes - kRest);
      uint8_t* last = block + F::kWords * kWordStride + panel * (kRest == 1 ? 1 : kLanes * 2);
      TREADLE_EACH (row, kLanes) std::memcpy(last + 2 * row, rest + row * stride, kRest);
    }
    F::arrange(to);
  }
}

// Packs the columns [first, first + count) of one strip. Edges are filled with zero bytes, which
// are zero weights in every format.
template <class F>
void pack_columns(const Matrix& source, int strip, int first, int count, uint8_t* to) {
  const size_t stride = source.row_bytes();
  const int rows = std::min(kStrip, source.rows - strip * kStrip);
  const uint8_t* next_strip = source.data + size_t(strip + 1) * kStrip * stride;
  for (int column = first; column < first + count; column += F::kSize) {
    const size_t offset = size_t(column / F::kSize) * F::kBytes;
    const uint8_t* from = source.data + size_t(strip) * kStrip * stride + offset;
    const bool whole = rows == kStrip && offset + F::kBytes <= stride;
    uint8_t padded[kStrip][F::kBytes];
    if (!whole) {
      std::memset(padded, 0, sizeof padded);
      for (int row = 0; row < rows; ++row) {
        std::memcpy(padded[row], from + row * stride, std::min<size_t>(F::kBytes, stride - offset));
      }
    }
    pack_block<F>(whole ? from : padded[0], whole ? stride : F::kBytes, to,
                  next_strip + offset * kStrip);
    to += kPackedBlockBytes<F>;
  }
}

}  // namespace treadle::TREADLE_ISA
