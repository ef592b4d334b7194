// What a program is made of: plain structs over memory that Python owns.
#pragma once

#include <optional>
#include <tuple>
#include <variant>
#include <vector>

#include "runtime/adapters.h"
#include "runtime/kv_cache.h"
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

// An RMS norm or, if centred, a layer norm, of each run of features as long as the weight.
struct Norm {
  Floats weight, bias;
  float eps;
  bool centered;
};

// What indexes an embedding table. A step gives a token as `~token` if the caller has already put
// its embedding in place: kUnsuppliedToken then leaves that row alone, and kToken looks it up.
enum class Lookup { kToken, kUnsuppliedToken, kPosition };

struct EmbedOp {
  Matrix table;
  Lookup by;
  Buffer output;
  std::optional<int> supplied_as = {};  // the row that kToken takes for such a token instead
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

enum class Activation { kSilu, kGelu, kGeluTanh, kRelu, kRelu2, kSigmoid, kTanh };

// Several products of one input, with what comes before and after them folded in.
struct LinearOp {
  Buffer input;
  std::optional<Norm> norm;
  std::vector<Projection> projections;
  std::optional<Activation> gate;  // two projections give one output, gate(first) * second
  std::optional<Buffer> residual;
  std::vector<Buffer> outputs;
};

// Updates, in place, the rows of products that have an adapter. With no input, those of a lookup.
struct AdaptOp {
  std::optional<Buffer> input;
  std::vector<Buffer> outputs;
  std::vector<int> sites;  // of each output's matrix
  const AdapterRows* adapters;
};

// Each head of the input times a matrix of its own.
struct HeadLinearOp {
  Buffer input;
  std::vector<Matrix> matrices;
  Buffer output;
};

// function(input) * factor. An input of width 1 scales the whole row.
struct ActivateOp {
  Buffer input;
  Activation function;
  std::optional<Buffer> factor;
  Buffer output;
};

struct ColumnsOp {
  std::vector<Buffer> inputs;
  std::vector<std::tuple<int, int, int>> runs;  // which input, its first column, how many
  Buffer output;
};

enum class Operator { kAdd, kSubtract, kMultiply, kDivide, kMinimum, kMaximum };

// Activations, or a constant that is the same in every row. One of width 1 stands for all columns.
using Operand = std::variant<Buffer, Floats>;

struct ArithmeticOp {
  Operand left;
  Operator operation;
  Operand right;
  Buffer output;
};

// Keeps the logit rows. A wider output takes the rows that follow each of them too.
struct SelectOp {
  Buffer input, output;
};

// Each row gets the cosines, then the sines, of its rotary position.
struct AnglesOp {
  Floats frequencies;
  std::vector<int> axes;  // of the position, for each frequency
  float magnitude;
  Buffer output;
};

// Each row gets 1 + beta * log(1 + position / period), with the quotient rounded down.
struct PositionScaleOp {
  float beta;
  int period;
  Buffer output;
};

struct RopeOp {
  Buffer input, angles;
  int head_dim;
  bool interleaved;
  Buffer output;
};

// Stores the step's keys and values, then attends. With no value, the cache holds latents. With no
// key either, an earlier op has stored them, and the queries may be the logit rows alone.
struct AttentionOp {
  Buffer query;
  std::optional<Buffer> key, value;
  KvCache cache;
  int table;  // which of a sequence's block tables has this cache's pages
  float scale;
  int window;   // the positions that a query sees up to its own, or 0 for all
  bool causal;  // if not, it sees as far ahead as back
  Floats alibi_slopes;
  float alibi_factor;
  Floats key_offset, key_scale;  // stored: (key - offset) * scale. Queries are divided by the scale
  Buffer output;
  float soft_cap = 0;      // scores become cap * tanh(score / cap), unless it is 0
  Floats sinks = {};       // for each head, one more score in the softmax, which has no value
  bool lookahead = false;  // a query also sees as many later positions as the step says
  // [heads][distances], added to scores: the middle one where key and query have one position.
  // The kLanes at each end are equal, and stand for all that are further.
  Floats distance_bias = {};

  int heads_per_kv_head() const { return query.width / (cache.heads * cache.head_dim); }
};

// Every row attends to its whole sequence, with int16 products and no cache.
struct Int16AttentionOp {
  Buffer query, key, value;
  int head_dim;  // at most kInt16Span
  float scale;
  Buffer output;
};

constexpr int kMaxExperts = 4096;

// Gives each row its chosen experts' numbers, then their weights.
struct RouteOp {
  Buffer logits;
  Floats bias;
  bool sigmoid;
  int groups, top_groups, ranked_by;
  bool normalize;
  float scale;
  Buffer output;
  Floats expert_scales = {};  // multiply the final weights
  float epsilon = 1e-20f;     // is added to the sum that normalises them
};

// down(f(gate) * up) or, with no gate, down(f(up)).
struct Expert {
  std::optional<Projection> gate;
  Projection up, down;
  std::vector<int> input_order = {};  // if any, the input that each column of gate and up takes
};

// g * sigmoid(alpha * g) * (u + 1), where the gate g is at most `limit`, and u is within it.
struct ClampedSwiglu {
  float limit, alpha;
};

struct MixtureOp {
  Buffer input, routes;
  std::vector<Expert> experts;
  Buffer hidden, results;  // scratch, with a row for each row's each expert
  Buffer output;
  std::variant<Activation, ClampedSwiglu> activation = Activation::kSilu;
};

// A recurrent op's `states` has a row for each state slot.
struct ConvolveOp {
  Buffer input;
  Floats weight;  // [taps][channels]
  Buffer states;  // [taps - 1][channels]: the last inputs, oldest first
  Buffer output;
  Floats bias = {};
  bool silu = true;
};

constexpr int kMaxDeltaDim = 256;

struct DeltaRuleOp {
  Buffer qkv, a, b;
  int key_heads, key_dim;
  bool tiled;  // value head j uses key head j % key_heads, and not j / their ratio
  Floats decay_rate, decay_bias;
  Buffer states;  // [value head][key feature][value feature, padded to whole vectors]
  Buffer output;

  int value_heads() const { return a.width; }
  int value_dim() const { return output.width / a.width; }
};

// Mamba-2's selective scan. Heads that are neighbours share a group's B and C.
struct ScanOp {
  Buffer xbc, steps;  // x, B and C side by side; each head's time step, before its bias
  int groups, state_dim;
  Floats decay_rate, step_bias, skip;
  float least_step, most_step;
  Buffer states;  // [head][state feature][head feature, padded to whole vectors]
  Buffer output;

  int heads() const { return steps.width; }
  int head_dim() const { return output.width / steps.width; }
};

using Op =
    std::variant<EmbedOp, NormOp, LinearOp, HeadLinearOp, ActivateOp, ColumnsOp, ArithmeticOp,
                 SelectOp, AnglesOp, RopeOp, AttentionOp, RouteOp, MixtureOp, ConvolveOp,
                 DeltaRuleOp, ScanOp, PositionScaleOp, Int16AttentionOp, AdaptOp>;

constexpr int kAxes = 3;

// One request's share of a step.
struct Sequence {
  int first_row, count;
  int start;                             // the cache index of its first row
  std::vector<std::vector<int>> tables;  // its pages in each group of caches
  int state;                             // its slot in the recurrent ops
  int kept;  // how many of its rows advance that state; the rest are drafts
};

struct Step {
  std::vector<int> tokens;
  std::vector<int> positions;           // [one axis, or kAxes][row]: rotary, not cache indices
  std::vector<std::vector<int>> slots;  // [table][row]: where a key and its value go
  std::vector<int> logit_rows;
  std::vector<int> lookahead;  // [row]: the later rows of its sequence that it sees. Empty if none
  std::vector<Sequence> sequences;
  std::vector<Sequence> logit_runs;  // consecutive logit rows as sequences, if an op needs them
  int page_size;

  int count(Rows rows) const {
    return static_cast<int>(rows == Rows::kTokens ? tokens.size() : logit_rows.size());
  }
  const std::vector<Sequence>& runs(Rows rows) const {
    return rows == Rows::kTokens ? sequences : logit_runs;
  }
  int ahead(Rows rows, int row) const {
    return lookahead.empty() ? 0 : lookahead[rows == Rows::kTokens ? row : logit_rows[row]];
  }
  int position(int axis, int row) const {
    return positions[positions.size() == tokens.size() ? row : axis * tokens.size() + row];
  }
  int slot(std::span<const int> pages, int index) const {
    return pages[index / page_size] * page_size + index % page_size;
  }
};

}  // namespace treadle
