#include "runtime/cpu.h"

#include <algorithm>
#include <climits>

#include "runtime/require.h"

namespace treadle {
namespace {

constexpr size_t kPartBytes = 1 << 16;  // of an array that threads fill or read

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

Cpu::Cpu(const std::string& instruction_set, int threads,
         const std::vector<std::vector<int>>& places)
    : kernels_(kernels_for(instruction_set)), pool_(std::max(threads, 1), places) {}

// One loop for all: in a loop over one small matrix, every thread would fault on the same huge
// page, and the system would fill a page with zeros for each of them.
void Cpu::pack(const std::vector<std::pair<Matrix, std::span<uint8_t>>>& pairs) {
  std::vector<int> before{0};  // the strips before each matrix
  for (const auto& [source, packed] : pairs) {
    require(!source.packed && packed.size() == source.packed_bytes(), "wrong size to pack into");
    require(source.strips() <= INT_MAX / 2 - before.back(), "too much to pack at once");
    before.push_back(before.back() + source.strips());
  }
  const Turn turn(mutex_);
  pool_.for_each(before.back(), 1, [&](int strip, int) {
    const auto i = std::ranges::upper_bound(before, strip) - before.begin() - 1;
    kernels_.pack_strip(pairs[i].first, strip - before[i], pairs[i].second.data());
  });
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

void Cpu::fill(std::span<uint8_t> bytes) {
  const Turn turn(mutex_);
  pool_.for_each(int((bytes.size() + kPartBytes - 1) / kPartBytes), 1, [&](int part, int) {
    const size_t first = part * kPartBytes;
    std::fill_n(&bytes[first], std::min(kPartBytes, bytes.size() - first), 1);
  });
}

// Each thread's share of the bytes is cut into the streams, so that they stay on its NUMA node.
size_t Cpu::read(std::span<const uint8_t> bytes, int streams, bool prefetching) {
  require(streams > 0, "there are no streams");
  const size_t share = bytes.size() / threads() / 64 * 64, parts = share / streams / kPartBytes;
  const Turn turn(mutex_);
  pool_.for_each(int(parts * threads()), 1, [&](int item, int) {
    const size_t first = item / parts * share + item % parts * kPartBytes;
    kernels_.read(&bytes[first], kPartBytes, streams, parts * kPartBytes, prefetching);
  });
  return parts * threads() * streams * kPartBytes;
}

size_t Cpu::multiply(int parts) {
  constexpr int kRounds = 256;
  require(parts > 0, "there are no parts");
  const std::vector<int32_t> quads(kPeakQuads, 0x01020304);
  const Turn turn(mutex_);
  pool_.for_each(parts, 1, [&](int, int) { kernels_.multiply(quads, kRounds); });
  return size_t(parts) * kRounds * kPeakQuads * kLanes * 4;
}

}  // namespace treadle
