// treadle._quantize: float32 rows in, GGUF blocks out. Callers bring their own threads.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <cmath>
#include <memory>
#include <stdexcept>
#include <string>

#include "../runtime/require.h"
#include "formats.h"
#include "lanes.h"

namespace nb = nanobind;

namespace treadle::quantize {
namespace {

using Matrix = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Scratch = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
template <class T>
using Vector = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Bytes = nb::ndarray<nb::numpy, uint8_t, nb::ndim<2>>;

const Quantizer& find_quantizer(const std::string& name, size_t columns) {
  for (const Quantizer& each : quantizers()) {
    if (name != each.type.name) continue;
    if (columns % each.type.block_size == 0) return each;
    throw std::invalid_argument(name + " needs rows that are a multiple of " +
                                std::to_string(each.type.block_size) + " long, not " +
                                std::to_string(columns));
  }
  throw std::invalid_argument("there is no quantiser for " + name);
}

// Scales are float16, so its range is the limit. A NaN fails the comparison too.
void check_range(const float* weights, size_t count) {
  size_t fitting = 0;
  for (size_t i = 0; i < count; ++i) fitting += std::abs(weights[i]) <= kLargestHalf;
  if (fitting != count) throw std::invalid_argument("a weight is NaN, infinite or beyond 65504");
}

// The blocks of a matrix, which `write` fills without the GIL.
Bytes blocks(const TypeInfo& type, size_t rows, size_t columns, auto write) {
  const size_t row_bytes = columns / type.block_size * type.block_bytes;
  auto out = std::make_unique<uint8_t[]>(rows * row_bytes);
  {
    nb::gil_scoped_release unlocked;
    write(out.get());
  }
  nb::capsule owner(out.get(), [](void* data) noexcept { delete[] static_cast<uint8_t*>(data); });
  return Bytes(out.release(), {rows, row_bytes}, owner);
}

Bytes quantize(const Matrix& weights, const std::string& type) {
  const Quantizer& quantizer = find_quantizer(type, weights.shape(1));
  return blocks(quantizer.type, weights.shape(0), weights.shape(1), [&](uint8_t* out) {
    check_range(weights.data(), weights.size());
    quantizer.run(weights.data(), weights.size() / quantizer.type.block_size, out);
  });
}

// A `Rounding` whose arguments are checked.
class CheckedRounding {
 public:
  CheckedRounding(const Matrix& weights, const std::string& type, const Vector<float>& importance)
      : rows_(weights.shape(0)),
        columns_(weights.shape(1)),
        quantizer_(find_quantizer(type, columns_)) {
    const auto is_usable = [](float value) { return value > 0 && value <= kLargestHalf; };
    require(importance.size() == columns_ &&
                std::all_of(importance.data(), importance.data() + columns_, is_usable),
            "each column needs an importance above 0, and at most 65504");
    nb::gil_scoped_release unlocked;
    check_range(weights.data(), weights.size());
    rounding_ = quantizer_.begin(weights.data(), importance.data(), rows_, columns_);
  }

  void round(const Vector<int32_t>& columns, const Matrix& feedback, Scratch weights,
             Scratch shifts) {
    const std::span<const int32_t> which(columns.data(), columns.size());
    const auto fits = [&](const auto& array, size_t width) {
      return array.shape(0) == which.size() && array.shape(1) == width;
    };
    require(fits(feedback, which.size()) && fits(weights, rows_) && fits(shifts, rows_),
            "the arrays do not fit the columns and rows");
    for (const int32_t column : which) require(size_t(column) < columns_, "no such column");
    nb::gil_scoped_release unlocked;
    rounding_->round(which, feedback.data(), weights.data(), shifts.data());
  }

  Bytes bytes() const {
    return blocks(quantizer_.type, rows_, columns_, [&](uint8_t* out) { rounding_->write(out); });
  }

 private:
  size_t rows_, columns_;
  const Quantizer& quantizer_;
  std::unique_ptr<Rounding> rounding_;
};

}  // namespace
}  // namespace treadle::quantize

NB_MODULE(_quantize, module) {
  using treadle::quantize::CheckedRounding, treadle::quantize::Matrix, treadle::quantize::Vector;
  const auto array = [](const char* name) { return nb::arg(name).noconvert(); };
  module.def("quantize", &treadle::quantize::quantize, array("weights"), nb::arg("type"));
  nb::class_<CheckedRounding>(module, "Rounding")
      .def(nb::init<const Matrix&, const std::string&, const Vector<float>&>(), array("weights"),
           nb::arg("type"), array("importance"))
      .def("round", &CheckedRounding::round, array("columns"), array("feedback"), array("weights"),
           array("shifts"))
      .def("blocks", &CheckedRounding::bytes);
}
