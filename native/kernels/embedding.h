// Looks rows up in a matrix as the products store it, so that a tied head needs no second copy.
#pragma once

#include "kernels/kernels.h"
#include "kernels/strips.h"

namespace treadle::TREADLE_ISA {

inline void run(const EmbedOp& op, const Step& step, const Workspace& workspace, ThreadPool& pool) {
  pool.for_each(step.count(Rows::kTokens), 1, [&](int row, int thread) {
    const int token = step.tokens[row];
    if (token < 0 && op.by == Lookup::kUnsuppliedToken) return;
    const int id = token < 0 ? op.supplied_as.value_or(~token) : token;
    const int index = op.by == Lookup::kPosition ? step.position(0, row) : id;
    decode_row(op.table, index, op.output.row(row), workspace.scratch_as<StripScratch>(thread));
  });
}

}  // namespace treadle::TREADLE_ISA
