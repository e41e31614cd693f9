// Runs one compiled step of a scan again and again: the kernels that Inductor made, with matrix products and copies
// between them. kernels/cpu/tape.py writes the table of words, and has checked every size and address.

#include "matmul.h"

namespace {

enum Instruction : Index { call_kernel, copy_bytes, product };
constexpr int most_arguments = 128;
constexpr Index work_per_thread = 1 << 17;  // multiply-adds, below which waking a thread costs more than it saves

// An operand is two words: its address at step 0, and the bytes by which that moves from one step to the next.
struct Operand {
    Index start, advance;

    template <class T = char>
    T* at(Index step) const { return reinterpret_cast<T*>(start + step * advance); }
};

struct Batch {
    Operand data;
    Index batch_stride, row_stride, column_stride;

    template <class T>
    T* at(Index step, Index matrix) const { return data.at<T>(step) + matrix * batch_stride; }
};

// c = addend + a b. One of the two strides of `a` and of `b` is 1, and the column stride of the others.
struct Product {
    Index is_double, b_is_constant, matrices, rows, depth, columns;
    Batch c, a, b, addend;
    Operand packed;  // room for `b`, in panels
    Batch a_by_rows;  // `a` itself, or room for it if it lies by columns
};

struct Copy {
    Operand to, from;
    Index bytes;
};

template <std::size_t... i>
void call_with(Index kernel, [[maybe_unused]] const Operand* operands, [[maybe_unused]] Index step) {
    reinterpret_cast<void (*)(decltype(i, (char*)nullptr)...)>(kernel)(operands[i].at(step)...);
}

template <std::size_t... i>
constexpr auto caller(std::index_sequence<i...>) { return &call_with<i...>; }

// Arguments beyond those that a kernel takes are ignored by every C calling convention in which the caller pops them.
constexpr std::array callers{caller(std::make_index_sequence<most_arguments / 4>{}),
                             caller(std::make_index_sequence<most_arguments>{})};

template <class T>
void pack(const Packed<T>& to, const T* from, const Batch& b) {
    if (b.column_stride == 1) return to.pack_rows([&](Index k) { return from + k * b.row_stride; });
    to.pack_columns([&](Index j) { return from + j * b.column_stride; });
}

template <class T>
void run_product(const Product& p, Index step, bool is_first, int threads) {
    const Index panels = divide_up(p.columns, panel_width<T>), parts = p.matrices * panels;
    const Index work = p.matrices * std::max<Index>(p.rows, 4) * p.depth * p.columns;
    for (Index matrix = 0; p.a.column_stride != 1 && matrix < p.matrices; ++matrix)
        transpose<T>({p.a_by_rows.at<T>(step, matrix), p.rows, p.depth, p.a_by_rows.row_stride},
                     [&](Index k) { return p.a.at<T>(step, matrix) + k * p.a.column_stride; });
    in_parallel(std::min<Index>({threads, parts, work / work_per_thread}), [&](Team team) {
        // A thread has the same panels at every step, so they stay in its cache.
        for (Index part = team.begin(parts), end = team.end(parts); part < end;) {
            const Index matrix = part / panels, panel = part % panels, count = std::min(panels - panel, end - part);
            const Index first = panel * panel_width<T>, width = std::min(count * panel_width<T>, p.columns - first);
            T* const room = p.packed.at<T>(0) + matrix * Packed<T>::size(p.depth, p.columns) + first * p.depth;
            const Packed<T> b{room, p.depth, width};
            if (is_first || !p.b_is_constant) pack(b, p.b.at<T>(step, matrix) + first * p.b.column_stride, p.b);
            T* const addend = p.addend.data.start ? p.addend.at<T>(step, matrix) + first : nullptr;
            multiply<T>({p.c.at<T>(step, matrix) + first, p.rows, width, p.c.row_stride},
                        {p.a_by_rows.at<T>(step, matrix), p.rows, p.depth, p.a_by_rows.row_stride}, b,
                        {addend, p.rows, width, p.addend.row_stride}, step % 2);
            part += count;
        }
    });
}

void run_step(const Index* word, const Index* end, Index step, bool is_first, int threads) {
    while (word < end) {
        const Index instruction = *word++, length = *word++;
        if (instruction == call_kernel) {
            callers[length > 1 + most_arguments / 2](word[0], reinterpret_cast<const Operand*>(word + 1), step);
        } else if (instruction == copy_bytes) {
            const Copy& c = *reinterpret_cast<const Copy*>(word);
            std::memcpy(c.to.at(step), c.from.at(step), c.bytes);
        } else {
            const Product& p = *reinterpret_cast<const Product*>(word);
            (p.is_double ? run_product<double> : run_product<float>)(p, step, is_first, threads);
        }
        word += length;
    }
}

}  // namespace

// Each instruction is its code, the number of words that follow, and those words. Returns 1 if a kernel threw, as
// one does for an index out of range.
GV_EXPORT int GV_NAME(run_tape)(const Index* words, Index count, Index steps, int is_descending, int threads) {
    try {
        for (Index done = 0; done < steps; ++done)
            run_step(words, words + count, is_descending ? steps - 1 - done : done, done == 0, threads);
    } catch (...) {
        return 1;
    }
    return 0;
}
