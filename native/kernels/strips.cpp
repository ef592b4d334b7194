// Products and look-ups for every weight type. Compiled once for each instruction set, into the
// namespace that TREADLE_ISA names.
#include "kernels/strips.h"

#include "kernels/tiles.h"

namespace treadle::TREADLE_ISA {
namespace {

// The shapes of tiles. With few rows, a tile takes both panels, to keep the ALUs busy.
template <Encoding kEncoding>
struct Tiling {
  static constexpr int kVectors = kEncoding == Encoding::kFloat ? kFloatTile : kIntTile;
  static constexpr int kRows =
      kVectors >= 12 || kVectors == kPanels ? kVectors / kPanels : kVectors;
  static constexpr int panels(int rows) { return rows * kPanels <= kVectors ? kPanels : 1; }
};

// The tile that takes what tiles of `rows` leave. Unpacked spans have only powers of two for that.
constexpr int fewer_rows(int rows, bool packed) {
  return packed ? rows - 1 : int(std::bit_floor(unsigned(rows - 1)));
}

// Adds the products of one span to the sums. `ahead` goes on from each tile to the next.
using Tiles = void(const void* span, int groups, const void* input, int rows, StripSums* sums,
                   Prefetcher& ahead);

// Runs tiles of one shape over `rows`, a multiple of kRows. A call for each would cost a twentieth.
template <Arithmetic A, int kRows, class Span>
TREADLE_TILE void repeat_tile(Span span, int groups, const Encoded<A.encoding>* encoded, int rows,
                              StripSums* sums, Prefetcher& shared) {
  constexpr int kTilePanels = Tiling<A.encoding>::panels(kRows);
  [[maybe_unused]] const bool many_rows = rows > 32;  // fewer stay in a near cache by themselves
  Prefetcher ahead{shared.next, shared.lines, shared.slide_bytes, shared.near};
  do {
    for (int panel = 0; panel < kPanels; panel += kTilePanels) {
      if constexpr (kTilePanels < kPanels) panel = opaque(panel);
      if constexpr (Prefetcher::steps_per_tile(A.encoding, Span::kPacked) == 1) {
        constexpr int kShare = kRows * kTilePanels / kPanels;
        if (many_rows) prefetch_rows<A, kShare>(encoded + kRows + panel * kShare);
        ahead.step();
      }
      tile<A, kTilePanels, kRows, Span>({span, groups, panel, encoded, sums}, ahead);
    }
    if constexpr (A.encoding != Encoding::kFloat) {
      TREADLE_EACH (t, kRows)
        if (encoded[t].outliers.count) add_outliers<A>(span, encoded[t].outliers, sums[t]);
    }
    rows -= kRows, encoded += kRows, sums += kRows;
  } while (rows > 0);
  shared.next = ahead.next;
}

template <Arithmetic A, int kRows, class Span>
void run_tiles(const void* span, int groups, const void* input, int rows, StripSums* sums,
               Prefetcher& ahead) {
  const Span typed{static_cast<decltype(Span::data)>(span)};
  const auto* encoded = static_cast<const Encoded<A.encoding>*>(input);
  const int left = unsigned(rows) % kRows, done = rows - left;
  if (done) repeat_tile<A, kRows>(typed, groups, encoded, done, sums, ahead);
  if constexpr (kRows > 1) {
    constexpr int kFewer = fewer_rows(kRows, Span::kPacked);
    if (left) run_tiles<A, kFewer, Span>(span, groups, encoded + done, left, sums + done, ahead);
  }
}

// How many tiles `run_tiles` runs.
template <Encoding kEncoding>
int count_tiles(int rows, bool packed) {
  int count = 0;
  for (int size = Tiling<kEncoding>::kRows; rows > 0; size = fewer_rows(size, packed)) {
    count += rows / size * (kPanels / Tiling<kEncoding>::panels(size));
    rows %= size;
  }
  return count;
}

// The code and sizes of one weight type.
struct Routines {
  PackColumns* pack_columns;
  void (*unpack)(const uint8_t* packed, int groups, UnpackedStorage& to);
  Tiles *packed_tiles, *unpacked_tiles;
  int (*count_tiles)(int rows, bool packed);
  int packed_rows;
  size_t packed_span_bytes, input_bytes;
  Arithmetic arithmetic;
};

template <class F>
constexpr Routines routines_of() {
  constexpr int kRows = Tiling<F::kEncoding>::kRows;
  constexpr Arithmetic A = kArithmetic<F>;
  // Where vectors live in memory anyway, a tile gains little from reading the packed bits.
  constexpr int kPackedRows = kRows == 1 ? 0 : F::kPackedRows;
  Tiles* packed_tiles = nullptr;
  if constexpr (kPackedRows > 0) packed_tiles = run_tiles<A, kPackedRows, PackedSpan<F>>;
  // Setting the signs apart pays only over more rows, so until then packed tiles take turns.
  // Whole bytes, which need no other unpacking, do so for longest.
  // Interleaving pays sooner.
  const int turns = A.interleaved()                     ? 2
                    : !A.signs_apart || kPackedRows < 4 ? 1
                    : F::kBytes > F::kSize              ? 6
                                                        : 3;
  return {pack_columns<F>,
          unpack<F>,
          packed_tiles,
          run_tiles<A, kRows, UnpackedSpan<F::kGroup>>,
          count_tiles<F::kEncoding>,
          turns * kPackedRows,
          kPackedSpanBytes<F>,
          sizeof(InputOf<F>),
          A};
}

#define X(name, ...) routines_of<formats::name>(),
constexpr Routines kRoutines[] = {TREADLE_WEIGHT_TYPES(X)};
#undef X

// One span of a strip. A matrix that stayed in its file is packed here, each time it is used.
const uint8_t* packed_span(const Matrix& matrix, int strip, int span, StripScratch& scratch,
                           bool prefetches) {
  const Routines& type = kRoutines[int(matrix.type)];
  if (matrix.packed) {
    return matrix.data + strip * matrix.packed_strip_bytes() + span * type.packed_span_bytes;
  }
  const int first = span * kSpan, count = std::min(kSpan, matrix.columns - first);
  type.pack_columns(matrix, strip, first, count, scratch.packed, prefetches);
  return scratch.packed;
}

constexpr int kFewRows = 2;  // so few that memory, not arithmetic, bounds their product

// How the tiles of a strip's first span ask for as many bytes as they read.
Prefetcher prefetcher(const Matrix& matrix, int strip, int rows, bool direct) {
  const Routines& type = kRoutines[int(matrix.type)];
  const Arithmetic& a = type.arithmetic;
  const int steps = type.count_tiles(rows, direct) * Prefetcher::steps_per_tile(a.encoding, direct);
  const int bytes = ceil_div(int(type.packed_span_bytes), steps);
  const int slides = !direct && a.encoding == Encoding::kInt8By256 ? kSpan / a.group : 0;
  const int slide = slides ? std::min(ceil_div(bytes, slides), Prefetcher::kSlideLines * 64) : 0;
  const int lines = ceil_div(std::max(bytes - slides * slide, 0), 64);
  if (!matrix.packed) {
    // Rows in a file are read a whole strip abreast, so they are fetched a strip ahead. With few
    // input rows the tiles are brief, and the packing does that in their place.
    const uint8_t* next = matrix.data + (strip + 1) * kStrip * matrix.row_bytes();
    return rows <= kFewRows ? Prefetcher{next, 0, 0, false} : Prefetcher{next, lines, slide, false};
  }
  const uint8_t* first = matrix.data + strip * matrix.packed_strip_bytes();
#if defined(TREADLE_FLOATS_STREAM_NEAR)
  if (matrix.type == WeightType::F32 && rows <= kFewRows) return {first, 0, 0, false};
  if ((matrix.type == WeightType::F16 || matrix.type == WeightType::BF16) && rows <= kFewRows) {
    return {first + kNearAhead, lines, 0, true};
  }
#endif
  return {first + std::max(kFarAhead, type.packed_span_bytes), lines, slide,
          direct && a.encoding != Encoding::kFloat};
}

// Element `index` of a vector, seen as an array of T.
template <class T>
T element(const auto& vector, int index) {
  T value;
  std::memcpy(&value, reinterpret_cast<const char*>(&vector) + index * sizeof(T), sizeof(T));
  return value;
}

// Decodes group g of one row of a strip.
void decode_group(const Routines& type, const UnpackedStorage& span, int row, int g, int count,
                  float* to) {
  const Arithmetic& a = type.arithmetic;
  const int p = row / kLanes, lane = row % kLanes, first = g * a.group;
  if (a.encoding == Encoding::kFloat) {
    for (int k = 0; k < count; ++k) to[k] = element<float>(span.weights[p][first + k], lane);
    return;
  }
  const bool grouped = a.encoding == Encoding::kInt8By256;
  float scale = element<float>(span.scales[grouped ? 0 : g][p], lane);
  float min = a.has_min ? element<float>(span.mins[grouped ? 0 : g][p], lane) : 0;
  if (a.has_multiples()) scale *= element<float>(span.multiples[g][p], lane);
  if (grouped) {
    scale *= element<int16_t>(span.factors[g][p], 2 * lane);
    if (a.has_min) min *= element<int16_t>(span.sum_factors[g / 2][p], 2 * lane + g % 2);
  }
  for (int k = 0; k < count; ++k) {
    const int place = a.interleaved() ? interleaved_place(first + k) : first + k;
    const int quad = place / 4, byte = 4 * lane + place % 4;
    const int q = element<uint8_t>(span.quads[quad][p], byte);
    const bool negated = a.signs_apart && element<int8_t>(span.signs[quad][p], byte);
    to[k] = scale * float(int8_t(negated ? -q : q - span.offset)) + min;
  }
}

}  // namespace

void pack_strip(const Matrix& source, int strip, uint8_t* packed) {
  kRoutines[int(source.type)].pack_columns(source, strip, 0, source.columns,
                                           packed + strip * source.packed_strip_bytes(), true);
}

void multiply_strip(const Matrix& matrix, int strip, const void* input, int rows, StripSums* sums,
                    StripScratch& scratch) {
  const Routines& type = kRoutines[int(matrix.type)];
  const bool direct = rows <= type.packed_rows;
  Prefetcher ahead = prefetcher(matrix, strip, rows, direct);
  const uint8_t* const first_ahead = ahead.next;
  const size_t strip_offset = strip * matrix.packed_strip_bytes();
  const int group_shift = std::countr_zero(unsigned(type.arithmetic.group));

  for (int row = 0; row < rows; ++row) std::fill_n(sums[row], kPanels, splat(0));
  for (int span = 0; span * kSpan < matrix.columns; ++span) {
    const int groups = ((std::min(kSpan, matrix.columns - span * kSpan) - 1) >> group_shift) + 1;
    const size_t offset = span * type.packed_span_bytes;
    const uint8_t* packed = matrix.packed
                                ? matrix.data + strip_offset + offset
                                : packed_span(matrix, strip, span, scratch, rows <= kFewRows);
    const void* inputs = static_cast<const uint8_t*>(input) + span * rows * type.input_bytes;
    ahead.next = first_ahead + offset;
    if (!direct) type.unpack(packed, groups, scratch.unpacked);
    if (direct || !scratch.unpacked.usable) {
      type.packed_tiles(packed, groups, inputs, rows, sums, ahead);
    } else {
#if defined(TREADLE_ROW_PAIRS)
      if (type.arithmetic.encoding != Encoding::kFloat)
        pair_quads(groups << group_shift, scratch.unpacked);
#endif
      type.unpacked_tiles(&scratch.unpacked, groups, inputs, rows, sums, ahead);
    }
  }
}

void decode_row(const Matrix& matrix, int row, float* to, StripScratch& scratch) {
  const Routines& type = kRoutines[int(matrix.type)];
  const int group = type.arithmetic.group;
  for (int first = 0; first < matrix.columns; first += kSpan) {
    const int count = std::min(kSpan, matrix.columns - first), groups = ceil_div(count, group);
    type.unpack(packed_span(matrix, row / kStrip, first / kSpan, scratch, false), groups,
                scratch.unpacked);
    for (int g = 0; g < groups; ++g) {
      decode_group(type, scratch.unpacked, row % kStrip, g, std::min(group, count - g * group),
                   to + first + g * group);
    }
  }
}

}  // namespace treadle::TREADLE_ISA
