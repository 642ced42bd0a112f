// The matrix product. A tile of c stays in registers while a panel of b streams past it.
//
// Each element is summed in the same order wherever it lies, so a product gives the same bits
// however its rows and columns are shared among threads.
#pragma once

#include "elementwise.h"

namespace parl {
namespace {

// AVX-512 has 32 registers, and the others have 16.
constexpr int kWidestPanel = kLanes == 16 ? 4 : 2;  // In vectors.
constexpr Size kPanelDepth = 256;
constexpr Size kRowsThatRepayPacking = 24;
constexpr Size kFloatsInCache = 1 << 18;
constexpr Size kFloatsInALine = 16;

inline Size offset(const Axis& axis, Size index) {
  return axis.offsets != nullptr ? axis.offsets[index] : index * axis.stride;
}

// Some rows and columns of b. Every row can be read in whole vectors.
struct Panel {
  const float* values;
  Size stride;
  Size first_column;
  Size columns;
  Size first_depth;
  Size depth;
  const Size* a_offsets;  // For each of its rows, where the matching column of a is.
  const float* upcoming;  // The next panel's place in b, if that is worth fetching ahead.
};

// Copies the panel's part of b to `packed`, and fills each row up with zeros.
inline void pack(const Product& p, const Panel& panel, float* packed) {
  const float* b = p.b + panel.first_depth * p.b_stride + panel.first_column;
  for (Size k = 0; k < panel.depth; ++k) {
    for (Size j = 0; j < panel.stride; j += kLanes) {
      store(packed + k * panel.stride + j, load(b + k * p.b_stride + j, panel.columns - j));
    }
  }
}

inline void pack_transposed(const Product& p, const Panel& panel, float* packed) {
  const float* b = p.b + panel.first_column * p.b_stride + panel.first_depth;
  for (Size j = 0; j < panel.stride; j += kLanes) {
    for (Size k = 0; k < panel.depth; k += kLanes) {
      Vector block[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        const bool is_inside = j + i < panel.columns;
        block[i] = is_inside ? load(b + (j + i) * p.b_stride + k, panel.depth - k) : Vector{};
      }
      transpose(block);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(packed + (k + i) * panel.stride + j, block[i]);
    }
  }
}

// Applies the activation, or its slope, to rows of c whose sums are complete.
inline void finish(const Product& p, Size first_row, Size rows, Size first_column, Size columns) {
  for (Size row = first_row; row < first_row + rows; ++row) {
    const Size start = offset(p.c_rows, row) + first_column;
    if (p.slope_at != nullptr) {
      apply_slope(p.activation, p.slope_at + start, p.c + start, columns);
    } else {
      activate(p.activation, p.c + start, columns);
    }
  }
}

template <int kRows, int kVectors>
void multiply_tile(const Product& p, const Panel& panel, Size first_row) {
  const bool is_first = panel.first_depth == 0;
  const Size columns = panel.columns;

  const float* a[kRows];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) a[i] = p.a + offset(p.a_rows, first_row + i);

  Vector sums[kRows][kVectors];
#pragma GCC unroll 4
  for (Size j = 0; j < kVectors; ++j) {
    Vector start{};
    if (is_first && p.bias != nullptr) {
      start = load(p.bias + panel.first_column + j * kLanes, columns - j * kLanes);
    }
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) sums[i][j] = start;
  }

  // The first tiles of a wide panel each fetch one cache line of every row of the next panel.
  const Size ahead = first_row / kRows * kFloatsInALine;
  const bool fetches = kVectors == kWidestPanel && ahead < panel.columns;
  const float* upcoming = fetches ? panel.upcoming : nullptr;

  const float* b = panel.values;
  for (Size k = 0; k < panel.depth; ++k, b += panel.stride) {
    if (upcoming != nullptr) __builtin_prefetch(upcoming + k * p.b_stride + ahead, 0, 2);
    const Size column_of_a = panel.a_offsets[k];
    Vector row_of_b[kVectors];
#pragma GCC unroll 4
    for (Size j = 0; j < kVectors; ++j) row_of_b[j] = load(b + j * kLanes);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const Vector factor = broadcast(a[i][column_of_a]);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) sums[i][j] += factor * row_of_b[j];
    }
  }

  const bool adds = p.adds_to_c || !is_first;
  float* const c = p.c;
  const float* const slope_at = p.slope_at;
  const auto store_all = [&](auto finished) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const Size start = offset(p.c_rows, first_row + i) + panel.first_column;
#pragma GCC unroll 4
      for (Size j = 0; j < kVectors; ++j) {
        const Size at = start + j * kLanes;
        const Size left = j + 1 < kVectors ? kLanes : columns - j * kLanes;
        const Vector sum = adds ? sums[i][j] + load(c + at, left) : sums[i][j];
        store(c + at, finished(sum, at, left), left);
      }
    }
  };

  // The activation, or its slope, is applied on the way out of the registers.
  const bool is_last = panel.first_depth + panel.depth == p.depth;
  const bool is_relu = p.activation == Activation::kRelu;
  if (!is_last || p.activation == Activation::kNone) {
    store_all([](Vector sum, Size, Size) { return sum; });
  } else if (slope_at != nullptr) {
    store_all([&](Vector sum, Size at, Size left) {
      const Vector output = load(slope_at + at, left);
      return is_relu ? relu_gradient(output, sum) : tanh_gradient(output, sum);
    });
  } else if (is_relu) {
    store_all([](Vector sum, Size, Size) { return relu(sum); });
  } else {
    store_all([](Vector sum, Size, Size) { return tanh(sum); });
  }
}

template <int kVectors>
void multiply_panel(const Product& p, const Panel& panel) {
  constexpr int kTallest = kVectors == kWidestPanel ? 6 : 8;
  for (Size row = 0, height = 0; row < p.rows; row += height) {
    const Size left = p.rows - row;
    if (left >= kTallest) {
      height = kTallest;
      multiply_tile<kTallest, kVectors>(p, panel, row);
    } else if (left >= 4) {
      height = 4;
      multiply_tile<4, kVectors>(p, panel, row);
    } else if (left >= 2) {
      height = 2;
      multiply_tile<2, kVectors>(p, panel, row);
    } else {
      height = 1;
      multiply_tile<1, kVectors>(p, panel, row);
    }
  }
}

// The widest panel, in vectors, whose last vector is not empty.
inline Size panel_vectors(Size columns_left) {
  const Size needed = (columns_left + kLanes - 1) / kLanes;
  return needed >= kWidestPanel ? kWidestPanel : smaller(needed, 2);
}

// A critic's last layer: a panel would use one lane of each vector.
inline bool is_dot_products(const Product& p) {
  const bool has_dense_rows = p.a_depth.offsets == nullptr && p.a_depth.stride == 1;
  const bool is_one_column = p.columns == 1 && p.b_stride == 1 && !p.b_is_transposed;
  return has_dense_rows && is_one_column && !p.adds_to_c;
}

inline void dot_products(const Product& p) {
  for (Size row = 0; row < p.rows; ++row) {
    const float* a = p.a + offset(p.a_rows, row);
    Vector sums{};
    for (Size k = 0; k < p.depth; k += kLanes) {
      sums += load(a + k, p.depth - k) * load(p.b + k, p.depth - k);
    }
    p.c[offset(p.c_rows, row)] = sum_of_lanes(sums) + (p.bias != nullptr ? *p.bias : 0);
  }
  if (p.activation != Activation::kNone) finish(p, 0, p.rows, 0, 1);
}

// Acting on one observation: b is read once, so it is read in place, and in the order of memory.
inline bool is_one_row(const Product& p) {
  const bool is_plain = p.a_depth.offsets == nullptr && !p.b_is_transposed && !p.adds_to_c;
  return p.rows == 1 && is_plain && p.depth <= kPanelDepth;
}

template <int kVectors>
void multiply_row(const Product& p, Size first_column) {
  const Size columns = smaller(kVectors * Size{kLanes}, p.columns - first_column);
  const auto left = [&](Size j) { return j + 1 < kVectors ? kLanes : columns - j * kLanes; };
  Vector sums[kVectors];
#pragma GCC unroll 8
  for (Size j = 0; j < kVectors; ++j) {
    sums[j] = p.bias != nullptr ? load(p.bias + first_column + j * kLanes, left(j)) : Vector{};
  }
  const float* a = p.a + offset(p.a_rows, 0);
  const float* b = p.b + first_column;
  for (Size k = 0; k < p.depth; ++k, a += p.a_depth.stride, b += p.b_stride) {
    const Vector factor = broadcast(*a);
#pragma GCC unroll 8
    for (Size j = 0; j < kVectors; ++j) sums[j] += factor * load(b + j * kLanes, left(j));
  }
  float* c = p.c + offset(p.c_rows, 0) + first_column;
#pragma GCC unroll 8
  for (Size j = 0; j < kVectors; ++j) store(c + j * kLanes, sums[j], left(j));
}

inline void multiply_one_row(const Product& p) {
  constexpr Size kWide = Size{8} * kLanes;
  constexpr Size kNarrow = Size{4} * kLanes;
  Size column = 0;
  for (; column + kWide <= p.columns; column += kWide) multiply_row<8>(p, column);
  for (; column + kNarrow <= p.columns; column += kNarrow) multiply_row<4>(p, column);
  for (; column < p.columns; column += kLanes) multiply_row<1>(p, column);
  finish(p, 0, 1, 0, p.columns);
}

// The CPU does not foresee the long strides of a panel, which matters once b is beyond its cache.
inline const float* upcoming_panel(const Product& p, const Panel& panel) {
  if (p.b_is_transposed || p.depth * p.b_stride <= kFloatsInCache) return nullptr;
  const Size next_column = panel.first_column + panel.columns;
  if (next_column < p.columns) return p.b + panel.first_depth * p.b_stride + next_column;
  const Size next_depth = panel.first_depth + panel.depth;
  return next_depth < p.depth ? p.b + next_depth * p.b_stride : nullptr;
}

inline void multiply(const Product& p) {
  if (is_dot_products(p)) return dot_products(p);
  if (is_one_row(p)) return multiply_one_row(p);
  alignas(64) float packed[kPanelDepth * kWidestPanel * kLanes];
  Size a_offsets[kPanelDepth];
  Panel panel{};
  panel.a_offsets = a_offsets;

  for (; panel.first_depth < p.depth; panel.first_depth += kPanelDepth) {
    panel.depth = smaller(kPanelDepth, p.depth - panel.first_depth);
    for (Size k = 0; k < panel.depth; ++k) a_offsets[k] = offset(p.a_depth, panel.first_depth + k);

    for (panel.first_column = 0; panel.first_column < p.columns;) {
      const Size vectors = panel_vectors(p.columns - panel.first_column);
      panel.stride = vectors * kLanes;
      panel.columns = smaller(panel.stride, p.columns - panel.first_column);
      panel.values = packed;
      panel.upcoming = upcoming_panel(p, panel);

      const bool is_scattered = p.b_stride != panel.stride && p.rows >= kRowsThatRepayPacking;
      if (p.b_is_transposed) {
        pack_transposed(p, panel, packed);
      } else if (panel.columns < panel.stride || is_scattered) {
        pack(p, panel, packed);
      } else {
        panel.values = p.b + panel.first_depth * p.b_stride + panel.first_column;
        panel.stride = p.b_stride;
      }

      if (vectors == kWidestPanel) {
        multiply_panel<kWidestPanel>(p, panel);
      } else if (vectors == 2) {
        multiply_panel<2>(p, panel);
      } else {
        multiply_panel<1>(p, panel);
      }
      panel.first_column += panel.columns;
    }
  }
}

}  // namespace
}  // namespace parl
