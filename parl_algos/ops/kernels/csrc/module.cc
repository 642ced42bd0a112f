// The library as a Python module: all that needs no autograd. `Native` in native.py describes it.
#include <cstdlib>
#include <cstring>
#include <map>
#include <optional>
#include <tuple>

#include "autograd.h"
#include "paddle/utils/pybind.h"
#include "tape.h"

namespace parl {
namespace {

// The list keeps the tensors alive.
std::vector<const Tensor*> tensors_in(const py::list& list) {
  std::vector<const Tensor*> tensors;
  tensors.reserve(list.size());
  for (const py::handle item : list) {
    require(paddle::pybind::PyCheckTensor(item.ptr()), "an argument must be a tensor");
    tensors.push_back(&paddle::pybind::CastPyArg2Tensor(item.ptr(), 0));
  }
  return tensors;
}

Arrays arrays_in(const py::list& list) {
  Arrays arrays;
  arrays.reserve(list.size());
  for (const Tensor* tensor : tensors_in(list)) arrays.push_back(array_of(*tensor));
  return arrays;
}

py::list list_of(const Tensors& tensors) {
  py::list list;
  for (const Tensor& tensor : tensors) {
    if (is_given(tensor)) {
      list.append(py::reinterpret_steal<py::object>(paddle::pybind::ToPyObject(tensor)));
    } else {
      list.append(py::none());
    }
  }
  return list;
}

py::list evaluate(const std::string& name, const py::list& inputs,
                  const std::vector<float>& settings, bool keeps) {
  const Call call(name, tensors_in(inputs), settings, {});
  Tensors results;
  {
    const py::gil_scoped_release others_may_run;
    results = call.forward(keeps);
  }
  return list_of(results);
}

std::size_t count_outputs(const std::string& name, const py::list& inputs,
                          const std::vector<float>& settings, const std::vector<int>& wanted) {
  return Call(name, tensors_in(inputs), settings, wanted).op().output_shapes().size();
}

bool holds_in_turn(const py::list& wholes, const py::list& parts) {
  const Arrays pieces = arrays_in(parts);
  auto piece = pieces.begin();
  for (const Array& whole : arrays_in(wholes)) {
    Size start = 0;
    for (; start < whole.bytes() && piece != pieces.end(); start += piece->bytes(), ++piece) {
      const bool fits = piece->type == whole.type && start + piece->bytes() <= whole.bytes();
      const char* bytes = static_cast<const char*>(whole.data) + start;
      if (!fits || std::memcmp(bytes, piece->data, piece->bytes()) != 0) return false;
    }
    if (start != whole.bytes()) return false;
  }
  return piece == pieces.end();
}

std::optional<phi::DataType> dtype_of(const Py_buffer& view) {
  if (std::strcmp(view.format, "f") == 0) return phi::DataType::FLOAT32;
  if (std::strcmp(view.format, "B") == 0) return phi::DataType::UINT8;
  if (std::strcmp(view.format, "?") == 0) return phi::DataType::BOOL;
  if (std::strcmp(view.format, "l") == 0 && view.itemsize == 8) return phi::DataType::INT64;
  return std::nullopt;
}

py::object copy_array(const py::handle array) {
  Py_buffer view;
  if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) != 0) {
    PyErr_Clear();
    return py::none();
  }
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&view, PyBuffer_Release);
  const std::optional<phi::DataType> type = dtype_of(view);
  if (!type || view.len == 0) return py::none();
  Tensor tensor = new_tensor(Shape(view.shape, view.shape + view.ndim), *type);
  std::memcpy(tensor.data(), view.buf, view.len);
  return py::reinterpret_steal<py::object>(paddle::pybind::ToPyObject(tensor));
}

// Tensors and NumPy arrays, for one call of a tape.
class Bound {
 public:
  explicit Bound(const py::list& list) {
    arrays_.reserve(list.size());
    buffers_.reserve(list.size());
    for (const py::handle item : list) {
      const bool is_tensor = paddle::pybind::PyCheckTensor(item.ptr());
      arrays_.push_back(is_tensor ? array_of(paddle::pybind::CastPyArg2Tensor(item.ptr(), 0))
                                  : read(item));
    }
  }

  [[nodiscard]] const Arrays& arrays() const { return arrays_; }

 private:
  struct Held {
    Py_buffer view{};

    Held() = default;
    Held(Held&& other) noexcept : view(std::exchange(other.view, {})) {}
    ~Held() { PyBuffer_Release(&view); }
  };

  Array read(const py::handle array) {
    Py_buffer& view = buffers_.emplace_back().view;
    if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) != 0) {
      PyErr_Clear();
      throw Unfit("an array must be contiguous");
    }
    return {view.buf, type_of(dtype_of(view).value_or(phi::DataType::UNDEFINED)),
            Shape(view.shape, view.shape + view.ndim)};
  }

  std::vector<Held> buffers_;
  Arrays arrays_;
};

using Triple = std::array<Size, 3>;
using PlainView = std::tuple<Size, Size, Triple, Triple>;
using PlainStep = std::tuple<std::string, std::vector<PlainView>, int>;
using PlainStage = std::vector<std::vector<PlainStep>>;

Step step_of(const PlainStep& plain) {
  const auto& [name, views, activation] = plain;
  Step step{name, {}, static_cast<Activation>(activation)};
  for (const auto& [slot, offset, shape, strides] : views) {
    step.views.push_back({slot, offset, shape, strides});
  }
  return step;
}

std::unique_ptr<Tape> make_tape(const std::vector<PlainStage>& plain_stages,
                                const std::vector<std::pair<std::string, Shape>>& plain_slots,
                                Size outputs, const std::vector<float>& constants,
                                Size memory_size) {
  std::vector<Stage> stages;
  for (const PlainStage& plain_stage : plain_stages) {
    Stage& stage = stages.emplace_back();
    for (const auto& plain_chain : plain_stage) {
      Chain& chain = stage.emplace_back();
      for (const PlainStep& plain_step : plain_chain) chain.push_back(step_of(plain_step));
    }
  }
  std::vector<Slot> slots;
  const std::map<std::string, Type> types = {{"float32", Type::kFloat32},
                                             {"uint8", Type::kUint8},
                                             {"bool", Type::kBool},
                                             {"int64", Type::kInt64}};
  slots.reserve(plain_slots.size());
  for (const auto& [dtype, shape] : plain_slots) slots.push_back({types.at(dtype), shape});
  return std::make_unique<Tape>(stages, slots, outputs, constants, memory_size);
}

// Lets other threads run, unless the tape is done sooner than they could be woken.
class WhileRunning {
 public:
  explicit WhileRunning(const Tape& tape) {
    if (tape.cost() > kShortCost) release_.emplace();
  }

 private:
  static constexpr Size kShortCost = 1 << 19;
  std::optional<py::gil_scoped_release> release_;
};

bool run_tape(Tape& tape, const py::list& arrays) {
  const Bound bound(arrays);
  const WhileRunning others_may_run(tape);
  return tape.run(bound.arrays());
}

bool descend_on_tape(Tape& tape, const py::list& arrays, const py::list& parameters,
                     const py::list& means, const py::list& squares, float step_size, float beta1,
                     float beta2, float epsilon, double largest_norm, bool clips_each) {
  const Bound bound(arrays);
  const AdamStep step{step_size, beta1, beta2, epsilon, 1};
  const Descent descent{arrays_in(parameters), arrays_in(means), arrays_in(squares), step,
                        largest_norm,          clips_each};
  const WhileRunning others_may_run(tape);
  return tape.descend(bound.arrays(), descent);
}

// Takes the new reference that `found` is, which is null after an error.
bool is_same(PyObject* found, PyObject* expected) {
  if (found == nullptr) PyErr_Clear();
  Py_XDECREF(found);
  return found == expected;
}

// Each list is flat, and holds threes: where to look, what for, and what was there. The
// attribute None is the owner's class.
bool are_unchanged(const py::list& entries, const py::list& attributes, const py::list& contents,
                   const py::handle absent) {
  const auto all_hold = [](const py::list& list, const auto& holds) {
    PyObject** items = PySequence_Fast_ITEMS(list.ptr());
    for (Py_ssize_t i = 0; i + 2 < PyList_GET_SIZE(list.ptr()); i += 3) {
      if (!holds(items[i], items[i + 1], items[i + 2])) return false;
    }
    return true;
  };
  const auto entry_holds = [&](PyObject* table, PyObject* key, PyObject* value) {
    PyObject* found = PyDict_GetItem(table, key);
    return (found == nullptr ? absent.ptr() : found) == value;
  };
  const auto attribute_holds = [](PyObject* owner, PyObject* name, PyObject* value) {
    if (name == Py_None) return reinterpret_cast<PyObject*>(Py_TYPE(owner)) == value;
    return is_same(PyObject_GetAttr(owner, name), value);
  };
  const auto contents_hold = [](PyObject* container, PyObject* /*unused*/, PyObject* items) {
    const Py_ssize_t count = PyTuple_Size(items);
    if (PyObject_Size(container) != count) return false;
    if (count == 0) return true;
    const py::iterator iterator = py::iter(container);
    for (Py_ssize_t i = 0; i < count; ++i) {
      if (!is_same(PyIter_Next(iterator.ptr()), PyTuple_GET_ITEM(items, i))) return false;
    }
    return true;
  };
  return all_hold(entries, entry_holds) && all_hold(attributes, attribute_holds) &&
         all_hold(contents, contents_hold);
}

// Python's os.environ takes ten times as long to say so, and every call asks.
bool is_turned_off() {
  const char* value = std::getenv("PARL_ALGOS_TUNE");
  return value != nullptr && std::strcmp(value, "0") == 0;
}

void use_for_second_derivatives(const py::function& function) {
  set_second_derivative([function](const std::string& name, const Tensors& inputs,
                                   const std::vector<float>& settings,
                                   const std::vector<int>& wanted, const Tensors& output_gradients,
                                   const Tensors& directions) {
    const py::gil_scoped_acquire in_python;
    Tensors results;
    try {
      const py::list found = function(name, list_of(inputs), settings, wanted,
                                      list_of(output_gradients), list_of(directions));
      for (const py::handle item : found) {
        results.push_back(item.is_none() ? Tensor() : item.cast<Tensor>());
      }
    } catch (const py::error_already_set& error) {
      throw std::runtime_error(error.what());  // This one can outlive the interpreter's lock.
    }
    return results;
  });
}

}  // namespace
}  // namespace parl

PYBIND11_MODULE(parl_algos_kernels, module) {
  using namespace parl;
  py::register_local_exception<Unfit>(module, "Unfit", PyExc_ValueError);
  module.def("evaluate", evaluate);
  module.def("count_outputs", count_outputs);
  module.def("holds_in_turn", holds_in_turn);
  module.def("copy_array", copy_array);
  module.def("are_unchanged", are_unchanged);
  module.def("is_turned_off", is_turned_off);
  module.def("use_for_second_derivatives", use_for_second_derivatives);

  module.def("squared_norms", [](const py::list& list) { return squared_norms(arrays_in(list)); });
  module.def("adam_step",
             [](const py::list& parameters, const py::list& gradients, const py::list& means,
                const py::list& squares, const std::vector<float>& scales, float step_size,
                float beta1, float beta2, float epsilon) {
               adam_step(arrays_in(parameters), arrays_in(gradients), arrays_in(means),
                         arrays_in(squares), scales, {step_size, beta1, beta2, epsilon, 1});
             });
  module.def("blend", [](const py::list& sources, const py::list& targets, float share) {
    blend(arrays_in(sources), arrays_in(targets), share);
  });

  py::class_<Tape>(module, "Tape", py::module_local())
      .def(py::init(&make_tape))
      .def("run", run_tape)
      .def("descend", descend_on_tape);

  module.def("thread_count", thread_count);
  module.def("set_thread_count", set_thread_count);
  module.def("instruction_set", [] { return simd().name; });
  module.def("use_instruction_set", use_instruction_set);
}
