// One direction of one recurrent layer, and each thread's part of it.
//
// The threads form a grid. A unit group owns a range of hidden units with their weights, which thus stay in
// its cache; a row group owns every n-th sequence of the batch. Unit groups wait for each other once
// per step, and row groups only for a norm over the whole batch.
#pragma once

#include <sched.h>

#include <atomic>

#include "recurrent_rules.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

namespace {

// It mirrors `_Scan` in gradvalve/kernels/cpu/recurrent.py.
struct Scan {
    Cell cell;
    Index gates, saved_slots;  // A row of `saved` has this many vectors of hidden units, then the step's first h.
    Index is_double, is_backward, reverse;
    Index steps, batch, rows, inputs, hidden, outputs;
    Index unit_groups, row_groups, output_stride;
    Index gate_rules, state_rules, keep_nonfinite;
    Rule* rules;               // those of the gates, then those of the state
    const Index* batch_sizes;  // null when every sequence is full length
    // Null, or a flag for each row: the step starts from zeros, and what it sends back to its state is dropped.
    const std::uint8_t* restarts;
    void *input, *weight_ih, *weight_hh, *bias_ih, *bias_hh, *weight_hr, *peephole;
    // Forward: the first state, the last state and the output. Backward: the gradients of the last state
    // (null for zeros), of the first state (null if not wanted) and of the output.
    void *h_in, *c_in, *h_out, *c_out, *output;
    void* saved;  // null in inference
    // Null where not wanted.
    void *grad_input, *grad_weight_ih, *grad_weight_hh, *grad_bias_ih, *grad_bias_hh, *grad_weight_hr;
    void* grad_peephole;
    double* trace;  // null unless recording: for each step and place, the raw norm and the share changed
    void* workspace;

    int threads() const { return unit_groups * row_groups; }
    Index saved_width() const { return saved_slots * hidden + outputs; }
};

// Denormal numbers cost up to a hundred times more, and vanishing gradients are full of them.
class FlushDenormals {
#if defined(__x86_64__)
    static constexpr std::uint64_t flush = 0x8040;
    static std::uint64_t get() { return _mm_getcsr(); }
    static void set(std::uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
    static constexpr std::uint64_t flush = 1 << 24;
    static std::uint64_t get() {
        std::uint64_t mode;
        asm volatile("mrs %0, fpcr" : "=r"(mode));
        return mode;
    }
    static void set(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
    static constexpr std::uint64_t flush = 0;
    static std::uint64_t get() { return 0; }
    static void set(std::uint64_t) {}
#endif
    const std::uint64_t before = get();

  public:
    FlushDenormals() { set(before | flush); }
    ~FlushDenormals() { set(before); }
};

// What the threads of one call share. OpenMP's own barrier makes a system call every time.
struct Shared {
    std::uintptr_t workspace = 0;
    Index bytes_per_thread = 0;
    alignas(128) std::atomic<Index> arrivals{0};
};

struct Range {
    Index first, count;
};

// A thread's live rows at one timestep.
struct Step {
    Index time, first_row, rows;
    Index offset;  // of the first one, in the chunk's buffers
};

// Consecutive steps whose input projection, or weight gradients, are one large matrix product.
struct Chunk {
    Step* steps;
    Index* source_rows;
    Index step_count, rows;
};

template <class T>
class Worker {
  public:
    Index bytes_needed() const { return used; }

  protected:
    Scan& scan;
    const int rank, unit_group, row_group;
    const Range units, outputs;
    const Index batch;     // this thread's sequences
    const Index capacity;  // of a chunk, in rows
    // A work row has a slot for each gate. A GRU's has the candidate twice, around the other two: as the
    // input sees it and as the state does. Either product then covers three adjacent slots.
    const Index gate_columns, state_column;
    const bool descending = scan.reverse != scan.is_backward;
    Index barriers = 0;  // passed so far
    Worker(Scan& scan, Shared& shared, int rank)
        : scan(scan), rank(rank), unit_group(rank % scan.unit_groups), row_group(rank / scan.unit_groups),
          units(share(scan.hidden)), outputs(share(scan.outputs)), batch(own_rows(scan.batch)),
          capacity(std::max<Index>({1, largest_share(scan.batch), balanced_chunk()})),
          gate_columns(scan.gates * units.count), state_column(scan.cell == Cell::GRU ? units.count : 0),
          shared(shared) {}

    Range share(Index count) const {
        const Team team{unit_group, int(scan.unit_groups)};
        return {team.begin(count), team.end(count) - team.begin(count)};
    }

    // The row of weight_ih or weight_hh behind a column of the respective product.
    Index state_weight_row(Index column) const {
        return column / units.count * scan.hidden + units.first + column % units.count;
    }
    Index input_weight_row(Index column) const {
        return state_weight_row((column + gate_columns - state_column) % gate_columns);
    }

    static Matrix<T> whole(void* data, Index rows, Index columns) {
        return {static_cast<T*>(data), rows, columns, columns};
    }
    // This thread's rows of a buffer with a row per sequence, or per sequence and step.
    Matrix<T> rows_of(void* data, Index columns, Index stride, const Step& step) const {
        if (!data || !step.rows) return {};
        return {static_cast<T*>(data) + step.first_row * stride, step.rows, columns, stride * scan.row_groups};
    }
    Matrix<T> state_of(void* data, Index width, Range columns) const {
        const Matrix<T> rows = rows_of(data, width, width, {0, row_group, batch, 0});
        return rows.data ? rows.column_range(columns.first, columns.count) : rows;
    }

    template <class Item>
    Item* take(Index count) {
        const std::uintptr_t address = shared.workspace + rank * shared.bytes_per_thread + used;
        used += round_up(count * sizeof(Item), cache_line);
#if defined(__SANITIZE_ADDRESS__)  // A guard after each buffer, since all are one allocation.
        if (shared.workspace) ASAN_POISON_MEMORY_REGION((char*)address + round_up(count * sizeof(Item), 8), 256);
        used += 256;
#endif
        return reinterpret_cast<Item*>(address);
    }
    // An odd number of cache lines per row spreads the rows over the cache's sets.
    Matrix<T> take_matrix(Index rows, Index columns) {
        constexpr Index line = cache_line / sizeof(T);
        const Index stride = (divide_up(columns, line) | 1) * line;
        return {take<T>(rows * stride), rows, columns, stride};
    }
    Packed<T> take_packed(Index rows, Index columns) {
        return {take<T>(Packed<T>::size(rows, columns)), rows, columns};
    }
    Chunk take_chunk() { return {take<Step>(capacity), take<Index>(capacity), 0, 0}; }

    // Another thread's copy of a buffer. Such buffers are taken first, with the same size in every thread.
    template <class Item>
    Item* of_thread(Index other, Item* own) const {
        return reinterpret_cast<Item*>(reinterpret_cast<char*>(own) + (other - rank) * shared.bytes_per_thread);
    }
    Matrix<T> of_unit_group(Index group, Matrix<T> own) const {
        own.data = of_thread(rank - unit_group + group, own.data);
        return own;
    }
    Index largest_share(Index live) const { return divide_up(live, scan.row_groups); }
    Index own_rows(Index live, Index group) const { return largest_share(std::max<Index>(0, live - group)); }
    Index own_rows(Index live) const { return own_rows(live, row_group); }
    Index live_rows(Index time) const { return scan.batch_sizes ? scan.batch_sizes[time] : scan.batch; }

    // Zeros the rows of the state, or of its gradient, whose sequences restart at this step.
    void clear_restarting(Matrix<T> state, const Step& step) const {
        if (!scan.restarts) return;
        for (Index i = 0; i < step.rows; ++i)
            if (scan.restarts[step.first_row + i * scan.row_groups]) std::fill_n(state[i], state.columns, T(0));
    }

    // Rows go the same way as time, so that the long buffers are visited in one sweep.
    Index row_at(Index turn, const Step& step) const { return descending ? step.rows - 1 - turn : turn; }
    Index bytes_ahead(Matrix<T> rows) const {
        return (descending ? -1 : 1) * (units.count < 128 ? 2 : 1) * rows.stride * Index(sizeof(T));
    }

    void barrier() {
        const Index everyone = ++barriers * scan.threads();
        shared.arrivals.fetch_add(1, std::memory_order_acq_rel);
        for (int spins = 0; shared.arrivals.load(std::memory_order_acquire) < everyone;) {
            // A long wait means that the other thread has no core: offer it this one.
            if (spins < 1000) ++spins;
            else sched_yield();
#if defined(__x86_64__)
            _mm_pause();
#endif
        }
    }
    void unit_group_barrier() {
        if (scan.unit_groups > 1) barrier();
    }

    // Fills the chunk with the next steps; false at the end. Every thread cuts at the same steps.
    bool advance(Chunk& chunk) {
        chunk.step_count = chunk.rows = 0;
        for (Index filled = 0; steps_done < scan.steps; ++steps_done) {
            const Index time = descending ? scan.steps - 1 - steps_done : steps_done, live = live_rows(time);
            if ((filled += std::max<Index>(1, largest_share(live))) > capacity) break;
            const Index first = (descending ? scan.rows - rows_done - live : rows_done) + row_group;
            chunk.steps[chunk.step_count++] = {time, first, own_rows(live), chunk.rows};
            for (Index i = 0; i < own_rows(live); ++i) chunk.source_rows[chunk.rows++] = first + i * scan.row_groups;
            rows_done += live;
        }
        return chunk.step_count > 0;
    }

  private:
    Shared& shared;
    Index used = 0, steps_done = 0, rows_done = 0;

    // Chunks of equal length, since a short last one would cost a whole pass over the weights.
    Index balanced_chunk() const {
        // Short chunks stay in cache; but each is a pass over the weights' gradients, which may be far larger.
        const Index weights = scan.gates * scan.hidden * (scan.inputs + scan.outputs) / scan.unit_groups;
        const Index chunk_rows = weights * sizeof(T) > 4 << 20 ? 768 : 256;
        const Index per_step = std::max<Index>(1, largest_share(scan.batch));
        const Index chunks = std::max<Index>(1, (scan.steps * per_step + chunk_rows / 2) / chunk_rows);
        return divide_up(scan.steps, chunks) * per_step;
    }
};

}  // namespace
