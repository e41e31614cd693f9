// The rules of the time loop, each on a block of gradients in place.
#pragma once

#include <cmath>

#include "matmul.h"
#include "operations.h"

namespace {

// One operation of gradvalve/kernels/table.py, and what it did over the whole pass.
struct Rule {
    Code code;
    double scalars[4];
    Index acted;      // in how many steps it changed something
    double compared;  // the largest magnitude or norm that it met in the last step
};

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

// Replaces each vector by `function` of it, and returns whether a bit has changed.
template <class T, class Function>
GV_INLINE bool transform(Matrix<T> block, Function function) {
    using Bits = Mask<Vec<T>>;
    Bits changes{}, lane{};
    for (int i = 0; i < lanes<T>; ++i) lane[i] = i;
    for_each_vector(block, [&](T* at, Index count) {
        const Vec<T> v = load(at, count), result = function(v);
        changes |= ((Bits)v != (Bits)result) & (lane < Scalar<Bits>(count));
        store(at, result, count);
    });
    return lane_sum(changes) != 0;
}

// Runs an element-wise rule, and returns whether it acted.
template <class T>
bool apply_elementwise(Matrix<T> block, const Rule& rule, double& compared) {
    const double* s = rule.scalars;
    if (rule.code == Code::scale) {
        const T first = first_factor(s[0]), second = s[0] / first;
        transform(block, [&](Vec<T> v) { return v * first * second; });
        return s[0] != 1;
    }
    const Vec<T> s0 = splat(T(s[0])), s1 = splat(T(s[1])), s2 = splat(T(s[2]));
    const T largest = compared = measure(block, infinity<double>).largest;
    if (rule.code == Code::nan_to_num) {
        if (largest < infinity<T>) return false;
        transform(block, [&](Vec<T> v) { return nan_to_num(v, s0, s1, s2); });
        return true;
    }
    if (s0[0] <= -largest && largest <= s1[0]) return false;
    return transform(block, [&](Vec<T> v) { return clamp(v, s0, s1); });
}

// `norm` is that of the whole of which this block is a part.
template <class T>
bool clip_norm(Matrix<T> block, Norm norm, double limit, double order) {
    if (!norm.is_finite() || !(norm.value(order) > limit)) return false;
    // In two steps, because limit / norm may be too small for T.
    const T largest = norm.largest, new_largest = limit / norm.over_largest(order);
    transform(block, [&](Vec<T> v) { return v / largest * new_largest; });
    return true;
}

// Returns how many elements differ from `before`. With `keep_nonfinite`, it then puts each NaN and inf back.
template <class T>
Index compare(Matrix<T> block, Matrix<T> before, bool keep_nonfinite) {
    Mask<Vec<T>> changed{};
    for (Index row = 0; row < block.rows; ++row)
        for_each_vector(block.row_range(row, 1), [&](T* at, Index count) {
            const Vec<T> now = load(at, count), old = load(before[row] + (at - block[row]), count);
            changed -= (now != old) & ((now == now) | (old == old));
            if (keep_nonfinite) store(at, is_finite(old) ? now : old, count);
        });
    return lane_sum(changed);
}

}  // namespace
