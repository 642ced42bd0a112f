// Changes to weights in place, outside autograd. Each throws Unfit before it changes anything.
#pragma once

#include <vector>

#include "array.h"

namespace parl {

using Arrays = std::vector<Array>;

std::vector<double> squared_norms(const Arrays& arrays);

// Each gradient is multiplied by its own scale first, in place of the one in `step`.
void adam_step(const Arrays& parameters, const Arrays& gradients, const Arrays& means,
               const Arrays& squares, const std::vector<float>& scales, AdamStep step);

// target += share * (source - target)
void blend(const Arrays& sources, const Arrays& targets, float share);

}  // namespace parl
