// Vectors as wide as the instruction set that this copy of the source is compiled for.
//
// Keep every definition in an unnamed namespace, so that the copies never mix, and name an entry
// point with `GV_EXPORT void GV_NAME(name)(...)`.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

// PyTorch's threads are libgomp's. Its ABI is called directly, because for a pragma Clang would bring in a
// second runtime with threads of its own.
#if defined(GV_LIBGOMP)
extern "C" {
void GOMP_parallel(void (*work)(void*), void* data, unsigned threads, unsigned flags);
int omp_get_thread_num();
int omp_get_num_threads();
}
#endif

#define GV_PASTE(name, isa) name##_##isa
#define GV_EXPAND(name, isa) GV_PASTE(name, isa)
#define GV_NAME(name) GV_EXPAND(name, GV_ISA)
#define GV_EXPORT extern "C" __attribute__((visibility("default")))
#define GV_INLINE inline __attribute__((always_inline))

namespace {

using Index = std::int64_t;

#if defined(__AVX512F__)
constexpr int vector_bytes = 64;
#elif defined(__AVX2__)
constexpr int vector_bytes = 32;
#else
constexpr int vector_bytes = 16;
#endif

template <class T>
struct VectorOf {
    typedef T aligned __attribute__((vector_size(vector_bytes)));
    typedef T unaligned __attribute__((vector_size(vector_bytes), aligned(sizeof(T))));
};

// Arithmetic, comparisons and `mask ? a : b` work lane by lane, and scalars broadcast.
template <class T>
using Vec = typename VectorOf<T>::aligned;
template <class V>
using Scalar = std::remove_cv_t<std::remove_reference_t<decltype(V{}[0])>>;
template <class V>
using Mask = decltype(V{} < V{});
template <class T>
constexpr Index lanes = vector_bytes / sizeof(T);
template <class T>
constexpr T infinity = std::numeric_limits<T>::infinity();

template <class T>
GV_INLINE Vec<T> splat(T x) { return x - Vec<T>{}; }

template <class T>
GV_INLINE Vec<T> load(const T* from) { return *reinterpret_cast<const typename VectorOf<T>::unaligned*>(from); }

template <class T>
GV_INLINE void store(T* to, Vec<T> v) { *reinterpret_cast<typename VectorOf<T>::unaligned*>(to) = v; }

#if defined(__AVX2__) && !defined(__AVX512F__)
GV_INLINE __m256i first_words(Index count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
#endif

// The first `count` lanes (all of them, if it is larger); the others read as zero.
template <class T>
GV_INLINE Vec<T> load(const T* from, Index count) {
    if (__builtin_expect(count >= lanes<T>, 1)) return load(from);
#if defined(__AVX512F__)
    return (Vec<T>)_mm512_maskz_loadu_epi32((1u << count * sizeof(T) / 4) - 1, from);
#elif defined(__AVX2__)
    return (Vec<T>)_mm256_maskload_ps((const float*)from, first_words(count * sizeof(T) / 4));
#else
    Vec<T> v{};
    std::memcpy(&v, from, count * sizeof(T));
    return v;
#endif
}

template <class T>
GV_INLINE void store(T* to, Vec<T> v, Index count) {
    if (__builtin_expect(count >= lanes<T>, 1)) return store(to, v);
#if defined(__AVX512F__)
    _mm512_mask_storeu_epi32(to, (1u << count * sizeof(T) / 4) - 1, (__m512i)v);
#elif defined(__AVX2__)
    _mm256_maskstore_ps((float*)to, first_words(count * sizeof(T) / 4), (__m256)v);
#else
    std::memcpy(to, &v, count * sizeof(T));
#endif
}

// A hint, so the address need not be valid.
GV_INLINE void prefetch_line(const void* from, Index bytes_further) {
    __builtin_prefetch(reinterpret_cast<const char*>(std::uintptr_t(from) + bytes_further));
}

template <class V>
GV_INLINE V magnitude(V v) { return (V)((Mask<V>)v & ~(Mask<V>)(-V{})); }

// These three return `v` where it is NaN.
template <class V>
GV_INLINE V at_most(V v, V high) { return high < v ? high : v; }
template <class V>
GV_INLINE V at_least(V v, V low) { return low > v ? low : v; }
template <class V>
GV_INLINE V clamp(V v, V low, V high) { return at_most(at_least(v, low), high); }

template <class V>
GV_INLINE Mask<V> is_finite(V v) { return magnitude(v) < infinity<Scalar<V>>; }

template <class V>
GV_INLINE V square_root(V v) {
    constexpr bool single = sizeof(Scalar<V>) == 4;
#if defined(__AVX512F__)
    return single ? (V)_mm512_maskz_sqrt_ps(-1, (__m512)v) : (V)_mm512_maskz_sqrt_pd(-1, (__m512d)v);
#elif defined(__AVX2__)
    return single ? (V)_mm256_sqrt_ps((__m256)v) : (V)_mm256_sqrt_pd((__m256d)v);
#else
    for (int i = 0; i < lanes<Scalar<V>>; ++i) v[i] = single ? __builtin_sqrtf(v[i]) : __builtin_sqrt(v[i]);
    return v;
#endif
}

template <class V>
GV_INLINE double lane_sum(V v) {
    double sum = 0;
    for (int i = 0; i < lanes<Scalar<V>>; ++i) sum += v[i];
    return sum;
}

// Ignores NaN, except in the first lane.
template <class V>
GV_INLINE Scalar<V> lane_max(V v) {
    Scalar<V> largest = v[0];
    for (int i = 1; i < lanes<Scalar<V>>; ++i) largest = v[i] > largest ? v[i] : largest;
    return largest;
}

// One thread's place among those of a parallel region.
struct Team {
    int rank, size;

    // This thread's part of `count` items is [begin(count), end(count)).
    Index begin(Index count) const { return count * rank / size; }
    Index end(Index count) const { return count * (rank + 1) / size; }
};

// Runs `work(team)` on up to `threads` threads: OpenMP may grant fewer.
template <class Work>
void in_parallel([[maybe_unused]] int threads, Work work) {
#if defined(GV_LIBGOMP)
    const auto in_team = [](void* data) {
        (*static_cast<Work*>(data))(Team{omp_get_thread_num(), omp_get_num_threads()});
    };
    if (threads > 1) return GOMP_parallel(in_team, &work, threads, 0);
#endif
    work(Team{0, 1});
}

}  // namespace
