// The inner loops of a matrix product: P panels of weights times T input rows, over one span.
//
// Blocks are summed in integers, where order does not matter, and then added in float in ascending
// order. So a result has the same bits whichever tile computes it.
#pragma once

#include <bit>

#include "kernels/encoding.h"
#include "kernels/spans.h"

namespace treadle::TREADLE_ISA {

// Asks for coming weights a little at a time, so that memory works while the tile computes.
struct Prefetcher {
  static constexpr int kSlideLines = 3;
  const uint8_t* next;
  int lines;  // per step
  int slide_bytes;
  bool near;  // `next` is kNearAhead of floats, or kFarAhead of integers that are read in order

  // A tile over unpacked integers is short, and the branches of a step would slow its loop.
  static constexpr int steps_per_tile(Encoding encoding, bool packed) {
    return packed || encoding == Encoding::kFloat ? kSpan / 32 : 1;
  }
  void step() {
    for (int line = 0; line < lines; ++line, next += 64) {
      prefetch(next);
      if (near) prefetch_near(next - (kFarAhead - kNearAhead));
    }
  }
  // Has no branch, so such a loop can take over from a step that would be long enough to stall.
  void slide() {
    TREADLE_EACH (line, kSlideLines) prefetch(next + line * 64);
    next += slide_bytes;
  }
  // Asks for part of a step. Float weights have so many lines a step that all would stall a tile.
  template <int kLines>
  void ask() {
    if (lines == 0) return;
    TREADLE_EACH (line, kLines) near ? prefetch_near(next + line * 64) : prefetch(next + line * 64);
    next += kLines * 64;
  }
};

// All that a tile needs to know of a format, but for where its bits lie. Formats that agree in
// these share the tiles that read unpacked spans.
struct Arithmetic {
  Encoding encoding;
  int size, group;  // weights that share a float scale, and an integer one
  int run;          // quads that one partial sum takes
  int offset;       // to take out of each weight
  bool has_min, signs_apart, offset_first;

  constexpr bool has_multiples() const { return group == 16 && size == 64; }
  constexpr bool interleaved() const { return has_multiples() && !kWidePartials; }
};

template <class F>
constexpr Arithmetic kArithmetic = [] {
  const int quads =
      kOffsetFirst<F> ? 128 / std::max(F::kOffset, 1) : quads_per_partial(F::kLargest);
  // In blocks of 256 the offset is part of `sum_factors`, so its size does not matter here.
  const int offset = kOffsetFirst<F> ? 0 : F::kSize == kSpan ? kDotOffset<F> != 0 : kDotOffset<F>;
  return Arithmetic{F::kEncoding,   F::kScaledOnce ? F::kSize : F::kGroup,
                    F::kGroup,      int(std::bit_floor(unsigned(std::min(F::kGroup / 4, quads)))),
                    offset,         F::kHasMin,
                    kSignsApart<F>, kOffsetFirst<F>};
}();

// How much of an input row a tile reads.
template <Arithmetic A>
constexpr int bytes_read() {
  using Row = Encoded<A.encoding>;
  if constexpr (A.encoding == Encoding::kInt8By32) {
    if (A.interleaved()) return sizeof(Row);
    if (A.offset_first || (A.offset && A.group == 16)) return offsetof(Row, starts_of_halves);
    if (A.offset || (A.has_min && A.size == 32)) return offsetof(Row, starts_of_32);
  }
  return A.offset_first ? sizeof(Row) : offsetof(Row, outliers) + 1;
}

// Asks for what a tile will read of T input rows.
template <Arithmetic A, int T>
inline void prefetch_rows(const Encoded<A.encoding>* rows) {
  constexpr int kFirst = A.interleaved() ? kSpan / 64 : 0;
  constexpr int kLines = ceil_div(bytes_read<A>(), 64);
  TREADLE_EACH (t, T) {
    TREADLE_UNROLL
    for (int line = kFirst; line < kLines; ++line)
      prefetch_near(reinterpret_cast<const char*>(rows + t) + line * 64);
  }
}

template <Arithmetic A, class Span>
struct TileArgs {
  Span span;
  int groups, first_panel;
  const Encoded<A.encoding>* rows;
  StripSums* sums;
};

// Adds quads [first, first + A.run) of group g to the partial sums.
template <Arithmetic A, int P, int T, class Span>
inline void dot_run(const TileArgs<A, Span>& a, int g, int first, I32 (&partials)[T][P]) {
  TREADLE_EACH (step, A.run) {
    const int j = first + step;
    I32 weights[P];
    TREADLE_EACH (p, P) weights[p] = a.span.quad(a.first_panel + p, g, j);
    TREADLE_EACH (t, T) {
      const I32 input = splat_word(a.rows[t].quants + g * A.group + 4 * j);
      TREADLE_EACH (p, P) partials[t][p] = dot<false>(partials[t][p], weights[p], input);
    }
  }
}

#if defined(TREADLE_ROW_PAIRS)
template <Arithmetic A, int P, int T, class Span>
  requires(!Span::kPacked && T % 2 == 0)
inline void dot_run(const TileArgs<A, Span>& a, int g, int first, I32 (&partials)[T][P]) {
  static_assert(A.run % 2 == 0);
  constexpr int kPairs = T / 2, kSteps = A.run / 2;
  PairSums sums[kPairs][P] = {};
  TREADLE_EACH (step, kSteps) {
    const int column = g * A.group + 4 * first + 8 * step;
    TREADLE_EACH (t, kPairs)
      TREADLE_EACH (p, P) {
        dot_row_pair(sums[t][p], a.span.data->octets[column / 8][a.first_panel + p],
                     a.rows[2 * t].quants + column, a.rows[2 * t + 1].quants + column);
      }
  }
  TREADLE_EACH (t, kPairs)
    TREADLE_EACH (p, P) add_row_pair(sums[t][p], partials[2 * t][p], partials[2 * t + 1][p]);
}
#endif

// Signed weights fill a 16-bit partial sum with one quad. It is added at once, which leaves
// registers for the totals.
template <Arithmetic A, int P, int T, class Span>
  requires(A.signs_apart)
inline void add_scaled_group(const TileArgs<A, Span>& a, int g, I32 (&totals)[T][P],
                             const auto& factor_of) {
  TREADLE_EACH (j, A.group / 4) {
    I32 weights[P], signs[P];
    TREADLE_EACH (p, P) {
      weights[p] = a.span.quad(a.first_panel + p, g, j);
      if constexpr (!Span::kPacked) signs[p] = a.span.signs(a.first_panel + p, g, j);
    }
    TREADLE_EACH (t, T) {
      const I32 input = splat_word(a.rows[t].quants + g * A.group + 4 * j);
      TREADLE_EACH (p, P) {
        const I32 partial = Span::kPacked ? dot<true>(splat_int(0), weights[p], input)
                                          : dot<false>(splat_int(0), weights[p], input ^ signs[p]);
        totals[t][p] = add_partial(totals[t][p], partial, factor_of(a.first_panel + p));
      }
    }
  }
}

template <Arithmetic A, int P, int T, class Span>
inline void add_scaled_group(const TileArgs<A, Span>& a, int g, I32 (&totals)[T][P],
                             const auto& factor_of) {
  TREADLE_EACH (run, A.group / 4 / A.run) {
    I32 partials[T][P];
    TREADLE_EACH (t, T) {
      I32 start = splat_int(0);
      if constexpr (A.offset_first && A.encoding == Encoding::kInt8By32) {
        start = splat_int(A.group == 16 ? a.rows[t].starts_of_16[g] : a.rows[t].starts_of_32[g]);
      } else if constexpr (A.offset_first) {
        static_assert(A.group == 16);
        start = splat_int(A.run == 2 ? a.rows[t].starts_of_8[run][g] : a.rows[t].starts_of_16[g]);
      }
      TREADLE_EACH (p, P) partials[t][p] = start;
    }
    dot_run(a, g, run * A.run, partials);
    TREADLE_EACH (p, P) {
      const I32 factor = factor_of(a.first_panel + p);
      TREADLE_EACH (t, T) totals[t][p] = add_partial(totals[t][p], partials[t][p], factor);
    }
  }
}

template <Arithmetic A, int P, int T, class Span>
  requires(A.encoding == Encoding::kFloat)
inline void tile(const TileArgs<A, Span>& a, Prefetcher& ahead) {
  F32 sums[T][P];  // a span is summed apart, which keeps long rows accurate
  TREADLE_EACH (t, T)
    TREADLE_EACH (p, P) sums[t][p] = splat(0);
  for (int g = 0; g < a.groups; ++g) {
    if constexpr (!Span::kPacked) {
      ahead.step();
      // The next tile's rows, since a block of float rows outgrows the second-level cache.
      const char* rows = reinterpret_cast<const char*>(a.rows + T);
      const int first = (a.first_panel * kSpan / A.group + g) * T * P;
      TREADLE_EACH (line, T * P) prefetch(rows + (first + line) * 64);
    }
    for (int pair = 0; pair < A.group / 2; ++pair) {
      if constexpr (Span::kPacked)
        ahead.ask<ceil_div(2 * Span::kBlockBytes * P * kLanes, A.size * 64)>();
      TREADLE_EACH (half, 2) {
        const int k = 2 * pair + half;
        F32 weights[P];
        TREADLE_EACH (p, P) weights[p] = a.span.weight(a.first_panel + p, g, k);
        TREADLE_EACH (t, T) {
          const F32 input = splat(a.rows[t].values[g * A.group + k]);
          TREADLE_EACH (p, P) sums[t][p] = fma(weights[p], input, sums[t][p]);
        }
      }
    }
  }
  TREADLE_EACH (t, T)
    TREADLE_EACH (p, P) {
      a.sums[t][a.first_panel + p] = a.sums[t][a.first_panel + p] + sums[t][p];
    }
}

// The integer products of one group, without the weights' offset.
template <Arithmetic A, int P, int T, class Span>
inline void sum_group(const TileArgs<A, Span>& a, int g, I32 (&totals)[T][P]) {
  TREADLE_EACH (t, T) {
    constexpr unsigned kOffset = A.offset;  // zero or a power of two
    static_assert(A.group == 32 || kOffset == (A.offset_first ? 0 : 16));
    I32 start = splat_int(0);
    if constexpr (kOffset != 0) {
      start = A.group == 16 ? splat_int(a.rows[t].starts_of_16[g])
                            : splat_int(a.rows[t].negated_sums[g]) << std::countr_zero(kOffset);
    }
    TREADLE_EACH (p, P) {
      totals[t][p] = start;
      if constexpr (A.signs_apart && !Span::kPacked) {
        totals[t][p] = a.span.correction(a.first_panel + p, g);
      }
    }
  }
  if constexpr (kWidePartials) {
    dot_run(a, g, 0, totals);
  } else {
    add_scaled_group(a, g, totals, [](int) { return as_factor(splat_int(1)); });
  }
}

// The products of 32 weights from group g on, times any multiples.
template <Arithmetic A, int P, int T, class Span>
inline void sum_32(const TileArgs<A, Span>& a, int g, const F32 (&multiples)[P][4],
                   F32 (&sums)[T][P]) {
  I32 totals[T][P];
  if constexpr (A.interleaved() && !Span::kPacked) {
    TREADLE_EACH (t, T)
      TREADLE_EACH (p, P) totals[t][p] = splat_int(a.rows[t].starts_of_halves[g / 2]);
    TREADLE_EACH (j, 8) {
      I32 weights[P];
      TREADLE_EACH (p, P) weights[p] = a.span.quad(a.first_panel + p, g, j);
      TREADLE_EACH (t, T) {
        const I32 input = splat_word(a.rows[t].interleaved + g * A.group + 4 * j);
        TREADLE_EACH (p, P) totals[t][p] = dot<false>(totals[t][p], weights[p], input);
      }
    }
    TREADLE_EACH (p, P) {
      const I32 pair = a.span.factor(a.first_panel + p, g);
      TREADLE_EACH (t, T) sums[t][p] = to_float(dot_pairs(splat_int(0), totals[t][p], pair));
    }
  } else if constexpr (A.has_multiples()) {
    // A multiple has four bits, so only the sum of the two products is rounded.
    TREADLE_EACH (half, 2) {
      sum_group(a, g + half, totals);
      TREADLE_EACH (p, P) {
        const F32 multiple = multiples[p][g % 4 + half];
        TREADLE_EACH (t, T)
          sums[t][p] = fma(to_float(totals[t][p]), multiple, half ? sums[t][p] : splat(0));
      }
    }
  } else {
    sum_group(a, g, totals);
    TREADLE_EACH (t, T)
      TREADLE_EACH (p, P) sums[t][p] = to_float(totals[t][p]);
  }
}

// Where several groups share a scale, it is applied once to their sum.
template <Arithmetic A, int P, int T, class Span>
  requires(A.encoding == Encoding::kInt8By32 && A.size > A.group)
inline void tile(const TileArgs<A, Span>& a, Prefetcher& ahead) {
  for (int first = 0; first < a.groups; first += A.size / A.group) {
    F32 sums[T][P];
    TREADLE_EACH (t, T)
      TREADLE_EACH (p, P) sums[t][p] = splat(0);
    F32 scales[P], multiples[P][4];
    if constexpr (A.has_multiples()) {
      TREADLE_EACH (p, P)
        scales[p] = a.span.scale_and_multiples(a.first_panel + p, first, multiples[p]);
    }
#pragma GCC unroll 1
    for (int i = 0; i < A.size / 32; ++i) {
      if constexpr (Span::kPacked) ahead.step();
      const unsigned g = first + i * 32 / A.group;
      F32 products[T][P];
      sum_32(a, g, multiples, products);
      TREADLE_EACH (t, T) {
        const F32 input_scale = splat(a.rows[t].scales[g * A.group / 32]);
        TREADLE_EACH (p, P) sums[t][p] = fma(products[t][p], input_scale, sums[t][p]);
      }
    }
    TREADLE_EACH (p, P) {
      if constexpr (!A.has_multiples()) scales[p] = a.span.scale(a.first_panel + p, first);
      [[maybe_unused]] F32 min;
      if constexpr (A.has_min) min = a.span.min(a.first_panel + p, first);
      TREADLE_EACH (t, T) {
        F32 sum = fma(sums[t][p], scales[p], a.sums[t][a.first_panel + p]);
        if constexpr (A.has_min) {
          const float* totals = A.size == 64 ? a.rows[t].totals_of_64 : a.rows[t].totals_of_128;
          sum = fma(min, splat(totals[unsigned(first) * A.group / A.size]), sum);
        }
        a.sums[t][a.first_panel + p] = sum;
      }
    }
  }
}

template <Arithmetic A, int P, int T, class Span>
  requires(A.encoding == Encoding::kInt8By32 && A.size == A.group)
inline void tile(const TileArgs<A, Span>& a, Prefetcher& ahead) {
  F32 sums[T][P];
  TREADLE_EACH (t, T)
    TREADLE_EACH (p, P) sums[t][p] = a.sums[t][a.first_panel + p];
  for (int g = 0; g < a.groups; ++g) {
    if (Span::kPacked && g * A.group % 32 == 0) ahead.step();
    I32 totals[T][P];
    sum_group(a, g, totals);
    TREADLE_EACH (p, P) {
      const F32 scale = a.span.scale(a.first_panel + p, g);
      TREADLE_EACH (t, T) {
        const F32 input_scale = splat(a.rows[t].scales[unsigned(g) * A.group / 32]);
        sums[t][p] = fma(to_float(totals[t][p]), scale * input_scale, sums[t][p]);
      }
      if constexpr (A.has_min) {
        const F32 min = a.span.min(a.first_panel + p, g);
        TREADLE_EACH (t, T) sums[t][p] = fma(min, splat(a.rows[t].totals[g]), sums[t][p]);
      }
    }
  }
  TREADLE_EACH (t, T)
    TREADLE_EACH (p, P) a.sums[t][a.first_panel + p] = sums[t][p];
}

// Adds each group's sum of activations, times that group's min or offset.
template <Arithmetic A, int P, int T, class Span>
inline void add_group_sums(const TileArgs<A, Span>& a, I32 (&totals)[T][P]) {
  TREADLE_EACH (pair, kSpan / A.group / 2) {
    I32 factors[P];
    TREADLE_EACH (p, P) factors[p] = a.span.sum_factors(a.first_panel + p, 2 * pair);
    TREADLE_EACH (t, T) {
      const int16_t* sums = A.group == 16 ? a.rows[t].sums_of_16 : a.rows[t].sums_of_32;
      TREADLE_EACH (p, P)
        totals[t][p] = dot_pairs(totals[t][p], factors[p], splat_word(sums + 2 * pair));
    }
  }
}

template <Arithmetic A, int P, int T, class Span>
  requires(A.encoding == Encoding::kInt8By256)
inline void tile(const TileArgs<A, Span>& a, Prefetcher& ahead) {
  I32 totals[T][P];  // at most 256 * 241 * 127 * 32 in size, so they fit
  const auto clear = [&] {
    TREADLE_EACH (t, T)
      TREADLE_EACH (p, P) totals[t][p] = splat_int(0);
  };
  const auto add_group = [&](int g) {
    if constexpr (!Span::kPacked) ahead.slide();
    if (Span::kPacked && g * A.group % 32 == 0) ahead.step();
    add_scaled_group(a, g, totals, [&](int p) { return a.span.factor(p, g); });
  };
  const auto add_to_sums = [&](const auto& scale_of) {
    TREADLE_EACH (p, P) {
      const F32 scale = scale_of(a.first_panel + p);
      TREADLE_EACH (t, T) {
        F32& sum = a.sums[t][a.first_panel + p];
        sum = fma(to_float(totals[t][p]), scale * splat(a.rows[t].scale), sum);
      }
    }
  };

  clear();
  constexpr int kGroups = kSpan / A.group;
  if constexpr (!Span::kPacked) {
    if constexpr (A.signs_apart) {
      TREADLE_EACH (p, P)
        TREADLE_EACH (t, T) totals[t][p] = a.span.correction(a.first_panel + p, 0);
    }
#pragma GCC unroll 1
    for (int g = 0; g < kGroups; ++g) add_group(g);
  } else if constexpr (kIntTile >= 12 && Span::kUnrolled) {
    TREADLE_EACH (g, kGroups) add_group(g);  // unrolled, the shifts are constants
  } else {
    // With few registers, the words that the compiler keeps for later groups would be spilled.
#pragma GCC unroll 1
    for (unsigned pair = 0; pair < kGroups / 2; ++pair)
      add_group(2 * pair), add_group(2 * pair | 1);
  }
  if constexpr (A.offset != 0) add_group_sums(a, totals);
  add_to_sums([&](int p) { return a.span.scale(p, 0); });
  if constexpr (A.has_min) {
    clear();
    add_group_sums(a, totals);
    add_to_sums([&](int p) { return a.span.min(p, 0); });
  }
}

// One column of a panel's weights. The integers, and so the bits, are the same from either span.
template <Arithmetic A, class Span>
inline F32 weights_at(Span span, int p, unsigned column) {
  const unsigned place = A.interleaved() && !Span::kPacked ? interleaved_place(column) : column;
  const int g = column / A.group, j = place % A.group / 4, to_top = 24 - place % 4 * 8;
  I32 top = span.quad(p, place / A.group, j) << to_top;  // the weight is in the top byte
  if constexpr (A.signs_apart && !Span::kPacked) {
    const I32 sign = shift_signed(span.signs(p, g, j) << to_top, 31) << 24;
    top = (top ^ sign) + (sign >> 31 << 24);
  }
  if constexpr (A.offset || A.offset_first) {
    top = top + splat_int(-span.offset() << 24);
  }
  const F32 integers = to_float(shift_signed(top, 24));
  if constexpr (A.encoding == Encoding::kInt8By256) {
    const F32 scale = span.scale(p, 0) * to_float(span.group_scale(p, g));
    if constexpr (A.has_min) {
      return fma(integers, scale, span.min(p, 0) * to_float(span.group_min(p, g)));
    }
    return integers * scale;
  } else if constexpr (A.has_min) {
    return fma(integers, span.scale(p, g), span.min(p, g));
  } else if constexpr (A.has_multiples()) {
    F32 multiples[4];
    const F32 scale = span.scale_and_multiples(p, g, multiples);
    return integers * multiples[g % 4] * scale;
  } else {
    return integers * span.scale(p, g);
  }
}

// Adds what the tiles left out of one row's span.
template <Arithmetic A, class Span>
TREADLE_TILE void add_outliers(Span span, const Outliers& outliers, StripSums& sums) {
  for (int i = 0; i < outliers.count; ++i) {
    const unsigned column = outliers.columns[i];
    const F32 value = splat(outliers.values[i]);
    F32 weights[kPanels];
    TREADLE_EACH (p, kPanels) weights[p] = weights_at<A>(span, p, column);
    TREADLE_EACH (p, kPanels) sums[p] = fma(weights[p], value, sums[p]);
  }
}

}  // namespace treadle::TREADLE_ISA
