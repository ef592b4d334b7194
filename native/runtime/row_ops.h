// The light ops, each of which makes an output row from the same row of its inputs. A thread can
// take a row through several of them, and into the next op, without waiting for other threads.
#pragma once

#include <type_traits>

#include "runtime/ops.h"

namespace treadle {

template <class T, class... Kinds>
concept OneOf = (std::is_same_v<T, Kinds> || ...);

template <class T>
concept RowOp =
    OneOf<T, NormOp, ActivateOp, ColumnsOp, ArithmeticOp, AnglesOp, PositionScaleOp, RopeOp>;

// A row op's output, or null for any other op.
inline const Buffer* row_output(const Op& op) {
  const auto output = []<class T>(const T& each) -> const Buffer* {
    if constexpr (RowOp<T>) return &each.output;
    return nullptr;
  };
  return std::visit(output, op);
}

}  // namespace treadle
