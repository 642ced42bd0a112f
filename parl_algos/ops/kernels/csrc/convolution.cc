// A stack of convolutions, from channels-first images to channels-last features.
//
// A thread takes one image at a time through the whole stack, so that it stays in the cache. Each
// convolution is a matrix product whose rows are the image's patches, read in place.
#include <algorithm>

#include "operator.h"
#include "threads.h"

namespace parl {
namespace {

constexpr Size kMostLayers = 1024;
constexpr Size kLargestSetting = 1 << 16;
// Each group of images sums its own gradients. The groups do not depend on the number of threads,
// so neither does the result.
constexpr Size kImagesInAGroup = 8;
constexpr Size kMostGroups = 16;

struct Image {
  Size height;
  Size width;
  Size channels;

  [[nodiscard]] Size pixels() const { return height * width; }
  [[nodiscard]] Size count() const { return pixels() * channels; }
};

// The distances between neighbours in an image's memory.
struct Layout {
  Size row;
  Size column;
  Size channel;
};

Layout channels_first(const Image& image) { return {image.width, 1, image.pixels()}; }
Layout channels_last(const Image& image) {
  return {image.width * image.channels, image.channels, 1};
}

struct Layer {
  const Input* weight;  // [kernel height, kernel width, input channels, output channels]
  const Input* bias;
  Activation activation;
  Image input;
  Image kernel;
  Image output;
  Size row_step;
  Size column_step;
  Size offset;            // Of its output in an image's record.
  Size parameter_offset;  // Of its weight, and then its bias, among a group's sums.

  // Where the patch of each output pixel starts.
  [[nodiscard]] std::vector<Size> patch_starts(const Layout& layout) const {
    std::vector<Size> starts;
    starts.reserve(output.pixels());
    for (Size y = 0; y < output.height; ++y) {
      for (Size x = 0; x < output.width; ++x) {
        starts.push_back(y * row_step * layout.row + x * column_step * layout.column);
      }
    }
    return starts;
  }

  // Where each element of a patch is, in the order of the weight's rows.
  [[nodiscard]] std::vector<Size> patch_elements(const Layout& layout) const {
    std::vector<Size> elements;
    elements.reserve(kernel.count());
    for (Size y = 0; y < kernel.height; ++y) {
      for (Size x = 0; x < kernel.width; ++x) {
        for (Size channel = 0; channel < kernel.channels; ++channel) {
          elements.push_back(y * layout.row + x * layout.column + channel * layout.channel);
        }
      }
    }
    return elements;
  }
};

struct Patches {
  std::vector<Size> starts;
  std::vector<Size> elements;
};

// What a layer needs to pass a gradient on to its input, which it writes channels last.
struct InputGradientPlan {
  std::vector<Size> patch_starts;
  Buffer transposed_weight;  // [kernel height, output channels, kernel width * input channels]

  explicit InputGradientPlan(const Layer& layer)
      : patch_starts(layer.patch_starts(channels_last(layer.input))),
        transposed_weight(layer.weight->count()) {
    const Size run = layer.kernel.width * layer.kernel.channels;
    const Size outputs = layer.output.channels;
    const float* weight = layer.weight->floats();
    float* next = transposed_weight.data();
    for (Size y = 0; y < layer.kernel.height; ++y) {
      for (Size output = 0; output < outputs; ++output) {
        for (Size i = 0; i < run; ++i) *next++ = weight[(y * run + i) * outputs + output];
      }
    }
  }
};

class ConvolutionStack final : public Operator {
 public:
  explicit ConvolutionStack(Arguments& arguments) : images_(arguments.tensor()) {
    require(images_.shape.size() == 4 && images_.type != Type::kInt64,
            "images must be [rows, channels, height, width], and uint8 or float32");
    rows_ = images_.shape[0];
    given_ = {images_.shape[2], images_.shape[3], images_.shape[1]};
    scale_ = arguments.number();
    if (arguments.integer(0, 1) == 1) {
      background_ = arguments.constant().floats({given_.height, given_.width});
    }
    top_ = arguments.integer(0, kLargestSetting);
    left_ = arguments.integer(0, kLargestSetting);
    padded_ = {given_.height + 2 * top_, given_.width + 2 * left_, given_.channels};

    const Size layers = arguments.integer(1, kMostLayers);
    for (Size i = 0; i < layers; ++i) layers_.push_back(read_layer(arguments));
    while (arguments.has_tensor()) read_earlier_records(arguments.constant());
    require(earlier_.empty() || static_cast<Size>(earlier_.size()) == rows_,
            "the earlier passes must have one record for each image");
  }

  [[nodiscard]] std::vector<Shape> output_shapes() const override {
    const Image& last = layers_.back().output;
    return {{rows_, last.height, last.width, last.channels}};
  }

  // Each image has a record, which holds every layer's output.
  [[nodiscard]] Size kept_count() const override {
    return earlier_.empty() ? rows_ * record_count_ : 0;
  }

  void forward(const Outputs& outputs, float* kept) const override {
    const Layer& last = layers_.back();
    const Size features = last.output.count();
    const std::vector<Patches> patches = earlier_.empty() ? all_patches() : std::vector<Patches>{};
    parallel_for(rows_, [&](Size row) {
      if (earlier_.empty()) forward_image(row, patches, kept + row * record_count_);
      std::copy_n(record_of(row, kept) + last.offset, features, outputs[0] + row * features);
    });
  }

  void backward(const float* kept, const Gradients& gradients) const override {
    const std::vector<Patches> patches = all_patches();
    std::vector<InputGradientPlan> plans;
    plans.reserve(layers_.size());
    for (const Layer& layer : layers_) plans.emplace_back(layer);

    const Size groups = std::min((rows_ + kImagesInAGroup - 1) / kImagesInAGroup, kMostGroups);
    const Buffer sums(groups * parameter_count_);
    parallel_for(groups, [&](Size group) {
      float* own_sums = sums.data() + group * parameter_count_;
      std::fill_n(own_sums, parameter_count_, 0.F);
      const Range rows = share_of(rows_, group, groups);
      for (Size row = rows.begin; row < rows.end; ++row) {
        backward_image(row, record_of(row, kept), patches, plans, gradients, own_sums);
      }
    });

    const auto add_up = [&](const Input& parameter, Size offset) {
      float* gradient = gradients.of_inputs[parameter.index];
      if (gradient == nullptr) return;
      std::fill_n(gradient, parameter.count(), 0.F);
      simd().add_rows(sums.data() + offset, groups, parameter_count_, gradient, parameter.count());
    };
    for (const Layer& layer : layers_) {
      add_up(*layer.weight, layer.parameter_offset);
      add_up(*layer.bias, layer.parameter_offset + layer.weight->count());
    }
  }

 private:
  Layer read_layer(Arguments& arguments) {
    Layer layer{};
    layer.weight = &arguments.tensor();
    layer.bias = &arguments.tensor();
    layer.row_step = arguments.integer(1, kLargestSetting);
    layer.column_step = arguments.integer(1, kLargestSetting);
    layer.activation = arguments.activation();
    layer.input = layers_.empty() ? padded_ : layers_.back().output;

    const Shape& shape = layer.weight->shape;
    require(shape.size() == 4 && shape[2] == layer.input.channels,
            "a weight must be [height, width, input channels, output channels]");
    require(layer.weight->floats() != nullptr && layer.bias->floats({shape[3]}) != nullptr,
            "a layer needs a weight and a bias");
    layer.kernel = {shape[0], shape[1], shape[2]};
    require(layer.kernel.height <= layer.input.height && layer.kernel.width <= layer.input.width,
            "a kernel is larger than its image");
    layer.output = {(layer.input.height - layer.kernel.height) / layer.row_step + 1,
                    (layer.input.width - layer.kernel.width) / layer.column_step + 1, shape[3]};

    layer.offset = record_count_;
    record_count_ += whole_cache_lines(layer.output.count());
    layer.parameter_offset = parameter_count_;
    parameter_count_ += whole_cache_lines(layer.weight->count() + layer.bias->count());
    return layer;
  }

  void read_earlier_records(const Input& records) {
    require(records.count() % record_count_ == 0, "an earlier pass was of another network");
    for (Size start = 0; start < records.count(); start += record_count_) {
      earlier_.push_back(records.floats() + start);
    }
  }

  [[nodiscard]] const float* record_of(Size row, const float* kept) const {
    return earlier_.empty() ? kept + row * record_count_ : earlier_[row];
  }

  [[nodiscard]] std::vector<Patches> all_patches() const {
    std::vector<Patches> all;
    for (const Layer& layer : layers_) {
      const Layout layout = all.empty() ? channels_first(padded_) : channels_last(layer.input);
      all.push_back({layer.patch_starts(layout), layer.patch_elements(layout)});
    }
    return all;
  }

  // Against a background, a frame that is all black stays black.
  [[nodiscard]] float scale_of(Size frame) const {
    if (background_ == nullptr) return scale_;
    const auto is_lit = [&](const auto* frames) {
      const auto* pixels = frames + frame * given_.pixels();
      return std::any_of(pixels, pixels + given_.pixels(), [](auto pixel) { return pixel > 0; });
    };
    const bool lit = images_.type == Type::kUint8
                         ? is_lit(static_cast<const std::uint8_t*>(images_.data))
                         : is_lit(images_.floats());
    return lit ? scale_ : 0;
  }

  // Writes the first layer's input: float32, centred, scaled and padded, and still channels first.
  void prepare_image(Size row, float* prepared) const {
    const bool is_padded = top_ > 0 || left_ > 0;
    if (is_padded) std::fill_n(prepared, padded_.count(), 0.F);
    const Size run = is_padded ? given_.width : given_.pixels();

    for (Size channel = 0; channel < given_.channels; ++channel) {
      const Size frame = row * given_.channels + channel;
      const float scale = scale_of(frame);
      float* to = prepared + channel * padded_.pixels() + top_ * padded_.width + left_;
      for (Size pixel = 0; pixel < given_.pixels(); pixel += run) {
        const float* background = background_ != nullptr ? background_ + pixel : nullptr;
        float* line = to + pixel / run * padded_.width;
        scale_pixels(frame * given_.pixels() + pixel, background, scale, line, run);
      }
    }
  }

  void scale_pixels(Size start, const float* background, float scale, float* to, Size count) const {
    if (images_.type == Type::kUint8) {
      const auto* bytes = static_cast<const std::uint8_t*>(images_.data);
      return simd().scale_bytes(bytes + start, background, scale, to, count);
    }
    const float* pixels = images_.floats() + start;
    for (Size i = 0; i < count; ++i) {
      to[i] = (background != nullptr ? pixels[i] - background[i] : pixels[i]) * scale;
    }
  }

  void forward_image(Size row, const std::vector<Patches>& patches, float* record) const {
    const Buffer prepared(padded_.count());
    prepare_image(row, prepared.data());
    const float* input = prepared.data();
    for (std::size_t i = 0; i < layers_.size(); ++i) {
      const Layer& layer = layers_[i];
      Product product{layer.output.pixels(), layer.output.channels, layer.kernel.count()};
      product.a = input;
      product.a_rows.offsets = patches[i].starts.data();
      product.a_depth.offsets = patches[i].elements.data();
      product.b = layer.weight->floats();
      product.b_stride = layer.output.channels;
      product.c = record + layer.offset;
      product.c_rows = {layer.output.channels};
      product.bias = layer.bias->floats();
      product.activation = layer.activation;
      simd().multiply(product);
      input = product.c;
    }
  }

  void backward_image(Size row, const float* record, const std::vector<Patches>& patches,
                      const std::vector<InputGradientPlan>& plans, const Gradients& gradients,
                      float* sums) const {
    const Buffer deltas(record_count_);
    const Buffer image(padded_.count());
    const Layer& last = layers_.back();
    const Size features = last.output.count();
    std::copy_n(gradients.of_outputs[0] + row * features, features, deltas.data() + last.offset);

    for (std::size_t i = layers_.size(); i-- > 0;) {
      const Layer& layer = layers_[i];
      float* delta = deltas.data() + layer.offset;
      simd().apply_slope(layer.activation, record + layer.offset, delta, layer.output.count());
      if (layer.weight->wants_gradient || layer.bias->wants_gradient) {
        if (i == 0) prepare_image(row, image.data());
        const float* input = i == 0 ? image.data() : record + layers_[i - 1].offset;
        add_parameter_gradients(layer, patches[i], input, delta, sums + layer.parameter_offset);
      }
      if (i > 0) input_gradient(layer, plans[i], delta, deltas.data() + layers_[i - 1].offset);
    }

    if (float* of_images = gradients.of_inputs[images_.index]) {
      input_gradient(layers_.front(), plans.front(), deltas.data(), image.data());
      write_image_gradient(row, image.data(), of_images + row * given_.count());
    }
  }

  static void add_parameter_gradients(const Layer& layer, const Patches& patches,
                                      const float* input, const float* delta, float* sums) {
    const Size outputs = layer.output.channels;
    Product product{layer.kernel.count(), outputs, layer.output.pixels()};  // patches.T @ delta
    product.a = input;
    product.a_rows.offsets = patches.elements.data();
    product.a_depth.offsets = patches.starts.data();
    product.b = delta;
    product.b_stride = outputs;
    product.c = sums;
    product.c_rows = {outputs};
    product.adds_to_c = true;
    simd().multiply(product);
    simd().add_rows(delta, layer.output.pixels(), outputs, sums + layer.weight->count(), outputs);
  }

  // Channels last, each row of a patch is one run of memory, to which a product can add.
  static void input_gradient(const Layer& layer, const InputGradientPlan& plan, const float* delta,
                             float* gradient) {
    const Size run = layer.kernel.width * layer.kernel.channels;
    const Size outputs = layer.output.channels;
    std::fill_n(gradient, layer.input.count(), 0.F);
    for (Size y = 0; y < layer.kernel.height; ++y) {
      Product product{layer.output.pixels(), run, outputs};
      product.a = delta;
      product.a_rows = {outputs};
      product.b = plan.transposed_weight.data() + y * outputs * run;
      product.b_stride = run;
      product.c = gradient + y * channels_last(layer.input).row;
      product.c_rows.offsets = plan.patch_starts.data();
      product.adds_to_c = true;
      simd().multiply(product);
    }
  }

  // Undoes the padding and the scaling, and goes back to channels first.
  void write_image_gradient(Size row, const float* padded, float* gradient) const {
    const Layout layout = channels_last(padded_);
    for (Size channel = 0; channel < given_.channels; ++channel) {
      const float scale = scale_of(row * given_.channels + channel);
      for (Size y = top_; y < top_ + given_.height; ++y) {
        for (Size x = left_; x < left_ + given_.width; ++x) {
          *gradient++ = padded[y * layout.row + x * layout.column + channel] * scale;
        }
      }
    }
  }

  const Input& images_;
  const float* background_ = nullptr;
  float scale_ = 1;
  Size rows_ = 0;
  Size top_ = 0;
  Size left_ = 0;
  Image given_{};
  Image padded_{};
  std::vector<Layer> layers_;
  std::vector<const float*> earlier_;
  Size record_count_ = 0;
  Size parameter_count_ = 0;
};

const bool registered = register_operator<ConvolutionStack>("convolution_stack");

}  // namespace
}  // namespace parl
