// A model's list of ops, and the loop that runs it.
#pragma once

#include <cstdlib>
#include <memory>

#include "runtime/checks.h"
#include "runtime/cpu.h"

namespace treadle {

class Program {
 public:
  // A step may have up to `max_rows` tokens. A sequence has a block table for each entry of
  // `pages`, which says how many pages of `page_size` slots that group of caches has.
  Program(Cpu& cpu, int max_rows, int page_size, std::vector<int> pages);

  // Checks the op's shapes, and sets aside the memory that it needs.
  void add(Op op);

  // Checks a step and makes it the current one. Rows and slots follow from the sequences.
  void begin(std::vector<int> tokens, std::vector<int> positions, std::vector<Sequence> sequences,
             std::vector<int> logit_rows, std::vector<int> lookahead = {});

  // Runs ops until the step is done, which gives true, or until `seconds` have passed.
  bool resume(double seconds);

  // The time that each op has taken so far. Row ops count towards the op that takes them in.
  const std::vector<double>& seconds() const { return seconds_; }

 private:
  struct Memory {
    std::unique_ptr<uint8_t, decltype(&std::free)> data{nullptr, std::free};
    size_t size = 0;
    uint8_t* at_least(size_t bytes);
  };

  Cpu& cpu_;
  const int max_rows_;
  const std::vector<int> pages_;
  Requirements needs_;
  std::vector<Op> ops_;
  std::vector<Streams> products_;        // the weights of each LinearOp
  std::vector<size_t> products_so_far_;  // for each op, itself included
  std::vector<double> seconds_;
  size_t next_op_ = 0;
  Step step_;
  Memory scratch_, shared_, encoded_[kEncodings];
  std::vector<int> integers_;
  Workspace workspace_{};
};

}  // namespace treadle
