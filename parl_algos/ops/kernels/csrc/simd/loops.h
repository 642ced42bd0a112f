// The tape's loops over strided arrays: functions of each element, and reductions of the last axis.
//
// An element gets the same bits wherever it lies, so results do not depend on the threads' shares.
#pragma once

#include "elementwise.h"

namespace parl {
namespace {

inline Vector load_strided(const float* from, Size stride, Size count) {
  if (stride == 1) return load(from, count);
  if (stride == 0) return broadcast(*from);
  Vector value{};
  for (Size lane = 0; lane < smaller(count, kLanes); ++lane) value[lane] = from[lane * stride];
  return value;
}

inline void store_strided(float* to, Size stride, Vector value, Size count) {
  if (stride == 1) return store(to, value, count);
  for (Size lane = 0; lane < smaller(count, kLanes); ++lane) to[lane * stride] = value[lane];
}

inline float* line_of(const Strided& x, Size row, Size middle) {
  return x.data + row * x.row + middle * x.middle;
}

// Makes one long line of short rows wherever they follow one another, which fills the vectors.
inline Block with_rows_joined(Block block) {
  if (block.middle > 1) return block;
  Strided* const operands[] = {&block.out, &block.a, &block.b, &block.c};
  for (const Strided* x : operands) {
    if (block.columns > 1 && x->row != block.columns * x->column) return block;
  }
  for (Strided* x : operands) x->column = block.columns > 1 ? x->column : x->row;
  block.columns *= block.rows;
  block.rows = 1;
  return block;
}

// out = function(a, b, c). An operand that the function does not take is not read.
template <Vector (*kFunction)(Vector, Vector, Vector), int kOperands>
void each_element(const Block& given) {
  const Block block = with_rows_joined(given);
  const auto [rows, middles, columns, out, a, b, c] = block;
  for (Size row = 0; row < rows; ++row) {
    for (Size middle = 0; middle < middles; ++middle) {
      for (Size i = 0; i < columns; i += kLanes) {
        const Size left = columns - i;
        const Vector x = load_strided(line_of(a, row, middle) + i * a.column, a.column, left);
        Vector y{};
        Vector z{};
        if (kOperands > 1) y = load_strided(line_of(b, row, middle) + i * b.column, b.column, left);
        if (kOperands > 2) z = load_strided(line_of(c, row, middle) + i * c.column, c.column, left);
        float* to = line_of(out, row, middle) + i * out.column;
        store_strided(to, out.column, kFunction(x, y, z), left);
      }
    }
  }
}

inline Vector flag(Integers is_true) { return is_true ? broadcast(1) : Vector{}; }

// Unlike a comparison alone, these pass on a NaN of either side.
inline Vector larger(Vector a, Vector b) { return (a > b) | is_nan(a) ? a : b; }
inline Vector lesser(Vector a, Vector b) { return (a < b) | is_nan(a) ? a : b; }

#define LANE_BY_LANE(name, expression)                  \
  inline Vector name(Vector x, Vector y = Vector{}) {   \
    for (int i = 0; i < kLanes; ++i) x[i] = expression; \
    static_cast<void>(y);                               \
    return x;                                           \
  }
LANE_BY_LANE(log, __builtin_logf(x[i]))
LANE_BY_LANE(log1p, __builtin_log1pf(x[i]))
LANE_BY_LANE(erf, __builtin_erff(x[i]))
LANE_BY_LANE(power, __builtin_powf(x[i], y[i]))
LANE_BY_LANE(round, __builtin_rintf(x[i]))
LANE_BY_LANE(trunc, __builtin_truncf(x[i]))

// The name that graph.py uses, the number of operands, and the result from a, b and c.
#define FUNCTIONS(F)                    \
  F(copy, 1, a)                         \
  F(add, 2, a + b)                      \
  F(subtract, 2, a - b)                 \
  F(multiply, 2, (a) * (b))             \
  F(divide, 2, a / b)                   \
  F(power, 2, power(a, b))              \
  F(maximum, 2, larger(a, b))           \
  F(minimum, 2, lesser(a, b))           \
  F(less, 2, flag(a < b))               \
  F(less_equal, 2, flag(a <= b))        \
  F(equal, 2, flag(a == b))             \
  F(where, 3, a != 0 ? b : c)           \
  F(abs, 1, a < 0 ? -a : a)             \
  F(round, 1, round(a))                 \
  F(trunc, 1, trunc(a))                 \
  F(sqrt, 1, square_root(a))            \
  F(exp, 1, exp(a))                     \
  F(expm1, 1, expm1(a))                 \
  F(log, 1, log(a))                     \
  F(log1p, 1, log1p(a))                 \
  F(erf, 1, erf(a))                     \
  F(tanh, 1, tanh(a))                   \
  F(relu, 1, a > 0 ? a : Vector{})      \
  F(tanh_slope, 2, tanh_gradient(b, a)) \
  F(relu_slope, 2, relu_gradient(b, a))

#define DEFINE(name, operands, result)                                                      \
  inline Vector name##_of(Vector a, [[maybe_unused]] Vector b, [[maybe_unused]] Vector c) { \
    return result;                                                                          \
  }
FUNCTIONS(DEFINE)

inline void sums(const Block& block) {
  const auto [rows, middles, columns, out, a, b, c] = block;
  if (middles == 1 && a.row == 1 && out.row == 1) {  // Down a batch, as for a bias's gradient.
    __builtin_memset(out.data, 0, rows * sizeof(float));
    return add_rows(a.data, columns, a.column, out.data, rows);
  }
  for (Size row = 0; row < rows; ++row) {
    if (middles > 1 && a.middle == 1 && out.middle == 1) {  // Down a row's matrix, as in a sort.
      __builtin_memset(line_of(out, row, 0), 0, middles * sizeof(float));
      add_rows(line_of(a, row, 0), columns, a.column, line_of(out, row, 0), middles);
      continue;
    }
    for (Size middle = 0; middle < middles; ++middle) {
      const float* line = line_of(a, row, middle);
      if (columns < kLanes) {  // As over a few actions. To add a vector's lanes would take longer.
        float total = 0;
        for (Size i = 0; i < columns; ++i) total += line[i * a.column];
        *line_of(out, row, middle) = total;
        continue;
      }
      Vector total{};
      if (a.column == 1) {
        for (Size i = 0; i < columns; i += kLanes) total += load(line + i, columns - i);
      } else {
        for (Size i = 0; i < columns; ++i) total[i % kLanes] += line[i * a.column];
      }
      *line_of(out, row, middle) = sum_of_lanes(total);
    }
  }
}

// The largest of each line, or the index of the first that is. A line with a NaN gives NaN.
template <bool kGivesIndex>
void maxima(const Block& block) {
  const auto [rows, middles, columns, out, a, b, c] = block;
  for (Size row = 0; row < rows; ++row) {
    for (Size middle = 0; middle < middles; ++middle) {
      const float* line = line_of(a, row, middle);
      float largest = *line;
      Size index = 0;
      for (Size i = 1; i < columns && !__builtin_isnan(largest); ++i) {
        if (line[i * a.column] <= largest) continue;
        largest = line[i * a.column];
        index = i;
      }
      const bool gives_index = kGivesIndex && !__builtin_isnan(largest);
      *line_of(out, row, middle) = gives_index ? static_cast<float>(index) : largest;
    }
  }
}

#define ENTRY(name, operands, result) {#name, operands, each_element<name##_of, operands>},
constexpr Loop kLoops[] = {
    FUNCTIONS(ENTRY){"sum", 1, sums},
    {"max", 1, maxima<false>},
    {"argmax", 1, maxima<true>},
    {nullptr, 0, nullptr},
};

}  // namespace
}  // namespace parl
