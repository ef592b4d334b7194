// Routers, and experts that each run once a step over the rows that are routed to them.
#pragma once

#include <numeric>

#include "kernels/product.h"

namespace treadle::TREADLE_ISA {

struct RouteScratch {
  float scores[kMaxExperts], merits[kMaxExperts], group_merits[kMaxExperts], spare[kMaxExperts];
};

// Finds the largest value, the first of equals, and removes it from the running.
inline std::pair<int, float> take_best(float* values, int count) {
  float* best = std::max_element(values, values + count);
  return {int(best - values), std::exchange(*best, -kInfinity)};
}

inline void score_experts(const float* logits, int count, bool by_sigmoid, float* scores) {
  const F32 peak = splat(*std::max_element(logits, logits + count));
  F32 sum = splat(0);
  for (int i = 0; i < count; i += kLanes) {
    const F32 v = load_first(logits + i, count - i, -kInfinity);
    store(scores + i, by_sigmoid ? sigmoid(v) : exp(v - peak));
    sum = sum + load(scores + i);
  }
  const float total = by_sigmoid ? 1 : sum_lanes(sum);
  for (int i = 0; i < count; ++i) scores[i] /= total;
}

inline void drop_losing_groups(const RouteOp& op, RouteScratch& s) {
  const int size = op.logits.width / op.groups;
  std::copy_n(s.merits, op.logits.width, s.spare);
  for (int group = 0; group < op.groups; ++group) {
    s.group_merits[group] = 0;
    for (int i = 0; i < op.ranked_by; ++i)
      s.group_merits[group] += take_best(s.spare + group * size, size).second;
  }
  for (int i = 0; i < op.top_groups; ++i) take_best(s.group_merits, op.groups);
  for (int group = 0; group < op.groups; ++group) {
    if (s.group_merits[group] != -kInfinity) std::fill_n(s.merits + group * size, size, -kInfinity);
  }
}

inline void run(const RouteOp& op, const Step& step, const Workspace& workspace, ThreadPool& pool) {
  const int count = op.logits.width, chosen = op.output.width / 2;
  pool.for_each(step.count(op.logits.rows), 8, [&](int row, int thread) {
    RouteScratch& s = workspace.scratch_as<RouteScratch>(thread);
    score_experts(op.logits.row(row), count, op.sigmoid, s.scores);
    for (int i = 0; i < count; ++i)
      s.merits[i] = s.scores[i] + (op.bias.data ? op.bias.data[i] : 0);
    if (op.top_groups < op.groups) drop_losing_groups(op, s);
    float *experts = op.output.row(row), *weights = experts + chosen, total = 0;
    for (int k = 0; k < chosen; ++k) {
      const int expert = take_best(s.merits, count).first;
      experts[k] = float(expert);
      total += weights[k] = s.scores[expert];
    }
    for (int k = 0; k < chosen; ++k) {
      weights[k] = (op.normalize ? weights[k] / (total + op.epsilon) : weights[k]) * op.scale;
      if (op.expert_scales.data) weights[k] *= op.expert_scales.data[int(experts[k])];
    }
  });
}

// Sorts a step's (row, choice) pairs by expert. A pair's rank in that order is its routed row.
struct Routes {
  const MixtureOp& op;
  int chosen, pairs, blocks = 0;
  int *starts, *routed, *block_experts, *block_rows;

  Routes(const MixtureOp& op, int rows, int* memory)
      : op(op), chosen(op.routes.width / 2), pairs(rows * chosen) {
    const int experts = int(op.experts.size());
    starts = memory, routed = starts + experts + 1, block_experts = routed + pairs,
    block_rows = block_experts + pairs;
    std::fill_n(starts, experts + 1, 0);
    for (int pair = 0; pair < pairs; ++pair) routed[pair] = starts[expert(pair) + 1]++;
    std::partial_sum(starts, starts + experts + 1, starts);
    for (int pair = 0; pair < pairs; ++pair) routed[pair] += starts[expert(pair)];
    for (int e = 0; e < experts; ++e) {
      for (int row = starts[e]; row < starts[e + 1]; row += block(e, row).rows, ++blocks) {
        block_experts[blocks] = e;
        block_rows[blocks] = row;
      }
    }
  }

  int expert(int pair) const {
    const float number = op.routes.row(pair / chosen)[pair % chosen];
    return number >= 0 && number < float(op.experts.size()) ? int(number)
                                                            : 0;  // data is not trusted
  }
  Block block(int expert, int row) const {
    return Block::around(row, starts[expert], starts[expert + 1] - starts[expert]);
  }
};

// One strip of an expert's hidden features, for a block of its rows.
inline void compute_hidden(const MixtureOp& op, const Expert& expert, int strip, Block block,
                           const Workspace& workspace, ProductScratch& s) {
  if (expert.gate) multiply(expert.gate->matrix, strip, block, workspace, s, 0);
  multiply(expert.up.matrix, strip, block, workspace, s, 1);
  const auto* function = std::get_if<Activation>(&op.activation);
  for_results(expert.up.matrix, strip, block, [&](int row, int p, int column, int left) {
    const F32 up = plus_bias(s.sums[1][row][p], expert.up, column, left);
    const F32 first = expert.gate ? plus_bias(s.sums[0][row][p], *expert.gate, column, left) : up;
    const F32 v = function ? activate_gate(*function, first) * (expert.gate ? up : splat(1))
                           : clamped_swiglu(*std::get_if<ClampedSwiglu>(&op.activation), first, up);
    store_first(op.hidden.row(block.first + row) + column, left, v);
  });
}

inline void run(const MixtureOp& op, const Step& step, const Workspace& workspace,
                ThreadPool& pool) {
  const Routes routes(op, step.count(op.input.rows), workspace.integers);
  const auto for_strips = [&](int strips, const auto& body) {
    pool.for_each(routes.blocks * strips, 1, [&](int item, int thread) {
      const int expert = routes.block_experts[item / strips];
      body(op.experts[expert], item % strips,
           routes.block(expert, routes.block_rows[item / strips]),
           workspace.scratch_as<ProductScratch>(thread));
    });
  };

  pool.for_each(routes.pairs, row_grain(op.input), [&](int pair, int) {
    const int e = routes.expert(pair), row = routes.routed[pair];
    const auto& [gate, up, down, order] = op.experts[e];
    const unsigned encodings = encoding_of(up.matrix) | (gate ? encoding_of(gate->matrix) : 0);
    const float* input = op.input.row(pair / routes.chosen);
    float* gathered = op.results.row(row);  // which is not yet in use
    for (size_t i = 0; i < order.size(); ++i) gathered[i] = input[order[i]];
    encode_row(order.empty() ? input : gathered, op.input.width, std::nullopt, encodings,
               routes.block(e, row), row, workspace);
  });
  for_strips(op.experts[0].up.matrix.strips(),
             [&](const Expert& expert, int strip, Block block, ProductScratch& s) {
               compute_hidden(op, expert, strip, block, workspace, s);
             });

  pool.for_each(routes.pairs, row_grain(op.hidden), [&](int pair, int) {
    const int e = routes.expert(pair), row = routes.routed[pair];
    encode_row(op.hidden.row(row), op.hidden.width, std::nullopt,
               encoding_of(op.experts[e].down.matrix), routes.block(e, row), row, workspace);
  });
  for_strips(op.experts[0].down.matrix.strips(), [&](const Expert& expert, int strip, Block block,
                                                     ProductScratch& s) {
    multiply(expert.down.matrix, strip, block, workspace, s);
    for_results(expert.down.matrix, strip, block, [&](int row, int p, int column, int left) {
      store_first(op.results.row(block.first + row) + column, left,
                  plus_bias(s.sums[0][row][p], expert.down, column, left));
    });
  });

  // Each row adds its experts in the router's order, which its batch mates cannot change.
  for_rows(op.output, step, pool, [&](int row, float* to) {
    const float* weights = op.routes.row(row) + routes.chosen;
    for (int i = 0, left = op.output.width; left > 0; i += kLanes, left -= kLanes) {
      F32 sum = splat(0);
      for (int k = 0; k < routes.chosen; ++k) {
        const float* result = op.results.row(routes.routed[row * routes.chosen + k]);
        sum = fma(load_first(result + i, left), splat(weights[k]), sum);
      }
      store_first(to + i, left, sum);
    }
  });
}

}  // namespace treadle::TREADLE_ISA
