// A choice among actions, from logits [rows, choices].
#include <algorithm>
#include <cmath>

#include "operator.h"

namespace parl {
namespace {

// Paddle's log_softmax takes no logit to be further than this below the largest.
constexpr float kLowestLogit = -64;

// Keeps each action's log-probability for the backward pass.
class Categorical : public Operator {
 public:
  [[nodiscard]] std::vector<Shape> output_shapes() const override { return {{rows_}}; }
  [[nodiscard]] Size kept_count() const override { return rows_ * choices_; }

 protected:
  explicit Categorical(Arguments& arguments) {
    const Input& logits = arguments.tensor();
    require(logits.shape.size() == 2, "the logits must be [rows, choices]");
    rows_ = logits.shape[0];
    choices_ = logits.shape[1];
    logits_ = logits.floats();
  }

  // Writes one row's log-probabilities to its place in `kept`, and returns that place.
  const float* log_softmax(Size row, float* kept) const {
    const float* logits = logits_ + row * choices_;
    float* log_probs = kept + row * choices_;
    const float largest = *std::max_element(logits, logits + choices_);
    float sum = 0;
    for (Size i = 0; i < choices_; ++i) {
      log_probs[i] = std::max(logits[i] - largest, kLowestLogit);
      sum += std::exp(log_probs[i]);
    }
    const float log_sum = std::log(sum);
    for (Size i = 0; i < choices_; ++i) log_probs[i] -= log_sum;
    return log_probs;
  }

  static float entropy_of(const float* log_probs, Size choices) {
    float entropy = 0;
    for (Size i = 0; i < choices; ++i) entropy -= std::exp(log_probs[i]) * log_probs[i];
    return entropy;
  }

  Size rows_;
  Size choices_;
  const float* logits_;
};

class CategoricalLogProb final : public Categorical {
 public:
  explicit CategoricalLogProb(Arguments& arguments) : Categorical(arguments) {
    const Input& actions = arguments.constant();
    require(actions.type == Type::kInt64 && actions.shape == Shape{rows_},
            "the actions must be int64 [rows]");
    actions_ = static_cast<const std::int64_t*>(actions.data);
    const auto is_a_choice = [&](std::int64_t action) { return action >= 0 && action < choices_; };
    require(std::all_of(actions_, actions_ + rows_, is_a_choice), "an action is out of range");
  }

  void forward(const Outputs& outputs, float* kept) const override {
    for (Size row = 0; row < rows_; ++row) outputs[0][row] = log_softmax(row, kept)[actions_[row]];
  }

  void backward(const float* kept, const Gradients& gradients) const override {
    for (Size row = 0; row < rows_; ++row) {
      const float* log_probs = kept + row * choices_;
      const float of_log_prob = gradients.of_outputs[0][row];
      float* of_logits = gradients.of_inputs[0] + row * choices_;
      for (Size i = 0; i < choices_; ++i) of_logits[i] = -of_log_prob * std::exp(log_probs[i]);
      of_logits[actions_[row]] += of_log_prob;
    }
  }

 private:
  const std::int64_t* actions_;
};

class CategoricalEntropy final : public Categorical {
 public:
  explicit CategoricalEntropy(Arguments& arguments) : Categorical(arguments) {}

  void forward(const Outputs& outputs, float* kept) const override {
    for (Size row = 0; row < rows_; ++row) {
      outputs[0][row] = entropy_of(log_softmax(row, kept), choices_);
    }
  }

  void backward(const float* kept, const Gradients& gradients) const override {
    for (Size row = 0; row < rows_; ++row) {
      const float* log_probs = kept + row * choices_;
      const float entropy = entropy_of(log_probs, choices_);
      const float of_entropy = gradients.of_outputs[0][row];
      float* of_logits = gradients.of_inputs[0] + row * choices_;
      for (Size i = 0; i < choices_; ++i) {
        of_logits[i] = -of_entropy * std::exp(log_probs[i]) * (log_probs[i] + entropy);
      }
    }
  }
};

const bool registered = register_operator<CategoricalLogProb>("categorical_log_prob") &&
                        register_operator<CategoricalEntropy>("categorical_entropy");

}  // namespace
}  // namespace parl
