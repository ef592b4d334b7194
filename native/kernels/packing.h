// Turns a file's rows into strips, in which each lane is one output row, so that a product never
// sums across lanes. It is a transposition of 32-bit words and takes no more room than the file:
// a packed block is word 0 of 32 rows, then word 1, ..., then any bytes left over.
#pragma once

#include "kernels/formats.h"

namespace treadle::TREADLE_ISA {

constexpr size_t kMostBlockBytes = 256;  // in one row

template <class F>
constexpr size_t kPackedBlockBytes = F::kBytes * kStrip;
template <class F>
constexpr size_t kPackedSpanBytes = kSpan / F::kSize * kPackedBlockBytes<F>;

// Packs one block of a strip's rows, and meanwhile prefetches as many bytes from `coming`.
template <class F>
TREADLE_TILE void pack_block(const uint8_t* rows, size_t stride, uint8_t* block,
                             const uint8_t* coming) {
  static_assert(F::kBytes <= kMostBlockBytes);
  constexpr int kRest = F::kBytes % 4, kAtOnce = std::min(F::kWords, 4);
  for (int panel = 0; panel < kPanels; ++panel) {
    const uint8_t* from = rows + panel * kLanes * stride;
    uint8_t* to = block + panel * kLanes * 4;
    for (int next = 0; next < F::kWords; next += 4) {
      // The last four may overlap those before, or reach past a block that has fewer.
      const int word = std::min(next, F::kWords - kAtOnce);
      I32 words[4];
      TREADLE_EACH (line, 4) prefetch(coming + (panel * F::kWords + word + line) * 64);
      transpose(from + (F::kRestFirst ? kRest : 0) + word * 4, stride, words);
      TREADLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) store_words(to + (word + i) * kWordStride, words[i]);
    }
    if constexpr (kRest != 0) {
      const uint8_t* rest = from + (F::kRestFirst ? 0 : F::kBytes - kRest);
      uint8_t* last = block + F::kWords * kWordStride + panel * (kRest == 1 ? 1 : kLanes * 2);
      TREADLE_EACH (row, kLanes) std::memcpy(last + 2 * row, rest + row * stride, kRest);
    }
    F::arrange(to);
  }
}

using PackBlock = void(const uint8_t* rows, size_t stride, uint8_t* block, const uint8_t* coming);

// Packs a block that lacks rows or bytes. They are filled with zero bytes, which are zero weights
// in every format.
[[gnu::noinline]] inline void pack_edge(PackBlock* pack, const uint8_t* from, size_t stride,
                                        int rows, size_t bytes, uint8_t* block) {
  uint8_t padded[kStrip][kMostBlockBytes] = {};
  for (int row = 0; row < rows; ++row) std::memcpy(padded[row], from + row * stride, bytes);
  pack(padded[0], kMostBlockBytes, block, block);
}

// Packs the columns [first, first + count) of one strip. It may prefetch its share of the next.
template <class F>
void pack_columns(const Matrix& source, int strip, int first, int count, uint8_t* to,
                  bool prefetches) {
  constexpr size_t kBytes = F::kBytes, kRead = std::max<size_t>(kBytes, 16);
  const size_t stride = size_t(source.columns) * kBytes / F::kSize;
  const int rows = std::min(kStrip, source.rows - strip * kStrip);
  const uint8_t* first_row = source.data + size_t(strip) * kStrip * stride;
  size_t offset = first / F::kSize * kBytes;
  for (int done = 0; done < count; done += F::kSize, offset += kBytes, to += kBytes * kStrip) {
    const uint8_t* from = first_row + offset;
    if (rows == kStrip && offset + kRead <= stride) {
      pack_block<F>(from, stride, to, prefetches ? first_row + (stride + offset) * kStrip : to);
    } else {
      pack_edge(pack_block<F>, from, stride, rows, std::min(kBytes, stride - offset), to);
    }
  }
}

using PackColumns = void(const Matrix& source, int strip, int first, int count, uint8_t* to,
                         bool prefetches);

}  // namespace treadle::TREADLE_ISA
