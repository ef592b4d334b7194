// Dense products: encode the input rows, then share strips of weights between the threads.
#pragma once

#include "kernels/product.h"

namespace treadle::TREADLE_ISA {

// Computes one strip of one output, for one block of rows.
inline void compute_strip(const LinearOp& op, int output, int strip, Block block,
                          const Workspace& workspace, ProductScratch& scratch) {
  for (int part = 0; part < (op.gate ? 2 : 1); ++part) {
    multiply(op.projections[output + part].matrix, strip, block, workspace, scratch, part);
  }
  for_results(
      op.projections[output].matrix, strip, block, [&](int row, int p, int column, int left) {
        // Rows lie far apart, and would each miss the cache when this thread's next strip ends.
        prefetch(op.outputs[output].row(block.first + row) + column + kStrip);
        if (op.residual) prefetch(op.residual->row(block.first + row) + column + kStrip);
        const auto result = [&](int part) {
          return plus_bias(scratch.sums[part][row][p], op.projections[output + part], column, left);
        };
        F32 v = op.gate ? activate_gate(*op.gate, result(0)) * result(1) : result(0);
        if (op.residual) v = v + load_first(op.residual->row(block.first + row) + column, left);
        store_first(op.outputs[output].row(block.first + row) + column, left, v);
      });
}

inline void run(const LinearOp& op, const Step& step, const Workspace& workspace,
                ThreadPool& pool) {
  const int rows = step.count(op.input.rows);
  if (rows == 0) return;
  unsigned encodings = 0;
  for (const Projection& each : op.projections) encodings |= encoding_of(each.matrix);
  first_loop(rows, row_grain(op.input), step, workspace, pool, [&](int row) {
    encode_row(op.input.row(row), op.input.width, op.norm, encodings, Block::around(row, 0, rows),
               row, workspace);
  });

  int strips = 0;
  for (const Buffer& output : op.outputs) strips += ceil_div(output.width, kStrip);
  const int block_rows = block_rows_for(rows);
  pool.expect(workspace.next_weights);
  pool.for_each(ceil_div(rows, block_rows) * strips, 1, [&](int item, int thread) {
    int output = 0, strip = item % strips;
    while (strip * kStrip >= op.outputs[output].width)
      strip -= ceil_div(op.outputs[output++].width, kStrip);
    const int first = item / strips * block_rows;
    compute_strip(op, output, strip, {first, std::min(block_rows, rows - first)}, workspace,
                  workspace.scratch_as<ProductScratch>(thread));
  });
}

// A head's rows are encoded together: head h has the rows [h * rows, (h + 1) * rows).
inline void run(const HeadLinearOp& op, const Step& step, const Workspace& workspace,
                ThreadPool& pool) {
  const int rows = step.count(op.input.rows), heads = int(op.matrices.size());
  if (rows == 0) return;
  const int columns = op.matrices[0].columns, strips = op.matrices[0].strips();
  pool.for_each(heads * rows, kLanes, [&](int item, int) {
    const int head = item / rows;
    encode_row(op.input.row(item % rows) + head * columns, columns, std::nullopt,
               encoding_of(op.matrices[head]), Block::around(item, head * rows, rows), item,
               workspace);
  });

  const int block_rows = block_rows_for(rows), blocks = ceil_div(rows, block_rows);
  pool.for_each(heads * blocks * strips, 1, [&](int item, int thread) {
    const int head = item / strips / blocks, first = item / strips % blocks * block_rows;
    const Block block = Block::around(head * rows + first, head * rows, rows);
    const Matrix& matrix = op.matrices[head];
    ProductScratch& scratch = workspace.scratch_as<ProductScratch>(thread);
    multiply(matrix, item % strips, block, workspace, scratch);
    for_results(matrix, item % strips, block, [&](int row, int p, int column, int left) {
      store_first(op.output.row(first + row) + head * matrix.rows + column, left,
                  scratch.sums[0][row][p]);
    });
  });
}

}  // namespace treadle::TREADLE_ISA
