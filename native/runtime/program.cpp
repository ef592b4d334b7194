#include "runtime/program.h"

#include <algorithm>
#include <chrono>
#include <climits>
#include <utility>

#include "runtime/require.h"
#include "runtime/row_ops.h"

namespace treadle {
namespace {

// Projections that are not gated lie one after another, as a rule.
Streams weights_of(const LinearOp& op) {
  const auto address = [&](int i) { return uintptr_t(op.projections[i].matrix.data); };
  if (op.gate) return {address(0), address(1), op.projections[0].matrix.packed_bytes()};
  size_t bytes = 0;
  for (const Projection& each : op.projections) bytes += each.matrix.packed_bytes();
  return {address(0), 0, bytes};
}

// Whether `op` is a row op that `next` can run in its own first loop, which saves a wait.
bool folds_into(const Op& op, const Op& next) {
  const Buffer* output = row_output(op);
  if (!output) return false;
  if (const auto* product = std::get_if<LinearOp>(&next))
    return product->input.rows == output->rows;
  if (const auto* attention = std::get_if<AttentionOp>(&next))
    return attention->key && output->rows == Rows::kTokens;
  const Buffer* following = row_output(next);
  return following && following->rows == output->rows;
}

// A row looks no further than its sequence's last, and at least as far as the row before it.
void check_lookahead(std::span<const int> ahead) {
  for (int row = 0, count = int(ahead.size()); row < count; ++row) {
    require(ahead[row] >= 0 && (row == 0 || ahead[row] >= ahead[row - 1] - 1), "bad lookahead");
    require(ahead[row] < count - row, "a step ends among tokens that see each other");
  }
}

// Describes each run of logit rows that follow one another in a sequence as a sequence of its own.
void find_logit_runs(Step& step) {
  step.logit_runs.clear();
  for (int i = 0; i < int(step.logit_rows.size()); ++i) {
    const int row = step.logit_rows[i];
    const Sequence& whole =
        std::ranges::upper_bound(step.sequences, row, {}, &Sequence::first_row)[-1];
    if (i > 0 && row == step.logit_rows[i - 1] + 1 && row > whole.first_row) {
      ++step.logit_runs.back().count;
    } else {
      step.logit_runs.push_back({i, 1, whole.start + row - whole.first_row, whole.tables, 0, 0});
    }
  }
}

}  // namespace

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

Program::Program(Cpu& cpu, int max_rows, int page_size, std::vector<int> pages)
    : cpu_(cpu), max_rows_(max_rows), pages_(pages), needs_(max_rows, page_size, pages) {
  require(max_rows > 0 && page_size > 0, "limits must be positive");
  for (const int count : pages) {
    require(count > 0, "limits must be positive");
    require(int64_t(page_size) * count <= INT_MAX / 2, "too many slots");
  }
  step_.slots.resize(pages.size());
  step_.page_size = page_size;
  workspace_.scratch = scratch_.at_least(cpu.threads() * kScratchBytes);
  workspace_.shared = reinterpret_cast<float*>(shared_.at_least(cpu.threads() * kScratchBytes));
}

void Program::add(Op op) {
  next_op_ = SIZE_MAX;  // the current step was not checked against this op
  needs_.add(op);
  for (int i = 0; i < kEncodings; ++i) {
    workspace_.encoded[i] = encoded_[i].at_least(needs_.encoded_spans[i] * kEncodedSpanBytes);
  }
  integers_.resize(needs_.integers);
  workspace_.integers = integers_.data();
  if (const auto* product = std::get_if<LinearOp>(&op)) products_.push_back(weights_of(*product));
  products_so_far_.push_back(products_.size());
  ops_.push_back(std::move(op));
  seconds_.push_back(0);
}

void Program::begin(std::vector<int> tokens, std::vector<int> positions,
                    std::vector<Sequence> sequences, std::vector<int> logit_rows,
                    std::vector<int> lookahead) {
  next_op_ = SIZE_MAX;  // a step that is refused leaves nothing to resume
  const int rows = int(tokens.size());
  const bool has_positions =
      positions.size() == tokens.size() || positions.size() == kAxes * tokens.size();
  require(tokens.size() <= size_t(max_rows_) && has_positions, "bad number of rows");
  for (const int token : tokens) require(std::max(token, ~token) < needs_.tokens, "no such token");
  require(all_below(positions, needs_.positions), "no such position");
  require(
      logit_rows.size() <= tokens.size() && all_below(logit_rows, rows + 1 - needs_.merged_rows),
      "no such row");
  require(lookahead.empty() || lookahead.size() == tokens.size(), "bad number of rows");
  for (std::vector<int>& slots : step_.slots) slots.clear();
  int next_row = 0;
  for (Sequence& sequence : sequences) {
    require(sequence.start >= 0 && sequence.count > 0 && sequence.count <= rows - next_row &&
                sequence.start <= INT_MAX / 2 - sequence.count,
            "bad sequence");
    sequence.first_row = std::exchange(next_row, next_row + sequence.count);
    require(all_below({&sequence.state, 1}, needs_.states), "no such state");
    require(0 <= sequence.kept && sequence.kept <= sequence.count, "bad sequence");
    if (!lookahead.empty())
      check_lookahead({&lookahead[sequence.first_row], size_t(sequence.count)});
    require(sequence.tables.size() == pages_.size(), "wrong number of block tables");
    for (size_t table = 0; table < pages_.size(); ++table) {
      const std::vector<int>& pages = sequence.tables[table];
      require(all_below(pages, pages_[table]), "no such page");
      require(size_t(sequence.start) + sequence.count <= pages.size() * step_.page_size,
              "too few pages");
      for (int i = 0; i < sequence.count; ++i)
        step_.slots[table].push_back(step_.slot(pages, sequence.start + i));
    }
  }
  require(next_row == rows, "a row belongs to no sequence");
  step_.tokens = std::move(tokens);
  step_.positions = std::move(positions);
  step_.sequences = std::move(sequences);
  step_.logit_rows = std::move(logit_rows);
  step_.lookahead = std::move(lookahead);
  if (needs_.logit_runs) find_logit_runs(step_);
  next_op_ = 0;
}

bool Program::resume(double seconds) {
  using Clock = std::chrono::steady_clock;
  auto now = Clock::now();
  const auto deadline = now + std::chrono::duration<double>(seconds);
  while (next_op_ < ops_.size()) {
    const size_t first = next_op_;
    while (next_op_ + 1 < ops_.size() && folds_into(ops_[next_op_], ops_[next_op_ + 1])) ++next_op_;
    workspace_.row_ops = {&ops_[first], next_op_ - first};
    if (!products_.empty())  // the next step's first product follows this step's last
      workspace_.next_weights = products_[products_so_far_[next_op_] % products_.size()];
    cpu_.run(ops_[next_op_], step_, workspace_);
    const auto started = std::exchange(now, Clock::now());
    seconds_[next_op_++] += std::chrono::duration<double>(now - started).count();
    if (now >= deadline) break;
  }
  return next_op_ >= ops_.size();
}

}  // namespace treadle
