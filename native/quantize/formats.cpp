// Each type's levels, how hard it is searched, and how its bits are laid out.
#include "formats.h"

#include <algorithm>
#include <array>

#include "blocks.h"

namespace treadle::quantize {
namespace {

// Appends the fields of a block.
struct Writer {
  uint8_t* out;

  void byte(int value) { *out++ = static_cast<uint8_t>(value); }

  void half(float value) {
    const uint16_t bits = half_bits(value);
    byte(bits);
    byte(bits >> 8);
  }

  // Takes `Width` bits, from bit `Shift` up, of each of `count` codes. The codes that share a byte
  // are `Stride` apart, and the first of them is in its lowest bits.
  template <int Width, int Shift, int Stride>
  void bits(const uint8_t* codes, int count) {
    constexpr int kPerByte = 8 / Width;
    for (int start = 0; start < count; start += kPerByte * Stride) {
      std::array<uint8_t, Stride> bytes{};
      for (int part = 0; part < kPerByte; ++part) {
        for (int i = 0; i < Stride; ++i) {
          const int field = (codes[start + part * Stride + i] >> Shift) & ((1 << Width) - 1);
          bytes[i] |= field << (part * Width);
        }
      }
      out = std::copy(bytes.begin(), bytes.end(), out);
    }
  }
};

template <class LevelSet, int GroupSize>
struct Centred {
  using Levels = LevelSet;
  static constexpr int kGroupSize = GroupSize;
  static constexpr bool kHasOffset = false;
};

template <int Bits, int GroupSize>
struct Shifted {
  using Levels = EvenLevels<0, (1 << Bits) - 1>;
  static constexpr int kGroupSize = GroupSize;
  static constexpr bool kHasOffset = true;
  static constexpr float kMaxOffset = 0;  // the K types store an amount to subtract
};

// -128 is left out: kernels that move a weight's sign onto the activation cannot negate it.
struct Q8_0 : Centred<EvenLevels<-127, 127>, 32> {
  static constexpr Sweep kSweep{0, 1, 6}, kMirrorSweep{0, 0, 0};

  static void write(Writer& w, const LoneGroup& group, const uint8_t* codes) {
    w.half(group.scale);
    for (int i = 0; i < 32; ++i) w.byte(codes[i] - 127);
  }
};

struct Q4_0 : Centred<EvenLevels<-8, 7>, 32> {
  static constexpr Sweep kSweep{0.9f, 0.35f, 6}, kMirrorSweep{0.5f, 0.4f, 2};

  static void write(Writer& w, const LoneGroup& group, const uint8_t* codes) {
    w.half(group.scale);
    w.bits<4, 0, 16>(codes, 32);
  }
};

struct IQ4_NL : Centred<BellLevels, 32> {
  static constexpr Sweep kSweep{12, 7, 6}, kMirrorSweep{10, 7, 5};
  static constexpr auto write = Q4_0::write;
};

struct Q5_0 : Centred<EvenLevels<-16, 15>, 32> {
  static constexpr Sweep kSweep{0.8f, 0.4f, 7}, kMirrorSweep{0.3f, 0.4f, 2};

  static void write(Writer& w, const LoneGroup& group, const uint8_t* codes) {
    w.half(group.scale);
    w.bits<1, 4, 1>(codes, 32);
    w.bits<4, 0, 16>(codes, 32);
  }
};

struct Q4_1 : Shifted<4, 32> {
  static constexpr float kMaxOffset = kLargestHalf;
  static constexpr Sweep kSweep{0.6f, 0.4f, 4};

  static void write(Writer& w, const LoneGroup& group, const uint8_t* codes) {
    w.half(group.scale);
    w.half(group.offset);
    w.bits<4, 0, 16>(codes, 32);
  }
};

struct Q5_1 : Shifted<5, 32> {
  static constexpr float kMaxOffset = kLargestHalf;
  static constexpr Sweep kSweep{0.5f, 0.45f, 4};

  static void write(Writer& w, const LoneGroup& group, const uint8_t* codes) {
    w.half(group.scale);
    w.half(group.offset);
    w.bits<1, 4, 1>(codes, 32);
    w.bits<4, 0, 16>(codes, 32);
  }
};

struct Q2_K : Shifted<2, 16> {
  static constexpr Sweep kSweep{0.6f, 0.4f, 3};
  static constexpr int kLowScale = 0, kHighScale = 15;

  static void write(Writer& w, const auto& choice, const uint8_t* codes) {
    for (int g = 0; g < 16; ++g) w.byte(choice.scale(g) | choice.offset(g) << 4);
    w.bits<2, 0, 32>(codes, 256);
    w.half(choice.scale_unit);
    w.half(-choice.offset_unit);
  }
};

struct Q3_K : Centred<EvenLevels<-4, 3>, 16> {
  static constexpr Sweep kSweep{0.8f, 0.35f, 5}, kMirrorSweep{0.5f, 0.4f, 3};
  static constexpr int kLowScale = -32, kHighScale = 31;

  static void write(Writer& w, const auto& choice, const uint8_t* codes) {
    std::array<uint8_t, 16> scales;
    for (int g = 0; g < 16; ++g) scales[g] = choice.scale(g) + 32;
    w.bits<1, 2, 32>(codes, 256);
    w.bits<2, 0, 32>(codes, 256);
    w.bits<4, 0, 8>(scales.data(), 16);
    w.bits<2, 4, 4>(scales.data(), 16);
    w.half(choice.scale_unit);
  }
};

template <int Bits>
struct SixBitScales : Shifted<Bits, 32> {
  static constexpr Sweep kSweep{0.6f, 0.4f, 4};
  static constexpr int kLowScale = 0, kHighScale = 63;

  static void write(Writer& w, const auto& choice, const uint8_t* codes) {
    w.half(choice.scale_unit);
    w.half(-choice.offset_unit);
    // The last four groups keep their top two bits in the bytes of the first four.
    for (int g = 0; g < 4; ++g) w.byte(choice.scale(g) | choice.scale(g + 4) >> 4 << 6);
    for (int g = 0; g < 4; ++g) w.byte(choice.offset(g) | choice.offset(g + 4) >> 4 << 6);
    for (int g = 4; g < 8; ++g) w.byte((choice.scale(g) & 15) | (choice.offset(g) & 15) << 4);
    if constexpr (Bits == 5) w.bits<1, 4, 32>(codes, 256);
    w.bits<4, 0, 32>(codes, 256);
  }
};
using Q4_K = SixBitScales<4>;
using Q5_K = SixBitScales<5>;

struct Q6_K : Centred<EvenLevels<-32, 31>, 16> {
  static constexpr Sweep kSweep{0.3f, 0.5f, 14}, kMirrorSweep{0, 0, 0};
  static constexpr int kLowScale = -128, kHighScale = 127;

  static void write(Writer& w, const auto& choice, const uint8_t* codes) {
    w.bits<4, 0, 64>(codes, 256);
    w.bits<2, 4, 32>(codes, 256);
    for (int g = 0; g < 16; ++g) w.byte(choice.scale(g));
    w.half(choice.scale_unit);
  }
};

struct IQ4_XS : Centred<BellLevels, 32> {
  static constexpr Sweep kSweep = IQ4_NL::kSweep, kMirrorSweep = IQ4_NL::kMirrorSweep;
  static constexpr int kLowScale = -32, kHighScale = 31;

  static void write(Writer& w, const auto& choice, const uint8_t* codes) {
    std::array<uint8_t, 8> scales;
    for (int g = 0; g < 8; ++g) scales[g] = choice.scale(g) + 32;
    w.half(choice.scale_unit);
    w.bits<2, 4, 1>(scales.data(), 8);
    w.bits<4, 0, 1>(scales.data(), 8);
    w.bits<4, 0, 16>(codes, 256);
  }
};

template <class Format>
constexpr Quantizer quantizer(WeightType type) {
  const auto run = [](const float* weights, size_t blocks, uint8_t* out) {
    Writer writer{out};
    fit_blocks<Format, false>(weights, nullptr, blocks, [&](const auto& scales, const auto* codes) {
      Format::write(writer, scales, codes);
    });
  };
  const auto begin = [](const float* weights, const float* importance, size_t rows,
                        size_t columns) -> std::unique_ptr<Rounding> {
    return std::make_unique<RoundingOf<Format, Writer>>(weights, importance, rows, columns);
  };
  return {info(type), run, begin};
}

constexpr Quantizer kQuantizers[] = {
    quantizer<Q8_0>(WeightType::Q8_0), quantizer<Q5_1>(WeightType::Q5_1),
    quantizer<Q5_0>(WeightType::Q5_0), quantizer<Q4_1>(WeightType::Q4_1),
    quantizer<Q4_0>(WeightType::Q4_0), quantizer<IQ4_NL>(WeightType::IQ4_NL),
    quantizer<Q6_K>(WeightType::Q6_K), quantizer<Q5_K>(WeightType::Q5_K),
    quantizer<Q4_K>(WeightType::Q4_K), quantizer<IQ4_XS>(WeightType::IQ4_XS),
    quantizer<Q3_K>(WeightType::Q3_K), quantizer<Q2_K>(WeightType::Q2_K),
};

}  // namespace

std::span<const Quantizer> quantizers() { return kQuantizers; }

}  // namespace treadle::quantize
