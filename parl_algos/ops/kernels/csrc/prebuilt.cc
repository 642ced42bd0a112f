// The tape and the updates behind plain C functions, which prebuilt.py calls through ctypes.
//
// These need neither Paddle nor Python, so a wheel for Windows can carry them ready built.
#include <algorithm>
#include <cstdio>
#include <string>

#include "tape.h"

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace parl {
namespace {

// A function returns what it has to say, which is 0 or 1, or else one of these.
constexpr int kUnfit = -1;
constexpr int kFailed = -2;

thread_local std::array<char, 128> last_refusal;

// Reads nested lists out of one row of numbers, in which each list starts with its length.
class Reader {
 public:
  explicit Reader(const Size* words) : next_(words) {}

  Size number() { return *next_++; }

  template <typename Item>
  std::vector<Item> list(Item (Reader::*read_item)()) {
    std::vector<Item> items(number());
    for (Item& item : items) item = (this->*read_item)();
    return items;
  }

  Slot slot() { return {static_cast<Type>(number()), list(&Reader::number)}; }

  Array array() {
    void* data = reinterpret_cast<void*>(number());  // NOLINT(performance-no-int-to-ptr)
    Slot its_slot = slot();
    return {data, its_slot.type, std::move(its_slot.shape)};
  }

  Arrays arrays() { return list(&Reader::array); }

  Stage stage() { return list(&Reader::chain); }

 private:
  Chain chain() { return list(&Reader::step); }

  Step step() {
    const std::vector<Size> letters = list(&Reader::number);
    return {std::string(letters.begin(), letters.end()), list(&Reader::view),
            static_cast<Activation>(number())};
  }

  View view() { return {number(), number(), triple(), triple()}; }

  std::array<Size, 3> triple() { return {number(), number(), number()}; }

  const Size* next_;
};

// No exception may leave a C function.
template <typename Work>
int guarded(const Work& work) {
  try {
    return work() ? 1 : 0;
  } catch (const Unfit& refusal) {
    std::snprintf(last_refusal.data(), last_refusal.size(), "%s", refusal.what());
    return kUnfit;
  } catch (const std::exception&) {
    return kFailed;
  }
}

}  // namespace

EXPORT int make_tape(const Size* words, const float* constants, Size count, Tape** made) {
  return guarded([&] {
    Reader reader(words);
    const std::vector<Stage> stages = reader.list(&Reader::stage);
    std::vector<Slot> slots = reader.list(&Reader::slot);
    const Size outputs = reader.number();
    const Size memory_size = reader.number();
    *made = new Tape(stages, std::move(slots), outputs,
                     std::vector<float>(constants, constants + count), memory_size);
    return true;
  });
}

EXPORT void delete_tape(Tape* tape) { delete tape; }

EXPORT int run_tape(Tape* tape, const Size* words) {
  return guarded([&] { return tape->run(Reader(words).arrays()); });
}

EXPORT int descend_on_tape(Tape* tape, const Size* words, const AdamStep* step,
                           const double* largest_norm, int clips_each) {
  return guarded([&] {
    Reader reader(words);
    const Arrays arrays = reader.arrays();
    const Descent descent{reader.arrays(), reader.arrays(), reader.arrays(),
                          *step,           *largest_norm,   clips_each != 0};
    return tape->descend(arrays, descent);
  });
}

EXPORT int find_squared_norms(const Size* words, double* norms) {
  return guarded([&] {
    const std::vector<double> found = squared_norms(Reader(words).arrays());
    std::copy(found.begin(), found.end(), norms);
    return true;
  });
}

EXPORT int take_adam_step(const Size* words, const float* scales, Size count,
                          const AdamStep* step) {
  return guarded([&] {
    Reader reader(words);
    const Arrays parameters = reader.arrays();
    const Arrays gradients = reader.arrays();
    const Arrays means = reader.arrays();
    const Arrays squares = reader.arrays();
    adam_step(parameters, gradients, means, squares, std::vector<float>(scales, scales + count),
              *step);
    return true;
  });
}

EXPORT int blend_targets(const Size* words, float share) {
  return guarded([&] {
    Reader reader(words);
    const Arrays sources = reader.arrays();
    const Arrays targets = reader.arrays();
    blend(sources, targets, share);
    return true;
  });
}

EXPORT const char* get_last_refusal() { return last_refusal.data(); }

EXPORT int get_thread_count() { return thread_count(); }

EXPORT void put_thread_count(int count) { set_thread_count(count); }

EXPORT const char* get_instruction_set() { return simd().name; }

EXPORT int put_instruction_set(const char* name) { return use_instruction_set(name) ? 1 : 0; }

}  // namespace parl
