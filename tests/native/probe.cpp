// Runs every op on seeded inputs, and prints a digest of each result. It needs no Python, so it can
// be cross-compiled and emulated. The arguments are the number of threads, and optionally the
// instruction set. It fails if a result is not finite, or is constant.
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <numeric>
#include <random>

#include "runtime/program.h"

using namespace treadle;

#if defined(PROBE_ISA)
namespace treadle::PROBE_ISA {
extern const Kernels kKernels;
}
std::vector<InstructionSet> treadle::usable_instruction_sets() {
  return {{"emulated", &PROBE_ISA::kKernels}};
}
#endif

namespace {

std::mt19937 chance;

struct Probe {
  Cpu cpu;
  std::deque<std::vector<float>> floats{};
  std::deque<std::vector<uint8_t>> bytes{};

  float* numbers(size_t count) {
    for (float& each : floats.emplace_back(count)) each = float(int(chance() % 4001) - 2000) / 1024;
    return floats.back().data();
  }
  Floats vector(int size) { return {numbers(size), size}; }
  Floats scales(int size) {
    for (float& each : floats.emplace_back(size)) each = float(1 << chance() % 5) / 4;
    return {floats.back().data(), size};
  }
  Buffer buffer(int rows, int width) { return {numbers(rows * width), rows, width, Rows::kTokens}; }

  // Any bits will do, except that scales must be moderate. So wherever one could be, the top byte
  // of each 16 bits is bounded: in all of a float block, and at the places where formats keep them.
  Matrix matrix(WeightType type, int rows, int columns, bool packed = true) {
    Matrix stored{type, rows, columns, nullptr, false};
    std::vector<uint8_t>& data = bytes.emplace_back(rows * stored.row_bytes());
    const size_t size = info(type).block_bytes;
    for (size_t i = 0; i < data.size(); ++i) {
      data[i] = uint8_t(chance());
      const size_t at = i % size;
      if (i % 2 == 0) continue;
      if (info(type).encoding == Encoding::kFloat && type != WeightType::FP8) {
        data[i] = (data[i] & 0x83) | 0x38;
      } else if (at < 4 || at >= size - 4) {
        data[i] = (data[i] & 0x87) | 0x10;
      }
    }
    for (size_t at = 0; type == WeightType::MXFP4 && at < data.size(); at += size)
      data[at] = uint8_t(117 + chance() % 8);
    using enum WeightType;
    if (type == NF4 || type == NVFP4_SCALED || type == FP8) {  // a float32 scale
      for (size_t at = 3; at < data.size(); at += size) data[at] = 0x39;
    }
    for (size_t i = 0; i < data.size(); ++i) {
      if (type == AWQ16 && i % size >= size - 2) data[i] = uint8_t(chance() % 16);  // zero points
      // Scales this close are interleaved. NVFP4_SCALED's stay too far apart for that.
      if (type == NVFP4 && i % size < 4) data[i] &= 0x3F;
    }
    if (type == AWQ32 || type == AWQ64 || type == AWQ128) {  // a zero point is a whole number
      for (size_t at = 2; at < data.size(); at += size) {
        const uint32_t bits = std::bit_cast<uint32_t>(float(chance() % 16));
        const uint16_t half = bits ? (bits >> 13) - (112 << 10) : 0;
        data[at] = uint8_t(half), data[at + 1] = uint8_t(half >> 8);
      }
    }
    stored.data = data.data();
    if (!packed) return stored;
    cpu.pack(stored, bytes.emplace_back(stored.packed_bytes()));
    return {type, rows, columns, bytes.back().data(), true};
  }

  // One sequence of as many rows as `output` has, from position `start`.
  void run(const std::string& name, const Op& op, const Buffer& output, int start = 0) {
    const int rows = output.capacity;
    std::vector<int> indices(rows), pages(ceil_div(start + rows, kLanes));
    std::iota(indices.begin(), indices.end(), 0);
    std::iota(pages.rbegin(), pages.rend(), 0);
    Program program(cpu, rows, kLanes, {int(pages.size())});
    program.add(op);
    std::vector<int> ahead(rows);  // the rows see each other in runs of 50
    for (int row = 0; row < rows; ++row) ahead[row] = std::min(49 - row % 50, rows - 1 - row);
    program.begin(indices, indices, {{0, rows, start, {pages}, 0, rows}}, {}, ahead);
    program.resume(1e6);
    report(name, {output.data, size_t(rows) * output.width});
  }

  static void report(const std::string& name, std::span<const float> values) {
    uint64_t digest = 0;
    bool varies = false;
    for (const float value : values) {
      if (!std::isfinite(value))
        std::exit(std::fprintf(stderr, "%s is not finite\n", name.c_str()));
      digest = (digest ^ std::bit_cast<uint32_t>(value)) * 0x100000001B3 + (digest >> 29);
      varies |= value != values[0];
    }
    if (!varies) std::exit(std::fprintf(stderr, "%s is constant\n", name.c_str()));
    std::printf("%s: %016llx\n", name.c_str(), static_cast<unsigned long long>(digest));
  }

  void products() {
    for (const TypeInfo& each : kTypeInfo) {
      const auto type = WeightType(&each - kTypeInfo);
      const int columns =
          256 +
          (each.encoding == Encoding::kFloat && type != WeightType::FP8 ? 37 : each.block_size);
      const Buffer table = buffer(45, columns);
      run(each.name, EmbedOp{matrix(type, 45, columns), Lookup::kToken, table}, table);
      for (const int rows : {1, 2, 3, 4, 5, 6, 7, 13, 35}) {
        const Buffer output = buffer(rows, 45);
        float* gains = numbers(columns);
        for (int outlier = 0; outlier < 4; ++outlier) gains[chance() % columns] = 40;
        const Norm norm{{gains, columns}, vector(columns), 1e-5f, rows > 4};
        const Projection gate{matrix(type, 45, columns), vector(45)};
        const Projection up{matrix(type, 45, columns, false), {}};
        run(each.name + std::string(" x ") + std::to_string(rows),
            LinearOp{buffer(rows, columns),
                     norm,
                     {gate, up},
                     rows % 2 ? Activation::kSilu : Activation::kGeluTanh,
                     buffer(rows, 45),
                     {output}},
            output);
      }
    }
  }

  void attention() {
    using enum CacheType;
    for (const CacheType type : {kF32, kF16, kBF16, kQ8}) {
      for (const bool latent : {false, true}) {
        KvCache cache{nullptr, 2, 34, 40, latent ? 24 : 40, type, type, latent};
        cache.data = bytes.emplace_back(2 * 34 * kLanes * cache.slot_bytes()).data();
        for (const auto& [start, rows] : {std::pair{0, 530}, {529, 1}, {527, 3}}) {
          const Buffer output = buffer(rows, 4 * cache.value_dim);
          AttentionOp op{buffer(rows, 160),
                         buffer(rows, 80),
                         {},
                         cache,
                         0,
                         0.2f,
                         start ? 0 : 40,
                         true,
                         latent ? Floats{} : vector(4),
                         0.01f,
                         latent ? Floats{} : vector(80),
                         type == kQ8 && !latent ? scales(80) : Floats{},
                         output};
          if (!latent) op.value = buffer(rows, 80);
          run("attention " + std::to_string(int(type)), op, output, start);
          op.key = op.value = std::nullopt;
          if (!latent) op.soft_cap = 3, op.sinks = vector(4), op.lookahead = true;
          run("shared attention " + std::to_string(int(type)), op, output, start);
        }
      }
    }
  }

  void int16_ops() {
    const auto rounded = [&](WeightType type, int rows, int columns) {
      Matrix stored = matrix(type, rows, columns, false);
      stored.int16 = true;
      cpu.pack(stored, bytes.emplace_back(stored.packed_bytes()));
      return Matrix{type, rows, columns, bytes.back().data(), true, true};
    };
    for (const int rows : {1, 13}) {
      const Buffer output = buffer(rows, 141);
      const Norm norm{vector(165), vector(165), 1e-5f, true};
      const Projection gate{rounded(WeightType::F16, 141, 165), vector(141)};
      const Projection up{rounded(WeightType::BF16, 141, 165), {}};
      run("int16 product",
          LinearOp{
              buffer(rows, 165), norm, {gate, up}, Activation::kSilu, buffer(rows, 141), {output}},
          output);
    }
    for (const auto& [rows, dim] : {std::pair{401, 10}, {45, 104}}) {
      const Buffer output = buffer(rows, 2 * dim), key = buffer(rows, dim);
      run("int16 attention",
          Int16AttentionOp{buffer(rows, 2 * dim), key, buffer(rows, dim), dim, 0.2f, output},
          output);
    }
  }

  void light_ops() {
    const Buffer x = buffer(9, 88), out = buffer(9, 88), angles = buffer(9, 16);
    using enum Activation;
    for (const Activation function : {kSilu, kGelu, kGeluTanh, kRelu, kRelu2, kSigmoid, kTanh}) {
      run("activation", ActivateOp{x, function, buffer(9, 88), out}, out);
    }
    using enum Operator;
    for (const Operator operation : {kAdd, kSubtract, kMultiply, kDivide, kMinimum}) {
      run("arithmetic", ArithmeticOp{x, operation, scales(88), out}, out);
      run("broadcast", ArithmeticOp{buffer(9, 1), operation, scales(88), out}, out);
    }
    run("maximum", ArithmeticOp{x, kMaximum, vector(88), out}, out);
    const Buffer factors = buffer(9, 1);
    run("position scale", PositionScaleOp{0.1f, 2, factors}, factors);
    const auto head = [&] { return matrix(WeightType::F16, 44, 44); };
    run("head products", HeadLinearOp{x, {head(), head()}, out}, out);
    run("norm", NormOp{x, {vector(22), {}, 1e-5f, false}, out}, out);
    run("angles", AnglesOp{vector(8), std::vector<int>(8), 1.1f, angles}, angles);
    for (const bool interleaved : {false, true})
      run("rope", RopeOp{x, angles, 22, interleaved, out}, out);
    run("convolution", ConvolveOp{x, vector(4 * 88), buffer(1, 3 * 88), out}, out, 5);
    run("plain convolution",
        ConvolveOp{x, vector(3 * 88), buffer(1, 2 * 88), out, vector(88), false}, out, 5);
    const ScanOp scan{
        buffer(9, 88 + 2 * 20), buffer(9, 2), 1, 20, vector(2), vector(2), vector(2), 0.1f, 1.5f,
        buffer(1, 2 * 20 * 48), out};
    run("scan", scan, out, 5);
    const DeltaRuleOp delta{
        buffer(9, 2 * 20 + 88), buffer(9, 2), buffer(9, 2), 1, 20, false, vector(2), vector(2),
        buffer(1, 2 * 20 * 48), out};
    run("delta rule", delta, out, 5);
  }

  void experts() {
    const Buffer routes = buffer(9, 4), out = buffer(9, 64);
    run("routes",
        RouteOp{buffer(9, 6), vector(6), false, 3, 2, 2, true, 1.5f, routes, vector(6), 0.1f},
        routes);
    MixtureOp op{buffer(9, 64), routes, {}, buffer(18, 32), buffer(18, 64), out};
    for (int i = 0; i < 6; ++i) {
      using enum WeightType;
      op.experts.push_back({Projection{matrix(Q4_0, 32, 64), vector(32)},
                            {matrix(Q8_0, 32, 64), vector(32)},
                            {matrix(F16, 64, 32), vector(64)}});
    }
    run("experts", op, out);
    op.activation = ClampedSwiglu{1, 1.702f};
    run("clamped experts", op, out);
    op.activation = Activation::kRelu2;
    for (Expert& each : op.experts) each.gate.reset();
    run("ungated experts", op, out);
  }

  void sampling() {
    const LogitRows logits{numbers(1003), 1, 1003};
    const int history[] = {3, 5, 5}, allowed[] = {0x0F0F0F0F, 0, -1};
    std::vector<float> results;
    for (int i = 0; i < 64; ++i) {
      const Sampling s{
          float(i % 4), i % 3 * 20, i % 2 ? 0.8f : 1, 0.01f, 1.1f, 0.1f, 0.1f, {}, 1, i};
      const Draw draw{&s, history, 1, {allowed, size_t(i % 5 ? 0 : 3)}};
      results.push_back(float(cpu.sample(logits, {0}, {draw})[0]));
      results.push_back(cpu.logprobs(logits, {0}, {i}, {i + 1})[0].top.back().second);
    }
    report("sampling", results);
  }
};

}  // namespace

int main(int count, char** arguments) {
  const std::string name = count > 2 ? arguments[2] : instruction_sets()[0];
  std::puts(name.c_str());
  Probe probe{Cpu(name, std::atoi(arguments[1]))};
  probe.products();
  probe.attention();
  probe.int16_ops();
  probe.light_ops();
  probe.experts();
  probe.sampling();
}
