// Sigmoid and tanh on vectors, to a few units in the last place. NaN stays NaN.
#pragma once

#include "simd.h"

namespace {

// exp(x) = power * (1 + rest), which keeps the digits of exp(x) - 1 near zero.
template <class V>
struct Exponential {
    V power, rest;
};

constexpr double inverse_factorial(int n) { return n < 2 ? 1 : inverse_factorial(n - 1) / n; }

template <int term, int last, class V>
GV_INLINE V taylor_tail(V r) {
    constexpr Scalar<V> coefficient = inverse_factorial(term);
    if constexpr (term == last) return splat(coefficient);
    else return taylor_tail<term + 1, last>(r) * r + coefficient;
}

// The caller keeps x within the range of the type's exponent.
template <class V>
GV_INLINE Exponential<V> exponential(V x) {
    using T = Scalar<V>;
    constexpr bool single = sizeof(T) == 4;
    using Bits = Vec<std::conditional_t<single, std::uint32_t, std::uint64_t>>;
    constexpr int mantissa = std::numeric_limits<T>::digits - 1;
    // Adding this rounds to an integer, and leaves that integer, biased as an exponent, in the low bits.
    constexpr T rounder = T(3ull << (mantissa - 1)) + (std::numeric_limits<T>::max_exponent - 1);
    constexpr T ln2_high = 0.693145751953125, ln2_low = 1.42860682030941723212e-6;
    const V shifted = x * T(1.44269504088896340736) + rounder;
    const V n = shifted - rounder;
    const V r = x - n * ln2_high - n * ln2_low;
    return {(V)((Bits)shifted << mantissa), taylor_tail<2, single ? 7 : 13>(r) * (r * r) + r};
}

template <class V>
GV_INLINE V sigmoid(V x) {
    using T = Scalar<V>;
    // At this bound `power` is infinite, so the result is exactly zero.
    constexpr T overflow = sizeof(T) == 4 ? 88.9 : 709.9;
    const auto [power, rest] = exponential(clamp(-x, splat(T(-40)), splat(overflow)));
    return 1 / (power * (1 + rest) + 1);
}

template <class V>
GV_INLINE V tanh(V x) {
    using T = Scalar<V>;
    const auto [power, rest] = exponential(clamp(x + x, splat(T(-40)), splat(T(40))));
    const V minus_one = power * rest + (power - 1);
    return minus_one / (minus_one + 2);
}

}  // namespace
