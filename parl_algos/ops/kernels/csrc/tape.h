// A tape: a fixed list of steps on float32 arrays, which ops/tape/plan.py makes from a trace.
//
// This file, and all that it includes or calls, knows nothing of Paddle or of Python.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "threads.h"
#include "updates.h"

namespace parl {

// Three axes of an array: rows, a middle one, and columns. Offset and strides count elements.
struct View {
  Size slot = 0;  // The array's place among those of a call, or -1 for the tape's own memory.
  Size offset = 0;
  std::array<Size, 3> shape{};
  std::array<Size, 3> strides{};
};

// Writes its first view from the others. Its name is that of a `Loop`, or one of:
//   load           converts flags, bytes or int64
//   product        activation(a @ b), or activation(a @ b + c)
//   product_slope  (a @ b) times the slope of the activation that gave c
//   gather         row i is the row b[i] of a
//   scatter        row i is the sum of the rows j of a for which b[j] is i
struct Step {
  std::string name;
  std::vector<View> views;
  Activation activation = Activation::kNone;
};

// Steps with the same number of rows. A row of one needs only the same row of those before it, so
// a thread can take some rows through them all.
using Chain = std::vector<Step>;

// Chains that need nothing of one another. The threads meet after each stage.
using Stage = std::vector<Chain>;

struct Slot {
  Type type = Type::kFloat32;
  Shape shape;
};

// What follows a tape whose last outputs are the gradients of `parameters`.
struct Descent {
  Arrays parameters;
  Arrays means;
  Arrays squares;
  AdamStep step{};
  double largest_norm = 0;  // 0 clips nothing.
  bool clips_each = false;
};

class Tape {
 public:
  // The last `outputs` slots are written. The tape's own memory has `memory_size` floats, and
  // starts with `constants`. Throws Unfit for a step that would leave an array.
  Tape(const std::vector<Stage>& stages, std::vector<Slot> slots, Size outputs,
       const std::vector<float>& constants, Size memory_size);

  // Fills the outputs, and says whether all are finite. Throws Unfit unless the arrays fit the
  // slots. One tape serves one call at a time.
  bool run(const Arrays& arrays);

  // Does the same and then, if they are finite and the very first is not 0, takes Adam's step.
  bool descend(const Arrays& arrays, const Descent& descent);

  [[nodiscard]] Size cost() const { return cost_; }

 private:
  enum class Kind : std::uint8_t { kLoop, kLoad, kProduct, kProductSlope, kGather, kScatter };

  struct Instruction {
    Kind kind = Kind::kLoop;
    Size loop = 0;
    std::vector<View> views;
    Activation activation = Activation::kNone;
  };

  struct Phase {
    std::vector<std::vector<Instruction>> chains;
    Size cost = 0;  // In multiplications of a product.
  };

  [[nodiscard]] Instruction checked(const Step& step, Size memory_size) const;
  void check_bounds(const View& view, Size memory_size) const;
  void run_share(const Phase& phase, Size share, Size shares, const Arrays& arrays) const;
  void execute(const Instruction& instruction, Range rows, const Arrays& arrays) const;

  std::vector<Phase> phases_;
  std::vector<Slot> slots_;
  Size outputs_;
  Buffer memory_;
  Size cost_ = 0;
  std::vector<double> squared_norms_;  // Of the latest call's outputs.
};

}  // namespace parl
