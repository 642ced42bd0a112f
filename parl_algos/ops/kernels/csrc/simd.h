// The inner loops. They are compiled once for each instruction set, and chosen at run time.
#pragma once

#include <cstdint>

namespace parl {

using Size = std::int64_t;

// The numbers are those of `Activation` in layers.py.
enum class Activation : std::uint8_t { kNone = 0, kRelu = 1, kTanh = 2 };

// Where a matrix's rows or columns start: at even steps or, for the patches of an image, as a
// table says. The tables let one product serve dense layers and convolutions alike.
struct Axis {
  Size stride = 1;
  const Size* offsets = nullptr;
};

// c = activation(a @ b + bias), with a [rows, depth] and b [depth, columns].
struct Product {
  Size rows = 0;
  Size columns = 0;
  Size depth = 0;

  const float* a = nullptr;
  Axis a_rows;
  Axis a_depth;

  const float* b = nullptr;
  Size b_stride = 0;
  bool b_is_transposed = false;  // Whether b is stored as [columns, depth].

  float* c = nullptr;
  Axis c_rows;
  bool adds_to_c = false;  // Rows of c may overlap then.

  const float* bias = nullptr;
  Activation activation = Activation::kNone;
  // For backward passes: outputs of the activation, laid out as c. If they are given, c is not
  // activated, but multiplied by the activation's slope at those outputs.
  const float* slope_at = nullptr;
};

struct AdamStep {
  float step_size;
  float beta1;
  float beta2;
  float epsilon;
  float gradient_scale;
};

// An array of three axes. A stride of 0 repeats an element.
struct Strided {
  float* data = nullptr;
  Size row = 0;
  Size middle = 0;
  Size column = 0;
};

// What one loop of a tape writes and reads. A reduction writes only the first column of `out`.
struct Block {
  Size rows = 0;
  Size middle = 0;
  Size columns = 0;
  Strided out;
  Strided a;
  Strided b;
  Strided c;
};

struct Loop {
  const char* name;
  Size operands;
  void (*run)(const Block& block);
};

struct Routines {
  const char* name;
  void (*multiply)(const Product& product);
  // x = activation(x)
  void (*activate)(Activation activation, float* x, Size count);
  // gradient *= the slope of the activation where it gave `output`
  void (*apply_slope)(Activation activation, const float* output, float* gradient, Size count);
  // sums += each row of x
  void (*add_rows)(const float* x, Size rows, Size stride, float* sums, Size count);
  // result = (pixels - background) * scale; the background may be null
  void (*scale_bytes)(const std::uint8_t* pixels, const float* background, float scale,
                      float* result, Size count);
  double (*sum_of_squares)(const float* x, Size count);
  void (*adam)(const AdamStep& step, const float* gradient, float* parameter, float* mean,
               float* square, Size count);
  // target += share * (source - target)
  void (*blend)(const float* source, float share, float* target, Size count);
  // Up to one without a name. Every instruction set has them in the same order.
  const Loop* loops;
};

// The routines in use: by default the widest that the CPU has.
const Routines& simd();

// Returns false if this CPU lacks the instruction set.
bool use_instruction_set(const char* name);

}  // namespace parl
