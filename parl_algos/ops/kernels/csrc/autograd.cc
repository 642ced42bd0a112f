// One custom operator serves them all, since Paddle copies its whole table of custom operators at
// each call of any of them.
#include "autograd.h"

#include "paddle/common/enforce.h"
#include "paddle/phi/api/ext/op_meta_info.h"

namespace parl {
namespace {

using Context = paddle::CustomOpKernelContext;

// Never freed: it holds a Python object, and outlives the interpreter.
SecondDerivative* second_derivative = nullptr;

struct Attributes {
  std::string name;
  std::vector<float> settings;
  std::vector<int> wanted;

  explicit Attributes(const Context& context)
      : name(context.AttrAt<std::string>(0)),
        settings(context.AttrAt<std::vector<float>>(1)),
        wanted(context.AttrAt<std::vector<int>>(2)) {}
};

Tensors inputs_in_slot(const Context& context, std::size_t slot) {
  const auto [begin, end] = context.InputRangeAt(slot);
  return context.InputsBetween(begin, end);
}

const Tensor& input_in_slot(const Context& context, std::size_t slot) {
  return context.InputAt(context.InputRangeAt(slot).first);
}

Call call_of(const Context& context) {
  const auto [begin, end] = context.InputRangeAt(0);
  std::vector<const Tensor*> inputs;
  for (std::size_t i = begin; i < end; ++i) inputs.push_back(&context.InputAt(i));
  const Attributes attributes(context);
  return {attributes.name, inputs, attributes.settings, attributes.wanted};
}

void forward(Context* context) {
  const Tensors results = call_of(*context).forward(true);
  const Tensor& kept = results.back();
  // Paddle wants every output filled, so an operator with one output has a stand-in for the second.
  context->MutableOutputAt(0)->set_impl(results[0].impl());
  context->MutableOutputAt(1)->set_impl(results[1].impl());
  context->MutableOutputAt(2)->set_impl(kept.impl());
}

void backward(Context* context) {
  const Tensors output_gradients = {input_in_slot(*context, 1), input_in_slot(*context, 2)};
  const Tensors results = call_of(*context).backward(input_in_slot(*context, 3), output_gradients);
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (results[i].defined()) context->MutableOutputAt(i)->set_impl(results[i].impl());
  }
}

void double_backward(Context* context) {
  const Attributes attributes(*context);
  const Tensors output_gradients = {input_in_slot(*context, 1), input_in_slot(*context, 2)};
  const Tensors results =
      (*second_derivative)(attributes.name, inputs_in_slot(*context, 0), attributes.settings,
                           attributes.wanted, output_gradients, inputs_in_slot(*context, 3));
  // Whole tensors, with their place in the graph, on which a third derivative depends.
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (results[i].defined()) *context->MutableOutputAt(i) = results[i];
  }
}

// Paddle hands only its own kind of error on to Python. Any other would end the process.
template <void (*kKernel)(Context*)>
void with_paddles_errors(Context* context) {
  try {
    kKernel(context);
  } catch (const common::enforce::EnforceNotMet&) {
    throw;
  } catch (const std::exception& error) {
    throw common::enforce::EnforceNotMet(common::errors::Unavailable("%s", error.what()), __FILE__,
                                         __LINE__);
  }
}

std::vector<std::string> attributes() {
  return {"name: std::string", "settings: std::vector<float>", "wanted: std::vector<int>"};
}

}  // namespace

void set_second_derivative(SecondDerivative function) {
  second_derivative = new SecondDerivative(std::move(function));
}

}  // namespace parl

using paddle::Grad;
using paddle::New;
using paddle::Vec;

// Paddle matches a gradient to its input by position, so inputs without one come last.
PD_BUILD_OP(parl_algos_operator)
    .Inputs({Vec("X")})
    .Outputs({"First", "Second", "Kept"})
    .Attrs(parl::attributes())
    .SetKernelFn(parl::with_paddles_errors<parl::forward>);

PD_BUILD_GRAD_OP(parl_algos_operator)
    .Inputs({Vec("X"), Grad("First"), Grad("Second"), "Kept"})
    .Outputs({Grad(Vec("X"))})
    .Attrs(parl::attributes())
    .SetKernelFn(parl::with_paddles_errors<parl::backward>);

// Kept gets no gradient, but needs a place for one. Without it, Paddle waits for that gradient for
// ever, and silently skips the rest of the graph.
PD_BUILD_DOUBLE_GRAD_OP(parl_algos_operator)
    .Inputs({Vec("X"), Grad("First"), Grad("Second"), Grad(Grad(Vec("X")))})
    .Outputs({New(Grad(Vec("X"))), Grad(Grad("First")), Grad(Grad("Second")), Grad("Kept")})
    .Attrs(parl::attributes())
    .SetKernelFn(parl::with_paddles_errors<parl::double_backward>);
