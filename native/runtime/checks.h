// Checks an op's shapes, and finds what it asks of a step and of the workspace.
#pragma once

#include <climits>

#include "runtime/ops.h"

namespace treadle {

// The limits and the workspace that suit every op added so far.
class Requirements {
 public:
  Requirements(int max_rows, int page_size, std::vector<int> pages)
      : max_rows_(max_rows), page_size_(page_size), pages_(std::move(pages)) {}

  void add(const Op& op);

  // A step's tokens, positions and state slots lie below these.
  int tokens = INT_MAX, positions = INT_MAX, states = INT_MAX;
  int merged_rows = 1;  // rows that must exist from each logit row on
  bool logit_runs = false;
  size_t encoded_spans[kEncodings] = {}, integers = 0;

 private:
  void fits(const Buffer& buffer, Rows rows, int width) const;
  void multiplies(const Matrix& matrix, int rows, int columns, int inputs_per_row = 1);
  void projects(const Projection& projection, int rows, int columns, int inputs_per_row = 1);
  void keeps_state(const Buffer& buffer, int64_t width);

  void check(const Norm& norm) const;
  void check(const EmbedOp& op);
  void check(const NormOp& op);
  void check(const LinearOp& op);
  void check(const AdaptOp& op);
  void check(const HeadLinearOp& op);
  void check(const ActivateOp& op);
  void check(const ColumnsOp& op);
  void check(const ArithmeticOp& op);
  void check(const SelectOp& op);
  void check(const AnglesOp& op);
  void check(const PositionScaleOp& op);
  void check(const RopeOp& op);
  void check(const AttentionOp& op);
  void check(const Int16AttentionOp& op);
  void check(const RouteOp& op);
  void check(const MixtureOp& op);
  void check(const ConvolveOp& op);
  void check(const DeltaRuleOp& op);
  void check(const ScanOp& op);

  int max_rows_, page_size_;
  std::vector<int> pages_;  // for each block table
};

}  // namespace treadle
