#include "runtime/cpu.h"

#include <algorithm>

#include "runtime/require.h"

namespace treadle {
namespace {

const Kernels& kernels_for(const std::string& instruction_set) {
  for (const auto& [name, kernels] : usable_instruction_sets()) {
    if (name == instruction_set) return *kernels;
  }
  throw std::invalid_argument("this machine cannot run " + instruction_set);
}

std::span<const float> row_of(LogitRows logits, int row) {
  return {logits.data + size_t(row) * logits.vocabulary, size_t(logits.vocabulary)};
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& [name, kernels] : usable_instruction_sets()) names.push_back(name);
  return names;
}

Cpu::Cpu(const std::string& instruction_set, int threads)
    : kernels_(kernels_for(instruction_set)), pool_(std::max(threads, 1)) {}

void Cpu::pack(const Matrix& source, std::span<uint8_t> packed) {
  require(!source.packed && packed.size() == source.packed_bytes(), "wrong size to pack into");
  const Turn turn(mutex_);
  pool_.for_each(source.strips(), 1,
                 [&](int strip, int) { kernels_.pack_strip(source, strip, packed.data()); });
}

void Cpu::run(const Op& op, const Step& step, const Workspace& workspace) {
  const Turn turn(mutex_);
  kernels_.run(op, step, workspace, pool_);
}

std::vector<int> Cpu::sample(LogitRows logits, const std::vector<int>& rows,
                             const std::vector<Draw>& draws) {
  require(rows.size() == draws.size() && all_below(rows, logits.rows), "no such row of logits");
  for (const Draw& draw : draws) {
    const Sampling& s = *draw.sampling;
    require(s.temperature >= 0 && s.top_k >= 0 && s.top_p >= 0 && s.min_p <= 1,
            "bad sampling option");
    require(size_t(draw.prompt_length) <= draw.history.size(), "prompt longer than the history");
    require(!s.penalizes() || all_below(draw.history, logits.vocabulary), "no such token");
    for (const auto& [id, bias] : s.logit_bias)
      require(all_below({&id, 1}, logits.vocabulary), "no such token");
  }
  std::vector<int> tokens(rows.size());
  const Turn turn(mutex_);
  pool_.for_each(int(rows.size()), 1, [&](int i, int) {
    tokens[i] = kernels_.sample(row_of(logits, rows[i]), draws[i]);
  });
  return tokens;
}

std::vector<Logprobs> Cpu::logprobs(LogitRows logits, const std::vector<int>& rows,
                                    const std::vector<int>& tokens, const std::vector<int>& top) {
  require(rows.size() == tokens.size() && rows.size() == top.size(), "lengths differ");
  require(all_below(rows, logits.rows) && all_below(tokens, logits.vocabulary), "no such logit");
  std::vector<Logprobs> results(rows.size());
  const Turn turn(mutex_);
  pool_.for_each(int(rows.size()), 1, [&](int i, int) {
    results[i] = kernels_.logprobs(row_of(logits, rows[i]), tokens[i], top[i]);
  });
  return results;
}

void Cpu::read(std::span<const float> values, bool prefetching) {
  constexpr size_t kPart = 1 << 18;
  const Turn turn(mutex_);
  pool_.for_each(int(values.size() / kPart), 1, [&](int part, int) {
    kernels_.read(values.subspan(part * kPart, kPart), prefetching);
  });
}

}  // namespace treadle
