// Weight matrices, and the geometry that the runtime and the kernels agree on.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "weight_types.h"  // X(name, weights in a block, bytes in a block), from weights.py

namespace treadle {

constexpr int kLanes = 16;  // a vector has 16 lanes on every instruction set
constexpr int kStrip = 32;  // matrix rows that are packed together, one to a lane
constexpr int kPanels = kStrip / kLanes;
constexpr int kSpan = 256;       // columns that a product takes at a time
constexpr int kInt16Span = 128;  // the same in int16, where they share a scale

constexpr int ceil_div(int count, int unit) { return (count + unit - 1) / unit; }
constexpr int round_up(int count, int unit) { return ceil_div(count, unit) * unit; }

// How a product wants its input rows.
enum class Encoding { kFloat, kInt8By32, kInt8By256 };
constexpr int kEncodings = 3;

#define X(name, ...) name,
enum class WeightType { TREADLE_WEIGHT_TYPES(X) };
#undef X

struct TypeInfo {
  const char* name;
  int block_size, block_bytes;
  Encoding encoding;
};

// A float "block" is simply 32 weights.
constexpr TypeInfo type_info(const char* name, int size, int bytes) {
  if (size == 1) return {name, 32, 32 * bytes, Encoding::kFloat};
  if (std::string_view(name) == "FP8") return {name, size, bytes, Encoding::kFloat};
  return {name, size, bytes, size == 256 ? Encoding::kInt8By256 : Encoding::kInt8By32};
}

#define X(name, size, bytes) type_info(#name, size, bytes),
inline constexpr TypeInfo kTypeInfo[] = {TREADLE_WEIGHT_TYPES(X)};
#undef X

constexpr const TypeInfo& info(WeightType type) { return kTypeInfo[static_cast<int>(type)]; }

// [rows, columns]: either packed in strips (see kernels/packing.h) or row by row, as in its file.
struct Matrix {
  WeightType type;
  int rows, columns;
  const uint8_t* data;
  bool packed;
  bool int16 = false;  // packing rounds its floats to int16 (see kernels/int16_product.h)

  int strips() const { return ceil_div(rows, kStrip); }
  size_t row_bytes() const {
    return size_t(columns) * info(type).block_bytes / info(type).block_size;
  }
  size_t packed_strip_bytes() const {
    if (int16) return size_t(2 * round_up(columns, 4) + 4 * ceil_div(columns, kInt16Span)) * kStrip;
    return size_t(ceil_div(columns, info(type).block_size)) * info(type).block_bytes * kStrip;
  }
  size_t packed_bytes() const { return strips() * packed_strip_bytes(); }
};

}  // namespace treadle
