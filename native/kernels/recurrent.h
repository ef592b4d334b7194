// The ops that keep a state for each sequence. Prefill and decode run one per-token recurrence.
// A sequence that starts at 0 starts from zeros, and rows beyond its `kept` leave no trace.
#pragma once

#include <cmath>

#include "kernels/activations.h"

namespace treadle::TREADLE_ISA {

inline void convolve(const ConvolveOp& op, const Sequence& sequence, int first, int last) {
  const int channels = op.input.width, taps = op.weight.size / channels;
  float* state = op.states.row(sequence.state);
  const auto input = [&](int row, int channel) {
    const int left = channels - channel;
    if (row >= 0) return load_first(op.input.row(sequence.first_row + row) + channel, left);
    return sequence.start == 0 ? splat(0)
                               : load_first(state + (taps - 1 + row) * channels + channel, left);
  };
  for (int row = 0; row < sequence.count; ++row) {
    for (int channel = first; channel < last; channel += kLanes) {
      F32 sum = splat(0);
      for (int tap = 0; tap < taps; ++tap) {
        const F32 weight =
            load_first(op.weight.data + tap * channels + channel, channels - channel);
        sum = fma(input(row - (taps - 1) + tap, channel), weight, sum);
      }
      if (op.bias.data) sum = sum + load_first(op.bias.data + channel, channels - channel);
      store_first(op.output.row(sequence.first_row + row) + channel, channels - channel,
                  op.silu ? silu(sum) : sum);
    }
  }
  for (int tap = 0; tap < taps - 1; ++tap) {
    for (int channel = first; channel < last; channel += kLanes) {
      store_first(state + tap * channels + channel, channels - channel,
                  input(sequence.kept - (taps - 1) + tap, channel));
    }
  }
}

inline void run(const ConvolveOp& op, const Step& step, const Workspace&, ThreadPool& pool) {
  constexpr int kChannels = 512;
  const int parts = ceil_div(op.input.width, kChannels);
  pool.for_each(int(step.sequences.size()) * parts, 1, [&](int item, int) {
    const int first = item % parts * kChannels;
    convolve(op, step.sequences[item / parts], first, std::min(first + kChannels, op.input.width));
  });
}

// The vectors of features whose state one tile walks.
constexpr int kStateVectors = std::max(kFloatTile / 3, 1);

struct DraftState {
  float values[kMaxDeltaDim * kMaxDeltaDim];
};

// Calls body(row, state) for each of a sequence's rows. Its drafts get a copy of the head's state.
inline void walk_rows(const Sequence& sequence, float* state, int size, DraftState& draft,
                      const auto& body) {
  if (sequence.start == 0) std::fill_n(state, size, 0.0f);
  for (int i = 0; i < sequence.count; ++i) {
    if (i == sequence.kept) state = std::copy_n(state, size, draft.values) - size;
    body(sequence.first_row + i, state);
  }
}

struct DeltaScratch {
  float query[kMaxDeltaDim], key[kMaxDeltaDim];
  DraftState draft;
};

inline void normalize(const float* from, int width, float factor, float* to) {
  F32 squares = splat(0);
  for (int i = 0; i < width; i += kLanes) {
    const F32 v = load_first(from + i, width - i);
    squares = fma(v, v, squares);
  }
  const F32 scale = splat(factor / std::sqrt(sum_lanes(squares) + 1e-6f));
  for (int i = 0; i < width; i += kLanes) store(to + i, load_first(from + i, width - i) * scale);
}

// One token, for C vectors of value features, which are independent of all the others:
// S = decay * S + key * beta * (value - decay * S'key), and the output is S'query.
template <int C>
TREADLE_TILE void delta_tile(float* state, int stride, int key_dim, const DeltaScratch& s,
                             F32 decay, F32 beta, const float* value, int left, float* output) {
  F32 deltas[C], sums[C];
  TREADLE_EACH (c, C) deltas[c] = sums[c] = splat(0);
  for (int k = 0; k < key_dim; ++k) {
    TREADLE_EACH (c, C)
      deltas[c] = fma(load(state + k * stride + c * kLanes), splat(s.key[k]), deltas[c]);
  }
  TREADLE_EACH (c, C)
    deltas[c] = beta * (load_first(value + c * kLanes, left - c * kLanes) - decay * deltas[c]);
  for (int k = 0; k < key_dim; ++k, state += stride) {
    const F32 key = splat(s.key[k]), query = splat(s.query[k]);
    TREADLE_EACH (c, C) {
      const F32 updated = fma(key, deltas[c], load(state + c * kLanes) * decay);
      store(state + c * kLanes, updated);
      sums[c] = fma(updated, query, sums[c]);
    }
  }
  TREADLE_EACH (c, C) store_first(output + c * kLanes, left - c * kLanes, sums[c]);
}

inline void delta_rule(const DeltaRuleOp& op, const Sequence& sequence, int head, DeltaScratch& s) {
  const int key_head = op.tiled ? head % op.key_heads : head / (op.value_heads() / op.key_heads);
  const int dim = op.value_dim(), stride = round_up(dim, kLanes), size = op.key_dim * stride;
  float* stored = op.states.row(sequence.state) + head * size;
  walk_rows(sequence, stored, size, s.draft, [&](int row, float* state) {
    const float* qkv = op.qkv.row(row);
    normalize(qkv + key_head * op.key_dim, op.key_dim, 1 / std::sqrt(float(op.key_dim)), s.query);
    normalize(qkv + (op.key_heads + key_head) * op.key_dim, op.key_dim, 1, s.key);
    const F32 rate = softplus(splat(op.a.row(row)[head] + op.decay_bias.data[head]));
    const F32 decay = exp(splat(op.decay_rate.data[head]) * rate),
              beta = sigmoid(splat(op.b.row(row)[head]));
    const float* value = qkv + 2 * op.key_heads * op.key_dim + head * dim;
    for (int first = 0; first < dim; first += kStateVectors * kLanes) {
      with_constant<kStateVectors>((stride - first) / kLanes, [&](auto vectors) {
        delta_tile<vectors>(state + first, stride, op.key_dim, s, decay, beta, value + first,
                            dim - first, op.output.row(row) + head * dim + first);
      });
    }
  });
}

inline void run(const DeltaRuleOp& op, const Step& step, const Workspace& workspace,
                ThreadPool& pool) {
  const int sequences = int(step.sequences.size());
  pool.for_each(op.value_heads() * sequences, 1, [&](int item, int thread) {
    delta_rule(op, step.sequences[item % sequences], item / sequences,
               workspace.scratch_as<DeltaScratch>(thread));
  });
}

// What one token gives to the scan of one head.
struct ScanToken {
  const float *x, *b, *c;
  F32 step, decay, skip;
  float* output;
};

// One token, for C vectors of a head's features from `first`, which are independent of the others:
// S = decay * S + B * step * x, and the output is S'C + skip * x.
template <int C>
TREADLE_TILE void scan_tile(float* state, int stride, int state_dim, const ScanToken& token,
                            int first, int dim) {
  const F32 decay = token.decay;
  const float *b = token.b, *c = token.c;
  F32 inputs[C], sums[C];
  TREADLE_EACH (v, C) {
    const F32 x = load_first(token.x + first + v * kLanes, dim - first - v * kLanes);
    inputs[v] = x * token.step, sums[v] = x * token.skip;
  }
  for (int n = 0; n < state_dim; ++n, state += stride) {
    const F32 writes = splat(b[n]), reads = splat(c[n]);
    TREADLE_EACH (v, C) {
      const F32 updated = fma(writes, inputs[v], load(state + v * kLanes) * decay);
      store(state + v * kLanes, updated);
      sums[v] = fma(updated, reads, sums[v]);
    }
  }
  TREADLE_EACH (v, C)
    store_first(token.output + first + v * kLanes, dim - first - v * kLanes, sums[v]);
}

inline void scan(const ScanOp& op, const Sequence& sequence, int head, DraftState& draft) {
  const int dim = op.head_dim(), stride = round_up(dim, kLanes), size = op.state_dim * stride;
  const int group = head / (op.heads() / op.groups);
  float* stored = op.states.row(sequence.state) + head * size;
  walk_rows(sequence, stored, size, draft, [&](int row, float* state) {
    const float *x = op.xbc.row(row), *b = x + op.output.width + group * op.state_dim;
    const F32 raw = softplus(splat(op.steps.row(row)[head] + op.step_bias.data[head]));
    const F32 step = min(splat(op.most_step), max(splat(op.least_step), raw));
    const F32 decay = exp(splat(op.decay_rate.data[head]) * step), skip = splat(op.skip.data[head]);
    const ScanToken token{x + head * dim, b,    b + op.groups * op.state_dim,   step,
                          decay,          skip, op.output.row(row) + head * dim};
    for (int first = 0; first < dim; first += kStateVectors * kLanes) {
      with_constant<kStateVectors>((stride - first) / kLanes, [&](auto vectors) {
        scan_tile<vectors>(state + first, stride, op.state_dim, token, first, dim);
      });
    }
  });
}

inline void run(const ScanOp& op, const Step& step, const Workspace& workspace, ThreadPool& pool) {
  const int sequences = int(step.sequences.size());
  pool.for_each(op.heads() * sequences, 1, [&](int item, int thread) {
    scan(op, step.sequences[item % sequences], item / sequences,
         workspace.scratch_as<DraftState>(thread));
  });
}

}  // namespace treadle::TREADLE_ISA
