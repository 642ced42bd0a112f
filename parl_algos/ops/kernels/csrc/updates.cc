#include "updates.h"

#include <algorithm>

#include "threads.h"

namespace parl {
namespace {

// Fixed, so that sums do not depend on the number of threads.
constexpr Size kPieceSize = 1 << 13;
// These loops wait for memory: an element takes as long as this many steps of a matrix product.
constexpr Size kCostOfAnElement = 16;

struct Piece {
  std::size_t array;
  Size start;
  Size count;
};

std::vector<Piece> pieces_of(const Arrays& arrays) {
  std::vector<Piece> pieces;
  for (std::size_t array = 0; array < arrays.size(); ++array) {
    const Size count = arrays[array].count();
    for (Size start = 0; start < count; start += kPieceSize) {
      pieces.push_back({array, start, std::min(kPieceSize, count - start)});
    }
  }
  return pieces;
}

// Calls work(index) for each piece. Each thread gets one run of pieces.
template <typename Work>
void for_each_piece(const std::vector<Piece>& pieces, const Work& work) {
  Size elements = 0;
  for (const Piece& piece : pieces) elements += piece.count;
  const Size threads = threads_for(elements * kCostOfAnElement);
  parallel_for(threads, [&](Size thread) {
    const Range own = share_of(static_cast<Size>(pieces.size()), thread, threads);
    for (Size index = own.begin; index < own.end; ++index) work(index);
  });
}

void require_floats_like(const Arrays& arrays, const Arrays& models) {
  require(arrays.size() == models.size(), "the lists of tensors differ in length");
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    require(arrays[i].type == Type::kFloat32 && models[i].type == Type::kFloat32,
            "a tensor must be float32");
    require(arrays[i].shape == models[i].shape, "the shapes of the tensors do not fit together");
  }
}

float* start_of(const Piece& piece, const Arrays& arrays) {
  return arrays[piece.array].floats() + piece.start;
}

}  // namespace

std::vector<double> squared_norms(const Arrays& arrays) {
  require_floats_like(arrays, arrays);
  const std::vector<Piece> pieces = pieces_of(arrays);
  std::vector<double> sums(pieces.size());
  for_each_piece(pieces, [&](Size i) {
    sums[i] = simd().sum_of_squares(start_of(pieces[i], arrays), pieces[i].count);
  });
  std::vector<double> norms(arrays.size());
  for (std::size_t i = 0; i < pieces.size(); ++i) norms[pieces[i].array] += sums[i];
  return norms;
}

void adam_step(const Arrays& parameters, const Arrays& gradients, const Arrays& means,
               const Arrays& squares, const std::vector<float>& scales, AdamStep step) {
  require_floats_like(gradients, parameters);
  require_floats_like(means, parameters);
  require_floats_like(squares, parameters);
  require(scales.size() == parameters.size(), "each gradient needs a scale");
  const std::vector<Piece> pieces = pieces_of(parameters);
  for_each_piece(pieces, [&](Size i) {
    const Piece& piece = pieces[i];
    AdamStep scaled = step;
    scaled.gradient_scale = scales[piece.array];
    simd().adam(scaled, start_of(piece, gradients), start_of(piece, parameters),
                start_of(piece, means), start_of(piece, squares), piece.count);
  });
}

void blend(const Arrays& sources, const Arrays& targets, float share) {
  require_floats_like(sources, targets);
  const std::vector<Piece> pieces = pieces_of(targets);
  for_each_piece(pieces, [&](Size i) {
    const Piece& piece = pieces[i];
    simd().blend(start_of(piece, sources), share, start_of(piece, targets), piece.count);
  });
}

}  // namespace parl
