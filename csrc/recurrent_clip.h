// Measures and clips a block of gradients in place.
#pragma once

#include <cmath>

#include "matmul.h"

namespace {

// A norm as its largest magnitude and the sum of powers relative to that, so that it cannot overflow.
struct Norm {
    double largest = 0, sum = 0;

    static double power(double x, double order) { return order == 2 ? x * x : std::pow(x, order); }

    void include(Norm other, double order) {
        if (other.largest > largest || other.largest != other.largest) std::swap(*this, other);
        if (other.sum > 0 && is_finite()) sum += other.sum * power(other.largest / largest, order);
    }
    bool is_finite() const { return largest < infinity<double>; }
    double over_largest(double order) const {
        if (!is_finite() || order == infinity<double>) return 1;
        return order == 2 ? std::sqrt(sum) : std::pow(sum, 1 / order);
    }
    double value(double order) const { return largest * over_largest(order); }
};

template <class T, class Visit>
GV_INLINE void for_each_vector(Matrix<T> block, Visit visit) {
    for (Index row = 0; row < block.rows; ++row) {
        Index j = 0;
        for (; j + lanes<T> <= block.columns; j += lanes<T>) visit(block[row] + j, lanes<T>);
        if (j < block.columns) visit(block[row] + j, block.columns - j);
    }
}

// Magnitudes order as their bits do, and NaN comes above infinity.
template <class T>
struct Largest {
    Mask<Vec<T>> bits{};

    GV_INLINE void include(Vec<T> v) { bits = at_least((Mask<Vec<T>>)magnitude(v), bits); }
    T value() const { return ((Vec<T>)splat(lane_max(bits)))[0]; }
};

template <class T>
Norm measure(Matrix<T> block, double order) {
    Largest<T> seen;
    for_each_vector(block, [&](T* at, Index count) { seen.include(load(at, count)); });
    const T largest = seen.value();
    Norm norm{largest, 0};
    if (largest == 0 || !norm.is_finite() || order == infinity<double>) return norm;
    for (Index row = 0; row < block.rows; ++row) {
        Vec<T> sums{};
        for_each_vector(block.row_range(row, 1), [&](T* at, Index count) {
            const Vec<T> v = magnitude(load(at, count)) / largest;
            if (order == 2) sums += v * v;
            else if (order == 1) sums += v;
            else for (Index i = 0; i < count; ++i) norm.sum += std::pow(double(v[i]), order);
        });
        norm.sum += lane_sum(sums);
    }
    return norm;
}

// What one thread saw at one step, in the gates or in the state.
struct Observation {
    Norm raw;       // Euclidean, before the clip; only when recording
    Norm compared;  // the largest value that the clip compared with its limit
    Index changed = 0;
};

template <class T>
void clip_values(Matrix<T> block, T low, T high, bool keep_nonfinite, Observation& observation) {
    Largest<T> seen;
    const Vec<T> lows = splat(low), highs = splat(high);
    for_each_vector(block, [&](T* at, Index count) { seen.include(load(at, count)); });
    const T largest = seen.value();
    observation.compared.include({largest, 0}, 1);
    if (low <= -largest && largest <= high) return;
    Mask<Vec<T>> changed{}, lane{};
    for (int i = 0; i < lanes<T>; ++i) lane[i] = i;
    for_each_vector(block, [&](T* at, Index count) {
        const Vec<T> v = load(at, count);
        Vec<T> clipped = clamp(v, lows, highs);
        if (keep_nonfinite) clipped = is_finite(v) ? clipped : v;
        changed -= (clipped != v) & (v == v) & (lane < Scalar<decltype(lane)>(count));
        store(at, clipped, count);
    });
    observation.changed += lane_sum(changed);
}

// `norm` is that of the whole of which this block is a part.
template <class T>
void clip_norm(Matrix<T> block, Norm norm, double limit, double order, Observation& observation) {
    const double value = norm.value(order);
    observation.compared.include({value, 0}, 1);
    if (!norm.is_finite() || !(value > limit)) return;
    // In two steps, because limit / norm may be too small for T.
    const T largest = norm.largest, new_largest = limit / norm.over_largest(order);
    Mask<Vec<T>> changed{};
    for_each_vector(block, [&](T* at, Index count) {
        const Vec<T> v = load(at, count);
        changed -= v != 0;
        store(at, v / largest * new_largest, count);
    });
    observation.changed += lane_sum(changed);
}

}  // namespace
