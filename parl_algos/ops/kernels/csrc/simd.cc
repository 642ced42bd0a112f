// Chooses among the builds of simd/routines.cc.
#include "simd.h"

#include <atomic>
#include <cstring>
#include <vector>

namespace parl {

extern const Routines portable_routines;
#ifdef __x86_64__
extern const Routines avx2_routines;
extern const Routines avx512_routines;
#endif

namespace {

// From the narrowest to the widest.
std::vector<const Routines*> supported() {
  std::vector<const Routines*> found = {&portable_routines};
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found.push_back(&avx2_routines);
    if (__builtin_cpu_supports("avx512f")) found.push_back(&avx512_routines);
  }
#endif
  return found;
}

std::atomic<const Routines*> chosen{supported().back()};

}  // namespace

const Routines& simd() { return *chosen.load(std::memory_order_relaxed); }

bool use_instruction_set(const char* name) {
  for (const Routines* routines : supported()) {
    if (std::strcmp(routines->name, name) == 0) {
      chosen = routines;
      return true;
    }
  }
  return false;
}

}  // namespace parl
