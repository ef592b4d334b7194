// What the x86 layers without VNNI share: a partial sum is two int16 per lane, each taking two
// products from every quad. It comes after the layer's `dot_pairs`.
#pragma once

namespace treadle::TREADLE_ISA {

constexpr int kSignedBias = 0;
constexpr bool kWidePartials = false;
constexpr int quads_per_partial(int largest) { return 32767 / (2 * largest * 127); }

inline I32 as_factor(I32 a) { return (a & splat_int(0xFFFF)) | a << 16; }
inline I32 add_partial(I32 sum, I32 partial, I32 factor) { return dot_pairs(sum, partial, factor); }

}  // namespace treadle::TREADLE_ISA
