#pragma once

#include <algorithm>
#include <span>
#include <stdexcept>

namespace treadle {

// Kernels trust their arguments, so the runtime checks them all. Python checks first, with better
// words: a failure here is a bug in Treadle, but an exception and not a crash.
inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

inline bool all_below(std::span<const int> values, int limit) {
  return std::ranges::all_of(values, [&](int value) { return 0 <= value && value < limit; });
}

}  // namespace treadle
