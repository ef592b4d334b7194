#include "runtime/program.h"

#include <chrono>
#include <climits>

#include "runtime/require.h"

namespace treadle {

// Never written here, so the system provides a page only when a step first uses it.
uint8_t* Program::Memory::at_least(size_t bytes) {
  if (bytes > size) {
    auto* larger = static_cast<uint8_t*>(std::aligned_alloc(64, bytes));
    if (!larger) throw std::bad_alloc();
    data.reset(larger);
    size = bytes;
  }
  return data.get();
}

Program::Program(Cpu& cpu, int max_rows, int page_size, int pages)
    : cpu_(cpu), max_rows_(max_rows), pages_(pages), vocabulary_(INT_MAX) {
  require(max_rows > 0 && page_size > 0 && pages > 0, "limits must be positive");
  require(int64_t(page_size) * pages <= INT_MAX / 2, "too many slots");
  step_.page_size = page_size;
  counts_.resize(size_t(max_rows) + 1);
  workspace_.counts = counts_.data();
  workspace_.scratch = scratch_.at_least(cpu.threads() * kScratchBytes);
}

void Program::add(Op op) {
  std::visit([this](const auto& each) { prepare(each); }, op);
  ops_.push_back(std::move(op));
  next_op_ = ops_.size();  // the current step was not checked against this op
}

void Program::check(const Buffer& buffer, Rows rows, int width) const {
  require(buffer.capacity >= max_rows_, "a buffer has too few rows");
  require(buffer.rows == rows && buffer.width == width && width > 0,
          "a buffer has the wrong shape");
}

void Program::prepare(const EmbedOp& op) {
  check(op.output, Rows::kTokens, op.table.columns);
  vocabulary_ = std::min(vocabulary_, op.table.rows);
}

void Program::prepare(const NormOp& op) {
  for (const Buffer& each : {op.input, op.output}) check(each, op.input.rows, op.norm.weight.size);
}

void Program::prepare(const LinearOp& op) {
  const size_t parts = op.gated ? 2 : 1;
  require(!op.outputs.empty() && op.projections.size() == op.outputs.size() * parts,
          "wrong number of outputs");
  require(op.outputs.size() == 1 || !(op.gated || op.residual), "only one output can be fused");
  if (op.norm) check(op.input, op.input.rows, op.norm->weight.size);
  if (op.residual) check(*op.residual, op.input.rows, op.outputs[0].width);
  for (size_t i = 0; i < op.projections.size(); ++i) {
    const auto& [matrix, bias] = op.projections[i];
    check(op.input, op.input.rows, matrix.columns);
    check(op.outputs[i / parts], op.input.rows, matrix.rows);
    require(!bias.data || bias.size == matrix.rows, "a bias has the wrong size");
    const int encoding = int(info(matrix.type).encoding);
    const size_t bytes = size_t(max_rows_) * ceil_div(matrix.columns, kSpan) * kEncodedSpanBytes;
    workspace_.encoded[encoding] = encoded_[encoding].at_least(bytes);
  }
}

void Program::prepare(const GateOp& op) {
  for (const Buffer& each : {op.gate, op.input, op.output})
    check(each, op.gate.rows, op.gate.width);
}

void Program::prepare(const AddOp& op) {
  for (const Buffer& each : {op.left, op.right, op.output})
    check(each, op.left.rows, op.left.width);
}

void Program::prepare(const SelectOp& op) {
  check(op.input, Rows::kTokens, op.output.width);
  check(op.output, Rows::kLogits, op.input.width);
}

void Program::prepare(const AnglesOp& op) {
  check(op.output, Rows::kTokens, 2 * op.frequencies.size);
}

void Program::prepare(const RopeOp& op) {
  for (const Buffer& each : {op.input, op.output}) check(each, Rows::kTokens, op.input.width);
  check(op.angles, Rows::kTokens, op.angles.width / 2 * 2);
  require(op.angles.width <= op.head_dim && op.input.width % op.head_dim == 0, "bad head size");
}

void Program::prepare(const AttentionOp& op) {
  for (const Buffer& each : {op.key, op.value})
    check(each, Rows::kTokens, op.cache.heads * op.cache.head_dim);
  for (const Buffer& each : {op.query, op.output}) check(each, Rows::kTokens, op.query.width);
  require(op.query.width % op.key.width == 0, "heads do not share KV heads evenly");
  require(op.cache.tiles >= ceil_div(pages_ * step_.page_size, kLanes), "the cache is too small");
}

void Program::begin(std::vector<int> tokens, std::vector<int> positions,
                    std::vector<Sequence> sequences, std::vector<int> logit_rows) {
  next_op_ = ops_.size();  // a step that is refused leaves nothing to resume
  const int rows = int(tokens.size());
  require(tokens.size() <= size_t(max_rows_) && positions.size() == tokens.size(),
          "bad number of rows");
  require(all_below(tokens, vocabulary_), "no such token");
  require(logit_rows.size() <= tokens.size() && all_below(logit_rows, rows), "no such row");
  step_.slots.clear();
  for (Sequence& sequence : sequences) {
    sequence.first_row = int(step_.slots.size());
    require(
        sequence.start >= 0 && sequence.count > 0 && sequence.count <= rows - sequence.first_row,
        "bad sequence");
    require(sequence.pages.size() <= size_t(pages_) && all_below(sequence.pages, pages_),
            "no such page");
    require(size_t(sequence.start) + sequence.count <= sequence.pages.size() * step_.page_size,
            "too few pages");
    for (int i = 0; i < sequence.count; ++i)
      step_.slots.push_back(step_.slot(sequence, sequence.start + i));
  }
  require(step_.slots.size() == tokens.size(), "a row belongs to no sequence");
  step_.tokens = std::move(tokens);
  step_.positions = std::move(positions);
  step_.sequences = std::move(sequences);
  step_.logit_rows = std::move(logit_rows);
  next_op_ = 0;
}

bool Program::resume(double seconds) {
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  while (next_op_ < ops_.size()) {
    cpu_.run(ops_[next_op_++], step_, workspace_);
    if (Clock::now() >= deadline) break;
  }
  return next_op_ == ops_.size();
}

}  // namespace treadle
