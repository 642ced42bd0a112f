// The custom operator through which Paddle's autograd sees every operator of this library.
#pragma once

#include <functional>

#include "tensors.h"

namespace parl {

// Second derivatives are rare, so they come from an operator's plain form, in Python. This takes
// the operator's name, inputs and settings, which inputs want a gradient, the gradients of its
// outputs, and those of its input gradients. It returns gradients for the inputs, and then for the
// gradients of the outputs. An undefined tensor stands for none.
using SecondDerivative =
    std::function<Tensors(const std::string&, const Tensors&, const std::vector<float>&,
                          const std::vector<int>&, const Tensors&, const Tensors&)>;

void set_second_derivative(SecondDerivative function);

}  // namespace parl
