// What a program is made of: plain structs over memory that Python owns.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "runtime/matrix.h"

namespace treadle {

// The row counts of a step. They are all that changes from one step to the next.
enum class Rows { kTokens, kLogits };

// Activations, [rows, width].
struct Buffer {
  float* data;
  int capacity, width;
  Rows rows;

  float* row(int index) const { return data + size_t(index) * width; }
};

struct Floats {
  const float* data = nullptr;
  int size = 0;
};

struct Norm {
  Floats weight;
  float eps;
};

struct EmbedOp {
  Matrix table;
  Buffer output;
};

struct NormOp {
  Buffer input;
  Norm norm;
  Buffer output;
};

struct Projection {
  Matrix matrix;
  Floats bias;
};

// Several products of one input, with what comes before and after them folded in.
struct LinearOp {
  Buffer input;
  std::optional<Norm> norm;
  std::vector<Projection> projections;
  bool gated;  // two projections give one output, silu(first) * second
  std::optional<Buffer> residual;
  std::vector<Buffer> outputs;
};

// silu(gate) * input
struct GateOp {
  Buffer gate, input, output;
};

struct AddOp {
  Buffer left, right, output;
};

// Keeps the rows that need logits.
struct SelectOp {
  Buffer input, output;
};

// Each row gets the cosines, then the sines, of its rotary position.
struct AnglesOp {
  Floats frequencies;
  float magnitude;
  Buffer output;
};

struct RopeOp {
  Buffer input, angles;
  int head_dim;
  bool interleaved;
  Buffer output;
};

constexpr int kMaxHeadDim = 512;

// One layer's keys and values: [kv head][tile]. A tile holds 16 slots, keys as [feature][slot], so
// that lanes are positions, then values as [slot][feature]. Slot = page * page size + offset.
struct KvCache {
  uint8_t* data;
  int heads, tiles, head_dim;
  bool half;  // f16, or else f32

  int value_width() const { return round_up(head_dim, kLanes); }
  int tile_elements() const { return kLanes * (head_dim + value_width()); }
  template <class Element>
  Element* tile(int head, int index) const {
    return reinterpret_cast<Element*>(data) + (size_t(head) * tiles + index) * tile_elements();
  }
};

// Stores the step's keys and values, then attends causally.
struct AttentionOp {
  Buffer query, key, value;
  KvCache cache;
  float scale;
  Buffer output;
};

using Op =
    std::variant<EmbedOp, NormOp, LinearOp, GateOp, AddOp, SelectOp, AnglesOp, RopeOp, AttentionOp>;

// One request's share of a step.
struct Sequence {
  int first_row, count;
  int start;  // the cache index of its first row
  std::vector<int> pages;
};

struct Step {
  std::vector<int> tokens, positions;  // per row; positions are rotary, not cache indices
  std::vector<int> slots;              // per row: where its key and value go
  std::vector<int> logit_rows;
  std::vector<Sequence> sequences;
  int page_size;

  int count(Rows rows) const {
    return static_cast<int>(rows == Rows::kTokens ? tokens.size() : logit_rows.size());
  }
  int slot(const Sequence& sequence, int index) const {
    return sequence.pages[index / page_size] * page_size + index % page_size;
  }
};

}  // namespace treadle
