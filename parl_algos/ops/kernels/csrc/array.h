// What the operators see of a tensor, and their scratch memory. Nothing here knows of Paddle.
#pragma once

#include <cstdint>
#include <memory>
#include <new>
#include <stdexcept>
#include <vector>

#include "simd.h"

namespace parl {

using Shape = std::vector<Size>;

// Thrown before any memory is touched, for arguments that an operator cannot take.
struct Unfit : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

inline void require(bool condition, const char* message) {
  if (!condition) throw Unfit(message);
}

inline Size count_of(const Shape& shape) {
  Size count = 1;
  for (const Size size : shape) count *= size;
  return count;
}

enum class Type : std::uint8_t { kFloat32, kUint8, kBool, kInt64 };

// A contiguous tensor on the CPU, which is not empty.
struct Array {
  void* data = nullptr;
  Type type = Type::kFloat32;
  Shape shape;

  [[nodiscard]] Size count() const { return count_of(shape); }

  [[nodiscard]] Size bytes() const {
    return count() * (type == Type::kInt64 ? 8 : type == Type::kFloat32 ? 4 : 1);
  }

  [[nodiscard]] float* floats() const {
    require(type == Type::kFloat32, "a tensor must be float32");
    return static_cast<float*>(data);
  }

  [[nodiscard]] float* floats(const Shape& expected) const {
    require(shape == expected, "the shapes of the tensors do not fit together");
    return floats();
  }

  [[nodiscard]] Size rows() const {
    require(!shape.empty(), "a tensor must have an axis of rows");
    return shape[0];
  }
};

// Uninitialised floats that start at a cache line.
class Buffer {
 public:
  explicit Buffer(Size count)
      : data_(static_cast<float*>(::operator new(count * sizeof(float), kAlignment))) {}

  [[nodiscard]] float* data() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{64};

  struct Free {
    void operator()(float* data) const { ::operator delete(data, kAlignment); }
  };

  std::unique_ptr<float, Free> data_;
};

constexpr Size kCacheLine = 16;  // In floats.

inline Size whole_cache_lines(Size count) {
  return (count + kCacheLine - 1) / kCacheLine * kCacheLine;
}

}  // namespace parl
