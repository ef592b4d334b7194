// Chooses the scales and codes of whole blocks, for either shape of type.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>
#include <vector>

#include "groups.h"
#include "rounding.h"
#include "superblock.h"

namespace treadle::quantize {

template <class Format>
concept HasSuperblocks = requires { Format::kHighScale; };

template <class Format>
inline constexpr int kBlockSize = HasSuperblocks<Format> ? kSuperblockSize : Format::kGroupSize;

// The scales of a block that is one group.
struct LoneGroup {
  float scale, offset;

  float group_scale(int) const { return scale; }
  float group_offset(int) const { return offset; }
};

// Calls `take(scales, codes)` for each block. If `Weighted`, each weight has an `importance`.
template <class Format, bool Weighted>
void fit_blocks(const float* weights, const float* importance, size_t blocks, auto take) {
  constexpr int kSize = kBlockSize<Format>;
  if constexpr (HasSuperblocks<Format>) {
    for (size_t at = 0; at < blocks * kSize; at += kSize) {
      const Superblock<Format, Weighted> block(weights + at, Weighted ? importance + at : nullptr);
      const auto choice = block.choose();
      std::array<uint8_t, kSize> codes;
      block.encode(choice, codes.data());
      take(choice, codes.data());
    }
  } else {
    for (size_t first = 0; first < blocks; first += kLanes) {
      const size_t count = std::min<size_t>(kLanes, blocks - first);
      std::array<float, kLanes * kSize> padded{}, padded_importance;
      std::copy_n(weights + first * kSize, count * kSize, padded.begin());
      if constexpr (Weighted) {
        padded_importance.fill(1);
        std::copy_n(importance + first * kSize, count * kSize, padded_importance.begin());
      }
      Groups<Format, Weighted> groups;
      groups.load(padded.data(), padded_importance.data());
      const Fit ideal = groups.search();
      const Fit fit{round_to_half(ideal.scale), round_to_half(ideal.offset)};
      std::array<uint8_t, kLanes * kSize> codes;
      groups.encode(fit, codes.data());
      for (size_t lane = 0; lane < count; ++lane) {
        take(LoneGroup{fit.scale[lane], fit.offset[lane]}, &codes[lane * kSize]);
      }
    }
  }
}

// Each lane is a row, and a tile of rows goes through the columns together.
template <class Format, class Writer>
class RoundingOf final : public Rounding {
  static constexpr int kVectors = 8, kTile = kVectors * kLanes;
  static constexpr int kBlockGroups = kBlockSize<Format> / Format::kGroupSize;
  using Scales = std::conditional_t<HasSuperblocks<Format>, Choice<Format>, LoneGroup>;
  using Tile = std::array<Floats, kVectors>;

 public:
  RoundingOf(const float* weights, const float* importance, size_t rows, size_t columns)
      : rows_(rows),
        columns_(columns),
        tiles_((rows + kTile - 1) / kTile),
        codes_(tiles_ * columns * kTile),
        grids_(tiles_ * (columns / Format::kGroupSize)) {
    blocks_.reserve(rows * columns / kBlockSize<Format>);
    for (size_t row = 0; row < rows; ++row) {
      size_t column = 0;
      const auto keep = [&](const Scales& scales, const uint8_t* codes) {
        blocks_.push_back(scales);
        for (int group = 0; group < kBlockGroups; ++group) {
          Grid& to = grid(row / kTile, column + group * Format::kGroupSize);
          to.scale[row % kTile / kLanes][row % kLanes] = scales.group_scale(group);
          to.offset[row % kTile / kLanes][row % kLanes] = scales.group_offset(group);
        }
        for (int i = 0; i < kBlockSize<Format>; ++i) codes_[place(row, column++)] = codes[i];
      };
      fit_blocks<Format, true>(weights + row * columns, importance, columns / kBlockSize<Format>,
                               keep);
    }
  }

  void round(std::span<const int32_t> columns, const float* feedback, float* weights,
             float* shifts) override {
    const size_t size = columns.size();
    const typename Format::Levels levels;
    std::vector<Tile> errors(size);
    for (size_t first = 0; first < rows_; first += kTile) {
      const size_t bytes = std::min<size_t>(kTile, rows_ - first) * sizeof(float);
      for (size_t j = size; j-- > 0;) {
        Tile weight{}, shift{}, fed{};
        for (size_t i = j + 1; i < size; ++i) {
          for (int v = 0; v < kVectors; ++v) fed[v] += feedback[i * size + j] * errors[i][v];
        }
        std::memcpy(&weight, weights + j * rows_ + first, bytes);
        std::memcpy(&shift, shifts + j * rows_ + first, bytes);
        const auto& [scale, offset] = grid(first / kTile, columns[j]);
        uint8_t* codes = &codes_[place(first, columns[j])];
        for (int v = 0; v < kVectors; ++v) {
          const Floats target = weight[v] + shift[v] + fed[v];
          const Floats steps = ratio(target - offset[v], scale[v]), code = levels.code(steps);
          const Floats rounded = scale[v] * levels.nearest(steps) + offset[v];
          for (int lane = 0; lane < kLanes; ++lane) *codes++ = static_cast<uint8_t>(code[lane]);
          errors[j][v] = weight[v] - rounded;
          shift[v] = target - rounded;
        }
        std::memcpy(weights + j * rows_ + first, &errors[j], bytes);
        std::memcpy(shifts + j * rows_ + first, &shift, bytes);
      }
    }
  }

  void write(uint8_t* out) const override {
    Writer writer{out};
    auto scales = blocks_.begin();
    for (size_t row = 0; row < rows_; ++row) {
      for (size_t column = 0; column < columns_;) {
        std::array<uint8_t, kBlockSize<Format>> codes;
        for (uint8_t& code : codes) code = codes_[place(row, column++)];
        Format::write(writer, *scales++, codes.data());
      }
    }
  }

 private:
  struct Grid {
    Tile scale, offset;
  };

  Grid& grid(size_t tile, size_t column) {
    return grids_[(tile * columns_ + column) / Format::kGroupSize];
  }

  size_t place(size_t row, size_t column) const {
    return (row / kTile * columns_ + column) * kTile + row % kTile;
  }

  size_t rows_, columns_, tiles_;
  std::vector<uint8_t> codes_;  // [tiles][columns][rows of a tile]
  std::vector<Grid> grids_;     // [tiles][groups]
  std::vector<Scales> blocks_;  // [rows][blocks]
};

}  // namespace treadle::quantize
