// The operators on the elements in one word. src/base/arithmetic.rs defines the results.
//
// Each type names its Word and has apply<op>(a, b). The _rn intrinsics keep the compiler from
// fusing a scale with the sum that follows it. Floats also widen a word to Lanes and narrow those
// again, and name their largest finite value.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "sync.cuh"

namespace oxccl {

template <typename To, typename From>
OXCCL_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// The floats of one word, in the type that their partial results have.
template <typename T, u32 count>
struct LanesOf {
  using Real = T;
  static constexpr u32 kCount = count;
  T values[count];

  OXCCL_INLINE T& operator[](u32 i) { return values[i]; }
  OXCCL_INLINE T operator[](u32 i) const { return values[i]; }
};

template <typename T, typename Unsigned>
struct Integer {
  using Word = Unsigned;
  template <Operator op>
  static OXCCL_INLINE Word apply(Word a, Word b) {
    if constexpr (op == Operator::Sum) return a + b;
    if constexpr (op == Operator::Prod) return a * b;
    if constexpr (op == Operator::Max) return T(a) > T(b) ? a : b;
    if constexpr (op == Operator::Min) return T(a) < T(b) ? a : b;
    if constexpr (op == Operator::And) return a & b;
    if constexpr (op == Operator::Or) return a | b;
    if constexpr (op == Operator::Xor) return a ^ b;
  }
};

template <bool is_signed>
struct Bytes {
  using Word = u32;
  static constexpr u32 kTops = 0x80808080;

  template <Operator op>
  static OXCCL_INLINE u32 apply(u32 a, u32 b) {
    if constexpr (op == Operator::Sum) {
      return ((a & ~kTops) + (b & ~kTops)) ^ ((a ^ b) & kTops);
    } else if constexpr (op == Operator::Prod) {
      return (a * b & 0xff) | ((a & 0xff00) * (b >> 8) & 0xff00) |
             ((a & 0xff0000) * (b >> 16) & 0xff0000) | (a & 0xff000000) * (b >> 24);
    } else {
      // In each byte's top bit, whether a >= b: by the top bits if they differ, else by the rest.
      const u32 by_rest = (a | kTops) - (b & ~kTops);
      const u32 at_least = ((a ^ b) & (is_signed ? b : a)) | (~(a ^ b) & by_rest);
      const u32 mask = ((at_least & kTops) >> 7) * 0xff;
      return op == Operator::Max ? (a & mask) | (b & ~mask) : (b & mask) | (a & ~mask);
    }
  }
};

// PTX leaves open which NaN an f32 operation gives, and an f64 one passes on a payload.
struct Float {
  using Word = u32;
  static OXCCL_INLINE u32 canonical(float x) {
#if __CUDA_ARCH__ >= 800
    // The maximum with minus infinity keeps every number, and .NaN gives the canonical NaN.
    u32 word;
    asm("max.NaN.f32 %0, %1, 0fFF800000;" : "=r"(word) : "f"(x));
    return word;
#else
    return isnan(x) ? ~0u >> 1 : __float_as_uint(x);
#endif
  }

  template <Operator op>
  static OXCCL_INLINE u32 apply(u32 a, u32 b) {
    const float x = __uint_as_float(a), y = __uint_as_float(b);
    if constexpr (op == Operator::Sum) {
      // This takes the words as they are, where the intrinsic would first move each to a float.
      float sum;
      asm("add.rn.f32 %0, %1, %2;" : "=f"(sum) : "r"(a), "r"(b));
      return canonical(sum);
    }
    if constexpr (op == Operator::Prod) return canonical(__fmul_rn(x, y));
    if constexpr (op == Operator::Max) return canonical(fmaxf(x, y));
    if constexpr (op == Operator::Min) return canonical(fminf(x, y));
  }

  using Lanes = LanesOf<float, 1>;
  static constexpr float kLargest = 0x1.fffffep127f;
  static OXCCL_INLINE Lanes widen(u32 word) { return {__uint_as_float(word)}; }
  static OXCCL_INLINE u32 narrow(Lanes lanes, bool) { return canonical(lanes[0]); }
};

struct Double {
  using Word = u64;
  static OXCCL_INLINE u64 canonical(double x) {
    return isnan(x) ? ~0ull >> 1 : __double_as_longlong(x);
  }

  template <Operator op>
  static OXCCL_INLINE u64 apply(u64 a, u64 b) {
    const double x = __longlong_as_double(a), y = __longlong_as_double(b);
    if constexpr (op == Operator::Sum) return canonical(__dadd_rn(x, y));
    if constexpr (op == Operator::Prod) return canonical(__dmul_rn(x, y));
    if constexpr (op == Operator::Max) return canonical(fmax(x, y));
    if constexpr (op == Operator::Min) return canonical(fmin(x, y));
  }

  using Lanes = LanesOf<double, 1>;
  static constexpr double kLargest = 0x1.fffffffffffffp1023;
  static OXCCL_INLINE Lanes widen(u64 word) { return {__longlong_as_double(word)}; }
  static OXCCL_INLINE u64 narrow(Lanes lanes, bool) { return canonical(lanes[0]); }
};

template <typename Pair>
constexpr bool kIsBf16 = false;
template <>
constexpr bool kIsBf16<__nv_bfloat162> = true;

// Pair is __half2 or __nv_bfloat162.
template <typename Pair>
struct Halves {
  using Word = u32;
  template <Operator op>
  static OXCCL_INLINE u32 apply(u32 a, u32 b) {
    const Pair x = bit_cast<Pair>(a), y = bit_cast<Pair>(b);
    if constexpr (op == Operator::Sum) return bit_cast<u32>(__hadd2_rn(x, y));
    if constexpr (op == Operator::Prod) return bit_cast<u32>(__hmul2_rn(x, y));
    if constexpr (op == Operator::Max) return bit_cast<u32>(__hmax2(x, y));
    if constexpr (op == Operator::Min) return bit_cast<u32>(__hmin2(x, y));
  }

  using Lanes = LanesOf<float, 2>;
  static constexpr float kLargest = kIsBf16<Pair> ? 0x1.fep127f : 65504.0f;

  static OXCCL_INLINE Lanes widen(u32 word) {
    if constexpr (kIsBf16<Pair>) {
      return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
    } else {
      return {__low2float(bit_cast<Pair>(word)), __high2float(bit_cast<Pair>(word))};
    }
  }

  static OXCCL_INLINE u32 narrow(Lanes lanes, bool) {
    if constexpr (kIsBf16<Pair>) {
      return bit_cast<u32>(__floats2bfloat162_rn(lanes[0], lanes[1]));
    } else {
      return bit_cast<u32>(__floats2half2_rn(lanes[0], lanes[1]));
    }
  }
};

#if __CUDA_ARCH__ >= 890

// These compute in f16, which has enough bits that rounding twice gives what rounding once would.
template <DataType type>
struct Fp8Arithmetic {
  using Word = u32;

  template <Operator op>
  static OXCCL_INLINE u32 apply(u32 a, u32 b) {
    const u32 low = Halves<__half2>::apply<op>(widen_pair(u16(a)), widen_pair(u16(b)));
    const u32 high = Halves<__half2>::apply<op>(widen_pair(u16(a >> 16)), widen_pair(u16(b >> 16)));
    return u32(narrow_pair(high)) << 16 | narrow_pair(low);
  }

  static OXCCL_INLINE u32 widen_pair(u16 pair) {
    u32 halves;
    if constexpr (type == DataType::F8E4M3) {
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
    } else {
      asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"(pair));
    }
    return halves;
  }

  static OXCCL_INLINE u16 narrow_pair(u32 halves) {
    u16 pair;
    if constexpr (type == DataType::F8E4M3) {
      asm("cvt.rn.satfinite.e4m3x2.f16x2 %0, %1;" : "=h"(pair) : "r"(halves));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f16x2 %0, %1;" : "=h"(pair) : "r"(halves));
    }
    return pair;
  }

  static OXCCL_INLINE LanesOf<float, 4> widen(u32 word) {
    const auto low = Halves<__half2>::widen(widen_pair(u16(word)));
    const auto high = Halves<__half2>::widen(widen_pair(u16(word >> 16)));
    return {low[0], low[1], high[0], high[1]};
  }

  static OXCCL_INLINE u32 saturate(LanesOf<float, 4> lanes) {
    const auto pair_of = [](float low, float high) {
      u16 pair;
      if constexpr (type == DataType::F8E4M3) {
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
      } else {
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
      }
      return u32(pair);
    };
    return pair_of(lanes[2], lanes[3]) << 16 | pair_of(lanes[0], lanes[1]);
  }
};

#else

// Older GPUs have no fp8 conversions, so these compute in f32, out of line to keep the code small.
//
// An fp8 magnitude shifted to the top of an f32's fraction is the same number but for the exponent's
// bias, subnormals included. One multiplication widens it.
template <DataType type>
struct Fp8Arithmetic {
  using Word = u32;
  static constexpr bool kE4M3 = type == DataType::F8E4M3;
  static constexpr u32 kShift = kE4M3 ? 20 : 21;
  static constexpr float kRebias = kE4M3 ? 0x1p120f : 0x1p112f;
  static constexpr float kSmallestNormal = 0x1p-126f * kRebias;
  static constexpr u32 kLargestBits = kE4M3 ? 0x7e : 0x7b;
  static constexpr u32 kNan = 0x7f;
  static constexpr u32 kInfinity32 = 0x7f800000;

  template <Operator op>
  static __device__ __noinline__ u32 apply(u32 a, u32 b) {
    u32 result = 0;
#pragma unroll 1
    for (u32 at = 0; at < 32; at += 8) {
      result |= narrow_one(Float::apply<op>(widen_one(a >> at), widen_one(b >> at))) << at;
    }
    return result;
  }

  static OXCCL_INLINE u32 widen_one(u32 byte) {
    const u32 sign = (byte & 0x80) << 24, magnitude = byte & 0x7f;
    if (magnitude > kLargestBits) return sign | kInfinity32 | magnitude << kShift;
    return sign | __float_as_uint(__fmul_rn(__uint_as_float(magnitude << kShift), kRebias));
  }

  static OXCCL_INLINE u32 narrow_one(u32 bits) {
    const u32 sign = bits >> 24 & 0x80, magnitude = bits & 0x7fffffff;
    if (magnitude > kInfinity32) return kNan;
    const float size = __uint_as_float(magnitude);
    if (size < kSmallestNormal) {
      // The last place of this number is worth one subnormal, so adding it does the rounding.
      const float anchor = kSmallestNormal * (1 << kShift);
      return sign | (__float_as_uint(__fadd_rn(size, anchor)) - __float_as_uint(anchor));
    }
    const u32 exact = __float_as_uint(__fmul_rn(size, 1 / kRebias));
    const u32 to_even = (1 << (kShift - 1)) - 1 + (exact >> kShift & 1);
    return sign | min((exact + to_even) >> kShift, kLargestBits);
  }

  static __device__ __noinline__ LanesOf<float, 4> widen(u32 word) {
    const auto at = [&](u32 shift) { return __uint_as_float(widen_one(word >> shift)); };
    return {at(0), at(8), at(16), at(24)};
  }

  static __device__ __noinline__ u32 saturate(LanesOf<float, 4> lanes) {
    const auto of = [&](u32 i) { return narrow_one(__float_as_uint(lanes[i])) << 8 * i; };
    return of(0) | of(1) | of(2) | of(3);
  }
};

#endif

template <DataType type>
struct Fp8 : Fp8Arithmetic<type> {
  using Lanes = LanesOf<float, 4>;
  static constexpr float kLargest = type == DataType::F8E4M3 ? 448.0f : 57344.0f;

  // Only e5m2 has an infinity to keep. It follows the largest finite value.
  static OXCCL_INLINE u32 narrow(Lanes lanes, bool keeps_infinity) {
    u32 word = Fp8::saturate(lanes);
    if (type == DataType::F8E5M2 && keeps_infinity) {
#pragma unroll
      for (u32 i = 0; i < lanes.kCount; ++i) word += u32(isinf(lanes[i])) << 8 * i;
    }
    return word;
  }
};

}  // namespace oxccl
