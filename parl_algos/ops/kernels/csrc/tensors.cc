#include "tensors.h"

#include <algorithm>

#include "paddle/phi/api/include/tensor_utils.h"

namespace parl {
namespace {

void require_readable(const Tensor& tensor) {
  require(is_given(tensor) && tensor.is_dense_tensor() && tensor.is_cpu(),
          "a tensor must be dense, and on the CPU");
  require(tensor.numel() > 0, "a tensor must not be empty");
}

}  // namespace

Type type_of(phi::DataType dtype) {
  switch (dtype) {
    case phi::DataType::FLOAT32:
      return Type::kFloat32;
    case phi::DataType::BOOL:
      return Type::kBool;
    case phi::DataType::UINT8:
      return Type::kUint8;
    case phi::DataType::INT64:
      return Type::kInt64;
    default:
      throw Unfit("a tensor must be float32");
  }
}

Array array_of(const Tensor& tensor) {
  require_readable(tensor);
  require(tensor.is_contiguous(), "a tensor must be contiguous");
  return {const_cast<void*>(tensor.data()), type_of(tensor.dtype()), tensor.shape()};
}

// Paddle's own `empty` first looks up a kernel, which takes longer than a small operator.
Tensor new_tensor(const Shape& shape, phi::DataType type) {
  static constexpr std::align_val_t kAlignment{64};
  void* data = ::operator new(count_of(shape) * phi::SizeOf(type), kAlignment);
  const auto free = [](void* block) { ::operator delete(block, kAlignment); };
  return paddle::from_blob(data, shape, type, phi::DataLayout::NCHW, phi::CPUPlace(), free);
}

Call::Call(const std::string& name, const std::vector<const Tensor*>& inputs,
           const std::vector<float>& settings, const std::vector<int>& wanted)
    : arguments_(read_all(inputs, wanted), settings), op_(make_operator(name, arguments_)) {}

Array Call::read(const Tensor& tensor) {
  require_readable(tensor);
  if (tensor.is_contiguous()) return array_of(tensor);
  return array_of(contiguous_copies_.emplace_back(tensor.contiguous()));
}

std::vector<Input> Call::read_all(const std::vector<const Tensor*>& tensors,
                                  const std::vector<int>& wanted) {
  require(wanted.empty() || wanted.size() == tensors.size(), "each tensor needs one flag");
  std::vector<Input> inputs;
  inputs.reserve(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    inputs.push_back({read(*tensors[i]), static_cast<Size>(i), !wanted.empty() && wanted[i] != 0});
    require(!inputs.back().wants_gradient || inputs.back().type == Type::kFloat32,
            "only float32 has gradients");
  }
  return inputs;
}

Tensors Call::forward(bool keeps) const {
  Tensors results;
  Outputs outputs{};
  for (const Shape& shape : op_->output_shapes()) {
    const std::size_t index = results.size();
    outputs[index] = results.emplace_back(new_tensor(shape)).data<float>();
  }
  const Size kept_count = std::max<Size>(op_->kept_count(), 1);
  if (keeps) {
    op_->forward(outputs, results.emplace_back(new_tensor({kept_count})).data<float>());
  } else {
    op_->forward(outputs, Buffer(kept_count).data());
  }
  return results;
}

Tensors Call::backward(const Tensor& kept, const Tensors& output_gradients) const {
  const std::vector<Shape> shapes = op_->output_shapes();
  Gradients gradients;
  Tensors held;
  std::vector<Size> reached;
  for (std::size_t output = 0; output < shapes.size(); ++output) {
    if (!is_given(output_gradients[output])) continue;
    const Array gradient = array_of(held.emplace_back(output_gradients[output].contiguous()));
    require(gradient.count() == count_of(shapes[output]), "a gradient has another shape");
    gradients.of_outputs[output] = gradient.floats();
    reached.push_back(static_cast<Size>(output));
  }

  const std::vector<Input>& inputs = arguments_.inputs();
  Tensors results(inputs.size());
  gradients.of_inputs.resize(inputs.size());
  for (const Input& input : inputs) {
    const auto needs_it = [&](Size output) { return op_->depends_on(output, input.index); };
    if (!input.wants_gradient) continue;
    if (reached.empty()) {  // As on the way to a second derivative.
      results[input.index] = new_tensor(input.shape);
      std::fill_n(results[input.index].data<float>(), input.count(), 0.F);
    } else if (std::any_of(reached.begin(), reached.end(), needs_it)) {
      results[input.index] = new_tensor(input.shape);
      gradients.of_inputs[input.index] = results[input.index].data<float>();
    }
  }
  if (!reached.empty()) {
    op_->backward(array_of(kept).floats({std::max<Size>(op_->kept_count(), 1)}), gradients);
  }
  return results;
}

}  // namespace parl
