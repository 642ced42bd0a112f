#include "operator.h"

#include <cmath>
#include <unordered_map>

namespace parl {
namespace {

std::unordered_map<std::string, Factory>& factories() {
  static std::unordered_map<std::string, Factory> all;
  return all;
}

}  // namespace

const Input& Arguments::tensor() {
  require(has_tensor(), "there are too few tensors");
  return inputs_[next_input_++];
}

const Input& Arguments::constant() {
  const Input& input = tensor();
  require(!input.wants_gradient, "a gradient is wanted that this operator does not have");
  return input;
}

float Arguments::number() {
  require(has_number(), "there are too few settings");
  return settings_[next_setting_++];
}

Size Arguments::integer(Size lowest, Size highest) {
  const double value = number();
  const bool is_inside =
      value >= static_cast<double>(lowest) && value <= static_cast<double>(highest);
  require(is_inside && value == std::floor(value), "a setting is out of range");
  return static_cast<Size>(value);
}

Activation Arguments::activation() {
  return static_cast<Activation>(integer(0, static_cast<Size>(Activation::kTanh)));
}

bool register_factory(const char* name, Factory factory) noexcept {
  return factories().emplace(name, factory).second;
}

std::unique_ptr<Operator> make_operator(const std::string& name, Arguments& arguments) {
  const auto found = factories().find(name);
  if (found == factories().end()) throw std::logic_error("there is no operator " + name);
  auto made = found->second(arguments);
  require(!arguments.has_tensor() && !arguments.has_number(), "there are too many arguments");
  return made;
}

}  // namespace parl
