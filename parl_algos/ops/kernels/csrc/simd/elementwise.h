// Loops over flat arrays. simd.h says what each computes.
#pragma once

#include "vector.h"

namespace parl {
namespace {

inline void activate(Activation activation, float* x, Size count) {
  if (activation == Activation::kNone) return;
  for (Size i = 0; i < count; i += kLanes) {
    const Vector value = load(x + i, count - i);
    store(x + i, activation == Activation::kRelu ? relu(value) : tanh(value), count - i);
  }
}

inline void apply_slope(Activation activation, const float* output, float* gradient, Size count) {
  if (activation == Activation::kNone) return;
  for (Size i = 0; i < count; i += kLanes) {
    const Vector y = load(output + i, count - i);
    const Vector dy = load(gradient + i, count - i);
    const Vector dx = activation == Activation::kRelu ? relu_gradient(y, dy) : tanh_gradient(y, dy);
    store(gradient + i, dx, count - i);
  }
}

inline void add_rows(const float* x, Size rows, Size stride, float* sums, Size count) {
  constexpr Size kBand = 16;  // So many rows stay in the cache until all their columns are read.
  for (Size first = 0; first < rows; first += kBand) {
    const Size end = smaller(first + kBand, rows);
    for (Size i = 0; i < count; i += kLanes) {
      Vector sum = load(sums + i, count - i);
      for (Size row = first; row < end; ++row) sum += load(x + row * stride + i, count - i);
      store(sums + i, sum, count - i);
    }
  }
}

inline void scale_bytes(const std::uint8_t* __restrict pixels, const float* __restrict background,
                        float scale, float* __restrict result, Size count) {
  if (background == nullptr) {
    for (Size i = 0; i < count; ++i) result[i] = static_cast<float>(pixels[i]) * scale;
    return;
  }
  for (Size i = 0; i < count; ++i) {
    result[i] = (static_cast<float>(pixels[i]) - background[i]) * scale;
  }
}

inline double sum_of_squares(const float* x, Size count) {
  constexpr Size kRun = 1024;  // Short runs in float32 lose no precision that matters.
  double total = 0;
  for (Size start = 0; start < count; start += kRun) {
    const Size end = smaller(start + kRun, count);
    Vector sum{};
    for (Size i = start; i < end; i += kLanes) {
      const Vector value = load(x + i, end - i);
      sum += value * value;
    }
    total += sum_of_lanes(sum);
  }
  return total;
}

// The moments of a unit that gets no gradient would decay into denormal numbers, on which some CPUs
// are many times slower. Ones this small move no weight.
inline Vector flushed(Vector moment) {
  constexpr float kNegligible = 1e-30F;
  const Integers is_negligible = (moment < kNegligible) & (moment > -kNegligible);
  return is_negligible ? Vector{} : moment;
}

inline void adam(const AdamStep& given, const float* gradient, float* parameter, float* mean,
                 float* square, Size count) {
  const AdamStep step = given;  // A copy, which the stores below cannot change.
  for (Size i = 0; i < count; i += kLanes) {
    const Size left = count - i;
    const Vector g = load(gradient + i, left) * step.gradient_scale;
    const Vector m = step.beta1 * load(mean + i, left) + (1 - step.beta1) * g;
    const Vector v = step.beta2 * load(square + i, left) + (1 - step.beta2) * g * g;
    const Vector move = step.step_size * m / (square_root(v) + step.epsilon);
    store(mean + i, flushed(m), left);
    store(square + i, flushed(v), left);
    store(parameter + i, load(parameter + i, left) - move, left);
  }
}

inline void blend(const float* source, float share, float* target, Size count) {
  for (Size i = 0; i < count; i += kLanes) {
    const Vector old = load(target + i, count - i);
    store(target + i, old + share * (load(source + i, count - i) - old), count - i);
  }
}

}  // namespace
}  // namespace parl
