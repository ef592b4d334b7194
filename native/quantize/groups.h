// A group is a run of weights that share a scale and an offset: weight = scale * level + offset.
// This file finds the pair with the least squared error, for four groups at once, one in each lane.
// With an importance for each weight, its squared error counts that many times.
#pragma once

#include <array>
#include <cstdint>

#include "lanes.h"

namespace treadle::quantize {

// Levels that are the integers from Low to High. Codes count from the lowest.
template <int Low, int High>
struct EvenLevels {
  static constexpr float kLow = Low, kHigh = High;
  Floats low = splat(kLow), high = splat(kHigh);

  Floats nearest(Floats a) const { return round_within(a, low, high); }
  Floats code(Floats a) const { return nearest(a) - low; }
};

// IQ4_NL's levels, which lie closer together near zero.
struct BellLevels {
  static constexpr std::array<float, 16> kValues = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                    1,    13,   25,  38,  53,  69,  89,  113};
  static constexpr float kLow = kValues.front(), kHigh = kValues.back();

  Floats nearest(Floats a) const {
    Floats level = splat(kLow);
    for (int i = 1; i < 16; ++i) level += passes(a, i, kValues[i] - kValues[i - 1]);
    return level;
  }

  Floats code(Floats a) const {
    Floats code{};
    for (int i = 1; i < 16; ++i) code += passes(a, i, 1);
    return code;
  }

 private:
  static Floats passes(Floats a, int i, float amount) {
    return a > (kValues[i - 1] + kValues[i]) / 2 ? splat(amount) : Floats{};
  }
};

struct Fit {
  Floats scale{}, offset{};
  Floats error = splat(INFINITY);

  void keep_better(const Fit& other) {
    const auto better = other.error < error;
    scale = better ? other.scale : scale;
    offset = better ? other.offset : offset;
    error = better ? other.error : error;
  }
};

// Sums over a group of its levels q and residuals r. Least squares on residuals, rather than on
// weights, keeps float32 precise enough even at 8 bits.
struct Sums {
  Floats n{}, q{}, qq{}, r{}, rq{}, rr{};
};

// Where a search places a group's outermost weights: `count` places, `step` levels apart, going
// inwards from `beyond` levels outside the last level.
struct Sweep {
  float beyond, step;
  int count;

  constexpr float overshoot(int i) const { return beyond - step * static_cast<float>(i); }

  // The same range in smaller steps.
  constexpr Sweep finer(int more) const {
    return count < 2 ? *this : Sweep{beyond, step * (count - 1) / (count - 1 + more), count + more};
  }
};

template <class Format, bool Weighted>
class Groups {
  using Levels = typename Format::Levels;
  static constexpr int kSize = Format::kGroupSize;
  // A few weights can outweigh the rest, and a finer search finds levels that fall on them.
  static constexpr Sweep kSweep = Format::kSweep.finer(!Weighted ? 0 : Format::kHasOffset ? 1 : 3);

 public:
  // Takes kLanes consecutive groups.
  void load(const float* weights, const float* importance) {
    const auto across = [](const float* a) {
      return Floats{a[0], a[kSize], a[2 * kSize], a[3 * kSize]};
    };
    total_ = splat(Weighted ? 0 : kSize);
    for (int i = 0; i < kSize; ++i) {
      weights_[i] = across(weights + i);
      if constexpr (Weighted) total_ += importance_[i] = across(importance + i);
    }
  }

  // Inlined so that each caller pays only for the sums that it reads.
  [[gnu::always_inline]] Sums sums(Floats scale, Floats offset) const {
    const Floats inverse = ratio(splat(1), scale);
    Sums sums{total_};
    for (int i = 0; i < kSize; ++i) {
      Floats weight = weights_[i];
      if constexpr (Format::kHasOffset) weight -= offset;
      const Floats q = levels_.nearest(weight * inverse), r = weight - scale * q;
      const Floats counted_q = Weighted ? importance_[i] * q : q;
      const Floats counted_r = Weighted ? importance_[i] * r : r;
      sums.q += counted_q;
      sums.qq += counted_q * q;
      sums.r += counted_r;
      sums.rq += counted_r * q;
      sums.rr += counted_r * r;
    }
    return sums;
  }

  Fit measure(Floats scale, Floats offset) const { return {scale, offset, sums(scale, offset).rr}; }

  // Rounds with the given scale and offset, then solves for the best pair for those levels.
  Fit refit(Floats scale, Floats offset) const {
    const Sums s = sums(scale, offset);
    if constexpr (Format::kHasOffset) {
      const Floats n = s.n;
      const Floats free_shift = ratio(s.r * s.qq - s.rq * s.q, n * s.qq - s.q * s.q);
      const Floats shift = min(free_shift, Format::kMaxOffset - offset);
      const Floats rq = s.rq - shift * s.q, stretch = ratio(rq, s.qq);
      return {scale + stretch, offset + shift, s.rr - shift * (2 * s.r - n * shift) - stretch * rq};
    } else {
      const Floats stretch = ratio(s.rq, s.qq);
      return {scale + stretch, offset, s.rr - stretch * s.rq};
    }
  }

  // The error has many local minima, one for each way of rounding, so this refits from many starts.
  Fit search() const {
    Floats least = weights_[0], most = weights_[0];
    for (Floats weight : weights_) {
      least = min(least, weight);
      most = max(most, weight);
    }
    if constexpr (Format::kHasOffset) {
      return sweep_both_ends(least, most);
    } else {
      return sweep_peak(most > -least ? most : least);
    }
  }

  // Writes the codes of all the groups, in the weights' order.
  void encode(const Fit& fit, uint8_t* codes) const {
    const Floats inverse = ratio(splat(1), fit.scale);
    for (int i = 0; i < kSize; ++i) {
      const Floats code = levels_.code((weights_[i] - fit.offset) * inverse);
      for (int lane = 0; lane < kLanes; ++lane) {
        codes[lane * kSize + i] = static_cast<uint8_t>(code[lane]);
      }
    }
  }

 private:
  // The scale's sign is free, so the largest weight can go to either end of the levels.
  Fit sweep_peak(Floats peak) const {
    Fit best;
    for (int i = 0; i < kSweep.count; ++i) {
      best.keep_better(refit(peak / (Levels::kLow - kSweep.overshoot(i)), Floats{}));
    }
    for (int i = 0; i < Format::kMirrorSweep.count; ++i) {
      best.keep_better(refit(peak / (Levels::kHigh + Format::kMirrorSweep.overshoot(i)), Floats{}));
    }
    return best;
  }

  Fit sweep_both_ends(Floats least, Floats most) const {
    least = min(least, splat(Format::kMaxOffset));
    Fit best;
    for (int i = 0; i < kSweep.count; ++i) {
      for (int j = 0; j < kSweep.count; ++j) {
        const float bottom = Levels::kLow - kSweep.overshoot(i);
        const float top = Levels::kHigh + kSweep.overshoot(j);
        const Floats scale = (most - least) / (top - bottom);
        best.keep_better(refit(scale, least - scale * bottom));
      }
    }
    return best;
  }

  Levels levels_;
  std::array<Floats, kSize> weights_, importance_;
  Floats total_;  // of the importance
};

}  // namespace treadle::quantize
