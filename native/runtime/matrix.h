// Weight matrices, and the geometry that the runtime and the kernels agree on.
#pragma once

#include <cstddef>
#include <cstdint>

namespace treadle {

constexpr int kLanes = 16;  // a vector has 16 lanes on every instruction set
constexpr int kStrip = 32;  // matrix rows that are packed together, one to a lane
constexpr int kPanels = kStrip / kLanes;
constexpr int kSpan = 256;  // columns that a product takes at a time

constexpr int ceil_div(int count, int unit) { return (count + unit - 1) / unit; }
constexpr int round_up(int count, int unit) { return ceil_div(count, unit) * unit; }

// How a product wants its input rows.
enum class Encoding { kFloat, kInt8By32, kInt8By256 };
constexpr int kEncodings = 3;

// name, weights in a block, bytes in a block, encoding. A float "block" is simply 32 weights.
#define TREADLE_WEIGHT_TYPES(X) \
  X(F32, 32, 128, kFloat)       \
  X(F16, 32, 64, kFloat)        \
  X(BF16, 32, 64, kFloat)       \
  X(Q4_0, 32, 18, kInt8By32)    \
  X(Q4_1, 32, 20, kInt8By32)    \
  X(Q5_0, 32, 22, kInt8By32)    \
  X(Q5_1, 32, 24, kInt8By32)    \
  X(Q8_0, 32, 34, kInt8By32)    \
  X(IQ4_NL, 32, 18, kInt8By32)  \
  X(AWQ32, 32, 20, kInt8By32)   \
  X(AWQ64, 64, 36, kInt8By32)   \
  X(AWQ128, 128, 68, kInt8By32) \
  X(Q2_K, 256, 84, kInt8By256)  \
  X(Q3_K, 256, 110, kInt8By256) \
  X(Q4_K, 256, 144, kInt8By256) \
  X(Q5_K, 256, 176, kInt8By256) \
  X(Q6_K, 256, 210, kInt8By256) \
  X(IQ4_XS, 256, 136, kInt8By256)

#define X(name, ...) name,
enum class WeightType { TREADLE_WEIGHT_TYPES(X) };
#undef X

struct TypeInfo {
  const char* name;
  int block_size, block_bytes;
  Encoding encoding;
};

#define X(name, size, bytes, encoding) {#name, size, bytes, Encoding::encoding},
inline constexpr TypeInfo kTypeInfo[] = {TREADLE_WEIGHT_TYPES(X)};
#undef X

constexpr const TypeInfo& info(WeightType type) { return kTypeInfo[static_cast<int>(type)]; }

// [rows, columns]: either packed in strips (see kernels/packing.h) or row by row, as in its file.
struct Matrix {
  WeightType type;
  int rows, columns;
  const uint8_t* data;
  bool packed;

  int strips() const { return ceil_div(rows, kStrip); }
  size_t row_bytes() const {
    return size_t(columns) * info(type).block_bytes / info(type).block_size;
  }
  size_t packed_strip_bytes() const {
    return size_t(ceil_div(columns, info(type).block_size)) * info(type).block_bytes * kStrip;
  }
  size_t packed_bytes() const { return strips() * packed_strip_bytes(); }
};

}  // namespace treadle
