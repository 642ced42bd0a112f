// Between Paddle's tensors and the operators' arrays.
#pragma once

#include <string>
#include <vector>

#include "operator.h"
#include "paddle/phi/api/include/tensor.h"

namespace parl {

using paddle::Tensor;
using Tensors = std::vector<Tensor>;

// Throws Unfit for a dtype that no kernel takes.
Type type_of(phi::DataType dtype);

// Throws Unfit unless the tensor is dense, contiguous, on the CPU, not empty and of a known type.
Array array_of(const Tensor& tensor);

// An uninitialised tensor on the CPU.
Tensor new_tensor(const Shape& shape, phi::DataType type = phi::DataType::FLOAT32);

// An operator, with the tensors that it reads.
class Call {
 public:
  // `wanted` says which inputs need a gradient, and is empty if none does. Throws Unfit.
  Call(const std::string& name, const std::vector<const Tensor*>& inputs,
       const std::vector<float>& settings, const std::vector<int>& wanted);

  [[nodiscard]] const Operator& op() const { return *op_; }

  // Returns the outputs and, if it is to be kept, what the backward pass needs.
  [[nodiscard]] Tensors forward(bool keeps) const;

  // Returns a gradient for each input. It is undefined where none is wanted, and where the loss
  // uses only an output that does not depend on the input.
  [[nodiscard]] Tensors backward(const Tensor& kept, const Tensors& output_gradients) const;

 private:
  Array read(const Tensor& tensor);
  std::vector<Input> read_all(const std::vector<const Tensor*>& tensors,
                              const std::vector<int>& wanted);

  Tensors contiguous_copies_;
  Arguments arguments_;
  std::unique_ptr<Operator> op_;
};

// Says whether Paddle filled this place in a list of tensors.
inline bool is_given(const Tensor& tensor) { return tensor.defined() && tensor.has_allocation(); }

}  // namespace parl
