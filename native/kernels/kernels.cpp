// Compiled once for each instruction set, into the namespace that TREADLE_ISA names.
#include "kernels/attention.h"
#include "kernels/embedding.h"
#include "kernels/experts.h"
#include "kernels/linear.h"
#include "kernels/recurrent.h"
#include "kernels/rowwise.h"
#include "kernels/sampling.h"

namespace treadle::TREADLE_ISA {
namespace {

void run_op(const Op& op, const Step& step, const Workspace& workspace, ThreadPool& pool) {
  std::visit([&](const auto& each) { run(each, step, workspace, pool); }, op);
}

float read_memory(std::span<const float> values, bool prefetching) {
  F32 sum = splat(0);
  for (size_t i = 0; i + kLanes <= values.size(); i += kLanes) {
    if (prefetching) {
      prefetch(&values[i] + kFarAhead / sizeof(float));
      prefetch_near(&values[i] + kNearAhead / sizeof(float));
    }
    sum = sum + load(&values[i]);
  }
  return sum_lanes(sum);
}

}  // namespace

extern const Kernels kKernels;
const Kernels kKernels{pack_strip, run_op, sample, logprobs, read_memory};

}  // namespace treadle::TREADLE_ISA
