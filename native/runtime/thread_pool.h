// Persistent threads that share loops with the caller.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "runtime/read_ahead.h"

namespace treadle {

// Each thread starts on its own share of a loop, which streams memory in order and needs no counter
// that all cores fight over. It then takes work from the ends of other shares, so fast cores
// relieve slow ones. A loop ends when its items are done: a thread that has claimed none, asleep or
// descheduled, holds nobody up.
class ThreadPool {
 public:
  // `places` has the logical CPUs on which each thread may run, or is empty. The caller, thread 0,
  // is never moved.
  explicit ThreadPool(int threads, const std::vector<std::vector<int>>& places = {});
  ~ThreadPool();

  int size() const { return size_; }

  // The loops that threads have shared so far. At the end of each, they wait for one another.
  unsigned waits() const { return loops_started_; }

  // Calls body(item, thread) for each item in [0, count). A thread claims runs of neighbouring
  // items, at least `grain` long. One caller at a time; it is thread 0.
  template <class Body>
  void for_each(int count, int grain, const Body& body) {
    const Loop loop = [](const void* closure, int begin, int end, int thread) {
      for (int item = begin; item < end; ++item) (*static_cast<const Body*>(closure))(item, thread);
    };
    if (count <= grain || workers_.empty()) return loop(&body, 0, count, 0);
    share(loop, &body, count, grain);
  }

  // Says what a later loop will read, for threads to fetch whenever they wait.
  void expect(Streams streams) { forecast_.set(streams); }

 private:
  using Loop = void (*)(const void* closure, int begin, int end, int thread);

  struct alignas(8) Items {
    int begin, end;
  };
  struct alignas(128) Share {  // some processors fetch cache lines in pairs
    std::atomic<Items> unclaimed{};
  };

  void share(Loop loop, const void* closure, int count, int grain);
  int run_share(int owner, int thread);
  void run_shares(int thread, int count);
  void serve(int thread);
  void wake_sleepers();

  // The current loop. It may be read only by a thread that holds unfinished items.
  Loop loop_ = nullptr;
  const void* closure_ = nullptr;
  std::atomic<int> grain_{1};
  std::atomic<unsigned> loops_started_{0};
  Forecast forecast_;

  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<int> sleepers_{0};
  std::atomic<int> alarm_{0};
  std::atomic<bool> closing_{false};
  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  const int size_;
  const int owner_process_;
};

// Within its scope, floats round to nearest and denormals are zero, whatever other libraries
// in the process have chosen. Otherwise bits would depend on which thread claimed an item.
class FixedFloatMode {
 public:
  FixedFloatMode();
  ~FixedFloatMode();

 private:
  uint64_t saved_ = 0;
};

}  // namespace treadle
