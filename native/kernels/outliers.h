// Trained models have a few activations far larger than their neighbours, which would set the step
// of a whole int8 block. So those are taken out of a span before it is rounded, and multiplied in
// float. Which they are depends on that span alone.
#pragma once

#include "kernels/vector.h"

namespace treadle::TREADLE_ISA {

struct Outliers {
  static constexpr int kMost = 7;
  // An outlier is this many times the mean size of the span's values that are not zero. SmolLM2
  // then has one in three or four spans, and a Gaussian has none.
  static constexpr float kRatio = 16;

  uint8_t count, columns[kMost];  // largest first
  float values[kMost];

  // Gives the span with zeros in place of its outliers: itself, or a copy in `spare`.
  const float* take(const float* span, float (&spare)[kSpan]) {
    for (count = 0; count < kMost; ++count) {
      const int column = find(span);
      if (column < 0) break;
      if (count == 0) span = static_cast<float*>(std::memcpy(spare, span, sizeof spare));
      columns[count] = uint8_t(column), values[count] = std::exchange(spare[column], 0.0f);
    }
    return span;
  }

 private:
  // The column of the largest value if it is an outlier, or else -1, as when any is not finite.
  [[gnu::noinline]] static int find(const float* span) {
    F32 peaks = splat(0), sums = splat(0);
    for (int i = 0; i < kSpan; i += kLanes) {
      const F32 sizes = abs(load(span + i));
      peaks = max(peaks, sizes), sums = sums + sizes;
    }
    const float peak = max_lanes(peaks), sum = sum_lanes(sums);
    if (!(peak > sum * (kRatio / kSpan))) return -1;
    int nonzero = 0, column = 0;
    for (int i = 0; i < kSpan; i += kLanes) {
      const F32 sizes = abs(load(span + i));
      nonzero += std::popcount(greater_lanes(sizes, splat(0)));
      if (const auto at_peak = uint16_t(~greater_lanes(splat(peak), sizes)))
        column = i + std::countr_zero(at_peak);
    }
    return peak > sum * (kRatio / float(nonzero)) ? column : -1;
  }
};

}  // namespace treadle::TREADLE_ISA
