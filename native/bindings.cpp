// The Python module `treadle._native`. Arrays stay Python's; whatever points into one keeps it
// alive.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "runtime/program.h"
#include "runtime/require.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace treadle {
namespace {

template <class T, int kDims>
using Array = nb::ndarray<T, nb::ndim<kDims>, nb::c_contig, nb::device::cpu>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

constexpr int kMaxSide = 1 << 24;  // of a matrix, which keeps products of two sizes in range

Matrix describe(const std::string& type, int rows, int columns, bool int16) {
  const auto* found = std::ranges::find(kTypeInfo, type, &TypeInfo::name);
  require(found != std::end(kTypeInfo), "unknown weight type");
  require(0 < rows && rows <= kMaxSide && 0 < columns && columns <= kMaxSide, "bad matrix shape");
  require(found->encoding == Encoding::kFloat || columns % found->block_size == 0,
          "rows must be whole blocks");
  const auto kind = WeightType(found - kTypeInfo);
  using enum WeightType;
  require(!int16 || kind == F32 || kind == F16 || kind == BF16, "only floats can become int16");
  return {kind, rows, columns, nullptr, false, int16};
}

LogitRows logit_rows(const Array<const float, 2>& logits) {
  return {logits.data(), int(logits.shape(0)), int(logits.shape(1))};
}

void bind_memory(nb::module_& m) {
  m.attr("MAX_SIDE") = kMaxSide;
  m.attr("STRIP") = kStrip;
  m.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  m.attr("MAX_INT16_HEAD_DIM") = kInt16Span;
  m.def(
      "packed_bytes",
      [](const std::string& type, int rows, int columns, bool int16) {
        return describe(type, rows, columns, int16).packed_bytes();
      },
      "type"_a, "rows"_a, "columns"_a, "int16"_a = false);
  m.attr("MAX_EXPERTS") = kMaxExperts;
  m.attr("MAX_DELTA_DIM") = kMaxDeltaDim;

  nb::enum_<Rows>(m, "Rows").value("TOKENS", Rows::kTokens).value("LOGITS", Rows::kLogits);

  nb::class_<Matrix>(m, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, Array<const uint8_t, 1> data, const std::string& type, int rows,
             int columns, bool packed, bool int16) {
            Matrix matrix = describe(type, rows, columns, int16);
            require(data.size() == (packed ? matrix.packed_bytes() : rows * matrix.row_bytes()),
                    "wrong size for a matrix");
            new (self) Matrix{matrix.type, rows, columns, data.data(), packed, int16};
          },
          "data"_a.noconvert(), "type"_a, "rows"_a, "columns"_a, "packed"_a, "int16"_a = false,
          nb::keep_alive<1, 2>());

  nb::class_<Floats>(m, "Floats")
      .def(nb::init<>())
      .def(
          "__init__",
          [](Floats* self, Array<const float, 1> data) {
            new (self) Floats{data.data(), int(data.size())};
          },
          "data"_a.noconvert(), nb::keep_alive<1, 2>());

  nb::class_<Buffer>(m, "Buffer")
      .def(
          "__init__",
          [](Buffer* self, Array<float, 2> data, Rows rows) {
            new (self) Buffer{data.data(), int(data.shape(0)), int(data.shape(1)), rows};
          },
          "data"_a.noconvert(), "rows"_a, nb::keep_alive<1, 2>());
}

void bind_cache(nb::module_& m) {
  using enum CacheType;
  nb::enum_<CacheType>(m, "CacheType")
      .value("f32", kF32)
      .value("f16", kF16)
      .value("bf16", kBF16)
      .value("q8_0", kQ8);

  // No value type means a latent cache.
  static constexpr auto layout = [](int head_dim, int value_dim, CacheType keys,
                                    std::optional<CacheType> values) {
    require(0 < value_dim && value_dim <= head_dim && head_dim <= kMaxHeadDim, "bad head size");
    return KvCache{nullptr, 0, 0, head_dim, value_dim, keys, values.value_or(keys), !values};
  };
  m.def("slot_bytes",
        [](int head_dim, int value_dim, CacheType keys, std::optional<CacheType> values) {
          return layout(head_dim, value_dim, keys, values).slot_bytes();
        });

  nb::class_<KvCache>(m, "KvCache")
      .def(
          "__init__",
          [](KvCache* self, Array<uint8_t, 3> data, int head_dim, int value_dim, CacheType keys,
             std::optional<CacheType> values) {
            KvCache cache = layout(head_dim, value_dim, keys, values);
            require(data.shape(2) == size_t(kLanes * cache.slot_bytes()),
                    "wrong shape for a cache");
            cache.data = data.data(), cache.heads = int(data.shape(0)),
            cache.tiles = int(data.shape(1));
            new (self) KvCache(cache);
          },
          "data"_a.noconvert(), "head_dim"_a, "value_dim"_a, "keys"_a, "values"_a.none(),
          nb::keep_alive<1, 2>())
      .def(
          "read",
          [](const KvCache& cache, const Array<const int, 1>& slots, const Array<uint8_t, 1>& to) {
            cache.read({slots.data(), slots.size()}, {to.data(), to.size()});
          },
          "slots"_a, "to"_a.noconvert(), WithoutGil())
      .def(
          "write",
          [](const KvCache& cache, const Array<const int, 1>& slots,
             const Array<const uint8_t, 1>& from) {
            cache.write({slots.data(), slots.size()}, {from.data(), from.size()});
          },
          WithoutGil());
}

// Binds a plain struct. It is built from its fields in order, and keeps each of them alive.
template <class T, class... Fields>
void bind_struct(nb::module_& m, const char* name) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    nb::class_<T>(m, name).def(
        "__init__", [](T* self, Fields... fields) { new (self) T{std::move(fields)...}; },
        nb::keep_alive<1, kIndex + 2>()...);
  }(std::index_sequence_for<Fields...>{});
}

void bind_ops(nb::module_& m) {
  using enum Activation;
  nb::enum_<Activation>(m, "Activation")
      .value("silu", kSilu)
      .value("gelu", kGelu)
      .value("gelu_tanh", kGeluTanh)
      .value("relu", kRelu)
      .value("relu2", kRelu2)
      .value("sigmoid", kSigmoid)
      .value("tanh", kTanh);
  nb::enum_<Operator>(m, "Operator")
      .value("add", Operator::kAdd)
      .value("subtract", Operator::kSubtract)
      .value("multiply", Operator::kMultiply)
      .value("divide", Operator::kDivide)
      .value("minimum", Operator::kMinimum)
      .value("maximum", Operator::kMaximum);
  nb::enum_<Lookup>(m, "Lookup")
      .value("token", Lookup::kToken)
      .value("unsupplied_token", Lookup::kUnsuppliedToken)
      .value("position", Lookup::kPosition);
  bind_struct<Norm, Floats, Floats, float, bool>(m, "Norm");
  bind_struct<Projection, Matrix, Floats>(m, "Projection");
  bind_struct<Expert, std::optional<Projection>, Projection, Projection, std::vector<int>>(
      m, "Expert");
  bind_struct<ClampedSwiglu, float, float>(m, "ClampedSwiglu");
  bind_struct<EmbedOp, Matrix, Lookup, Buffer, std::optional<int>>(m, "EmbedOp");
  bind_struct<NormOp, Buffer, Norm, Buffer>(m, "NormOp");
  bind_struct<LinearOp, Buffer, std::optional<Norm>, std::vector<Projection>,
              std::optional<Activation>, std::optional<Buffer>, std::vector<Buffer>>(m, "LinearOp");
  bind_struct<HeadLinearOp, Buffer, std::vector<Matrix>, Buffer>(m, "HeadLinearOp");
  bind_struct<ActivateOp, Buffer, Activation, std::optional<Buffer>, Buffer>(m, "ActivateOp");
  bind_struct<ColumnsOp, std::vector<Buffer>, std::vector<std::tuple<int, int, int>>, Buffer>(
      m, "ColumnsOp");
  bind_struct<ArithmeticOp, Operand, Operator, Operand, Buffer>(m, "ArithmeticOp");
  bind_struct<SelectOp, Buffer, Buffer>(m, "SelectOp");
  bind_struct<AnglesOp, Floats, std::vector<int>, float, Buffer>(m, "AnglesOp");
  bind_struct<PositionScaleOp, float, int, Buffer>(m, "PositionScaleOp");
  bind_struct<RopeOp, Buffer, Buffer, int, bool, Buffer>(m, "RopeOp");
  bind_struct<AttentionOp, Buffer, std::optional<Buffer>, std::optional<Buffer>, KvCache, int,
              float, int, bool, Floats, float, Floats, Floats, Buffer, float, Floats, bool, Floats>(
      m, "AttentionOp");
  bind_struct<Int16AttentionOp, Buffer, Buffer, Buffer, int, float, Buffer>(m, "Int16AttentionOp");
  bind_struct<RouteOp, Buffer, Floats, bool, int, int, int, bool, float, Buffer, Floats, float>(
      m, "RouteOp");
  bind_struct<MixtureOp, Buffer, Buffer, std::vector<Expert>, Buffer, Buffer, Buffer,
              std::variant<Activation, ClampedSwiglu>>(m, "MixtureOp");
  bind_struct<ConvolveOp, Buffer, Floats, Buffer, Buffer, Floats, bool>(m, "ConvolveOp");
  bind_struct<DeltaRuleOp, Buffer, Buffer, Buffer, int, int, bool, Floats, Floats, Buffer, Buffer>(
      m, "DeltaRuleOp");
  bind_struct<ScanOp, Buffer, Buffer, int, int, Floats, Floats, Floats, float, float, Buffer,
              Buffer>(m, "ScanOp");
}

void bind_adapters(nb::module_& m) {
  using Bytes = Array<const uint8_t, 1>;
  nb::class_<WeightUpdate>(m, "WeightUpdate")
      .def(
          "__init__",
          [](WeightUpdate* self, int rows, int columns, int rank, bool halves, float scale,
             const Bytes& down, const std::optional<Bytes>& up, Floats bias) {
            for (const int side : {rows, columns, rank})
              require(0 < side && side <= kMaxSide, "bad matrix shape");
            require(rank % 2 == 0 && (up ? rank <= kMaxRank : rank >= rows), "bad rank");
            const size_t bytes = size_t(rank) * (halves ? 2 : 4);
            require(down.size() == bytes * round_up(columns, kLanes) &&
                        (!up || up->size() == bytes * round_up(rows, kStrip)) &&
                        (!bias.data || bias.size == rows),
                    "wrong size for an update");
            const void* second = up ? up->data() : nullptr;
            new (self)
                WeightUpdate{rows, columns, rank, halves, scale, down.data(), second, bias.data};
          },
          "rows"_a, "columns"_a, "rank"_a, "halves"_a, "scale"_a, "down"_a.noconvert(),
          "up"_a.noconvert().none(), "bias"_a, nb::keep_alive<1, 7>(), nb::keep_alive<1, 8>(),
          nb::keep_alive<1, 9>());
  bind_struct<AdapterWeights, std::vector<std::optional<WeightUpdate>>>(m, "AdapterWeights");
  nb::class_<AdapterRows>(m, "AdapterRows")
      .def("__init__",
           [](AdapterRows* self, std::vector<std::pair<int, int>> shapes) {
             new (self) AdapterRows{std::move(shapes)};
           })
      .def("clear", &AdapterRows::clear)
      .def("assign", &AdapterRows::assign);
  bind_struct<AdaptOp, std::optional<Buffer>, std::vector<Buffer>, std::vector<int>,
              const AdapterRows*>(m, "AdaptOp");
}

void bind_cpu(nb::module_& m) {
  m.attr("NO_TOKEN") = kNoToken;
  m.def("instruction_sets", instruction_sets);
  bind_struct<Sampling, float, int, float, float, float, float, float,
              std::vector<std::pair<int, float>>, uint64_t, int, int>(m, "Sampling");
  nb::class_<Logprobs>(m, "Logprobs")
      .def_ro("chosen", &Logprobs::chosen)
      .def_ro("top", &Logprobs::top);

  using Integers = Array<const int, 1>;
  using DrawArgs = std::tuple<int, const Sampling*, Integers, int, std::optional<Integers>>;
  nb::class_<Cpu>(m, "Cpu")
      .def(nb::init<const std::string&, int, const std::vector<std::vector<int>>&>(),
           "instruction_set"_a, "threads"_a, "places"_a = std::vector<std::vector<int>>())
      .def("threads", &Cpu::threads)
      .def("waits", &Cpu::waits)
      .def(
          "pack_all",
          [](Cpu& cpu, const std::vector<std::pair<Matrix, Array<uint8_t, 1>>>& pairs) {
            std::vector<std::pair<Matrix, std::span<uint8_t>>> spans;
            for (const auto& [source, to] : pairs)
              spans.push_back({source, {to.data(), to.size()}});
            cpu.pack(spans);
          },
          "pairs"_a.noconvert(), WithoutGil())
      .def(
          "fill",
          [](Cpu& cpu, const Array<uint8_t, 1>& bytes) { cpu.fill({bytes.data(), bytes.size()}); },
          "bytes"_a.noconvert(), WithoutGil())
      .def(
          "read",
          [](Cpu& cpu, const Array<const uint8_t, 1>& bytes, int streams, bool prefetching) {
            return cpu.read({bytes.data(), bytes.size()}, streams, prefetching);
          },
          WithoutGil())
      .def("multiply", &Cpu::multiply, WithoutGil())
      .def(
          "sample",
          [](Cpu& cpu, const Array<const float, 2>& logits, const std::vector<DrawArgs>& args) {
            std::vector<int> rows;
            std::vector<Draw> draws;
            for (const auto& [row, sampling, history, prompt_length, allowed] : args) {
              require(sampling, "a draw needs its options");
              rows.push_back(row);
              draws.push_back({sampling, {history.data(), history.size()}, prompt_length, {}});
              if (allowed) draws.back().allowed = {allowed->data(), allowed->size()};
            }
            return cpu.sample(logit_rows(logits), rows, draws);
          },
          WithoutGil())
      .def(
          "logprobs",
          [](Cpu& cpu, const Array<const float, 2>& logits, const std::vector<int>& rows,
             const std::vector<int>& tokens, const std::vector<int>& top) {
            return cpu.logprobs(logit_rows(logits), rows, tokens, top);
          },
          WithoutGil());
}

void bind_program(nb::module_& m) {
  using SequenceArgs = std::tuple<int, int, std::vector<std::vector<int>>, int, int>;
  nb::class_<Program>(m, "Program")
      .def(nb::init<Cpu&, int, int, std::vector<int>>(), nb::keep_alive<1, 2>())
      .def("add", &Program::add, nb::keep_alive<1, 2>())
      .def(
          "begin",
          [](Program& program, std::vector<int> tokens, std::vector<int> positions,
             std::vector<SequenceArgs> args, std::vector<int> logit_rows,
             std::vector<int> lookahead) {
            std::vector<Sequence> sequences;
            for (auto& [start, count, tables, state, kept] : args)
              sequences.push_back({0, count, start, std::move(tables), state, kept});
            program.begin(std::move(tokens), std::move(positions), std::move(sequences),
                          std::move(logit_rows), std::move(lookahead));
          },
          "tokens"_a, "positions"_a, "sequences"_a, "logit_rows"_a,
          "lookahead"_a = std::vector<int>())
      .def("seconds", &Program::seconds)
      .def("resume", &Program::resume, WithoutGil());
}

}  // namespace
}  // namespace treadle

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // a model may well live until the interpreter exits
  treadle::bind_memory(m);
  treadle::bind_cache(m);
  treadle::bind_ops(m);
  treadle::bind_adapters(m);
  treadle::bind_cpu(m);
  treadle::bind_program(m);
}
