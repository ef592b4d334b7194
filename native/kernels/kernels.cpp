// Compiled once for each instruction set, into the namespace that TREADLE_ISA names.
#include "kernels/adapters.h"
#include "kernels/attention.h"
#include "kernels/embedding.h"
#include "kernels/experts.h"
#include "kernels/int16_attention.h"
#include "kernels/int16_linear.h"
#include "kernels/linear.h"
#include "kernels/peaks.h"
#include "kernels/recurrent.h"
#include "kernels/rowwise.h"
#include "kernels/sampling.h"

namespace treadle::TREADLE_ISA {
namespace {

void pack(const Matrix& source, int strip, uint8_t* packed) {
  (source.int16 ? int16::pack_strip : pack_strip)(source, strip, packed);
}

void run_op(const Op& op, const Step& step, const Workspace& workspace, ThreadPool& pool) {
  const auto* product = std::get_if<LinearOp>(&op);
  if (product && product->projections[0].matrix.int16)
    return int16::run(*product, step, workspace, pool);
  std::visit([&](const auto& each) { run(each, step, workspace, pool); }, op);
}

}  // namespace

extern const Kernels kKernels;
const Kernels kKernels{pack, run_op, sample, logprobs, read_memory, multiply_bytes};

}  // namespace treadle::TREADLE_ISA
