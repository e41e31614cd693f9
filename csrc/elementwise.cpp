// Runs an element-wise program (see gradvalve/kernels/table.py) in one pass over memory: every operation
// in turn on one tile that stays in the L1 cache, with the chunks of all tensors shared out among threads.

#include <algorithm>
#include <cstdlib>

#include "operations.h"

namespace {

using V = Vec<float>;
using Flags = Mask<V>;
typedef std::uint32_t Bits __attribute__((vector_size(vector_bytes)));
typedef std::uint16_t HalfBits __attribute__((vector_size(vector_bytes / 2)));
typedef float HalfV __attribute__((vector_size(vector_bytes / 2), aligned(4)));
using Wide = Vec<double>;

constexpr Index width = lanes<float>;
// Short enough that the hardware keeps prefetching every buffer of the program at once.
constexpr Index tile = 8 * width;
// Asking this far ahead for what the hardware would also fetch saves a quarter of the time on Zen 5.
constexpr Index bytes_ahead = 4096;
// Results are summed chunk by chunk, in order, so that they do not depend on the number of threads.
constexpr Index chunk = 65536;

GV_INLINE V rounded_to_bfloat16(V v) {
    Bits bits = (Bits)v;
    Bits nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000u;
    return v == v ? (V)nearest_even : (V)(Bits{} + 0x7fc00000u);
}

GV_INLINE bool any(Flags flags) {
#if defined(__AVX512F__)
    return _mm512_test_epi32_mask((__m512i)flags, (__m512i)flags);
#elif defined(__AVX2__)
    return !_mm256_testz_si256((__m256i)flags, (__m256i)flags);
#else
    return flags[0] | flags[1] | flags[2] | flags[3];
#endif
}

// A store to an aligned address that goes past the cache, and so need not read the line first.
GV_INLINE void stream(float* to, V v) {
#if defined(__AVX512F__)
    _mm512_stream_ps(to, (__m512)v);
#elif defined(__AVX2__)
    _mm256_stream_ps(to, (__m256)v);
#else
    store(to, v);
#endif
}

GV_INLINE void finish_streaming() {
#if defined(__AVX2__)
    _mm_sfence();
#endif
}

struct Buffer {
    char* data;
    bool half;
};

// One operation on one chunk.
struct Step {
    Code code;
    int buffer_count;
    Buffer buffers[3];
    double scalars[5];
    float narrow[5], rests[5];  // Each scalar, and one minus it.
    // What it has seen so far.
    Flags flags, counts;
    Bits peak;
    Wide sums[2];
};

// Elements [start, start + size) of a tensor. `whole` promises a full tile of float32 buffers.
template <bool whole>
struct Tile {
    Index start, given_size;
    bool dry_run;
    V x[tile / width];

    GV_INLINE Index size() const { return whole ? tile : given_size; }

    template <class Body>
    GV_INLINE void each(Body body) {
        if constexpr (whole) {
#pragma GCC unroll 8
            for (Index i = 0; i < tile; i += width) body(x[i / width], i);
            return;
        }
        for (Index i = 0; i < size(); i += width) body(x[i / width], i);
    }

    GV_INLINE Flags inside(Index i) const {
        Flags lane;
        for (int j = 0; j < width; ++j) lane[j] = j;
        return whole ? ~Flags{} : lane < int(size() - i);
    }

    GV_INLINE V get(Buffer from, Index i) const {
        const float* floats = reinterpret_cast<const float*>(from.data);
        prefetch_line(from.data, (start + i) * (!whole && from.half ? 2 : 4) + bytes_ahead);
        if (whole) return load(floats + start + i);
        if (!from.half) return load(floats + start + i, size() - i);
        HalfBits bits{};
        const char* halves = from.data + 2 * (start + i);
        if (size() - i >= width) std::memcpy(&bits, halves, sizeof bits);
        else std::memcpy(&bits, halves, 2 * (size() - i));
        return (V)(__builtin_convertvector(bits, Bits) << 16);
    }

    GV_INLINE void put(Buffer to, Index i, V v) const {
        if (dry_run) return;
        float* floats = reinterpret_cast<float*>(to.data);
        if (whole) return store(floats + start + i, v);
        if (!to.half) return store(floats + start + i, v, size() - i);
        HalfBits bits = __builtin_convertvector((Bits)rounded_to_bfloat16(v) >> 16, HalfBits);
        char* halves = to.data + 2 * (start + i);
        if (size() - i >= width) std::memcpy(halves, &bits, sizeof bits);
        else std::memcpy(halves, &bits, 2 * (size() - i));
    }

    // As integers, magnitudes keep their order and NaN is the largest.
    GV_INLINE void track_peak(Bits& peak, V v, Index i) const {
        Bits bits = (Bits)magnitude(v) & (Bits)inside(i);
        peak = bits > peak ? bits : peak;
    }

    GV_INLINE static V difference(V old, V now) { return old == now ? V{} : old - now; }

    GV_INLINE static V subtract_inward(Buffer weights, V old, V step) {
        if (whole || !weights.half) return old - step;
        V now = rounded_to_bfloat16(old - step);
        Flags shrinks = (now > old) == (now > 0);
        V neighbour = (V)(shrinks ? (Bits)now - 0x10000 : (Bits)now + 0x10000);
        neighbour = now == 0 ? (V)(((Bits)old & 0x80000000u) | 0x10000) : neighbour;
        return magnitude(old - now) > magnitude(step) ? neighbour : now;
    }

    GV_INLINE void run(Code code, Step& step) {
        const Buffer a = step.buffers[0], b = step.buffers[1], c = step.buffers[2];
        const double* s = step.scalars;
        const V s0 = splat(step.narrow[0]), s1 = splat(step.narrow[1]), s2 = splat(step.narrow[2]);
        const V rest0 = splat(step.rests[0]), rest1 = splat(step.rests[1]);
        switch (code) {
            case Code::load:
                return each([&](V& v, Index i) { v = get(a, i); });
            case Code::difference:
                return each([&](V& v, Index i) { v = difference(get(a, i), get(b, i)); });
            case Code::clamp:
            case Code::nan_to_num: {
                Bits peak = step.peak, changes = (Bits)step.flags;
                auto replace = [&](V& v, V result, Index i) {
                    track_peak(peak, v, i);
                    changes |= ((Bits)v ^ (Bits)result) & (Bits)inside(i);
                    v = result;
                };
                if (code == Code::clamp) each([&](V& v, Index i) { replace(v, clamp(v, s0, s1), i); });
                else each([&](V& v, Index i) { replace(v, nan_to_num(v, s0, s1, s2), i); });
                step.peak = peak, step.flags = (Flags)changes;
                return;
            }
            case Code::scale: {
                const double first = first_factor(s[0]);
                if (first == 1) return each([&](V& v, Index) { v *= s0; });
                const float second = float(s[0] / first);
                return each([&](V& v, Index) { v = v * float(first) * second; });
            }
            case Code::decay:
                if (s[0] != 0) each([&](V& v, Index i) { v += s0 * get(a, i); });
                return;
            case Code::momentum: {
                const bool nesterov = s[2] != 0;
                return each([&](V& v, Index i) {
                    V velocity = s0 * get(a, i) + s1 * v;
                    put(a, i, velocity);
                    v = nesterov ? v + s0 * velocity : velocity;
                });
            }
            case Code::adam: {
                const float mean_corrector = step.narrow[3], root_corrector = step.narrow[4];
                const bool amsgrad = step.buffer_count == 3;
                return each([&](V& v, Index i) {
                    V mean = s0 * get(a, i) + rest0 * v, square = s1 * get(b, i) + rest1 * v * v;
                    put(a, i, mean);
                    put(b, i, square);
                    if (amsgrad) {
                        V peak = get(c, i);
                        square = peak == peak ? at_least(square, peak) : peak;
                        put(c, i, square);
                    }
                    v = mean * mean_corrector / (square_root(square) * root_corrector + s2);
                });
            }
            case Code::rmsprop: {
                const bool centered = step.buffer_count == 2;
                return each([&](V& v, Index i) {
                    V variance = s0 * get(a, i) + rest0 * v * v;
                    put(a, i, variance);
                    if (centered) {
                        V mean = s0 * get(b, i) + rest0 * v;
                        put(b, i, mean);
                        variance = at_least(variance - mean * mean, V{});
                    }
                    v /= square_root(variance + s1) + s2;
                });
            }
            case Code::lion:
                return each([&](V& v, Index i) {
                    V mean = get(a, i), blend = s0 * mean + rest0 * v;
                    put(a, i, s1 * mean + rest1 * v);
                    v = blend > 0 ? splat(1.f) : blend < 0 ? splat(-1.f) : blend;
                });
            case Code::store:
                if (whole && !dry_run && s[0] != 0 && std::uintptr_t(a.data) % vector_bytes == 0)
                    return each([&](V& v, Index i) { stream(reinterpret_cast<float*>(a.data) + start + i, v); });
                return each([&](V& v, Index i) { put(a, i, v); });
            case Code::subtract:
                return each([&](V& v, Index i) { put(a, i, get(a, i) - v); });
            case Code::subtract_limited:
                return subtract_limited(step);
            case Code::replace_update:
                return replace_update(step);
            case Code::norm:
                return measure(step);
            case Code::clip_norm:  // Only the recurrent kernel has it.
                return;
        }
    }

    // `limited` is the step where a rule has set it, and zero elsewhere.
    GV_INLINE static void count_stuck(Flags& stuck, Flags& meant, V limited, V old, V now) {
        const V lost = now == old ? limited : V{};
        meant = limited != 0 ? meant + 1 : meant;
        stuck = lost != 0 ? stuck + 1 : stuck;
    }

    GV_INLINE void subtract_limited(Step& step) {
        const Buffer weights = step.buffers[0];
        const V low = splat(step.narrow[1]), high = splat(step.narrow[2]);
        const bool rescaled = step.scalars[3] != 0;
        Flags stuck = step.flags, meant = step.counts;
        each([&](V& v, Index i) {
            V old = get(weights, i), now = old - v;
            if (!whole && weights.half) {
                now = rounded_to_bfloat16(now);
                now = clamp(old - now, low, high) == old - now ? now : subtract_inward(weights, old, v);
            }
            put(weights, i, now);
            const V limited = rescaled ? v : v <= low ? v : v >= high ? v : V{};
            count_stuck(stuck, meant, whole ? limited : inside(i) ? limited : V{}, old, now);
        });
        step.flags = stuck, step.counts = meant;
    }

    GV_INLINE void replace_update(Step& step) {
        const Buffer olds = step.buffers[0], news = step.buffers[1];
        Bits changes[tile / width], some{};
        Flags stuck = step.flags, meant = step.counts;
        each([&](V& v, Index i) {
            some |= changes[i / width] = ((Bits)v ^ (Bits)difference(get(olds, i), get(news, i))) & (Bits)inside(i);
        });
        if (!any((Flags)some)) return;
        each([&](V& v, Index i) {
            V old = get(olds, i), now = subtract_inward(news, old, v);
            put(news, i, changes[i / width] != 0 ? now : get(news, i));
            count_stuck(stuck, meant, changes[i / width] != 0 ? v : V{}, old, now);
        });
        step.flags = stuck, step.counts = meant;
    }

    GV_INLINE void measure(Step& step) {
        if (step.scalars[0] > 2) {
            Bits peak = step.peak;
            each([&](V& v, Index i) { track_peak(peak, v, i); });
            step.peak = peak;
            return;
        }
        const bool squares = step.scalars[0] == 2;
        Wide low = step.sums[0], high = step.sums[1];
        each([&](V& v, Index i) {
            if (!whole) v = inside(i) ? v : V{};
            HalfV halves[2];
            std::memcpy(halves, &v, sizeof v);
            Wide first = widened(halves[0]), second = widened(halves[1]);
            low += squares ? first * first : magnitude(first);
            high += squares ? second * second : magnitude(second);
        });
        step.sums[0] = low, step.sums[1] = high;
    }

    GV_INLINE static Wide widened(HalfV v) {
#if defined(__AVX512F__)
        return (Wide)_mm512_maskz_cvtps_pd(-1, (__m256)v);
#elif defined(__AVX2__)
        return (Wide)_mm256_cvtps_pd((__m128)v);
#else
        return __builtin_convertvector(v, Wide);
#endif
    }
};

struct Chunk {
    Index tensor, start, end;
};

struct Result {
    double first, second;
    bool second_is_a_peak = false;
};

Result result_of(const Step& step) {
    if (step.code == Code::subtract_limited || step.code == Code::replace_update)
        return {lane_sum(step.flags), lane_sum(step.counts - step.flags)};
    if (step.code == Code::norm && step.scalars[0] <= 2) return {0, lane_sum(step.sums[0] + step.sums[1])};
    std::uint32_t bits = lane_max(step.peak);
    float peak;
    std::memcpy(&peak, &bits, sizeof peak);
    return {double(any(step.flags)), peak, true};
}

// `words`: threads, dry_run, operations, tensors, each tensor's size; then per operation its code, its
// numbers of buffers and of scalars, per buffer each tensor's address and then each tensor's dtype, and per
// scalar whether each tensor has its own. `numbers`: the scalars in the same order.
struct Program {
    const Index* words;
    const double* numbers;

    bool is_dry_run() const { return words[1]; }
    Index length() const { return words[2]; }
    Index tensors() const { return words[3]; }
    Index size(Index tensor) const { return words[4 + tensor]; }

    // Returns whether every buffer is float32.
    bool read(Index tensor, Step* steps) const {
        const Index count = tensors(), *word = words + 4 + count;
        const double* number = numbers;
        bool single = true;
        for (Step* step = steps; step < steps + length(); ++step) {
            *step = Step{};
            step->code = Code(*word++);
            step->buffer_count = int(*word++);
            const Index scalar_count = *word++;
            for (int b = 0; b < step->buffer_count; ++b, word += 2 * count) {
                step->buffers[b] = {reinterpret_cast<char*>(word[tensor]), word[count + tensor] != 0};
                single &= !step->buffers[b].half;
            }
            for (Index k = 0; k < scalar_count; ++k, number += *word++ ? count : 1) {
                const double value = step->scalars[k] = number[*word ? tensor : 0];
                step->narrow[k] = float(value);
                step->rests[k] = float(1 - value);
            }
        }
        return single;
    }

    template <bool whole>
    void run_tiles(Step* steps, Index start, Index end) const {
        Tile<whole> values;
        values.dry_run = is_dry_run();
        for (; start < end; start += tile) {
            values.start = start;
            values.given_size = end - start < tile ? end - start : tile;
            for (Index k = 0; k < length(); ++k) values.run(steps[k].code, steps[k]);
        }
    }

    // The same on whole tiles, if these are the operations. Looking them up for each tile would slow a short
    // program below the speed of memory.
    template <Code... codes>
    bool run_tiles_if(Step* steps, Index start, Index end) const {
        Index k = 0;
        if (length() != sizeof...(codes) || !((steps[k++].code == codes) && ...)) return false;
        Step own[sizeof...(codes)];  // A copy, which no store to a tensor can change.
        std::copy_n(steps, sizeof...(codes), own);
        Tile<true> values;
        values.dry_run = is_dry_run();
        for (values.start = start; values.start < end; values.start += tile) {
            k = 0;
            (values.run(codes, own[k++]), ...);
        }
        std::copy_n(own, sizeof...(codes), steps);
        return true;
    }

    void run_chunk(Chunk part, Step* steps, Result* results) const {
        const auto [tensor, start, end] = part;
        const Index whole_end = read(tensor, steps) ? end - (end - start) % tile : start;
        const bool done = run_tiles_if<Code::load, Code::norm>(steps, start, whole_end) ||
                          run_tiles_if<Code::load, Code::store>(steps, start, whole_end) ||
                          run_tiles_if<Code::load, Code::clamp, Code::store>(steps, start, whole_end) ||
                          run_tiles_if<Code::load, Code::scale, Code::store>(steps, start, whole_end) ||
                          run_tiles_if<Code::difference, Code::clamp, Code::replace_update>(steps, start, whole_end);
        if (!done) run_tiles<true>(steps, start, whole_end);
        run_tiles<false>(steps, whole_end, end);
        for (Index k = 0; k < length(); ++k) results[k] = result_of(steps[k]);
    }
};

struct alignas(64) Share {
    Index first, count, taken;
};

}  // namespace

// `found` receives, per operation, each tensor's first result and then each tensor's second.
// Returns nonzero, with nothing written, if memory runs out.
GV_EXPORT int GV_NAME(elementwise)(const Index* words, const double* numbers, double* found) {
    const Program program{words, numbers};
    const Index length = program.length(), tensors = program.tensors();
    Index count = 0, elements = 0;
    for (Index t = 0; t < tensors; ++t) count += (program.size(t) + chunk - 1) / chunk, elements += program.size(t);
    const int threads = elements > chunk ? int(words[0]) : 1;

    void* memory = nullptr;
    const Index bytes =
        threads * (length * sizeof(Step) + sizeof(Share)) + count * (length * sizeof(Result) + sizeof(Chunk));
    if (posix_memalign(&memory, 64, bytes)) return 1;
    Share* shares = static_cast<Share*>(memory);
    Step* steps = reinterpret_cast<Step*>(shares + threads);
    Result* results = reinterpret_cast<Result*>(steps + length * threads);
    Chunk* chunks = reinterpret_cast<Chunk*>(results + length * count);
    std::memset(shares, 0, threads * sizeof(Share));
    for (Index t = 0, n = 0, before = 0; t < tensors; before += program.size(t++))
        for (Index start = 0, size = program.size(t); start < size; start += chunk, ++n) {
            chunks[n] = {t, start, size - start < chunk ? size : start + chunk};
            Share& share = shares[(before + start) * threads / elements];
            if (!share.count++) share.first = n;
        }

    // A thread starts on its own share, which its cache may still hold, and then helps the others.
    in_parallel(threads, [&](Team team) {
        for (int offset = 0; offset < threads; ++offset) {
            Share& share = shares[(team.rank + offset) % threads];
            for (Index turn; (turn = __atomic_fetch_add(&share.taken, 1, __ATOMIC_RELAXED)) < share.count;) {
                // A dry run goes backward, so that the real pass starts on what it read last.
                const Index n = share.first + (program.is_dry_run() ? share.count - 1 - turn : turn);
                program.run_chunk(chunks[n], steps + length * team.rank, results + length * n);
            }
        }
        finish_streaming();
    });

    for (Index n = 0; n < count; ++n)
        for (Index k = 0; k < length; ++k) {
            const Result part = results[length * n + k];
            double& second = found[(2 * k + 1) * tensors + chunks[n].tensor];
            found[2 * k * tensors + chunks[n].tensor] += part.first;
            if (!part.second_is_a_peak) second += part.second;
            else if (second == second && !(part.second <= second)) second = part.second;
        }
    std::free(memory);
    return 0;
}
