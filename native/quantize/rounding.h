// Rounds a matrix a column at a time, so that later columns can make up for earlier ones' errors.
// The scales are chosen first and then held, which lets the columns come in any order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace treadle::quantize {

class Rounding {
 public:
  virtual ~Rounding() = default;

  // Rounds these columns, from the last to the first. `weights` and `shifts` are [columns][rows].
  // Column j is rounded from its weight + its shift + the sum, over i > j, of feedback[i][j] times
  // column i's error. Weights become those errors, and shifts become what rounding took off.
  virtual void round(std::span<const int32_t> columns, const float* feedback, float* weights,
                     float* shifts) = 0;

  // Writes every row's blocks. A column that has not been rounded has its nearest levels.
  virtual void write(uint8_t* out) const = 0;
};

}  // namespace treadle::quantize
