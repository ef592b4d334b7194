// The entry points of one instruction set's kernels.
#pragma once

#include <span>

#include "runtime/ops.h"
#include "runtime/thread_pool.h"

namespace treadle {

constexpr size_t kScratchBytes = 1 << 20;
// The most bytes that one row's span takes in any encoding.
constexpr size_t kEncodedSpanBytes = kSpan * sizeof(float);

// Memory set aside before a step, so that no op allocates.
struct Workspace {
  uint8_t* scratch;              // kScratchBytes for each thread
  float* shared;                 // as much again, for results that threads hand to each other
  uint8_t* encoded[kEncodings];  // a product's input rows
  int* integers;                 // for an op to plan its work in
  Streams next_weights;          // those of the product after this op
  std::span<const Op> row_ops;   // those just before this op, which it runs in its first loop

  template <class T>
  T& scratch_as(int thread) const {
    static_assert(sizeof(T) <= kScratchBytes);
    return *reinterpret_cast<T*>(scratch + thread * kScratchBytes);
  }
};

struct Sampling {
  float temperature;
  int top_k;
  float top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
  std::vector<std::pair<int, float>> logit_bias;
  uint64_t seed;
  int sample;               // which of a request's `n` replies
  int penalty_window = -1;  // penalties see this many of the latest tokens, or with -1 all

  bool penalizes() const {
    return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0;
  }
};

struct Draw {
  const Sampling* sampling;
  std::span<const int> history;  // the prompt, then the reply so far
  int prompt_length;
  std::span<const int> allowed;  // a bit for each token, or empty if all may be drawn
};

constexpr int kNoToken = -1;  // drawn from logits that hold a NaN or no finite maximum

struct Logprobs {
  float chosen;
  std::vector<std::pair<int, float>> top;  // most likely first
};

constexpr int kPeakQuads = 960;  // that `multiply` takes: whole tiles on every instruction set

struct Kernels {
  void (*pack_strip)(const Matrix& source, int strip, uint8_t* packed);
  void (*run)(const Op&, const Step&, const Workspace&, ThreadPool&);
  int (*sample)(std::span<const float> logits, const Draw&);
  Logprobs (*logprobs)(std::span<const float> logits, int token, int top);
  // These measure ceilings. They give a result only so that their work is done.
  float (*read)(const uint8_t* from, size_t size, int streams, size_t stride, bool prefetching);
  float (*multiply)(std::span<const int32_t> quads, int rounds);
};

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// Those that this machine can run, best first.
std::vector<InstructionSet> usable_instruction_sets();

}  // namespace treadle
