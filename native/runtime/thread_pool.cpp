#include "runtime/thread_pool.h"

#include <pthread.h>
#include <sched.h>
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
#elif defined(__aarch64__)
    asm volatile("isb");  // Arm's `yield` takes no time at all
#endif
  }
  std::this_thread::yield();
  return false;
}

// If the system refuses, the thread stays free to run anywhere.
void confine([[maybe_unused]] std::thread& thread, [[maybe_unused]] const std::vector<int>& cpus) {
#if defined(__linux__)
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int cpu : cpus) {
    if (cpu < 0 || cpu >= CPU_SETSIZE) return;
    CPU_SET(cpu, &set);
  }
  pthread_setaffinity_np(thread.native_handle(), sizeof set, &set);
#endif
}

}  // namespace

#if defined(__x86_64__)
constexpr unsigned kNearestWithoutDenormals = 0x9FC0;
FixedFloatMode::FixedFloatMode() : saved_(_mm_getcsr()) { _mm_setcsr(kNearestWithoutDenormals); }
FixedFloatMode::~FixedFloatMode() { _mm_setcsr(saved_); }
#elif defined(__aarch64__)
constexpr uint64_t kNearestWithoutDenormals = 1 << 24;
FixedFloatMode::FixedFloatMode() {
  asm volatile("mrs %0, fpcr; msr fpcr, %1"
               : "=&r"(saved_)
               : "r"(kNearestWithoutDenormals)
               : "memory");
}
FixedFloatMode::~FixedFloatMode() { asm volatile("msr fpcr, %0" : : "r"(saved_) : "memory"); }
#else
FixedFloatMode::FixedFloatMode() {}
FixedFloatMode::~FixedFloatMode() { static_cast<void>(saved_); }
#endif

ThreadPool::ThreadPool(int threads, const std::vector<std::vector<int>>& places)
    : shares_(threads), size_(threads), owner_process_(getpid()) {
  workers_.reserve(threads);
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
      if (size_t(thread) < places.size()) confine(workers_.back(), places[thread]);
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
  grain_.store(grain, std::memory_order_relaxed);
  unfinished_.store(count, std::memory_order_relaxed);
  const int64_t owners = std::min(size_, (count + grain - 1) / grain);
  for (int i = 0; i < owners; ++i) {
    const Items items{int(count * int64_t(i) / owners), int(count * int64_t(i + 1) / owners)};
    shares_[i].unclaimed.store(items, std::memory_order_release);
  }
  ++loops_started_;
  if (sleepers_ > 0) wake_sleepers();
  run_shares(0, int(owners));  // the caller looks at every share, so that none is left
  const auto finished = [this] { return unfinished_.load(std::memory_order_acquire) == 0; };
  for (ReadAhead ahead(0, size_); !finished() && ahead.step(forecast_.get());) {
  }
  while (!spin_until(finished)) {
  }
}

// Runs shrink as the work runs out, so that all threads end together. Gives the items done.
int ThreadPool::run_share(int owner, int thread) {
  std::atomic<Items>& unclaimed = shares_[owner].unclaimed;
  for (int done = 0;;) {
    Items all = unclaimed.load(std::memory_order_relaxed);
    const int left = all.end - all.begin;
    if (left == 0) return done;
    const int run = std::min(left, std::max(grain_.load(std::memory_order_relaxed), left / 4));
    const int cut = owner == thread ? all.begin + run : all.end - run;
    const Items front{all.begin, cut}, back{cut, all.end};
    const Items mine = owner == thread ? front : back, rest = owner == thread ? back : front;
    if (!unclaimed.compare_exchange_weak(all, rest, std::memory_order_acquire)) continue;
    loop_(closure_, mine.begin, mine.end, thread);
    done += run;
  }
}

// Works through `count` shares, starting with the thread's own.
void ThreadPool::run_shares(int thread, int count) {
  for (int i = 0; i < count; ++i) {
    const int done = run_share((thread + i) % size_, thread);
    if (done > 0) unfinished_.fetch_sub(done, std::memory_order_release);
  }
}

void ThreadPool::serve(int thread) {
  using Clock = std::chrono::steady_clock;
  const FixedFloatMode float_mode;
  ReadAhead ahead(thread, size_);
  while (!closing_) {
    const unsigned seen = loops_started_;
    const auto needed = [&] { return loops_started_ != seen || closing_; };
    run_shares(thread, size_);
    while (!needed() && ahead.step(forecast_.get())) {
    }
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
