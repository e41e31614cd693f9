// Matrix products on one thread, with the right operand packed once and used many times.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "simd.h"

namespace {

// A tile of the result lives in registers: 32 of them with AVX-512 and NEON, else 16.
constexpr int tile_rows = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int tile_vectors = 4;
#else
constexpr int tile_vectors = 2;
#endif
constexpr Index cache_line = 64, rows_ahead = 3;
// A block of the left operand and a panel of the right one share the second-level cache.
constexpr Index block_rows = 336, block_depth = 448;

template <class T>
constexpr Index panel_width = tile_vectors * lanes<T>;

constexpr Index divide_up(Index n, Index by) { return (n + by - 1) / by; }
constexpr Index round_up(Index n, Index to) { return divide_up(n, to) * to; }

template <class T>
struct Matrix {
    T* data = nullptr;
    Index rows = 0, columns = 0, stride = 0;

    T* operator[](Index row) const { return data + row * stride; }
    Matrix row_range(Index first, Index count) const { return {(*this)[first], count, columns, stride}; }
    Matrix column_range(Index first, Index count) const { return {data + first, rows, count, stride}; }
};

template <class T>
GV_INLINE void copy(T* to, const T* from, Index count) {
    for (Index j = 0; j < count; j += lanes<T>) store(to + j, load(from + j, count - j), count - j);
}

template <class T>
GV_INLINE void add(T* to, const T* a, const T* b, Index count) {
    for (Index j = 0; j < count; j += lanes<T>)
        store(to + j, load(a + j, count - j) + load(b + j, count - j), count - j);
}

template <class T>
void copy(Matrix<T> to, Matrix<T> from) {
    for (Index row = 0; row < std::min(to.rows, from.rows); ++row) copy(to[row], from[row], from.columns);
}

template <class T>
GV_INLINE void prefetch(const T* from, Index count, Index bytes_further = 0) {
    for (Index byte = 0; byte < count * Index(sizeof(T)); byte += cache_line) prefetch_line(from, bytes_further + byte);
}

template <int half, class V, int... lane>
GV_INLINE V interleave(V a, V b, std::integer_sequence<int, lane...>) {
    constexpr int n = sizeof...(lane);
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (half * n / 2 + lane / 2 + lane % 2 * n)...);
#else
    return __builtin_shuffle(a, b, Mask<V>{(half * n / 2 + lane / 2 + lane % 2 * n)...});
#endif
}

// Column j of `to` becomes `source(j)`. Its rows are filled up with zeros to whole vectors.
template <class T, class Source>
void transpose(Matrix<T> to, Source source) {
    constexpr int n = lanes<T>;
    for (Index column = 0; column < to.columns; column += n) {
        const T* from[n];
        for (int j = 0; j < n; ++j) from[j] = column + j < to.columns ? source(column + j) : nullptr;
        for (Index row = 0; row < to.rows; row += n) {
            Vec<T> square[n], next[n];
#pragma GCC unroll 16
            for (int j = 0; j < n; ++j) square[j] = from[j] ? load(from[j] + row, to.rows - row) : Vec<T>{};
#pragma GCC unroll 4
            for (int round = 1; round < n; round *= 2) {
#pragma GCC unroll 8
                for (int j = 0; j < n / 2; ++j) {
                    constexpr std::make_integer_sequence<int, n> each;
                    next[2 * j] = interleave<0>(square[j], square[j + n / 2], each);
                    next[2 * j + 1] = interleave<1>(square[j], square[j + n / 2], each);
                }
#pragma GCC unroll 16
                for (int j = 0; j < n; ++j) square[j] = next[j];
            }
#pragma GCC unroll 16
            for (int j = 0; j < n; ++j)
                if (row + j < to.rows) store(to[row + j] + column, square[j]);
        }
    }
}

// A matrix cut into panels of one tile's width, each of them contiguous.
template <class T>
struct Packed {
    T* data = nullptr;
    Index rows = 0, columns = 0;

    static Index size(Index rows, Index columns) { return rows * round_up(columns, lanes<T>); }

    Matrix<T> panel(Index first_column) const {
        const Index width = std::min(panel_width<T>, columns - first_column);
        return {data + first_column * rows, rows, width, round_up(width, lanes<T>)};
    }

    template <class Source>
    void pack_columns(Source column) const {
        for (Index first = 0; first < columns; first += panel_width<T>)
            transpose(panel(first), [&](Index j) { return column(first + j); });
    }

    template <class Source>
    void pack_rows(Source row) const {
        for (Index k = 0; k < rows; ++k) {
            const T* from = row(k);
            if (columns <= 512 && k + rows_ahead < rows) prefetch(row(k + rows_ahead), columns);
            for (Index first = 0; first < columns; first += panel_width<T>) {
                const Matrix<T> to = panel(first);
                for (Index j = 0; j < to.columns; j += lanes<T>)
                    store(to[k] + j, load(from + first + j, to.columns - j));
            }
        }
    }
};

template <class T>
struct Tile {
    const T *a, *b, *addend;
    T* c;
    Index a_stride, addend_stride, c_stride, depth, columns;
    const char* upcoming;  // memory that a later tile reads, fetched a line per step
};

template <class T, int rows, int vectors>
void multiply_tile(const Tile<T>& tile) {
    constexpr Index n = lanes<T>;
    Vec<T> sums[rows][vectors] = {};
    const T *b = tile.b, *a = tile.a;
    const Index a_stride = tile.a_stride, depth = tile.depth;
    const char* upcoming = tile.upcoming;
#pragma GCC unroll 8
    for (int i = 0; i < rows; ++i)
        for (Index j = 0; j < vectors * n; j += cache_line / sizeof(T))
            __builtin_prefetch(tile.c + i * tile.c_stride + j, 1);
#pragma GCC unroll 2
    for (Index k = 0; k < depth; ++k, b += vectors * n, ++a) {
        if constexpr (rows > 2) __builtin_prefetch(upcoming + k * vectors * vector_bytes / 4, 0, 2);
        Vec<T> right[vectors];
#pragma GCC unroll 4
        for (int j = 0; j < vectors; ++j) right[j] = load(b + j * n);
#pragma GCC unroll 8
        for (int i = 0; i < rows; ++i) {
            const Vec<T> left = splat(a[i * a_stride]);
#pragma GCC unroll 4
            for (int j = 0; j < vectors; ++j) sums[i][j] += left * right[j];
        }
    }
    const Tile<T> t = tile;
    const Index last = t.columns - (vectors - 1) * n;
#pragma GCC unroll 8
    for (int i = 0; i < rows; ++i) {
#pragma GCC unroll 4
        for (int j = 0; j < vectors; ++j) {
            const Index count = j + 1 < vectors ? n : last;
            Vec<T> sum = sums[i][j];
            if (t.addend) sum += load(t.addend + i * t.addend_stride + j * n, count);
            store(t.c + i * t.c_stride + j * n, sum, count);
        }
    }
}

template <class T, int... shape>
constexpr auto tile_functions(std::integer_sequence<int, shape...>) {
    return std::array{&multiply_tile<T, shape / tile_vectors + 1, shape % tile_vectors + 1>...};
}

// One row times several whole panels. A tile of one row has too few sums to hide the latency of its additions.
constexpr int panels_together = 8 / tile_vectors;

template <class T>
void multiply_row(T* c, const T* a, const T* b, const T* addend, Index depth) {
    constexpr Index n = lanes<T>, count = panels_together * tile_vectors;
    Vec<T> sums[count] = {};
    for (Index k = 0; k < depth; ++k, b += panel_width<T>) {
        const Vec<T> left = splat(a[k]);
#pragma GCC unroll 8
        for (int j = 0; j < count; ++j)
            sums[j] += left * load(b + j / tile_vectors * depth * panel_width<T> + j % tile_vectors * n);
    }
#pragma GCC unroll 8
    for (int j = 0; j < count; ++j) store(c + j * n, addend ? sums[j] + load(addend + j * n) : sums[j]);
}

// c = addend + a b. The addend may be absent, `c` itself, or one row with stride 0.
//
// A matrix a little larger than the cache misses on every line when it is always read in the same
// order, so a caller that reuses `b` alternates `last_panel_first`. The result is the same.
template <class T>
void multiply(Matrix<T> c, Matrix<T> a, Packed<T> b, Matrix<T> addend = {}, bool last_panel_first = false) {
    static constexpr auto functions =
        tile_functions<T>(std::make_integer_sequence<int, tile_rows * tile_vectors>{});
    if (a.rows == 1) {
        constexpr Index width = panels_together * panel_width<T>;
        const Index groups = b.columns / width, done = groups * width;
        for (Index turn = 0; turn < groups; ++turn) {
            const Index column = (last_panel_first ? groups - 1 - turn : turn) * width;
            multiply_row(c[0] + column, a[0], b.panel(column).data, addend.data ? addend[0] + column : nullptr, b.rows);
        }
        b = {b.data + done * b.rows, b.rows, b.columns - done};
        c.data += done;
        if (addend.data) addend.data += done;
    }
    const Index panels = divide_up(b.columns, panel_width<T>);
    const Index depth_blocks = a.rows > tile_rows ? std::max<Index>(1, divide_up(b.rows, block_depth)) : 1;
    const Index depth_step = divide_up(b.rows, depth_blocks);
    const auto first_column = [&](Index turn) {
        return (last_panel_first ? panels - 1 - turn : turn) * panel_width<T>;
    };
    for (Index top = 0; top < a.rows; top += block_rows) {
        const Index height = std::min(block_rows, a.rows - top), tiles = divide_up(height, tile_rows);
        const Index short_tile = height / tiles, tall_tiles = height % tiles;
        Index k = 0;
        do {
            const Matrix<T> start = k ? c : addend;
            const Index depth = std::min(depth_step, b.rows - k);
            for (Index turn = 0; turn < panels; ++turn) {
                const Index column = first_column(turn);
                const Matrix<T> panel = b.panel(column);
                const T* next = turn + 1 < panels ? b.panel(first_column(turn + 1))[k] : panel[k];
                for (Index i = 0, row = top; i < tiles; ++i) {
                    const Index rows = short_tile + (i < tall_tiles);
                    const char* upcoming = (const char*)(next + std::min<Index>(i, 3) * depth * panel.stride / 4);
                    functions[(rows - 1) * tile_vectors + panel.stride / lanes<T> - 1](
                        {a[row] + k, panel[k], start.data ? start[row] + column : nullptr, c[row] + column,
                         a.stride, start.stride, c.stride, depth, panel.columns, upcoming});
                    row += rows;
                }
            }
        } while ((k += depth_step) < b.rows);
    }
}

}  // namespace
