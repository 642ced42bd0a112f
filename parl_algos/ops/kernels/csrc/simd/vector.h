// One register of floats, as wide as the compiler's flags allow.
//
// Everything in this folder has internal linkage, and uses no template of the standard library.
// Otherwise the linker could hand an AVX-512 copy of a function to code that runs on any CPU.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "../simd.h"

namespace parl {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#define LOW_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#define LOW_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define HIGH_HALVES 4, 12, 5, 13, 6, 14, 7, 15
#else
constexpr int kLanes = 4;
#define LOW_HALVES 0, 4, 1, 5
#define HIGH_HALVES 2, 6, 3, 7
#endif

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));
using Integers = int __attribute__((vector_size(kLanes * sizeof(int))));

#ifdef __clang__
#define INTERLEAVE(a, b, halves) __builtin_shufflevector(a, b, halves)
#else
#define INTERLEAVE(a, b, halves) __builtin_shuffle(a, b, Integers{halves})
#endif

inline Size smaller(Size a, Size b) { return a < b ? a : b; }

inline Vector broadcast(float value) { return value - Vector{}; }

inline Vector load(const float* from) {
  Vector value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

inline void store(float* to, Vector value) { __builtin_memcpy(to, &value, sizeof value); }

#if defined(__AVX2__) && !defined(__AVX512F__)
inline __m256i first_lanes(Size count) {
  return reinterpret_cast<__m256i>(Integers{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<int>(count));
}
#endif

// Reads no more than `count` floats. The other lanes are zero.
inline Vector load(const float* from, Size count) {
  if (count >= kLanes) return load(from);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1U << count) - 1, from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, first_lanes(count));
#else
  Vector value{};
  for (Size lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
#endif
}

// Writes no more than `count` floats.
inline void store(float* to, Vector value, Size count) {
  if (count >= kLanes) return store(to, value);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1U << count) - 1, value);
#elif defined(__AVX2__)
  // AMD's masked store takes longer than these three.
  __m128 rest = _mm256_castps256_ps128(value);
  if (count >= 4) {
    _mm_storeu_ps(to, rest);
    rest = _mm256_extractf128_ps(value, 1);
  }
  if (count <= 0) return;
  if ((count & 2) != 0) {
    _mm_storel_pi(reinterpret_cast<__m64*>(to + (count & 4)), rest);
    rest = _mm_movehl_ps(rest, rest);
  }
  if ((count & 1) != 0) _mm_store_ss(to + count - 1, rest);
#else
  for (Size lane = 0; lane < count; ++lane) to[lane] = value[lane];
#endif
}

// Transposes a square block. Each round of interleaving moves one bit of the row's number into
// the lane's.
inline void transpose(Vector (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Vector mixed[kLanes];
#pragma GCC unroll 8
    for (Size i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = INTERLEAVE(rows[i], rows[i + kLanes / 2], LOW_HALVES);
      mixed[2 * i + 1] = INTERLEAVE(rows[i], rows[i + kLanes / 2], HIGH_HALVES);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
}

inline Vector square_root(Vector x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

// NOLINTNEXTLINE(misc-redundant-expression): only NaN differs from itself.
inline Integers is_nan(Vector x) { return x != x; }

inline Vector clamp(Vector x, float low, float high) {
  x = x < low ? broadcast(low) : x;
  return x > high ? broadcast(high) : x;
}

// 2^n for n from -126 to 127, made of a float's exponent bits.
inline Vector power_of_two(Integers n) { return reinterpret_cast<Vector>((n + 127) << 23); }

// exp(r) - 1 for |r| up to log(2) / 2.
inline Vector exp_series(Vector r) {
  Vector series = r * (1.F / 5040) + 1.F / 720;
  series = series * r + 1.F / 120;
  series = series * r + 1.F / 24;
  series = series * r + 1.F / 6;
  series = series * r + 1.F / 2;
  return series * r * r + r;
}

constexpr float kLog2 = 0.69314718F;

inline Vector exp(Vector x) {
  x = clamp(x, -104, 89);  // Beyond, the result is 0 or infinite.
  const Integers n = __builtin_convertvector(x * (1 / kLog2) + 256.5F, Integers) - 256;
  // log(2) in two parts, of which the first gives an exact product.
  const Vector times = __builtin_convertvector(n, Vector);
  const Vector r = x - times * 0.693359375F + times * 2.12194440e-4F;
  return (exp_series(r) + 1.F) * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
}

inline Vector expm1(Vector x) {
  const Integers is_small = (x > -kLog2 / 2) & (x < kLog2 / 2);
  return is_small ? exp_series(x) : exp(x) - 1.F;
}

// A ratio of two polynomials, fitted for the least relative error from 0 to 9. With rounding, that
// is 3e-7. NaN stays NaN, here and in `relu`, so that a diverged network is noticed.
inline Vector tanh(Vector x) {
  constexpr float kSaturated = 10;  // Here tanh rounds to 1, and the ratio is just above.
  x = clamp(x, -kSaturated, kSaturated);
  const Vector z = x * x;
  const Vector p = ((1.3384099e-8F * z + 2.06356853e-5F) * z + 3.4974494e-3F) * z + 0.133826803F;
  const Vector q = ((7.79017103e-7F * z + 3.28850377e-4F) * z + 2.58843295e-2F) * z + 0.467160016F;
  return clamp(x * (p * z + 1.F) / (q * z + 1.F), -1, 1);
}

inline Vector relu(Vector x) { return x < 0 ? Vector{} : x; }

inline Vector relu_gradient(Vector output, Vector gradient) {
  return output > 0 ? gradient : Vector{};
}

inline Vector tanh_gradient(Vector output, Vector gradient) {
  return gradient * (1 - output * output);
}

inline float sum_of_lanes(Vector x) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    x = INTERLEAVE(x, x, LOW_HALVES) + INTERLEAVE(x, x, HIGH_HALVES);
  }
  return x[0];
}

}  // namespace
}  // namespace parl
