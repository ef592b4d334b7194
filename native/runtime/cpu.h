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
  Cpu(const std::string& instruction_set, int threads,
      const std::vector<std::vector<int>>& places = {});

  int threads() const { return pool_.size(); }
  unsigned waits() const { return pool_.waits(); }

  // Packs each matrix into its bytes. The threads take even shares of all the strips, in order.
  void pack(const std::vector<std::pair<Matrix, std::span<uint8_t>>>& pairs);
  void pack(const Matrix& source, std::span<uint8_t> packed) { pack({{source, packed}}); }
  void run(const Op& op, const Step& step, const Workspace& workspace);
  std::vector<int> sample(LogitRows logits, const std::vector<int>& rows,
                          const std::vector<Draw>& draws);
  std::vector<Logprobs> logprobs(LogitRows logits, const std::vector<int>& rows,
                                 const std::vector<int>& tokens, const std::vector<int>& top);

  // Writes ones, so that each page lies near the thread that has it in a loop over the bytes.
  void fill(std::span<uint8_t> bytes);
  // These measure ceilings. Each gives the bytes that it has read, or multiplied.
  size_t read(std::span<const uint8_t> bytes, int streams, bool prefetching);
  size_t multiply(int parts);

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
