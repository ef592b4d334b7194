// Compiled once for each instruction set, into the namespace that TREADLE_ISA names.
#include "kernels/attention.h"
#include "kernels/embedding.h"
#include "kernels/experts.h"
#include "kernels/linear.h"
#include "kernels/peaks.h"
#include "kernels/recurrent.h"
#include "kernels/rowwise.h"
#include "kernels/sampling.h"

namespace treadle::TREADLE_ISA {
namespace {

void run_op(const Op& op, const Step& step, const Workspace& workspace, ThreadPool& pool) {
  std::visit([&](const auto& each) { run(each, step, workspace, pool); }, op);
}

}  // namespace

extern const Kernels kKernels;
const Kernels kKernels{pack_strip, run_op, sample, logprobs, read_memory, multiply_bytes};

}  // namespace treadle::TREADLE_ISA
