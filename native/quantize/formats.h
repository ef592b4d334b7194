// The GGUF types that can be written.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace treadle::quantize {

struct Quantizer {
  std::string_view name;
  size_t block_size;  // weights in a block
  size_t block_bytes;
  // Blocks are independent. Weights must be finite and within float16's range.
  void (*run)(const float* weights, size_t blocks, uint8_t* out);
};

std::span<const Quantizer> quantizers();

}  // namespace treadle::quantize
