// Shares a loop among threads, of which one is as slow as can be: it stalls until the others have
// done all but `most` items. Prints how many items were done exactly once.
//
// slow_core THREADS SLOW_THREAD ITEMS MOST

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "runtime/thread_pool.h"

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]), slow = std::atoi(arguments[2]);
  const int items = std::atoi(arguments[3]), most = std::atoi(arguments[4]);
  std::vector<std::atomic<int>> visits(items);
  std::atomic<int> by_others = 0;
  std::atomic<bool> slow_has_begun = false;

  treadle::ThreadPool pool(threads);
  pool.for_each(items, 1, [&](int item, int thread) {
    if (thread == slow) {
      slow_has_begun = true;
      while (by_others < items - most) std::this_thread::yield();
    } else {
      while (!slow_has_begun) std::this_thread::yield();
      ++by_others;
    }
    ++visits[item];
  });
  std::printf("%td\n", std::count(visits.begin(), visits.end(), 1));
}
