// The enums of gradvalve/kernels/table.py, whose members setup.py passes in, and the formulas that two kernels share.
#pragma once

#include "simd.h"

namespace {

enum class Code : Index { GV_OPERATIONS };
enum class Cell : Index { GV_CELLS };

template <class V>
GV_INLINE V nan_to_num(V v, V nan, V posinf, V neginf) {
    return is_finite(v) ? v : v > 0 ? posinf : v < 0 ? neginf : nan;
}

// A factor beyond the range of float is applied as this, and then as the rest. Any other gives 1.
GV_INLINE double first_factor(double factor) {
    const double size = __builtin_fabs(factor);
    return size < 0x1p-100 ? 0x1p-100 : size > 0x1p100 ? 0x1p100 : 1;
}

}  // namespace
