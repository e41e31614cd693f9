// The gate maths of each cell and its derivatives, for one sequence and one thread's units.
#pragma once

#include "activations.h"
#include "matmul.h"
#include "operations.h"

namespace {

// Up to a vector of units, in a row that has one slot per gate.
template <class T>
struct Slots {
    T* first;
    Index stride, count;

    GV_INLINE Vec<T> get(Index slot = 0) const { return load(first + slot * stride, count); }
    GV_INLINE void set(Index slot, Vec<T> value) const { store(first + slot * stride, value, count); }
};

// Every pointer is at the thread's first unit; `saved` and `peephole` may be null.
template <class T>
struct CellRow {
    Index units, hidden;
    T* work;  // forward: the pre-activations; backward: their derivatives
    T *saved, *peephole;
    T *h, *c;  // the state, or its gradient, updated in place
    T* output;  // forward: the new h; backward: its whole gradient
    Index ahead;  // from `saved` to a row that comes soon, in bytes

    // Saved rows are out of cache, and their slots too short for the processor to fetch them early itself.
    template <int slots_to_prefetch = 0, class Body>
    GV_INLINE void for_each_vector(Body body) const {
        const CellRow row = *this;
        const auto at = [&](Index j, Index count) __attribute__((always_inline)) {
            const auto slots = [&](T* data, Index stride) { return Slots<T>{data ? data + j : data, stride, count}; };
            for (int slot = 0; slot < slots_to_prefetch && row.saved; ++slot)
                prefetch(row.saved + slot * row.hidden + j, 1, row.ahead);
            body(Slots<T>{row.work + j, row.units, count}, slots(row.saved, row.hidden),
                 slots(row.peephole, row.hidden), slots(row.h, 0), slots(row.c, 0), slots(row.output, 0));
        };
        Index j = 0;
        for (; j + lanes<T> <= row.units; j += lanes<T>) at(j, lanes<T>);
        if (j < row.units) at(j, row.units - j);
    }
};

#define GV_CELL_BODY \
    [&]([[maybe_unused]] Slots<T> work, [[maybe_unused]] Slots<T> saved, [[maybe_unused]] Slots<T> peephole, \
        [[maybe_unused]] Slots<T> h, [[maybe_unused]] Slots<T> c, [[maybe_unused]] Slots<T> output) \
        __attribute__((always_inline))

// Saves i, f, z, o and the c that it received. Two loops, because one would be a single long chain of
// dependent operations.
template <class T>
void lstm_forward(const CellRow<T>& row) {
    row.template for_each_vector<6>(GV_CELL_BODY {
        const Vec<T> before = c.get();
        Vec<T> i = work.get(0), f = work.get(1);
        if (peephole.first) i += peephole.get(0) * before, f += peephole.get(1) * before;
        i = sigmoid(i), f = sigmoid(f);
        const Vec<T> z = tanh(work.get(2));
        c.set(0, f * before + i * z);
        if (saved.first) saved.set(0, i), saved.set(1, f), saved.set(2, z), saved.set(4, before);
    });
    row.for_each_vector(GV_CELL_BODY {
        const Vec<T> after = c.get();
        const Vec<T> o = sigmoid(peephole.first ? work.get(3) + peephole.get(2) * after : work.get(3));
        output.set(0, o * tanh(after));
        if (saved.first) saved.set(3, o);
    });
}

// The raw derivatives. The one of c takes the raw derivative of the output gate, as in Graves's rnnlib.
// Leaves the unprojected output in `output`, for the gradient of the projection.
template <class T>
void lstm_backward(const CellRow<T>& row) {
    row.template for_each_vector<5>(GV_CELL_BODY {
        const Vec<T> i = saved.get(0), f = saved.get(1), z = saved.get(2), o = saved.get(3), before = saved.get(4);
        const Vec<T> squashed = tanh(f * before + i * z), dh = output.get();
        const Vec<T> d_o = dh * squashed * ((1 - o) * o);
        Vec<T> dc = c.get() + dh * o * (1 - squashed * squashed);
        if (peephole.first) dc += peephole.get(2) * d_o;
        work.set(0, dc * z * ((1 - i) * i));
        work.set(1, dc * before * ((1 - f) * f));
        work.set(2, dc * i * (1 - z * z));
        work.set(3, d_o);
        c.set(0, dc * f);
        output.set(0, o * squashed);
    });
}

// After the rules. Three more slots take this row's terms of the peepholes' gradient.
template <class T>
void peephole_backward(const CellRow<T>& row) {
    row.for_each_vector(GV_CELL_BODY {
        const Vec<T> d_i = work.get(0), d_f = work.get(1), before = saved.get(4);
        c.set(0, c.get() + peephole.get(0) * d_i + peephole.get(1) * d_f);
        work.set(4, d_i * before);
        work.set(5, d_f * before);
        work.set(6, work.get(3) * (saved.get(1) * before + saved.get(0) * saved.get(2)));
    });
}

// Saves r, z, n and the state's term of the candidate.
template <class T>
void gru_forward(const CellRow<T>& row) {
    row.template for_each_vector<5>(GV_CELL_BODY {
        const Vec<T> r = sigmoid(work.get(1)), from_state = work.get(3);
        work.set(0, work.get(0) + r * from_state);
        if (saved.first) saved.set(0, r), saved.set(3, from_state);
    });
    row.for_each_vector(GV_CELL_BODY {
        const Vec<T> z = sigmoid(work.get(2)), n = tanh(work.get(0));
        output.set(0, (1 - z) * n + z * h.get());
        if (saved.first) saved.set(1, z), saved.set(2, n);
    });
}

// Leaves in `h` the part of its gradient that passes no gate.
template <class T>
void gru_backward(const CellRow<T>& row) {
    row.template for_each_vector<5>(GV_CELL_BODY {
        const Vec<T> r = saved.get(0), z = saved.get(1), n = saved.get(2), dh = output.get();
        const Vec<T> d_n = dh * (1 - z) * (1 - n * n);
        work.set(0, d_n);
        work.set(1, d_n * saved.get(3) * ((1 - r) * r));
        work.set(2, dh * (saved.get(4) - n) * ((1 - z) * z));
        h.set(0, dh * z);
    });
}

// After the rules: the candidate's derivative reaches the state through the reset gate.
template <class T>
void gru_reset_backward(const CellRow<T>& row) {
    row.for_each_vector(GV_CELL_BODY { work.set(3, work.get(0) * saved.get(0)); });
}

template <class T, bool relu>
void rnn_forward(const CellRow<T>& row) {
    row.template for_each_vector<2>(GV_CELL_BODY {
        const Vec<T> after = relu ? at_least(work.get(), Vec<T>{}) : tanh(work.get());
        output.set(0, after);
        if (saved.first) saved.set(0, after);
    });
}

template <class T, bool relu>
void rnn_backward(const CellRow<T>& row) {
    row.template for_each_vector<1>(GV_CELL_BODY {
        const Vec<T> after = saved.get(), dh = output.get();
        work.set(0, relu ? (after <= 0 ? Vec<T>{} : dh) : dh * (1 - after * after));
    });
}

#undef GV_CELL_BODY

template <class T>
auto cell_function(Cell cell, bool backward) -> void (*)(const CellRow<T>&) {
    switch (cell) {
        case Cell::LSTM: return backward ? lstm_backward<T> : lstm_forward<T>;
        case Cell::GRU: return backward ? gru_backward<T> : gru_forward<T>;
        case Cell::RNN_TANH: return backward ? rnn_backward<T, false> : rnn_forward<T, false>;
        case Cell::RNN_RELU: return backward ? rnn_backward<T, true> : rnn_forward<T, true>;
    }
    return nullptr;
}
}  // namespace
