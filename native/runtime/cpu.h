// The threads and the kernels of one instruction set: everything that does work goes through this.
#pragma once

#include <mutex>
#include <string>

#include "kernels/kernels.h"

namespace treadle {

// The instruction sets that this machine can run, best first.
std::vector<std::string> instruction_sets();

struct LogitRows {
  const float* data;
  int rows, vocabulary;
};

class Cpu {
 public:
  Cpu(const std::string& instruction_set, int threads);

  int threads() const { return pool_.size(); }

  void pack(const Matrix& source, std::span<uint8_t> packed);
  void run(const Op& op, const Step& step, const Workspace& workspace);
  std::vector<int> sample(LogitRows logits, const std::vector<int>& rows,
                          const std::vector<Draw>& draws);
  std::vector<Logprobs> logprobs(LogitRows logits, const std::vector<int>& rows,
                                 const std::vector<int>& tokens, const std::vector<int>& top);
  void read(std::span<const float> values, bool prefetching);

 private:
  // One caller's turn with the pool.
  struct Turn {
    std::lock_guard<std::mutex> lock;
    FixedFloatMode float_mode{};
    explicit Turn(std::mutex& mutex) : lock(mutex) {}
  };

  const Kernels& kernels_;
  ThreadPool pool_;
  std::mutex mutex_;
};

}  // namespace treadle
