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

// Packs the columns [first, first + count) of one strip. Edges are filled with zero bytes, which
// are zero weights in every format.
inline void pack_columns(PackBlock* pack, const Matrix& source, int strip, int first, int count,
                         uint8_t* to) {
  const size_t stride = source.row_bytes(), bytes = info(source.type).block_bytes;
  const int size = info(source.type).block_size;
  const int rows = std::min(kStrip, source.rows - strip * kStrip);
  const uint8_t* first_row = source.data + size_t(strip) * kStrip * stride;
  size_t offset = first / size * bytes;
  for (int done = 0; done < count; done += size, offset += bytes, to += bytes * kStrip) {
    const uint8_t* coming = first_row + (stride + offset) * kStrip;
    if (rows == kStrip && offset + std::max<size_t>(bytes, 16) <= stride) {
      pack(first_row + offset, stride, to, coming);
    } else {
      uint8_t padded[kStrip][kMostBlockBytes] = {};
      for (int row = 0; row < rows; ++row) {
        std::memcpy(padded[row], first_row + row * stride + offset,
                    std::min(bytes, stride - offset));
      }
      pack(padded[0], kMostBlockBytes, to, coming);
    }
  }
}

}  // namespace treadle::TREADLE_ISA
