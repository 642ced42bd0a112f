// Losses and targets, of one number for each row.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "operator.h"

namespace parl {
namespace {

float clip(float value, float lowest, float highest) {
  return std::min(std::max(value, lowest), highest);  // In this order, NaN stays NaN.
}

class MeanSquaredError final : public Operator {
 public:
  explicit MeanSquaredError(Arguments& arguments) {
    const Input& prediction = arguments.tensor();
    rows_ = prediction.rows();
    prediction_ = prediction.column(rows_);
    target_ = arguments.tensor().column(rows_);
    if (arguments.has_tensor()) weights_ = arguments.constant().column(rows_);
  }

  [[nodiscard]] std::vector<Shape> output_shapes() const override { return {Shape{}}; }

  void forward(const Outputs& outputs, float* /*kept*/) const override {
    double sum = 0;
    for (Size row = 0; row < rows_; ++row) sum += weight(row) * error(row) * error(row);
    *outputs[0] = static_cast<float>(sum / static_cast<double>(rows_));
  }

  void backward(const float* /*kept*/, const Gradients& gradients) const override {
    const float scale = 2 * *gradients.of_outputs[0] / static_cast<float>(rows_);
    float* of_prediction = gradients.of_inputs[0];
    float* of_target = gradients.of_inputs[1];
    for (Size row = 0; row < rows_; ++row) {
      const float gradient = scale * weight(row) * error(row);
      if (of_prediction != nullptr) of_prediction[row] = gradient;
      if (of_target != nullptr) of_target[row] = -gradient;
    }
  }

 private:
  [[nodiscard]] float error(Size row) const { return prediction_[row] - target_[row]; }
  [[nodiscard]] float weight(Size row) const { return weights_ != nullptr ? weights_[row] : 1; }

  Size rows_;
  const float* prediction_;
  const float* target_;
  const float* weights_ = nullptr;
};

class TdTarget final : public Operator {
 public:
  explicit TdTarget(Arguments& arguments) : gamma_(arguments.number()) {
    const Input& reward = arguments.constant();
    rows_ = reward.rows();
    reward_ = reward.column(rows_);
    discount_ = arguments.constant().column(rows_);
    next_value_ = arguments.constant().column(rows_);
  }

  [[nodiscard]] std::vector<Shape> output_shapes() const override { return {{rows_}}; }

  void forward(const Outputs& outputs, float* /*kept*/) const override {
    for (Size row = 0; row < rows_; ++row) {
      outputs[0][row] = reward_[row] + gamma_ * discount_[row] * next_value_[row];
    }
  }

 private:
  float gamma_;
  Size rows_;
  const float* reward_;
  const float* discount_;
  const float* next_value_;
};

class SmoothedAction final : public Operator {
 public:
  explicit SmoothedAction(Arguments& arguments)
      : action_(arguments.constant()),
        noise_(arguments.constant().floats(action_.shape)),
        scale_(arguments.number()),
        limit_(arguments.number()) {
    require(action_.type == Type::kFloat32, "a tensor must be float32");
    require(limit_ >= 0, "a setting is out of range");
  }

  [[nodiscard]] std::vector<Shape> output_shapes() const override { return {action_.shape}; }

  void forward(const Outputs& outputs, float* /*kept*/) const override {
    const float* action = action_.floats();
    for (Size i = 0, count = action_.count(); i < count; ++i) {
      outputs[0][i] = clip(action[i] + clip(scale_ * noise_[i], -limit_, limit_), -1, 1);
    }
  }

 private:
  const Input& action_;
  const float* noise_;
  float scale_;
  float limit_;
};

// Its outputs are the total, and then the three terms of that.
class ActorCriticLoss final : public Operator {
 public:
  explicit ActorCriticLoss(Arguments& arguments)
      : term_weights_{1, arguments.number(), arguments.number()} {
    const Input& log_prob = arguments.tensor();
    rows_ = log_prob.rows();
    log_prob_ = log_prob.column(rows_);
    value_ = arguments.tensor().column(rows_);
    entropy_ = arguments.tensor().column(rows_);
    advantage_ = arguments.constant().column(rows_);
    target_ = arguments.constant().column(rows_);
  }

  [[nodiscard]] std::vector<Shape> output_shapes() const override { return {Shape{}, {kTerms}}; }

  void forward(const Outputs& outputs, float* /*kept*/) const override {
    std::array<double, kTerms> terms{};
    for (Size row = 0; row < rows_; ++row) {
      terms[kPolicy] -= log_prob_[row] * advantage_[row];
      terms[kValue] += 0.5 * error(row) * error(row);
      terms[kEntropy] += entropy_[row];
    }
    double total = 0;
    for (Size term = 0; term < kTerms; ++term) {
      total += term_weights_[term] * terms[term];
      outputs[1][term] = static_cast<float>(terms[term]);
    }
    *outputs[0] = static_cast<float>(total);
  }

  void backward(const float* /*kept*/, const Gradients& gradients) const override {
    const auto [of_total, of_terms] = gradients.of_outputs;
    for (Size term = 0; term < kTerms; ++term) {
      float* of_input = gradients.of_inputs[term];
      if (of_input == nullptr) continue;
      float of_term = of_terms != nullptr ? of_terms[term] : 0;
      if (of_total != nullptr) of_term += *of_total * term_weights_[term];
      for (Size row = 0; row < rows_; ++row) of_input[row] = of_term * slope(term, row);
    }
  }

 private:
  // Each term has the input of the same number.
  static constexpr Size kPolicy = 0;
  static constexpr Size kValue = 1;
  static constexpr Size kEntropy = 2;
  static constexpr Size kTerms = 3;

  [[nodiscard]] float error(Size row) const { return value_[row] - target_[row]; }

  [[nodiscard]] float slope(Size term, Size row) const {
    if (term == kPolicy) return -advantage_[row];
    return term == kValue ? error(row) : 1;
  }

  std::array<float, kTerms> term_weights_;
  Size rows_;
  const float* log_prob_;
  const float* value_;
  const float* entropy_;
  const float* advantage_;
  const float* target_;
};

class ClippedSurrogateLoss final : public Operator {
 public:
  explicit ClippedSurrogateLoss(Arguments& arguments) : clip_(arguments.number()) {
    const Input& log_ratio = arguments.tensor();
    rows_ = log_ratio.rows();
    log_ratio_ = log_ratio.column(rows_);
    advantage_ = arguments.constant().column(rows_);
    require(clip_ >= 0, "a setting is out of range");
  }

  [[nodiscard]] std::vector<Shape> output_shapes() const override { return {Shape{}}; }
  [[nodiscard]] Size kept_count() const override { return rows_; }

  // Keeps the slope of each row's objective, which is 0 where the clipped term is the smaller.
  void forward(const Outputs& outputs, float* slopes) const override {
    double sum = 0;
    for (Size row = 0; row < rows_; ++row) {
      const float ratio = std::exp(log_ratio_[row]);
      const float free = ratio * advantage_[row];
      const float clipped = clip(ratio, 1 - clip_, 1 + clip_) * advantage_[row];
      sum += std::min(free, clipped);
      slopes[row] = clipped < free ? 0 : free;
    }
    *outputs[0] = static_cast<float>(-sum / static_cast<double>(rows_));
  }

  void backward(const float* slopes, const Gradients& gradients) const override {
    const float scale = -*gradients.of_outputs[0] / static_cast<float>(rows_);
    for (Size row = 0; row < rows_; ++row) gradients.of_inputs[0][row] = scale * slopes[row];
  }

 private:
  float clip_;
  Size rows_;
  const float* log_ratio_;
  const float* advantage_;
};

class ClippedValueLoss final : public Operator {
 public:
  explicit ClippedValueLoss(Arguments& arguments) : clip_(arguments.number()) {
    const Input& value = arguments.tensor();
    rows_ = value.rows();
    value_ = value.column(rows_);
    old_value_ = arguments.constant().column(rows_);
    target_ = arguments.constant().column(rows_);
    require(clip_ >= 0, "a setting is out of range");
  }

  [[nodiscard]] std::vector<Shape> output_shapes() const override { return {Shape{}}; }
  [[nodiscard]] Size kept_count() const override { return rows_; }

  // Keeps the slope of each row's loss, which is 0 where a clipped value has the larger error.
  void forward(const Outputs& outputs, float* slopes) const override {
    double sum = 0;
    for (Size row = 0; row < rows_; ++row) {
      const float change = value_[row] - old_value_[row];
      const float free = value_[row] - target_[row];
      const float clipped = old_value_[row] + clip(change, -clip_, clip_) - target_[row];
      sum += std::max(clipped * clipped, free * free);
      const bool is_stuck = std::abs(change) > clip_ && std::abs(clipped) > std::abs(free);
      slopes[row] = is_stuck ? 0 : 2 * free;
    }
    *outputs[0] = static_cast<float>(sum / static_cast<double>(rows_));
  }

  void backward(const float* slopes, const Gradients& gradients) const override {
    const float scale = *gradients.of_outputs[0] / static_cast<float>(rows_);
    for (Size row = 0; row < rows_; ++row) gradients.of_inputs[0][row] = scale * slopes[row];
  }

 private:
  float clip_;
  Size rows_;
  const float* value_;
  const float* old_value_;
  const float* target_;
};

class Standardize final : public Operator {
 public:
  explicit Standardize(Arguments& arguments)
      : values_(arguments.constant()),
        is_unbiased_(arguments.integer(0, 1) == 1),
        epsilon_(arguments.number()) {
    require(values_.type == Type::kFloat32, "a tensor must be float32");
  }

  [[nodiscard]] std::vector<Shape> output_shapes() const override { return {values_.shape}; }

  void forward(const Outputs& outputs, float* /*kept*/) const override {
    const float* values = values_.floats();
    const Size count = values_.count();
    const double mean = std::accumulate(values, values + count, 0.0) / static_cast<double>(count);
    double squares = 0;
    for (Size i = 0; i < count; ++i) squares += (values[i] - mean) * (values[i] - mean);
    const Size degrees_of_freedom = is_unbiased_ && count > 1 ? count - 1 : count;
    const double scale = std::sqrt(squares / static_cast<double>(degrees_of_freedom)) + epsilon_;
    for (Size i = 0; i < count; ++i) outputs[0][i] = static_cast<float>((values[i] - mean) / scale);
  }

 private:
  const Input& values_;
  bool is_unbiased_;
  float epsilon_;
};

const bool registered = register_operator<MeanSquaredError>("mean_squared_error") &&
                        register_operator<TdTarget>("td_target") &&
                        register_operator<SmoothedAction>("smoothed_action") &&
                        register_operator<ActorCriticLoss>("actor_critic_loss") &&
                        register_operator<ClippedSurrogateLoss>("clipped_surrogate_loss") &&
                        register_operator<ClippedValueLoss>("clipped_value_loss") &&
                        register_operator<Standardize>("standardize");

}  // namespace
}  // namespace parl
