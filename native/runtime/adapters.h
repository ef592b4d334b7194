// LoRA adapters, and which rows of a step use which.
#pragma once

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "runtime/matrix.h"
#include "runtime/require.h"

namespace treadle {

constexpr int kMaxRank = 4096;
constexpr int kGroupRows = 3;  // that pass over an adapter's weights together

// What an adapter does to one matrix: it adds scale * up * down. With no `up`, scale * down takes
// the matrix's place. Both are padded with zeros, and lie in the order in which they are read.
struct WeightUpdate {
  int rows, columns;  // of the matrix
  int rank;           // the rows of `down`, which is even
  bool halves;        // F16, and not F32
  float scale;
  const void* down;   // [rank / 2][vector of columns][2][lane]
  const void* up;     // [strip of rows][rank][kStrip]
  const float* bias;  // if any, for a matrix that is replaced

  size_t pair_size() const { return size_t(2) * round_up(columns, kLanes); }
};

// An adapter's update at each site, which is a matrix that a program multiplies by or looks up in.
struct AdapterWeights {
  std::vector<std::optional<WeightUpdate>> updates;
};

// The adapters of the current step. Whoever assigns them keeps them alive until it is done.
struct AdapterRows {
  struct Group {
    const AdapterWeights* adapter;
    int count, rows[kGroupRows];
  };

  std::vector<std::pair<int, int>> shapes;  // of each site's matrix
  std::vector<Group> groups[2] = {};        // of token rows, and of logit rows

  void clear() { groups[0].clear(), groups[1].clear(); }

  void assign(const AdapterWeights& adapter, const std::vector<int>& token_rows,
              const std::vector<int>& logit_rows) {
    require(adapter.updates.size() == shapes.size(), "an adapter is for another program");
    for (size_t site = 0; site < shapes.size(); ++site) {
      const std::optional<WeightUpdate>& update = adapter.updates[site];
      require(!update || std::pair(update->rows, update->columns) == shapes[site],
              "an update does not fit its matrix");
    }
    for (int kind = 0; kind < 2; ++kind) {
      int index = 0;
      for (const int row : kind ? logit_rows : token_rows) {
        require(row >= 0, "no such row");
        if (index++ % kGroupRows == 0) groups[kind].push_back({&adapter, 0, {}});
        Group& group = groups[kind].back();
        group.rows[group.count++] = row;
      }
    }
  }
};

}  // namespace treadle
