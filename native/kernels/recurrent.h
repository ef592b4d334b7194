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
      store_first(op.output.row(sequence.first_row + row) + channel, channels - channel, silu(sum));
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

struct DeltaScratch {
  float query[kMaxDeltaDim], key[kMaxDeltaDim];
  float draft_state[kMaxDeltaDim * kMaxDeltaDim];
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
  constexpr int kVectors = kFloatTile / 3 > 0 ? kFloatTile / 3 : 1;
  const int key_head = op.tiled ? head % op.key_heads : head / (op.value_heads() / op.key_heads);
  const int dim = op.value_dim(), stride = round_up(dim, kLanes), size = op.key_dim * stride;
  float* state = op.states.row(sequence.state) + head * size;
  if (sequence.start == 0) std::fill_n(state, size, 0.0f);

  for (int i = 0; i < sequence.count; ++i) {
    if (i == sequence.kept) state = std::copy_n(state, size, s.draft_state) - size;
    const int row = sequence.first_row + i;
    const float* qkv = op.qkv.row(row);
    normalize(qkv + key_head * op.key_dim, op.key_dim, 1 / std::sqrt(float(op.key_dim)), s.query);
    normalize(qkv + (op.key_heads + key_head) * op.key_dim, op.key_dim, 1, s.key);
    const F32 rate = softplus(splat(op.a.row(row)[head] + op.decay_bias.data[head]));
    const F32 decay = exp(splat(op.decay_rate.data[head]) * rate),
              beta = sigmoid(splat(op.b.row(row)[head]));
    const float* value = qkv + 2 * op.key_heads * op.key_dim + head * dim;
    for (int first = 0; first < dim; first += kVectors * kLanes) {
      with_constant<kVectors>((stride - first) / kLanes, [&](auto vectors) {
        delta_tile<vectors>(state + first, stride, op.key_dim, s, decay, beta, value + first,
                            dim - first, op.output.row(row) + head * dim + first);
      });
    }
  }
}

inline void run(const DeltaRuleOp& op, const Step& step, const Workspace& workspace,
                ThreadPool& pool) {
  const int sequences = int(step.sequences.size());
  pool.for_each(op.value_heads() * sequences, 1, [&](int item, int thread) {
    delta_rule(op, step.sequences[item % sequences], item / sequences,
               workspace.scratch_as<DeltaScratch>(thread));
  });
}

}  // namespace treadle::TREADLE_ISA
