// One or two stacks of dense layers on the same input, which may come in parts.
//
// A thread takes some rows through a whole stack, so threads meet once in a forward pass and
// twice in a backward pass. Only layers too large for a core's cache are split by columns.
#include <algorithm>

#include "operator.h"
#include "threads.h"

namespace parl {
namespace {

constexpr Size kMostParts = 64;
constexpr Size kMostLayers = 1024;
constexpr Size kWeightsInCache = 1 << 18;
constexpr Size kPanelColumns = 64;

// Rows whose length is a power of two would all fall into the same few sets of the cache.
Size padded_stride(Size width) { return whole_cache_lines(width) | kCacheLine; }

void copy_rows(const float* from, Size from_stride, float* to, Size to_stride, Range rows,
               Size width) {
  for (Size row = rows.begin; row < rows.end; ++row) {
    std::copy_n(from + row * from_stride, width, to + row * to_stride);
  }
}

// Inside a task this is an ordinary product, since tasks do not nest.
void multiply_by_columns(const Product& whole, Size threads) {
  parallel_for(threads, [&](Size thread) {
    const Range columns = share_of(whole.columns, thread, threads, kPanelColumns);
    if (columns.size() == 0) return;
    Product part = whole;
    part.columns = columns.size();
    part.b += columns.begin * (whole.b_is_transposed ? whole.b_stride : 1);
    part.c += columns.begin;
    if (part.bias != nullptr) part.bias += columns.begin;
    if (part.slope_at != nullptr) part.slope_at += columns.begin;
    simd().multiply(part);
  });
}

struct Layer {
  const Input* weight;
  const Input* bias;
  Activation activation;
  Size inputs;
  Size outputs;
  // Of its output among the kept values. Its gradient has the same place in a scratch buffer.
  Size offset;
  Size stride;
};

using Stack = std::vector<Layer>;

struct Matrix {
  const float* data;
  Size stride;
};

class DenseStacks final : public Operator {
 public:
  explicit DenseStacks(Arguments& arguments) {
    read_parts(arguments);
    while (arguments.has_number()) stacks_.push_back(read_stack(arguments));
    require(!stacks_.empty() && stack_count() <= kMostOutputs, "there must be one or two stacks");
  }

  [[nodiscard]] std::vector<Shape> output_shapes() const override {
    std::vector<Shape> shapes;
    shapes.reserve(stacks_.size());
    for (const Stack& stack : stacks_) shapes.push_back({rows_, stack.back().outputs});
    return shapes;
  }

  [[nodiscard]] Size kept_count() const override { return kept_count_; }

  [[nodiscard]] bool depends_on(Size output, Size input) const override {
    const Stack& stack = stacks_[output];
    const bool is_parameter =
        input >= stack.front().weight->index && input <= stack.back().bias->index;
    return is_parameter || input <= parts_.back()->index;
  }

  void forward(const Outputs& outputs, float* kept) const override {
    if (parts_.size() > 1) join_parts(kept);
    for_rows_of_each_stack([&](Size index, Range rows, Size threads) {
      const Stack& stack = stacks_[index];
      for (std::size_t i = 0; i < stack.size(); ++i) {
        forward_layer(stack[i], input_of(stack, i, kept), kept, rows, threads);
      }
      const Layer& last = stack.back();
      copy_rows(kept + last.offset, last.stride, outputs[index], last.outputs, rows, last.outputs);
    });
  }

  void backward(const float* kept, const Gradients& gradients) const override {
    // Each layer's gradient before its activation, and then that of each stack's input.
    const Buffer deltas(kept_count_);
    const Buffer input_deltas(wants_input_gradient_ ? stack_count() * rows_ * width_ : 0);

    for_rows_of_each_stack([&](Size index, Range rows, Size threads) {
      if (gradients.of_outputs[index] == nullptr) return;
      const Stack& stack = stacks_[index];
      start_backward(stack.back(), gradients.of_outputs[index], kept, deltas.data(), rows);
      for (std::size_t i = stack.size() - 1; i > 0; --i) {
        const Layer& below = stack[i - 1];
        Product product = to_input(stack[i], deltas.data(), rows);
        product.c = deltas.data() + below.offset + rows.begin * below.stride;
        product.c_rows = {below.stride};
        product.activation = below.activation;
        product.slope_at = kept + below.offset + rows.begin * below.stride;
        multiply_by_columns(product, threads);
      }
      if (wants_input_gradient_) {
        Product product = to_input(stack.front(), deltas.data(), rows);
        product.c = input_deltas.data() + (index * rows_ + rows.begin) * width_;
        product.c_rows = {width_};
        multiply_by_columns(product, threads);
      }
    });

    if (wants_input_gradient_) split_among_parts(input_deltas.data(), gradients);
    if (wants_parameter_gradient_) parameter_gradients(kept, deltas.data(), gradients);
  }

 private:
  void read_parts(Arguments& arguments) {
    parts_.resize(arguments.integer(1, kMostParts));
    for (const Input*& part : parts_) {
      part = &arguments.tensor();
      rows_ = parts_.front()->rows();
      require(part->shape.size() == 2 && part->rows() == rows_ && part->floats() != nullptr,
              "each part of the input must be [rows, width]");
      width_ += part->shape[1];
      wants_input_gradient_ |= part->wants_gradient;
    }
    if (parts_.size() > 1) kept_count_ = whole_cache_lines(rows_ * width_);
  }

  Stack read_stack(Arguments& arguments) {
    Stack stack(arguments.integer(1, kMostLayers));
    Size inputs = width_;
    for (Layer& layer : stack) {
      const Input& weight = arguments.tensor();
      const Input& bias = arguments.tensor();
      const Size outputs = bias.count();
      require(weight.floats({inputs, outputs}) != nullptr && bias.floats({outputs}) != nullptr,
              "a layer needs a weight and a bias");
      const Size stride = padded_stride(outputs);
      layer = {&weight, &bias, arguments.activation(), inputs, outputs, kept_count_, stride};
      kept_count_ += rows_ * stride;
      multiplications_ += rows_ * inputs * outputs;
      has_large_layer_ |= inputs * outputs > kWeightsInCache && rows_ < outputs;
      wants_parameter_gradient_ |= weight.wants_gradient || bias.wants_gradient;
      inputs = outputs;
    }
    return stack;
  }

  [[nodiscard]] Size stack_count() const { return static_cast<Size>(stacks_.size()); }

  // Calls work(stack, share, shares) for equal shares of each stack, side by side.
  template <typename Work>
  void for_shares_of_each_stack(const Work& work) const {
    const Size threads = threads_for(multiplications_);
    if (threads == 1) {
      for (Size stack = 0; stack < stack_count(); ++stack) work(stack, 0, 1);
      return;
    }
    const Size shares = threads % stack_count() == 0 ? threads / stack_count() : threads;
    parallel_for(stack_count() * shares,
                 [&](Size task) { work(task / shares, task % shares, shares); });
  }

  // Calls work(stack, rows, threads), where `threads` may share the columns of each product.
  template <typename Work>
  void for_rows_of_each_stack(const Work& work) const {
    if (has_large_layer_) {
      const Size threads = threads_for(multiplications_);
      for (Size stack = 0; stack < stack_count(); ++stack) work(stack, Range{0, rows_}, threads);
      return;
    }
    for_shares_of_each_stack([&](Size stack, Size share, Size shares) {
      const Range rows = share_of(rows_, share, shares);
      if (rows.size() > 0) work(stack, rows, 1);
    });
  }

  void join_parts(float* joined) const {
    for (const Input* part : parts_) {
      const Size width = part->shape[1];
      copy_rows(part->floats(), width, joined, width_, {0, rows_}, width);
      joined += width;
    }
  }

  [[nodiscard]] Matrix input_of(const Stack& stack, std::size_t layer, const float* kept) const {
    if (layer > 0) return {kept + stack[layer - 1].offset, stack[layer - 1].stride};
    return {parts_.size() > 1 ? kept : parts_.front()->floats(), width_};
  }

  static void forward_layer(const Layer& layer, Matrix x, float* kept, Range rows, Size threads) {
    Product product{rows.size(), layer.outputs, layer.inputs};
    product.a = x.data + rows.begin * x.stride;
    product.a_rows = {x.stride};
    product.b = layer.weight->floats();
    product.b_stride = layer.outputs;
    product.c = kept + layer.offset + rows.begin * layer.stride;
    product.c_rows = {layer.stride};
    product.bias = layer.bias->floats();
    product.activation = layer.activation;
    multiply_by_columns(product, threads);
  }

  static void start_backward(const Layer& last, const float* gradient, const float* kept,
                             float* deltas, Range rows) {
    copy_rows(gradient, last.outputs, deltas + last.offset, last.stride, rows, last.outputs);
    if (last.activation == Activation::kNone) return;
    for (Size row = rows.begin; row < rows.end; ++row) {
      const Size start = last.offset + row * last.stride;
      simd().apply_slope(last.activation, kept + start, deltas + start, last.outputs);
    }
  }

  // delta @ weight.T, without a place for the result yet.
  static Product to_input(const Layer& layer, const float* deltas, Range rows) {
    Product product{rows.size(), layer.inputs, layer.outputs};
    product.a = deltas + layer.offset + rows.begin * layer.stride;
    product.a_rows = {layer.stride};
    product.b = layer.weight->floats();
    product.b_stride = layer.outputs;
    product.b_is_transposed = true;
    return product;
  }

  // Some rows of x.T @ delta.
  [[nodiscard]] Product to_weight(const Layer& layer, Matrix x, const float* delta, Range inputs,
                                  float* gradient) const {
    Product product{inputs.size(), layer.outputs, rows_};
    product.a = x.data + inputs.begin;
    product.a_depth = {x.stride};
    product.b = delta;
    product.b_stride = layer.stride;
    product.c = gradient + inputs.begin * layer.outputs;
    product.c_rows = {layer.outputs};
    // One column lies in memory as one row does, which fills the vectors.
    if (layer.outputs == 1) {
      std::swap(product.rows, product.columns);
      std::swap(product.a, product.b);
      std::swap(product.a_depth.stride, product.b_stride);
    }
    return product;
  }

  void split_among_parts(float* input_deltas, const Gradients& gradients) const {
    const Size count = rows_ * width_;
    float* total = gradients.of_outputs[0] != nullptr ? input_deltas : input_deltas + count;
    if (gradients.of_outputs[0] != nullptr && gradients.of_outputs[1] != nullptr) {
      simd().add_rows(input_deltas + count, 1, 0, total, count);
    }
    for (const Input* part : parts_) {
      const Size width = part->shape[1];
      if (float* gradient = gradients.of_inputs[part->index]) {
        copy_rows(total, width_, gradient, width, {0, rows_}, width);
      }
      total += width;
    }
  }

  // Threads share each weight, not the batch, so there are no partial sums to add up.
  void parameter_gradients(const float* kept, const float* deltas,
                           const Gradients& gradients) const {
    for_shares_of_each_stack([&](Size index, Size share, Size shares) {
      const Stack& stack = stacks_[index];
      for (std::size_t i = 0; i < stack.size(); ++i) {
        const Layer& layer = stack[i];
        const float* delta = deltas + layer.offset;
        const Range inputs = share_of(layer.inputs, share, shares);
        const Range outputs = share_of(layer.outputs, share, shares, kCacheLine);

        float* of_weight = gradients.of_inputs[layer.weight->index];
        if (of_weight != nullptr && inputs.size() > 0) {
          simd().multiply(to_weight(layer, input_of(stack, i, kept), delta, inputs, of_weight));
        }

        if (float* of_bias = gradients.of_inputs[layer.bias->index]) {
          std::fill(of_bias + outputs.begin, of_bias + outputs.end, 0.F);
          simd().add_rows(delta + outputs.begin, rows_, layer.stride, of_bias + outputs.begin,
                          outputs.size());
        }
      }
    });
  }

  std::vector<const Input*> parts_;
  std::vector<Stack> stacks_;
  Size rows_ = 0;
  Size width_ = 0;
  Size kept_count_ = 0;
  Size multiplications_ = 0;
  bool has_large_layer_ = false;
  bool wants_input_gradient_ = false;
  bool wants_parameter_gradient_ = false;
};

const bool registered = register_operator<DenseStacks>("dense_stacks");

}  // namespace
}  // namespace parl
