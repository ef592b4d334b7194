// Chooses a token from one row of logits, in a few vector passes and without sorting the row.
#pragma once

#include <bit>
#include <cmath>

#include "kernels/kernels.h"
#include "kernels/vector.h"

namespace treadle::TREADLE_ISA {

using Logits = std::span<const float>;
using Ranked = std::vector<std::pair<int, float>>;

// A uniform number in [0, 1) that depends on its arguments alone, never on what was drawn before.
inline double uniform(uint64_t seed, uint64_t sample, uint64_t index, uint64_t attempt) {
  uint64_t state = 0;
  for (const uint64_t word : {seed, sample, index, attempt}) {  // one SplitMix64 round for each
    state = (state ^ word) + 0x9E3779B97F4A7C15;
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9;
    state = (state ^ state >> 27) * 0x94D049BB133111EB;
    state ^= state >> 31;
  }
  return double(state >> 11) * 0x1p-53;
}

inline F32 load_logits(Logits logits, size_t i) {
  return load_first(&logits[i], int(logits.size() - i), -kInfinity);
}

// NaN if any logit is NaN or infinitely large.
inline float peak_of(Logits logits) {
  F32 peak = splat(-kInfinity);
  unsigned numbers = 0xFFFF;
  for (size_t i = 0; i < logits.size(); i += kLanes) {
    const F32 v = load_logits(logits, i);
    peak = max(peak, v);
    numbers &= greater_lanes(splat(kInfinity), v);
  }
  return numbers == 0xFFFF ? max_lanes(peak) : std::nanf("");
}

// The `count` most likely tokens, best first. Ties go to the lower id.
inline Ranked top_tokens(Logits logits, size_t count) {
  const auto better = [](const auto& a, const auto& b) {
    return a.second > b.second || (a.second == b.second && a.first < b.first);
  };
  Ranked kept;
  float bar = -kInfinity;  // rises quickly, after which most vectors have no lane above it
  const auto trim = [&] {
    if (kept.size() <= count) return;
    std::nth_element(kept.begin(), kept.begin() + (count - 1), kept.end(), better);
    kept.resize(count);
    bar = kept.back().second;
  };
  for (size_t i = 0; i < logits.size(); i += kLanes) {
    unsigned lanes = greater_lanes(load_logits(logits, i), splat(bar));
    if (lanes == 0) [[likely]]
      continue;
    for (; lanes; lanes &= lanes - 1) {
      const size_t id = i + std::countr_zero(lanes);
      kept.emplace_back(id, logits[id]);
    }
    if (kept.size() > 2 * count) trim();
  }
  trim();
  std::sort(kept.begin(), kept.end(), better);
  return kept;
}

// The repetition penalty counts the prompt too; presence and frequency count only the reply.
inline void penalize(std::vector<float>& logits, const Draw& draw) {
  const Sampling& s = *draw.sampling;
  static thread_local std::vector<int> seen;  // 1 + occurrences in the reply; zero between calls
  seen.resize(logits.size());
  const size_t size = draw.history.size();
  const size_t first = s.penalty_window < 0 ? 0 : size - std::min(size, size_t(s.penalty_window));
  for (size_t i = first; i < size; ++i) {
    int& count = seen[draw.history[i]];
    count = std::max(count, 1) + (i >= size_t(draw.prompt_length));
  }
  for (const int id : draw.history.subspan(first)) {
    const int replies = std::exchange(seen[id], 0) - 1;
    if (replies < 0) continue;
    float& logit = logits[id];
    logit = logit > 0 ? logit / s.repetition_penalty : logit * s.repetition_penalty;
    if (replies > 0) logit -= s.presence_penalty + s.frequency_penalty * float(replies);
  }
}

// Tokens beyond the mask's end are banned too.
inline void ban_others(std::vector<float>& logits, std::span<const int> allowed) {
  for (size_t first = 0; first < logits.size(); first += 32) {
    const uint32_t word = first / 32 < allowed.size() ? allowed[first / 32] : 0;
    const size_t count = std::min<size_t>(32, logits.size() - first);
    if (word == 0) {
      std::fill_n(&logits[first], count, -kInfinity);
      continue;
    }
    for (uint32_t banned = ~word; banned; banned &= banned - 1) {
      if (const size_t bit = std::countr_zero(banned); bit < count)
        logits[first + bit] = -kInfinity;
    }
  }
}

// Unnormalised probabilities, of which the largest is 1, with sums by block to search them quickly.
class Distribution {
 public:
  void set(Logits logits, float peak, float temperature) {
    weights_.resize(round_up(int(logits.size()), kBlock));
    masses_.resize(weights_.size() / kBlock);
    const F32 inverse = splat(std::min(1 / temperature, 1e30f));
    size_t i = 0;
    for (; i < logits.size(); i += kLanes)
      store(&weights_[i], exp((load_logits(logits, i) - splat(peak)) * inverse));
    std::fill(weights_.begin() + i, weights_.end(), 0.0f);
  }

  float weight(int index) const { return weights_[index]; }

  // From now on only weights above `bar` can be picked. Gives their sum.
  double keep_above(float bar) {
    bar_ = bar;
    double mass = 0;
    for (size_t block = 0; block < masses_.size(); ++block) {
      F32 sum = splat(0);
      for (int i = 0; i < kBlock; i += kLanes) {
        const F32 v = load(&weights_[block * kBlock + i]);
        sum = sum + if_greater(v, splat(bar), v, splat(0));
      }
      mass += masses_[block] = sum_lanes(sum);
    }
    return mass;
  }

  // The index at which the running sum passes `mass`. Should rounding miss it, the one before.
  int pick(double mass) const {
    size_t block = 0;
    double within = 0;
    for (size_t next = 0; next < masses_.size() && mass >= 0; mass -= masses_[next++]) {
      if (masses_[next] > 0) block = next, within = mass;
    }
    size_t picked = 0;
    for (size_t i = block * kBlock; i < (block + 1) * kBlock && within >= 0; ++i) {
      if (weights_[i] > bar_) picked = i, within -= weights_[i];
    }
    return int(picked);
  }

 private:
  static constexpr int kBlock = 256;
  std::vector<float> weights_, masses_;
  float bar_ = 0;
};

// Top-p by rejection. A token is in the nucleus if those above it weigh less than top_p. One that
// is not becomes the bar for the next attempt, so few attempts are ever needed.
inline int draw_index(Logits logits, float peak, const Draw& draw) {
  const Sampling& s = *draw.sampling;
  static thread_local Distribution distribution;
  distribution.set(logits, peak, s.temperature);
  double mass = distribution.keep_above(0);
  const double nucleus = mass * s.top_p;
  if (s.min_p > 0) mass = distribution.keep_above(std::nextafter(s.min_p, 0.0f));
  for (int attempt = 0;; ++attempt) {
    const double u = uniform(s.seed, s.sample, draw.history.size() - draw.prompt_length, attempt);
    const int index = distribution.pick(u * mass);
    if (s.top_p >= 1) return index;
    mass = distribution.keep_above(distribution.weight(index));
    if (mass < nucleus || mass == 0) return index;
  }
}

// In order: penalties, bias, mask, temperature, top-k, top-p, min-p.
inline int sample(Logits logits, const Draw& draw) {
  const Sampling& s = *draw.sampling;
  static thread_local std::vector<float> adjusted;
  if (s.penalizes() || !s.logit_bias.empty() || !draw.allowed.empty()) {
    adjusted.assign(logits.begin(), logits.end());
    if (s.penalizes()) penalize(adjusted, draw);
    for (const auto& [id, bias] : s.logit_bias) adjusted[id] += bias;
    if (!draw.allowed.empty()) ban_others(adjusted, draw.allowed);
    logits = adjusted;
  }
  const float peak = peak_of(logits);
  if (!std::isfinite(peak)) return kNoToken;
  if (s.temperature == 0) return top_tokens(logits, 1)[0].first;
  if (s.top_k == 0 || size_t(s.top_k) >= logits.size()) return draw_index(logits, peak, draw);

  const Ranked top = top_tokens(logits, s.top_k);
  adjusted.resize(top.size());
  for (size_t i = 0; i < top.size(); ++i) adjusted[i] = top[i].second;
  return top[draw_index(adjusted, peak, draw)].first;
}

inline Logprobs logprobs(Logits logits, int token, int top) {
  const float peak = peak_of(logits);
  double total = 0;
  for (size_t block = 0; block < logits.size(); block += 1024) {  // long float sums lose digits
    F32 sum = splat(0);
    for (size_t i = block; i < std::min(block + 1024, logits.size()); i += kLanes) {
      sum = sum + exp(load_logits(logits, i) - splat(peak));
    }
    total += sum_lanes(sum);
  }
  const double normalizer = peak + std::log(total);
  Logprobs result{float(logits[token] - normalizer), top > 0 ? top_tokens(logits, top) : Ranked{}};
  for (auto& [id, value] : result.top) value = float(value - normalizer);
  return result;
}

}  // namespace treadle::TREADLE_ISA
