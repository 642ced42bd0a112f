// The interface of a differentiable operator. Each has a plain form of the same name in Python,
// which is its specification.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "array.h"

namespace parl {

// An operator's tensors and numbers, to be taken in order.
class Arguments {
 public:
  struct Input : Array {
    Size index = 0;
    bool wants_gradient = false;
  };

  Arguments(std::vector<Input> inputs, std::vector<float> settings)
      : inputs_(std::move(inputs)), settings_(std::move(settings)) {}

  const Input& tensor();
  // The next tensor, for which the operator has no gradient.
  const Input& constant();
  float number();
  Size integer(Size lowest, Size highest);
  Activation activation();

  [[nodiscard]] const std::vector<Input>& inputs() const { return inputs_; }
  [[nodiscard]] bool has_tensor() const { return next_input_ < inputs_.size(); }
  [[nodiscard]] bool has_number() const { return next_setting_ < settings_.size(); }

 private:
  std::vector<Input> inputs_;
  std::vector<float> settings_;
  std::size_t next_input_ = 0;
  std::size_t next_setting_ = 0;
};

using Input = Arguments::Input;

constexpr Size kMostOutputs = 2;
using Outputs = std::array<float*, kMostOutputs>;

struct Gradients {
  // Null for an output that the loss does not depend on. At least one is given.
  std::array<const float*, kMostOutputs> of_outputs{};
  // To be overwritten, in the order of the inputs. Null where none is wanted.
  std::vector<float*> of_inputs;
};

// One call of an operator. Its constructor checks the arguments, and throws Unfit.
class Operator {
 public:
  virtual ~Operator() = default;

  [[nodiscard]] virtual std::vector<Shape> output_shapes() const = 0;

  // How many floats the forward pass leaves for the backward pass.
  [[nodiscard]] virtual Size kept_count() const { return 0; }

  // Whether an output is computed from an input at all.
  [[nodiscard]] virtual bool depends_on(Size /*output*/, Size /*input*/) const { return true; }

  virtual void forward(const Outputs& outputs, float* kept) const = 0;

  // An operator whose inputs are all constants need not define this.
  virtual void backward(const float* /*kept*/, const Gradients& /*gradients*/) const {}
};

std::unique_ptr<Operator> make_operator(const std::string& name, Arguments& arguments);

using Factory = std::unique_ptr<Operator> (*)(Arguments&);
bool register_factory(const char* name, Factory factory) noexcept;

template <typename Kind>
bool register_operator(const char* name) noexcept {
  return register_factory(name, [](Arguments& arguments) -> std::unique_ptr<Operator> {
    return std::make_unique<Kind>(arguments);
  });
}

}  // namespace parl
