#include "runtime/thread_pool.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <system_error>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace treadle {
namespace {

// Long enough to bridge Python's work between two steps, short enough that idling costs nothing.
constexpr std::chrono::milliseconds kStayAwake{2};

// Spins for some microseconds, then offers the core to whoever else wants it.
template <class Ready>
bool spin_until(const Ready& ready) {
  for (int spin = 0; spin < 256; ++spin) {
    if (ready()) return true;
#if defined(__x86_64__)
    _mm_pause();
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

#if defined(__x86_64__)
constexpr unsigned kNearestWithoutDenormals = 0x9F80;
FixedFloatMode::FixedFloatMode() : saved_(_mm_getcsr()) { _mm_setcsr(kNearestWithoutDenormals); }
FixedFloatMode::~FixedFloatMode() { _mm_setcsr(saved_); }
#else
FixedFloatMode::FixedFloatMode() {}
FixedFloatMode::~FixedFloatMode() {}
#endif

ThreadPool::ThreadPool(int threads) : size_(threads), owner_process_(getpid()) {
  workers_.reserve(threads);
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (const std::system_error&) {
    // The system allows no more threads. Fewer give the same results.
  }
}

ThreadPool::~ThreadPool() {
  if (getpid() != owner_process_) {
    // A forked child has the handles but not the threads: it can neither join nor destroy them.
    new std::vector<std::thread>(std::move(workers_));
    return;
  }
  closing_ = true;
  wake_sleepers();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::wake_sleepers() {
  ++alarm_;
  alarm_.notify_all();
}

void ThreadPool::share(Loop loop, const void* closure, int count, int grain) {
  loop_ = loop;
  closure_ = closure;
  count_ = count;
  grain_.store(grain, std::memory_order_relaxed);
  unfinished_.store(count, std::memory_order_relaxed);
  unclaimed_ = count;
  if (sleepers_ > 0) wake_sleepers();
  claim_and_run(0);
  while (!spin_until([this] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
}

// Runs shrink as the work runs out: long ones stream memory well, short ones end together.
void ThreadPool::claim_and_run(int thread) {
  int done = 0;
  int left = unclaimed_.load(std::memory_order_relaxed);
  while (left > 0) {
    const int grain = grain_.load(std::memory_order_relaxed);
    const int run = std::min(left, std::max(grain, left / (2 * size_)));
    if (!unclaimed_.compare_exchange_weak(left, left - run, std::memory_order_acquire)) continue;
    loop_(closure_, count_ - left, count_ - left + run, thread);
    done += run;
    left = unclaimed_.load(std::memory_order_relaxed);
  }
  if (done > 0) unfinished_.fetch_sub(done, std::memory_order_release);
}

void ThreadPool::serve(int thread) {
  using Clock = std::chrono::steady_clock;
  const FixedFloatMode float_mode;
  const auto needed = [this] { return unclaimed_ > 0 || closing_; };
  while (!closing_) {
    claim_and_run(thread);
    const Clock::time_point bedtime = Clock::now() + kStayAwake;
    while (!spin_until(needed)) {
      if (Clock::now() < bedtime) continue;
      const int alarm = alarm_;
      ++sleepers_;
      if (!needed()) alarm_.wait(alarm);
      --sleepers_;
      break;
    }
  }
}

}  // namespace treadle
