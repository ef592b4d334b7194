// The K types put 256 weights in a block, and store each group's scale and offset as a small
// integer times a float16 unit that the block shares. Rounding each group's best pair to those
// integers would undo much of its search, so the integers are themselves chosen by the error that
// they give, before and after a least-squares fit of the units.
#pragma once

#include <array>

#include "groups.h"

namespace treadle::quantize {

inline constexpr int kSuperblockSize = 256;

// Group g has scale `scale_unit * scales[g]` and offset `offset_unit * offsets[g]`.
template <class Format>
struct Choice {
  static constexpr int kQuads = kSuperblockSize / Format::kGroupSize / kLanes;
  float scale_unit = 0, offset_unit = 0;
  std::array<Floats, kQuads> scales{}, offsets{};
  float error = 0;

  int scale(int group) const { return static_cast<int>(scales[group / kLanes][group % kLanes]); }
  int offset(int group) const { return static_cast<int>(offsets[group / kLanes][group % kLanes]); }
  float group_scale(int group) const { return scale_unit * scale(group); }
  float group_offset(int group) const { return offset_unit * offset(group); }
  Fit fit(int quad) const { return {scale_unit * scales[quad], offset_unit * offsets[quad]}; }
};

template <class Format, bool Weighted>
class Superblock {
  using Choice = quantize::Choice<Format>;
  static constexpr int kQuads = Choice::kQuads;

 public:
  Superblock(const float* weights, const float* importance) {
    for (int quad = 0; quad < kQuads; ++quad) {
      const int at = quad * kLanes * Format::kGroupSize;
      groups_[quad].load(weights + at, Weighted ? importance + at : nullptr);
      ideal_[quad] = groups_[quad].search();
    }
  }

  Choice choose() const {
    float peak_scale = 0, least_offset = 0;
    for (const Fit& fit : ideal_) {
      for (int lane = 0; lane < kLanes; ++lane) {
        if (std::abs(fit.scale[lane]) > std::abs(peak_scale)) peak_scale = fit.scale[lane];
        least_offset = std::min(least_offset, fit.offset[lane]);
      }
    }
    constexpr float kWidest = Format::kLowScale < 0 ? Format::kLowScale : Format::kHighScale;
    const Choice first = with_units(peak_scale / kWidest, least_offset / Format::kHighScale);
    const Choice second = with_refitted_units(first);
    return second.error < first.error ? second : first;
  }

  void encode(const Choice& choice, uint8_t* codes) const {
    for (int quad = 0; quad < kQuads; ++quad) {
      groups_[quad].encode(choice.fit(quad), codes + quad * kLanes * Format::kGroupSize);
    }
  }

 private:
  // Small weights have units among float16's subnormals, where rounding down would clip them.
  static float storable(float unit) {
    if (std::abs(unit) >= 0x1p-14f) return round_to_half(unit);
    return std::copysign(std::ceil(std::abs(unit) / kSmallestHalf) * kSmallestHalf, unit);
  }

  static Floats nearest_integer(Floats a) {
    return round_within(a, splat(Format::kLowScale), splat(Format::kHighScale));
  }

  // Tries the integers around each group's ideal scale and offset.
  Choice with_units(float scale_unit, float offset_unit) const {
    Choice choice{storable(scale_unit), storable(offset_unit)};
    const Floats scale_step = splat(choice.scale_unit), offset_step = splat(choice.offset_unit);
    for (int quad = 0; quad < kQuads; ++quad) {
      const Fit& ideal = ideal_[quad];
      Fit best;
      for (float aside : {0.0f, -1.0f, 1.0f}) {
        const Floats scale = scale_step * nearest_integer(ratio(ideal.scale, scale_step) + aside);
        if constexpr (Format::kHasOffset) {
          // The offset follows the scale, so that the middle of the levels stays where it was.
          const Floats offset = ideal.offset + (ideal.scale - scale) * (Format::Levels::kHigh / 2);
          for (float side : {-0.5f, 0.5f}) {
            const Floats steps = nearest_integer(ratio(offset, offset_step) + side);
            best.keep_better(groups_[quad].measure(scale, offset_step * steps));
          }
        } else {
          best.keep_better(groups_[quad].measure(scale, Floats{}));
        }
      }
      choice.scales[quad] = nearest_integer(ratio(best.scale, scale_step));
      choice.offsets[quad] = nearest_integer(ratio(best.offset, offset_step));
      choice.error += sum(best.error);
    }
    return choice;
  }

  // With all integers held, a weight is scale_unit * a + offset_unit * b: a linear fit.
  Choice with_refitted_units(const Choice& choice) const {
    double aa = 0, ab = 0, bb = 0, ra = 0, rb = 0;
    for (int quad = 0; quad < kQuads; ++quad) {
      const Fit fit = choice.fit(quad);
      const Sums s = groups_[quad].sums(fit.scale, fit.offset);
      const Floats scales = choice.scales[quad], offsets = choice.offsets[quad];
      aa += sum(scales * scales * s.qq);
      ab += sum(scales * offsets * s.q);
      bb += sum(offsets * offsets * s.n);
      ra += sum(scales * s.rq);
      rb += sum(offsets * s.r);
    }
    // Adding 1 keeps the system solvable when a block has no offsets, or no scales.
    aa += 1;
    bb += 1;
    const double determinant = aa * bb - ab * ab;
    return with_units(choice.scale_unit + static_cast<float>((ra * bb - rb * ab) / determinant),
                      choice.offset_unit + static_cast<float>((rb * aa - ra * ab) / determinant));
  }

  std::array<Groups<Format, Weighted>, kQuads> groups_;
  std::array<Fit, kQuads> ideal_;
};

}  // namespace treadle::quantize
