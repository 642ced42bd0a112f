// The table of inner loops for the instruction set that this file is being compiled for.
#include "elementwise.h"
#include "loops.h"
#include "product.h"

#if defined(__AVX512F__)
#define ROUTINES avx512_routines
#define NAME "avx512"
#elif defined(__AVX2__)
#define ROUTINES avx2_routines
#define NAME "avx2"
#else
#define ROUTINES portable_routines
#define NAME "portable"
#endif

namespace parl {

extern const Routines ROUTINES = {
    NAME,        multiply,       activate, apply_slope, add_rows,
    scale_bytes, sum_of_squares, adam,     blend,       kLoops,
};

}  // namespace parl
