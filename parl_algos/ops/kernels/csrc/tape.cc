#include "tape.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

namespace parl {
namespace {

// So many rows go through a chain together, so that their activations stay in the cache.
constexpr Size kBlockRows = 256;
// An element of a loop takes as long as this many multiplications of a product.
constexpr Size kCostOfAnElement = 8;
// A stage is shared later than one operator: its rows also have to reach the other core's cache.
constexpr Size kPatience = 4;
// Up to this cost, to share out the check of the outputs would take longer than the check.
constexpr Size kSmallTape = 1 << 22;

Size count_in(const View& view) { return view.shape[0] * view.shape[1] * view.shape[2]; }

bool is_matrix(const View& view, Size rows, Size columns) {
  return view.shape == std::array<Size, 3>{rows, 1, columns};
}

Strided from_row(Strided x, Size row) {
  x.data += row * x.row;
  return x;
}

template <typename Number>
void load(const Number* numbers, Size count, float* to) {
  for (Size i = 0; i < count; ++i) to[i] = static_cast<float>(numbers[i]);
}

Product product_of(Size rows, Size columns, Size depth, Strided out, Strided a, Strided b) {
  Product product{rows, columns, depth};
  product.a = a.data;
  product.a_rows = {a.row};
  product.a_depth = {a.column};
  product.b = b.data;
  product.b_is_transposed = columns > 1 && b.column != 1;
  product.b_stride = product.b_is_transposed ? b.column : b.row;
  product.c = out.data;
  product.c_rows = {out.row};
  return product;
}

Strided transposed(Strided x) { return {x.data, x.column, x.middle, x.row}; }

bool is_row_of(float index, Size rows) { return index >= 0 && index < static_cast<float>(rows); }

void gather(const Block& block, Size source_rows) {
  for (Size row = 0; row < block.rows; ++row) {
    const float index = block.b.data[row * block.b.row];
    float* to = from_row(block.out, row).data;
    if (!is_row_of(index, source_rows)) {
      std::fill_n(to, block.columns, std::numeric_limits<float>::quiet_NaN());
      continue;
    }
    const float* from = from_row(block.a, static_cast<Size>(index)).data;
    for (Size i = 0; i < block.columns; ++i) to[i] = from[i * block.a.column];
  }
}

// The block's `out` starts at the row `first`.
void scatter(const Block& block, Size first, Size source_rows) {
  for (Size row = 0; row < block.rows; ++row) {
    std::fill_n(from_row(block.out, row).data, block.columns, 0.F);
  }
  for (Size source = 0; source < source_rows; ++source) {
    const float index = block.b.data[source * block.b.row] - static_cast<float>(first);
    if (!is_row_of(index, block.rows)) continue;
    const float* from = from_row(block.a, source).data;
    float* to = from_row(block.out, static_cast<Size>(index)).data;
    for (Size i = 0; i < block.columns; ++i) to[i] += from[i * block.a.column];
  }
}

}  // namespace

Tape::Tape(const std::vector<Stage>& stages, std::vector<Slot> slots, Size outputs,
           const std::vector<float>& constants, Size memory_size)
    : slots_(std::move(slots)), outputs_(outputs), memory_(std::max<Size>(memory_size, 1)) {
  require(outputs > 0 && outputs <= static_cast<Size>(slots_.size()), "a tape needs an output");
  require(static_cast<Size>(constants.size()) <= memory_size, "the constants do not fit");
  std::copy(constants.begin(), constants.end(), memory_.data());
  for (const Stage& stage : stages) {
    Phase& phase = phases_.emplace_back();
    for (const Chain& chain : stage) {
      require(!chain.empty(), "a chain needs a step");
      auto& instructions = phase.chains.emplace_back();
      for (const Step& step : chain) {
        const Kind kind = instructions.emplace_back(checked(step, memory_size)).kind;
        const View& out = step.views[0];
        require(out.shape[0] == chain[0].views[0].shape[0], "a chain has one number of rows");
        const bool is_product = kind == Kind::kProduct || kind == Kind::kProductSlope;
        phase.cost += count_in(out) * (is_product ? step.views[1].shape[2] : kCostOfAnElement);
      }
    }
    cost_ += phase.cost;
  }
}

Tape::Instruction Tape::checked(const Step& step, Size memory_size) const {
  const std::vector<View>& views = step.views;
  require(views.size() >= 2 && views.size() <= 4, "a step has one to three operands");
  for (const View& view : views) {
    check_bounds(view, memory_size);
    const bool holds_floats = view.slot < 0 || slots_[view.slot].type == Type::kFloat32;
    const bool is_loaded = step.name == "load" && &view == &views[1];
    require(holds_floats != is_loaded, "only a load reads integers, and it reads nothing else");
  }
  const View& out = views[0];
  const View& a = views[1];
  const View& last = views.back();
  const Size rows = out.shape[0];
  const Size columns = out.shape[2];
  require(out.slot < 0 || out.slot >= static_cast<Size>(slots_.size()) - outputs_,
          "a step may not write to an input");
  const bool has_dense_rows = out.shape[1] == 1 && (columns == 1 || out.strides[2] == 1);

  Instruction result{Kind::kLoop, 0, views, step.activation};
  if (step.name == "load") {
    result.kind = Kind::kLoad;
    const bool is_dense = has_dense_rows && (rows == 1 || out.strides[0] == columns);
    require(is_dense && a.shape == out.shape && a.strides == out.strides, "a load is dense");
  } else if (step.name == "product" || step.name == "product_slope") {
    result.kind = step.name == "product" ? Kind::kProduct : Kind::kProductSlope;
    require(views.size() >= (result.kind == Kind::kProduct ? 3 : 4), "a product lacks an operand");
    const View& b = views[2];
    const Size depth = a.shape[2];
    require(has_dense_rows && is_matrix(a, rows, depth) && is_matrix(b, depth, columns) &&
                (columns == 1 || depth == 1 || b.strides[0] == 1 || b.strides[2] == 1),
            "the factors of a product do not fit");
    const Size row_stride = result.kind == Kind::kProduct ? 0 : out.strides[0];
    require(views.size() == 3 || (last.shape == out.shape && last.strides[0] == row_stride &&
                                  (columns == 1 || last.strides[2] == 1)),
            "the bias or the slope of a product does not fit");
  } else if (step.name == "gather" || step.name == "scatter") {
    result.kind = step.name == "gather" ? Kind::kGather : Kind::kScatter;
    const Size indices = result.kind == Kind::kGather ? rows : a.shape[0];
    require(views.size() == 3 && has_dense_rows && is_matrix(a, a.shape[0], columns) &&
                is_matrix(last, indices, 1),
            "the rows and their indices do not fit");
  } else {
    const Loop* loops = simd().loops;
    while (loops[result.loop].name != nullptr && step.name != loops[result.loop].name)
      ++result.loop;
    require(loops[result.loop].operands + 1 == static_cast<Size>(views.size()), "unknown step");
    for (const View& view : views) require(view.shape == out.shape, "the operands differ in shape");
  }
  return result;
}

void Tape::check_bounds(const View& view, Size memory_size) const {
  require(view.slot >= -1 && view.slot < static_cast<Size>(slots_.size()), "there is no such slot");
  Size last = view.offset;
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
    require(view.shape[axis] > 0 && view.strides[axis] >= 0, "an axis is empty, or runs backward");
    last += (view.shape[axis] - 1) * view.strides[axis];
  }
  const Size size = view.slot < 0 ? memory_size : count_of(slots_[view.slot].shape);
  require(view.offset >= 0 && last < size, "a view leaves its array");
}

bool Tape::run(const Arrays& arrays) {
  require(arrays.size() == slots_.size(), "the tape takes another number of arrays");
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    require(arrays[i].type == slots_[i].type && arrays[i].shape == slots_[i].shape,
            "an array has another dtype or shape than in the trace");
  }
  for (const Phase& phase : phases_) {
    const Size shares = threads_for(phase.cost / kPatience);
    if (shares == 1) {
      run_share(phase, 0, 1, arrays);
    } else {
      parallel_for(shares, [&](Size share) { run_share(phase, share, shares, arrays); });
    }
  }
  const auto outputs = arrays.end() - outputs_;
  if (cost_ > kSmallTape) {
    squared_norms_ = squared_norms(Arrays(outputs, arrays.end()));
  } else {
    squared_norms_.resize(outputs_);
    std::transform(outputs, arrays.end(), squared_norms_.begin(), [](const Array& output) {
      return simd().sum_of_squares(output.floats(), output.count());
    });
  }
  return std::isfinite(std::accumulate(squared_norms_.begin(), squared_norms_.end(), 0.0));
}

bool Tape::descend(const Arrays& arrays, const Descent& descent) {
  const auto count = static_cast<Size>(descent.parameters.size());
  require(count < outputs_, "each parameter needs a gradient");
  if (!run(arrays)) return false;
  if (*(arrays.end() - outputs_)->floats() == 0) return true;

  const std::vector<double> squares(squared_norms_.end() - count, squared_norms_.end());
  const double all_squares = std::accumulate(squares.begin(), squares.end(), 0.0);
  const double limit = descent.largest_norm;
  std::vector<float> scales;
  scales.reserve(count);
  for (const double own_squares : squares) {
    const double norm = std::sqrt(descent.clips_each ? own_squares : all_squares);
    scales.push_back(limit > 0 ? static_cast<float>(limit / std::max(norm, limit)) : 1.F);
  }
  const Arrays gradients(arrays.end() - count, arrays.end());
  adam_step(descent.parameters, gradients, descent.means, descent.squares, scales, descent.step);
  return true;
}

void Tape::run_share(const Phase& phase, Size share, Size shares, const Arrays& arrays) const {
  for (const auto& chain : phase.chains) {
    const Range own = share_of(chain[0].views[0].shape[0], share, shares);
    for (Size begin = own.begin; begin < own.end; begin += kBlockRows) {
      const Range rows{begin, std::min(begin + kBlockRows, own.end)};
      for (const Instruction& instruction : chain) execute(instruction, rows, arrays);
    }
  }
}

void Tape::execute(const Instruction& instruction, Range rows, const Arrays& arrays) const {
  const std::vector<View>& views = instruction.views;
  const auto whole = [&](std::size_t index) -> Strided {
    if (index >= views.size()) return {};
    const auto& [slot, offset, shape, strides] = views[index];
    float* start = slot < 0 ? memory_.data() : static_cast<float*>(arrays[slot].data);
    return {start + offset, strides[0], strides[1], strides[2]};
  };
  const auto part = [&](std::size_t index) { return from_row(whole(index), rows.begin); };
  const Size columns = views[0].shape[2];
  Block block{rows.size(), views[0].shape[1], columns, part(0)};

  switch (instruction.kind) {
    case Kind::kLoop:
      block.a = part(1);
      block.b = part(2);
      block.c = part(3);
      return simd().loops[instruction.loop].run(block);
    case Kind::kLoad: {
      const Array& source = arrays[views[1].slot];
      const Size first = views[1].offset + rows.begin * columns;
      const Size count = rows.size() * columns;
      if (source.type != Type::kInt64) {
        return load(static_cast<const std::uint8_t*>(source.data) + first, count, block.out.data);
      }
      return load(static_cast<const std::int64_t*>(source.data) + first, count, block.out.data);
    }
    case Kind::kProduct:
    case Kind::kProductSlope: {
      const Size depth = views[1].shape[2];
      const Strided a = part(1);
      // The gradient of a critic's last weights is one column. As one row, it fills the vectors.
      const bool turns = columns == 1 && views.size() == 3 && a.row == 1 && block.out.row == 1;
      Product product = turns ? product_of(1, rows.size(), depth, transposed(block.out),
                                           transposed(whole(2)), transposed(a))
                              : product_of(rows.size(), columns, depth, block.out, a, whole(2));
      product.activation = instruction.activation;
      (instruction.kind == Kind::kProduct ? product.bias : product.slope_at) = part(3).data;
      return simd().multiply(product);
    }
    case Kind::kGather:
      block.a = whole(1);
      block.b = part(2);
      return gather(block, views[1].shape[0]);
    case Kind::kScatter:
      block.a = whole(1);
      block.b = whole(2);
      return scatter(block, rows.begin, views[1].shape[0]);
  }
}

}  // namespace parl
