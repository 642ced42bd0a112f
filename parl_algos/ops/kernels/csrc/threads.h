// Shares independent tasks among the cores.
#pragma once

#include <functional>

#include "simd.h"

namespace parl {

// How many threads an operator may use, its caller included.
int thread_count();
void set_thread_count(int count);

// How many threads are worth waking for so many multiplications.
Size threads_for(Size multiplications);

// Calls task(0) to task(count - 1), and returns when all are done. The caller works too, and takes
// over whatever no other thread has begun, so a busy machine costs little. A call from inside a
// task, or while another thread's is under way, runs on the calling thread alone.
void parallel_for(Size count, const std::function<void(Size)>& task);

struct Range {
  Size begin;
  Size end;

  [[nodiscard]] Size size() const { return end - begin; }
};

// One of `parts` nearly equal pieces of 0 to `total`. Each starts at a multiple of `unit`.
Range share_of(Size total, Size part, Size parts, Size unit = 1);

}  // namespace parl
