// Losses and targets, of one number for each row.
#include <algorithm>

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

const bool registered = register_operator<MeanSquaredError>("mean_squared_error") &&
                        register_operator<TdTarget>("td_target") &&
                        register_operator<SmoothedAction>("smoothed_action");

}  // namespace
}  // namespace parl
