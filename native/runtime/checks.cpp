#include "runtime/checks.h"

#include <utility>

#include "runtime/require.h"

namespace treadle {
namespace {

bool absent_or(Floats floats, int size) { return !floats.data || floats.size == size; }

}  // namespace

void Requirements::add(const Op& op) {
  std::visit([this](const auto& each) { check(each); }, op);
}

void Requirements::fits(const Buffer& buffer, Rows rows, int width) const {
  require(buffer.capacity >= max_rows_, "a buffer has too few rows");
  require(buffer.rows == rows && buffer.width == width && width > 0,
          "a buffer has the wrong shape");
}

void Requirements::multiplies(const Matrix& matrix, int rows, int columns, int inputs_per_row) {
  require(matrix.rows == rows && matrix.columns == columns, "a matrix does not fit its buffers");
  require(!matrix.int16, "this op takes no int16 matrix");
  const size_t inputs = size_t(max_rows_) * inputs_per_row;
  require(inputs * matrix.strips() <= INT_MAX, "too many rows for a product");
  size_t& spans = encoded_spans[int(info(matrix.type).encoding)];
  spans = std::max(spans, inputs * ceil_div(columns, kSpan));
}

void Requirements::projects(const Projection& projection, int rows, int columns,
                            int inputs_per_row) {
  multiplies(projection.matrix, rows, columns, inputs_per_row);
  require(absent_or(projection.bias, rows), "a bias has the wrong size");
}

void Requirements::keeps_state(const Buffer& buffer, int64_t width) {
  require(buffer.width == width, "a state has the wrong size");
  states = std::min(states, buffer.capacity);
}

void Requirements::check(const Norm& norm) const {
  require(norm.weight.size > 0 && absent_or(norm.bias, norm.weight.size),
          "a norm has the wrong size");
}

void Requirements::check(const EmbedOp& op) {
  fits(op.output, Rows::kTokens, op.table.columns);
  require(!op.table.int16, "this op takes no int16 matrix");
  int& limit = op.by == Lookup::kPosition ? positions : tokens;
  limit = std::min(limit, op.table.rows);
  require(unsigned(op.supplied_as.value_or(0)) < unsigned(op.table.rows), "no such token");
}

void Requirements::check(const NormOp& op) {
  check(op.norm);
  const int whole = op.input.width / op.norm.weight.size * op.norm.weight.size;
  for (const Buffer& each : {op.input, op.output}) fits(each, op.input.rows, whole);
}

void Requirements::check(const LinearOp& op) {
  const size_t parts = op.gate ? 2 : 1;
  require(!op.outputs.empty() && op.projections.size() == op.outputs.size() * parts,
          "wrong number of outputs");
  require(op.outputs.size() == 1 || !(op.gate || op.residual), "only one output can be fused");
  if (op.norm) check(*op.norm);
  fits(op.input, op.input.rows, op.norm ? op.norm->weight.size : op.input.width);
  if (op.residual) fits(*op.residual, op.input.rows, op.outputs[0].width);
  for (size_t i = 0; i < op.projections.size(); ++i) {
    const int rows = op.projections[i].matrix.rows;
    fits(op.outputs[i / parts], op.input.rows, rows);
    Projection projection = op.projections[i];  // in int16, it needs no more room than in floats
    const bool int16 = std::exchange(projection.matrix.int16, false);
    require(int16 == op.projections[0].matrix.int16 && (projection.matrix.packed || !int16),
            "int16 matrices must be packed, and share an input with no others");
    projects(projection, rows, op.input.width);
  }
}

void Requirements::check(const AdaptOp& op) {
  require(op.adapters && !op.outputs.empty() && op.sites.size() == op.outputs.size() &&
              all_below(op.sites, int(op.adapters->shapes.size())),
          "no such site");
  const Rows rows = op.input ? op.input->rows : Rows::kTokens;
  for (size_t i = 0; i < op.sites.size(); ++i) {
    const auto [outputs, inputs] = op.adapters->shapes[op.sites[i]];
    fits(op.outputs[i], rows, outputs);
    if (op.input) {
      fits(*op.input, rows, inputs);
    } else {
      tokens = std::min(tokens, inputs);
    }
  }
}

void Requirements::check(const HeadLinearOp& op) {
  const int heads = int(op.matrices.size());
  require(heads > 0, "there are no heads");
  for (const Buffer& each : {op.input, op.output})
    fits(each, op.input.rows, each.width / heads * heads);
  for (const Matrix& each : op.matrices)
    multiplies(each, op.output.width / heads, op.input.width / heads, heads);
}

void Requirements::check(const ActivateOp& op) {
  fits(op.input, op.output.rows, op.input.width == 1 ? 1 : op.output.width);
  for (const Buffer& each : {op.output, op.factor.value_or(op.output)})
    fits(each, op.output.rows, op.output.width);
}

void Requirements::check(const ColumnsOp& op) {
  for (const Buffer& each : op.inputs) fits(each, op.output.rows, each.width);
  int64_t width = 0;
  for (const auto& [input, first, count] : op.runs) {
    require(size_t(input) < op.inputs.size() && first >= 0 && count >= 0 &&
                count <= op.inputs[input].width - first,
            "no such columns");
    width += count;
  }
  fits(op.output, op.output.rows, int(std::min<int64_t>(width, INT_MAX)));
}

void Requirements::check(const ArithmeticOp& op) {
  fits(op.output, op.output.rows, op.output.width);
  for (const Operand& each : {op.left, op.right}) {
    if (const auto* buffer = std::get_if<Buffer>(&each)) {
      fits(*buffer, op.output.rows, buffer->width == 1 ? 1 : op.output.width);
    } else {
      const int size = std::get<Floats>(each).size;
      require(size == 1 || size == op.output.width, "a constant has the wrong size");
    }
  }
}

void Requirements::check(const SelectOp& op) {
  fits(op.input, Rows::kTokens, op.input.width);
  fits(op.output, Rows::kLogits, op.output.width / op.input.width * op.input.width);
  merged_rows = std::max(merged_rows, op.output.width / op.input.width);
}

void Requirements::check(const AnglesOp& op) {
  fits(op.output, Rows::kTokens, 2 * op.frequencies.size);
  require(op.axes.size() == size_t(op.frequencies.size) && all_below(op.axes, kAxes), "bad axes");
}

void Requirements::check(const PositionScaleOp& op) {
  fits(op.output, Rows::kTokens, 1);
  require(op.period > 0, "bad period");
}

void Requirements::check(const RopeOp& op) {
  for (const Buffer& each : {op.input, op.output}) fits(each, op.input.rows, op.input.width);
  fits(op.angles, op.input.rows, op.angles.width / 2 * 2);
  require(op.angles.width <= op.head_dim && op.input.width % op.head_dim == 0, "bad head size");
}

void Requirements::check(const AttentionOp& op) {
  const KvCache& cache = op.cache;
  const int key_width = cache.heads * cache.head_dim;
  require(key_width > 0, "a cache has no heads");
  if (op.key) fits(*op.key, Rows::kTokens, key_width);
  const Rows rows = op.key || !op.causal ? Rows::kTokens : op.query.rows;
  logit_runs |= rows == Rows::kLogits;
  fits(op.query, rows, op.heads_per_kv_head() * key_width);
  const int heads = op.query.width / cache.head_dim;
  fits(op.output, rows, heads * cache.value_dim);
  require(op.value.has_value() == (op.key && !cache.latent), "a key and its value come together");
  if (op.value) fits(*op.value, Rows::kTokens, cache.heads * cache.value_dim);
  require(op.window >= 0 && absent_or(op.alibi_slopes, heads), "bad window or slopes");
  require(op.soft_cap >= 0 && absent_or(op.sinks, heads), "bad soft cap or sinks");
  require(!op.distance_bias.data || op.distance_bias.size / heads >= kLanes, "bad distance bias");
  require(op.causal || !op.lookahead, "only causal attention can look ahead");
  require(absent_or(op.key_offset, key_width) && absent_or(op.key_scale, key_width),
          "bad key offset or scale");
  require(size_t(op.table) < pages_.size(), "no such block table");
  require(cache.tiles >= ceil_div(pages_[op.table] * page_size_, kLanes), "the cache is too small");
  require(int64_t(max_rows_) * heads <= INT_MAX, "too many queries");
  integers = std::max(integers, size_t(max_rows_) + 1);
}

void Requirements::check(const Int16AttentionOp& op) {
  require(0 < op.head_dim && op.head_dim <= kInt16Span, "bad head size");
  for (const Buffer& each : {op.key, op.value})
    fits(each, Rows::kTokens, op.key.width / op.head_dim * op.head_dim);
  for (const Buffer& each : {op.query, op.output})
    fits(each, Rows::kTokens, op.query.width / op.key.width * op.key.width);
  require(int64_t(max_rows_) * (op.query.width / op.head_dim) <= INT_MAX, "too many queries");
  integers = std::max(integers, size_t(max_rows_) + 1);
}

void Requirements::check(const RouteOp& op) {
  fits(op.logits, op.logits.rows, std::min(op.logits.width, kMaxExperts));
  fits(op.output, op.logits.rows, op.output.width / 2 * 2);
  require(op.groups > 0 && op.logits.width % op.groups == 0 && absent_or(op.bias, op.logits.width),
          "bad groups or bias");
  require(absent_or(op.expert_scales, op.logits.width), "bad scales of experts");
}

void Requirements::check(const MixtureOp& op) {
  for (const Buffer& each : {op.input, op.output}) fits(each, op.input.rows, each.width);
  const int chosen = op.routes.width / 2;
  fits(op.routes, op.input.rows, 2 * chosen);
  const size_t routed = size_t(max_rows_) * chosen;
  require(size_t(std::min(op.hidden.capacity, op.results.capacity)) >= routed,
          "a buffer has too few rows");
  require(!op.experts.empty() && op.results.width == op.output.width, "bad experts");
  for (const auto& [gate, up, down, order] : op.experts) {
    const auto is_input = [&](int column) { return column >= 0 && column < op.input.width; };
    require(order.empty() ||
                (order.size() == size_t(op.input.width) && op.input.width <= op.results.width &&
                 std::all_of(order.begin(), order.end(), is_input)),
            "bad input order");
    require(gate || std::holds_alternative<Activation>(op.activation), "an expert has no gate");
    for (const Projection& each : {gate.value_or(up), up})
      projects(each, op.hidden.width, op.input.width, chosen);
    projects(down, op.output.width, op.hidden.width, chosen);
  }
  integers = std::max(integers, op.experts.size() + 1 + 3 * routed);
}

void Requirements::check(const ConvolveOp& op) {
  for (const Buffer& each : {op.input, op.output}) fits(each, Rows::kTokens, op.input.width);
  require(op.weight.size > 0 && op.weight.size % op.input.width == 0, "bad taps");
  require(absent_or(op.bias, op.input.width), "a bias has the wrong size");
  keeps_state(op.states, op.weight.size - op.input.width);
}

void Requirements::check(const DeltaRuleOp& op) {
  for (const Buffer& each : {op.a, op.b}) fits(each, Rows::kTokens, op.decay_rate.size);
  const int heads = op.value_heads(), dim = op.value_dim();
  require(op.decay_bias.size == heads && op.key_heads > 0 && heads % op.key_heads == 0,
          "bad heads");
  require(op.key_dim > 0 && std::max(op.key_dim, dim) <= kMaxDeltaDim && heads <= 1 << 14,
          "bad head size");
  fits(op.output, Rows::kTokens, heads * dim);
  fits(op.qkv, Rows::kTokens, 2 * op.key_heads * op.key_dim + heads * dim);
  keeps_state(op.states, int64_t(heads) * op.key_dim * round_up(dim, kLanes));
}

void Requirements::check(const ScanOp& op) {
  fits(op.steps, Rows::kTokens, op.decay_rate.size);
  const int heads = op.heads(), dim = op.head_dim();
  require(op.step_bias.size == heads && op.skip.size == heads && op.groups > 0 &&
              heads % op.groups == 0,
          "bad heads");
  require(op.state_dim > 0 && std::max(op.state_dim, dim) <= kMaxDeltaDim && heads <= 1 << 14,
          "bad head size");
  fits(op.output, Rows::kTokens, heads * dim);
  fits(op.xbc, Rows::kTokens, heads * dim + 2 * op.groups * op.state_dim);
  keeps_state(op.states, int64_t(heads) * op.state_dim * round_up(dim, kLanes));
}

}  // namespace treadle
