// Independent normal distributions: a mean [rows, width], and a log standard deviation of the same
// shape or, shared by all rows, of [width].
#include <algorithm>
#include <cmath>

#include "operator.h"

namespace parl {
namespace {

constexpr float kLogSqrtTwoPi = 0.91893853F;

class Normal : public Operator {
 protected:
  static constexpr Size kMean = 0;
  static constexpr Size kLogStd = 1;

  explicit Normal(Arguments& arguments) {
    const Input& mean = arguments.tensor();
    const Input& log_std = arguments.tensor();
    require(mean.shape.size() == 2, "the mean must be [rows, width]");
    rows_ = mean.shape[0];
    width_ = mean.shape[1];
    mean_ = mean.floats();
    is_shared_ = log_std.shape.size() == 1;
    log_std_ = log_std.floats(is_shared_ ? Shape{width_} : mean.shape);
    std_count_ = log_std.count();
  }

  // Where an element's deviation is.
  [[nodiscard]] Size std_index(Size row, Size column) const {
    return is_shared_ ? column : row * width_ + column;
  }

  void write_std(float* std) const {
    for (Size i = 0; i < std_count_; ++i) std[i] = std::exp(log_std_[i]);
  }

  // Rows may share a deviation, so its gradient is a sum.
  [[nodiscard]] float* zeroed_log_std_gradient(const Gradients& gradients) const {
    float* gradient = gradients.of_inputs[kLogStd];
    if (gradient != nullptr) std::fill_n(gradient, std_count_, 0.F);
    return gradient;
  }

  Size rows_;
  Size width_;
  Size std_count_;
  const float* mean_;
  const float* log_std_;
  bool is_shared_;
};

class NormalLogProb final : public Normal {
 public:
  explicit NormalLogProb(Arguments& arguments)
      : Normal(arguments), actions_(arguments.constant().floats({rows_, width_})) {}

  [[nodiscard]] std::vector<Shape> output_shapes() const override { return {{rows_}}; }
  [[nodiscard]] Size kept_count() const override { return std_count_; }

  void forward(const Outputs& outputs, float* std) const override {
    write_std(std);
    for (Size row = 0; row < rows_; ++row) {
      float log_prob = 0;
      for (Size column = 0; column < width_; ++column) {
        const Size i = row * width_ + column;
        const Size s = std_index(row, column);
        const float noise = (actions_[i] - mean_[i]) / std[s];
        log_prob += -0.5F * noise * noise - log_std_[s] - kLogSqrtTwoPi;
      }
      outputs[0][row] = log_prob;
    }
  }

  void backward(const float* std, const Gradients& gradients) const override {
    float* of_mean = gradients.of_inputs[kMean];
    float* of_log_std = zeroed_log_std_gradient(gradients);
    for (Size row = 0; row < rows_; ++row) {
      const float of_log_prob = gradients.of_outputs[0][row];
      for (Size column = 0; column < width_; ++column) {
        const Size i = row * width_ + column;
        const Size s = std_index(row, column);
        const float noise = (actions_[i] - mean_[i]) / std[s];
        if (of_mean != nullptr) of_mean[i] = of_log_prob * noise / std[s];
        if (of_log_std != nullptr) of_log_std[s] += of_log_prob * (noise * noise - 1);
      }
    }
  }

 private:
  const float* actions_;
};

// tanh(mean + std * noise), and its log-density.
class SquashedSample final : public Normal {
 public:
  explicit SquashedSample(Arguments& arguments)
      : Normal(arguments), noise_(arguments.constant().floats({rows_, width_})) {}

  [[nodiscard]] std::vector<Shape> output_shapes() const override {
    return {{rows_, width_}, {rows_}};
  }

  // The deviations, and then the actions.
  [[nodiscard]] Size kept_count() const override { return std_count_ + rows_ * width_; }

  void forward(const Outputs& outputs, float* kept) const override {
    const float* std = kept;
    float* action = kept + std_count_;
    write_std(kept);
    const auto raw = [&](Size row, Size column) {
      const Size i = row * width_ + column;
      return mean_[i] + std[std_index(row, column)] * noise_[i];
    };
    for (Size row = 0; row < rows_; ++row) {
      for (Size column = 0; column < width_; ++column) {
        action[row * width_ + column] = raw(row, column);
      }
    }
    simd().activate(Activation::kTanh, action, rows_ * width_);
    std::copy_n(action, rows_ * width_, outputs[0]);

    for (Size row = 0; row < rows_; ++row) {
      float log_prob = 0;
      for (Size column = 0; column < width_; ++column) {
        const Size i = row * width_ + column;
        // log(1 - tanh(x)^2), in a form that stays finite where tanh(x) rounds to 1.
        const float log_slope =
            2 * (std::log(1 + std::abs(action[i])) - std::abs(raw(row, column)));
        const float log_std = log_std_[std_index(row, column)];
        log_prob += -0.5F * noise_[i] * noise_[i] - log_std - kLogSqrtTwoPi - log_slope;
      }
      outputs[1][row] = log_prob;
    }
  }

  void backward(const float* kept, const Gradients& gradients) const override {
    const float* std = kept;
    const float* action = kept + std_count_;
    const auto [of_actions, of_log_probs] = gradients.of_outputs;
    float* of_mean = gradients.of_inputs[kMean];
    float* of_log_std = zeroed_log_std_gradient(gradients);
    for (Size row = 0; row < rows_; ++row) {
      const float of_log_prob = of_log_probs != nullptr ? of_log_probs[row] : 0;
      for (Size column = 0; column < width_; ++column) {
        const Size i = row * width_ + column;
        const Size s = std_index(row, column);
        const float of_action = of_actions != nullptr ? of_actions[i] : 0;
        const float of_raw = of_action * (1 - action[i] * action[i]) + of_log_prob * 2 * action[i];
        if (of_mean != nullptr) of_mean[i] = of_raw;
        if (of_log_std != nullptr) of_log_std[s] += of_raw * std[s] * noise_[i] - of_log_prob;
      }
    }
  }

 private:
  const float* noise_;
};

const bool registered = register_operator<NormalLogProb>("normal_log_prob") &&
                        register_operator<SquashedSample>("squashed_sample");

}  // namespace
}  // namespace parl
