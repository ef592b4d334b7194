// Keeps memory busy between products: a thread that waits fetches the weights it will need next.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <utility>

namespace treadle {

// What a loop will read: two runs of bytes side by side, or one, which the threads share evenly.
// These are mere addresses. Nothing but a prefetch uses them, so they may be stale or torn.
struct Streams {
  uintptr_t first = 0, second = 0;
  size_t bytes = 0;  // in each
};

// The streams that come next, as all threads see them.
class Forecast {
 public:
  void set(Streams streams) {
    second_.store(streams.second, std::memory_order_relaxed);
    bytes_.store(streams.bytes, std::memory_order_relaxed);
    first_.store(streams.first, std::memory_order_release);
  }
  Streams get() const {
    return {first_.load(std::memory_order_acquire), second_.load(std::memory_order_relaxed),
            bytes_.load(std::memory_order_relaxed)};
  }

 private:
  std::atomic<uintptr_t> first_{0}, second_{0};
  std::atomic<size_t> bytes_{0};
};

// One thread's progress into its share of the forecast.
class ReadAhead {
 public:
  ReadAhead(int thread, int threads) : thread_(thread), threads_(threads) {}

  // Asks for a few lines, so that the thread is soon free again. False if there are none left.
  bool step(Streams streams) {
    if (std::exchange(following_, streams.first) != streams.first) done_ = 0;
    const size_t share = streams.bytes / threads_;
    if (done_ >= std::min(share, streams.second ? kMostBytes / 2 : kMostBytes)) return false;
    for (int line = 0; line < kLines; ++line, done_ += 64) {
      const size_t offset = thread_ * share + done_;
      __builtin_prefetch(reinterpret_cast<const void*>(streams.first + offset), 0, 2);
      if (streams.second)
        __builtin_prefetch(reinterpret_cast<const void*>(streams.second + offset), 0, 2);
    }
    return true;
  }

 private:
  static constexpr int kLines = 16;
  static constexpr size_t kMostBytes = 512 << 10;  // what a core's own cache can keep
  const int thread_, threads_;
  uintptr_t following_ = 0;
  size_t done_ = 0;
};

}  // namespace treadle
