// The GGUF types that can be written.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "../runtime/matrix.h"

namespace treadle::quantize {

struct Quantizer {
  TypeInfo type;
  // Blocks are independent. Weights must be finite and within float16's range.
  void (*run)(const float* weights, size_t blocks, uint8_t* out);
};

std::span<const Quantizer> quantizers();

}  // namespace treadle::quantize
