// treadle._quantize: float32 rows in, GGUF blocks out. Callers bring their own threads.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>

#include <cmath>
#include <memory>
#include <stdexcept>
#include <string>

#include "formats.h"
#include "lanes.h"

namespace nb = nanobind;

namespace treadle::quantize {
namespace {

using Matrix = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Bytes = nb::ndarray<nb::numpy, uint8_t, nb::ndim<2>>;

const Quantizer& find_quantizer(const std::string& name) {
  for (const Quantizer& each : quantizers()) {
    if (name == each.type.name) return each;
  }
  throw std::invalid_argument("there is no quantiser for " + name);
}

// Scales are float16, so its range is the limit. A NaN fails the comparison too.
void check_range(const float* weights, size_t count) {
  size_t fitting = 0;
  for (size_t i = 0; i < count; ++i) fitting += std::abs(weights[i]) <= kLargestHalf;
  if (fitting != count) throw std::invalid_argument("a weight is NaN, infinite or beyond 65504");
}

Bytes quantize(const Matrix& weights, const std::string& type) {
  const Quantizer& quantizer = find_quantizer(type);
  const size_t rows = weights.shape(0), columns = weights.shape(1);
  if (columns % quantizer.type.block_size != 0) {
    throw std::invalid_argument(type + " needs rows that are a multiple of " +
                                std::to_string(quantizer.type.block_size) + " long, not " +
                                std::to_string(columns));
  }
  const size_t row_blocks = columns / quantizer.type.block_size;
  const size_t row_bytes = row_blocks * quantizer.type.block_bytes;
  auto out = std::make_unique<uint8_t[]>(rows * row_bytes);
  {
    nb::gil_scoped_release unlocked;
    check_range(weights.data(), weights.size());
    quantizer.run(weights.data(), rows * row_blocks, out.get());
  }
  nb::capsule owner(out.get(), [](void* data) noexcept { delete[] static_cast<uint8_t*>(data); });
  return Bytes(out.release(), {rows, row_bytes}, owner);
}

}  // namespace
}  // namespace treadle::quantize

NB_MODULE(_quantize, module) {
  module.def("quantize", &treadle::quantize::quantize, nb::arg("weights").noconvert(),
             nb::arg("type"));
}
