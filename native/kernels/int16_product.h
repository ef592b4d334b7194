// Products of floats that are rounded to 16-bit integers, which multiply up to twice as fast.
//
// Each span of a row, of weights or of inputs, has a scale. Spans are summed in integers and then
// added in float in ascending order, so a result has the same bits whichever tile computes it.
#pragma once

#include <cmath>

#include "kernels/vector.h"

namespace treadle::TREADLE_ISA::int16 {

constexpr int kBandPanels = 6;  // a band's span takes 24 KiB, and stays in the first-level cache
constexpr int kBand = kBandPanels * kLanes;

// Where a layer can `dot_crossed`, tiles use Winograd's inner product,
//   x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1,
// whose last terms are computed once for a row. That trades half of the multiplications for
// additions, which more ports can run.
template <class V>
constexpr bool kCrosses = requires(V v) { dot_crossed(v, v, v, nullptr); };
constexpr bool kWinograd = kCrosses<I32>;
// A layer with `dot_one_pair` rearranges the weights, and so has fewer registers for sums.
template <class V>
constexpr bool kUnzips = requires(V v) { dot_one_pair(v, v, nullptr); };

constexpr int kTilePanels = kWinograd || kFloatTile >= 24 ? kBandPanels : 1;
constexpr int kTileRows = (kUnzips<I32> ? kIntTile : kFloatTile) / kTilePanels;

constexpr float kLargest = 16383;  // of the integers, so that two add up in 16 bits
// By Cauchy-Schwarz, the product of two spans fits 32 bits if that of their norms does. This is the
// root of 2^31, less room for rounding.
constexpr float kNorm = 46300;

// The scale of a span with this largest size and sum of squares, or NaN if a value is not finite.
inline float scale_for(float largest, float squares, float most_norm) {
  if (!(largest < kInfinity) || std::isnan(squares)) return std::numeric_limits<float>::quiet_NaN();
  // Squares may have underflowed or overflowed. A norm is at most 11.32 times the largest.
  const float by_norm =
      std::min(std::sqrt(squares + 2e-36f) * (1 / most_norm), largest * (11.32f / most_norm));
  return std::max({largest * (1 / kLargest), by_norm, 1e-37f});
}

// One span of an input row.
struct alignas(16) RowSpan {
  int16_t quants[kInt16Span];
  int32_t start;  // what its sums start from
  float scale;

  // From `count` values, and zeros after them to the end of a vector.
  void set(const float* values, int count) {
    F32 sizes = splat(0), squares = splat(0);
    for (int i = 0; i < count; i += kLanes) {
      const F32 v = load(values + i);
      sizes = max(abs(v), sizes), squares = fma(v, v, squares);
    }
    scale = scale_for(max_lanes(sizes), sum_lanes(squares), kNorm);
    if (std::isnan(scale)) count = 0;
    const F32 inverse = splat(1 / scale);
    TREADLE_EACH (v, kInt16Span / kLanes) {
      const int i = v * kLanes;
      store_shorts(quants + i, i < count ? to_int(load(values + i) * inverse) : splat_int(0));
    }
  }

  // Winograd's form adds the products x0 x1, so sums start from less than zero. It is a step of
  // its own because it would stall on the stores of `set`.
  void find_start() {
    if constexpr (kWinograd) {
      I32 crossed = splat_int(0);
      TREADLE_EACH (v, kInt16Span / kLanes / 2) {
        const int16_t* pairs = quants + 2 * kLanes * v;
        crossed = dot_pairs(crossed, load_words(pairs), load_words(pairs + 2));
      }
      uint32_t lanes[kLanes], sum = 0;  // it may wrap, as the tile's sums then wrap back
      store_words(lanes, crossed);
      for (int i = 0; i < kLanes; i += 2) sum -= lanes[i];
      start = int32_t(sum);
    }
  }
};

// Up to kBand rows of a matrix, one to a lane. Each span has its panels' scales, and then for
// every four columns, for each panel, two vectors of pairs.
struct Band {
  uint8_t* data;
  int panels, columns;

  static constexpr size_t kVector = kLanes * 4;  // bytes
  static constexpr size_t kPanelSpan = (1 + kInt16Span / 2) * kVector;

  int spans() const { return ceil_div(columns, kInt16Span); }
  int count(int span) const { return std::min(kInt16Span, columns - span * kInt16Span); }
  float* scales(int span, int panel) const {
    return reinterpret_cast<float*>(data + span * panels * kPanelSpan + panel * kVector);
  }
  uint8_t* pairs(int span, int panel) const {
    return data + span * panels * kPanelSpan + (panels + 2 * panel) * kVector;
  }
  size_t stride() const { return 2 * panels * kVector; }  // from four columns to the next

  // Rounds one span of a panel, from its columns. Zeros follow them, to a multiple of four.
  void set(int span, int panel, const F32* from, float most_norm) const {
    const int padded = round_up(count(span), 4);
    F32 sizes = splat(0), squares = splat(0);
    for (int k = 0; k < padded; ++k)
      sizes = max(abs(from[k]), sizes), squares = fma(from[k], from[k], squares);
    float largest[kLanes], sums[kLanes], *own = scales(span, panel);
    store(largest, sizes), store(sums, squares);
    for (int i = 0; i < kLanes; ++i) own[i] = scale_for(largest[i], sums[i], most_norm);
    const F32 inverse = splat(1) / load(own), zero = splat(0);
    const auto whole = [&](int k) {  // zero if the scale is NaN
      return to_int(if_greater(inverse, zero, from[k] * inverse, zero));
    };
    uint8_t* to = pairs(span, panel);
    for (int k = 0; k < padded; k += 4, to += stride()) {
      store_words(to, (whole(k) & 0xFFFF) | whole(k + 1) << 16);
      store_words(to + kVector, (whole(k + 2) & 0xFFFF) | whole(k + 3) << 16);
    }
  }

  // The same from rows: `read(lane, column)` gives 16 values of one, with zeros beyond its end.
  void set_rows(int span, int panel, const auto& read) const {
    float rows[kLanes][kInt16Span];
    F32 transposed[kInt16Span];
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int k = 0; k < count(span); k += kLanes)
        store(rows[lane] + k, read(lane, span * kInt16Span + k));
    }
    for (int k = 0; k < count(span); k += 4) {
      I32 words[4];
      transpose(reinterpret_cast<const uint8_t*>(rows[0] + k), sizeof rows[0], words);
      TREADLE_EACH (i, 4) transposed[k + i] = as_float(words[i]);
    }
    set(span, panel, transposed, kNorm);
  }
};

// Adds the products of each lane's pair with one pair of inputs, unless a layer has its own way.
template <class V>
inline V dot_pair(V sum, V weights, const int16_t* pair) {
  if constexpr (kUnzips<V>) {
    return dot_one_pair(sum, weights, pair);
  } else {
    return dot_pairs(sum, weights, splat_word(pair));
  }
}

// Adds the integer products of T rows with P panels, over `steps` times four columns.
template <int T, int P, class V>
inline void add_products(V (&totals)[T][P], const RowSpan* rows, const uint8_t* pairs,
                         size_t stride, int steps) {
  int step = 0;
  do {
    const auto weights = [&](int p, int half) { return pairs + (2 * p + half) * Band::kVector; };
    if constexpr (kCrosses<V>) {
      TREADLE_EACH (t, T) {
        const int16_t* inputs = rows[t].quants + 4 * step;
        const V first = splat_word(inputs), second = splat_word(inputs + 2);
        TREADLE_EACH (p, P) totals[t][p] = dot_crossed(totals[t][p], first, second, weights(p, 0));
      }
    } else {
      TREADLE_EACH (half, 2) {
        V own[P];
        TREADLE_EACH (p, P) own[p] = load_words(weights(p, half));
        TREADLE_EACH (t, T)
          TREADLE_EACH (p, P)
            totals[t][p] = dot_pair(totals[t][p], own[p], rows[t].quants + 4 * step + 2 * half);
      }
    }
    pairs += stride;
  } while (++step < steps);
}

// Where a band's results go: row r's panel p is at data[r * stride + p].
struct BandSums {
  F32* data;
  int stride;
  bool adds;  // to what is there
};

// Rows, `stride` floats apart, that the caller will touch next. They lie too far apart for the
// processor to foresee, so tiles fetch a band's width of each.
struct ComingRows {
  const float* data = nullptr;
  int stride = 0;
};

// Multiplies rows, T at a time, by one span of P panels. Meanwhile it fetches the weights that
// follow that span.
template <int T, int P>
TREADLE_TILE void run_tiles(const Band band, int span, int panel, const RowSpan* rows, int count,
                            const BandSums to, ComingRows coming) {
  const uint8_t* pairs = band.pairs(span, panel);
  const float* scales = band.scales(span, panel);
  const int steps = ceil_div(band.count(span), 4);
  I32 starts[1][P];
  TREADLE_EACH (p, P) starts[0][p] = splat_int(0);
  if constexpr (kWinograd) {  // with inputs of zero, all that it adds is the products w0 w1
    static constexpr RowSpan kZeros{};
    add_products(starts, &kZeros, pairs, band.stride(), steps);
    TREADLE_EACH (p, P) starts[0][p] = starts[0][p] * splat_int(-1);
  }
  const char* ahead = reinterpret_cast<const char*>(band.scales(span + 1, 0));
  const char* end = ahead + band.panels * Band::kPanelSpan;
  F32* sums = to.data + panel;
  for (int row = 0; row < count; row += T, rows += T) {
    if (ahead < end) {
      TREADLE_EACH (line, 4 * T) prefetch(ahead + line * 64);
      ahead += 4 * T * 64;
    }
    if (coming.data) {
      TREADLE_EACH (t, T)
        TREADLE_EACH (p, P)
          prefetch(coming.data + size_t(row + t) * coming.stride + (panel + p) * kLanes);
    }
    I32 totals[T][P];
    TREADLE_EACH (t, T)
      TREADLE_EACH (p, P) totals[t][p] = starts[0][p] + splat_int(kWinograd ? rows[t].start : 0);
    add_products(totals, rows, pairs, band.stride(), steps);
    TREADLE_EACH (t, T) {
      const F32 scale = splat(rows[t].scale);
      const auto weighed = [&](int p) {
        return to_float(totals[t][p]) * load(scales + p * kLanes);
      };
      if (to.adds) {
        TREADLE_EACH (p, P) sums[p] = fma(weighed(p), scale, sums[p]);
      } else {
        TREADLE_EACH (p, P) sums[p] = weighed(p) * scale;
      }
      sums += to.stride;
    }
  }
}

// Multiplies `count` rows by a band. A row's spans lie `stride` apart. `coming` is fetched
// during the last spans, its first item last.
[[gnu::noinline]] inline void multiply(const Band& band, const RowSpan* rows, size_t stride,
                                       int count, BandSums to,
                                       std::initializer_list<ComingRows> coming = {}) {
  const int whole = count / kTileRows * kTileRows;
  for (int span = 0; span < band.spans(); ++span, rows += stride, to.adds = true) {
    const size_t left = band.spans() - 1 - span;
    const ComingRows next = left < coming.size() ? coming.begin()[left] : ComingRows{};
    for (int panel = 0; panel < band.panels; panel += kTilePanels) {
      with_constant<kTilePanels>(band.panels - panel, [&](auto panels) {
        run_tiles<kTileRows, panels>(band, span, panel, rows, whole, to, next);
        if (whole == count) return;
        run_tiles<1, panels>(band, span, panel, rows + whole, count - whole,
                             {to.data + whole * to.stride, to.stride, to.adds}, {});
      });
    }
  }
}

}  // namespace treadle::TREADLE_ISA::int16
