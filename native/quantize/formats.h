// The GGUF types that can be written.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "../runtime/matrix.h"
#include "rounding.h"

namespace treadle::quantize {

struct Quantizer {
  TypeInfo type;
  // Blocks are independent. Weights must be finite and within float16's range.
  void (*run)(const float* weights, size_t blocks, uint8_t* out);
  // Chooses a matrix's scales, given the importance of each column.
  std::unique_ptr<Rounding> (*begin)(const float* weights, const float* importance, size_t rows,
                                     size_t columns);
};

std::span<const Quantizer> quantizers();

}  // namespace treadle::quantize
