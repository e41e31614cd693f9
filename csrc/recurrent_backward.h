// The time loop, backward, with the clips inside it.
//
// A thread keeps the derivatives of its own gates to itself. It multiplies them by its own rows of the
// weights, and the unit groups add up those partial gradients of the state and of the input.
#pragma once

#include "recurrent_cells.h"
#include "recurrent_clip.h"
#include "recurrent_worker.h"

namespace {

template <class T>
class Backward : public Worker<T> {
    using Base = Worker<T>;
    using Base::scan, Base::units, Base::outputs, Base::batch, Base::capacity, Base::gate_columns;
    using Base::state_column, Base::take_matrix, Base::take_packed, Base::rows_of, Base::state_of, Base::whole;

    const bool projected = scan.weight_hr, has_c = scan.cell == Cell::lstm;
    const bool observed = scan.trace || scan.gate_clip.kind || scan.state_clip.kind;
    const Index most_rows = this->largest_share(scan.batch);
    const Index work_columns = gate_columns + state_column + (scan.peephole ? 3 * units.count : 0);

    enum Weight { ih, hh, bias_ih, bias_hh, hr, peepholes, weight_count };
    const Index height = scan.gates() * scan.hidden;
    const std::array<Matrix<T>, weight_count> results{
        whole(scan.grad_weight_ih, height, scan.inputs), whole(scan.grad_weight_hh, height, scan.outputs),
        whole(scan.grad_bias_ih, 1, height), whole(scan.grad_bias_hh, 1, height),
        whole(scan.grad_weight_hr, scan.outputs, scan.hidden), whole(scan.grad_peephole, 3, scan.hidden)};

    // Read by other threads. What is written at every step has two halves, used in turn, so that a thread
    // can go on while another still reads.
    const Matrix<T> partial_dh = take_matrix(2 * most_rows, scan.outputs);
    const Matrix<T> partial_dx = take_matrix(scan.grad_input ? capacity : 0, scan.inputs);
    const Matrix<T> gathered = take_matrix(projected ? most_rows : 0, scan.outputs);
    Norm* const partial_norms = this->template take<Norm>(4 * (most_rows + 1));
    Observation* const observations = this->template take<Observation>(observed ? 2 * scan.steps : 0);
    const std::array<T*, weight_count> copies = take_copies();

    const Packed<T> weight_ih = take_packed(scan.grad_input ? gate_columns : 0, scan.inputs);
    const Packed<T> weight_hh = take_packed(gate_columns, scan.outputs);
    const Packed<T> weight_hr = take_packed(projected ? scan.outputs : 0, units.count);
    const Matrix<T> work = take_matrix(capacity, work_columns);
    const Matrix<T> sums = take_matrix(2, work_columns);
    // dh and dc side by side.
    const Matrix<T> carried = take_matrix(batch, outputs.count + (has_c ? units.count : 0));
    // The gradient of each cell's output, which an LSTM replaces by that output.
    const Matrix<T> cell_output = take_matrix(projected ? capacity : batch, units.count);
    const Matrix<T> projected_dh = take_matrix(projected ? capacity : 0, scan.outputs);
    const Matrix<T> transposed = take_matrix(std::max(units.count, projected ? scan.outputs : 0), capacity);
    T* const packed_input = take_packed(capacity, scan.inputs).data;
    T* const packed_h = take_packed(capacity, std::max(scan.outputs, units.count)).data;
    Chunk chunk = this->take_chunk();

  public:
    Backward(Scan& call, Shared& shared, int rank) : Base(call, shared, rank) {}

    void run() {
        pack_weights();
        std::fill_n(sums.data, work_columns, T(0));
        if (observed) std::fill_n(observations, 2 * scan.steps, Observation{});
        std::fill_n(carried.data, batch * carried.stride, T(0));
        copy(dh(batch), state_of(scan.h_in, scan.outputs, outputs));
        copy(dc(batch), state_of(scan.c_in, scan.hidden, units));
        for (bool first = true; this->advance(chunk); first = false) {
            for (Index i = 0; i < chunk.step_count; ++i) run_step(chunk.steps[i]);
            if (scan.grad_input) input_gradient();
            weight_gradients(first);
        }
        copy(state_of(scan.h_out, scan.outputs, outputs), dh(batch));
        copy(state_of(scan.c_out, scan.hidden, units), dc(batch));
        write_sums();
        this->meet_all();
        if (scan.row_groups > 1) add_row_groups();
        if (observed && this->rank == 0) report();
    }

  private:
    Matrix<T> dh(Index rows) const { return carried.row_range(0, rows).column_range(0, outputs.count); }
    Matrix<T> dc(Index rows) const {
        return carried.row_range(0, rows).column_range(outputs.count, carried.columns - outputs.count);
    }

    void pack_weights() {
        weight_ih.pack_rows([&](Index k) { return (T*)scan.weight_ih + this->input_weight_row(k) * scan.inputs; });
        weight_hh.pack_rows([&](Index k) { return (T*)scan.weight_hh + this->state_weight_row(k) * scan.outputs; });
        weight_hr.pack_rows([&](Index k) { return (T*)scan.weight_hr + k * scan.hidden + units.first; });
    }

    void run_step(const Step& step) {
        static constexpr std::array cells{lstm_backward<T>, gru_backward<T>, rnn_backward<T, false>,
                                          rnn_backward<T, true>};
        const Matrix<T> gates = work.row_range(step.offset, step.rows);
        const Matrix<T> saved = rows_of(scan.saved, scan.saved_width(), scan.saved_width(), step);
        const Matrix<T> arriving = output_gradient(step);
        T* const peephole = scan.peephole ? (T*)scan.peephole + units.first : nullptr;
        const auto for_each_row = [&](auto cell) {
            for (Index turn = 0; turn < step.rows; ++turn) {
                const Index i = this->row_at(turn, step);
                cell({units.count, scan.hidden, gates[i], saved[i] + units.first, peephole, carried[i],
                      carried[i] + outputs.count, arriving[i], this->bytes_ahead(saved)});
            }
        };

        for_each_row(cells[Index(scan.cell)]);
        if (observed) observe(gates.column_range(0, gate_columns), scan.gate_clip, observations[2 * step.time]);
        if (peephole) for_each_row(peephole_backward<T>);
        if (scan.cell == Cell::gru) for_each_row(gru_reset_backward<T>);

        const Matrix<T> partial = partial_dh.row_range(step.time % 2 * most_rows, step.rows);
        multiply(partial, gates.column_range(state_column, gate_columns), weight_hh, {}, step.time % 2);
        this->meet_unit_groups();
        for (Index i = 0; i < step.rows; ++i)
            add_partials(carried[i], partial, i, outputs, scan.cell == Cell::gru);

        if (observed) observe(carried.row_range(0, step.rows), scan.state_clip, observations[2 * step.time + 1]);
        if (scan.state_clip.kind == Clip::norm) clip_state_norm(step);
    }

    // What reaches the cells' outputs: from the layer above and from the next step.
    Matrix<T> output_gradient(const Step& step) {
        const Matrix<T> above = rows_of(scan.output, scan.outputs, scan.output_stride, step);
        const Matrix<T> all = this->of_unit_group(0, gathered).row_range(0, step.rows);
        for (Index turn = 0; turn < step.rows; ++turn) {
            const Index i = this->row_at(turn, step);
            const T* const from_above = above[i] + outputs.first;
            add(projected ? all[i] + outputs.first : cell_output[i], carried[i], from_above, outputs.count);
            prefetch(from_above, outputs.count, this->bytes_ahead(above));
        }
        if (!projected) return cell_output;
        this->meet_unit_groups();
        const Matrix<T> kept = projected_dh.row_range(step.offset, step.rows);
        copy(kept, all);
        multiply(cell_output.row_range(step.offset, step.rows), kept, weight_hr);
        return cell_output.row_range(step.offset, step.rows);
    }

    void add_partials(T* to, Matrix<T> partial, Index row, Range columns, bool accumulate) const {
        for (Index group = 0; group < scan.unit_groups; ++group) {
            const T* from = this->of_unit_group(group, partial)[row] + columns.first;
            if (group || accumulate) add(to, to, from, columns.count);
            else copy(to, from, columns.count);
        }
    }

    void observe(Matrix<T> block, const Clip& clip, Observation& observation) const {
        if (scan.trace) observation.raw = measure(block, 2);
        if (clip.kind == Clip::value) clip_values<T>(block, clip.low, clip.high, clip.keep_nonfinite, observation);
    }

    void clip_state_norm(const Step& step) {
        const Clip& clip = scan.state_clip;
        const Index tensors = clip.per_tensor && has_c ? 2 : 1;
        const Index count = (clip.per_sample ? step.rows : 1) * tensors;
        const auto part = [&](Index index) {
            const Matrix<T> block =
                tensors == 1 ? carried.row_range(0, step.rows) : index % 2 ? dc(step.rows) : dh(step.rows);
            return clip.per_sample ? block.row_range(index / tensors, 1) : block;
        };
        Norm* const own = partial_norms + step.time % 2 * 2 * (most_rows + 1);
        for (Index i = 0; i < count; ++i) own[i] = measure(part(i), clip.order);
        if (clip.per_sample) this->meet_unit_groups();
        else this->meet_all();
        const Range threads =
            clip.per_sample ? Range{this->rank - this->unit_group, scan.unit_groups} : Range{0, scan.threads()};
        for (Index i = 0; i < count; ++i) {
            Norm norm;
            for (Index j = 0; j < threads.count; ++j)
                norm.include(this->of_thread(threads.first + j, own)[i], clip.order);
            clip_norm(part(i), norm, clip.high, clip.order, observations[2 * step.time + 1]);
        }
    }

    void input_gradient() {
        multiply(partial_dx, work.row_range(0, chunk.rows), weight_ih);
        this->meet_unit_groups();
        const Matrix<T> dx = whole(scan.grad_input, scan.rows, scan.inputs);
        const Range rows = this->share(chunk.rows);
        for (Index i = rows.first; i < rows.first + rows.count; ++i)
            add_partials(dx[chunk.source_rows[i]], partial_dx, i, {0, scan.inputs}, false);
    }

    // Where this row group adds up a gradient: the first in the result, the others in a copy.
    Matrix<T> gradient(Weight weight, Index row_group) const {
        Matrix<T> matrix = results[weight];
        if (row_group) matrix.data = this->of_thread(row_group * scan.unit_groups, copies[weight]);
        return matrix;
    }
    Matrix<T> gradient(Weight weight) const { return gradient(weight, this->row_group); }

    std::array<T*, weight_count> take_copies() {
        std::array<T*, weight_count> taken;
        for (int i = 0; i < weight_count; ++i) {
            const bool needed = scan.row_groups > 1 && results[i].data;
            taken[i] = this->template take<T>(needed ? results[i].rows * results[i].columns : 0);
        }
        return taken;
    }

    void add_row_groups() {
        const Team team{this->rank, scan.threads()};
        for (int i = 0; i < weight_count; ++i) {
            const Index size = results[i].rows * results[i].columns, first = team.begin(size);
            for (Index group = 1; group < scan.row_groups && results[i].data; ++group) {
                T* const to = results[i].data + first;
                add(to, to, gradient(Weight(i), group).data + first, team.end(size) - first);
            }
        }
    }

    void weight_gradients(bool first) {
        const Matrix<T> input = whole(scan.input, scan.rows, scan.inputs);
        const Matrix<T> saved = whole(scan.saved, scan.rows, scan.saved_width());
        const Packed<T> x{packed_input, chunk.rows, scan.inputs}, h{packed_h, chunk.rows, scan.outputs};
        if (scan.grad_weight_ih) x.pack_rows([&](Index k) { return input[chunk.source_rows[k]]; });
        if (scan.grad_weight_hh)
            h.pack_rows([&](Index k) { return saved[chunk.source_rows[k]] + scan.saved_slots() * scan.hidden; });
        const auto transposition = [&](Matrix<T> source) {
            const Matrix<T> result{transposed.data, source.columns, chunk.rows, transposed.stride};
            transpose(result, [&](Index k) { return source[k]; });
            return result;
        };
        const auto accumulate = [&](Matrix<T> to, Matrix<T> a, Packed<T> b) {
            multiply(to, a, b, first ? Matrix<T>{} : to);
        };
        for (Index j = 0; j < gate_columns + state_column && (scan.grad_weight_ih || scan.grad_weight_hh);
             j += units.count) {
            const Matrix<T> slot = transposition(work.column_range(j, units.count));
            if (scan.grad_weight_ih && j < gate_columns)
                accumulate(gradient(ih).row_range(this->input_weight_row(j), units.count), slot, x);
            if (scan.grad_weight_hh && j >= state_column)
                accumulate(gradient(hh).row_range(this->state_weight_row(j - state_column), units.count), slot, h);
        }
        if (scan.grad_weight_hr) {
            const Packed<T> unprojected{packed_h, chunk.rows, units.count};
            unprojected.pack_rows([&](Index k) { return cell_output[k]; });
            accumulate(gradient(hr).column_range(units.first, units.count), transposition(projected_dh), unprojected);
        }
        // A sum per chunk first, so that rounding errors do not grow with the length of the sequence.
        std::fill_n(sums[1], work_columns, T(0));
        for (Index i = 0; i < chunk.rows; ++i) add(sums[1], sums[1], work[i], work_columns);
        add(sums[0], sums[0], sums[1], work_columns);
    }

    void write_sums() {
        const auto write = [&](Weight weight, Index at, Index column) {
            if (results[weight].data) copy(gradient(weight).data + at, sums.data + column, units.count);
        };
        for (Index j = 0; j < gate_columns; j += units.count) {
            write(bias_ih, this->input_weight_row(j), j);
            write(bias_hh, this->state_weight_row(j), state_column + j);
        }
        for (Index j = 0; j < 3 * units.count; j += units.count)
            write(peepholes, this->state_weight_row(j), gate_columns + j);
    }

    void report() {
        const Index widths[] = {scan.gates() * scan.hidden, scan.outputs + (has_c ? scan.hidden : 0)};
        for (Index i = 0; i < 2 * scan.steps; ++i) {
            const Index time = i / 2, place = i % 2;
            Observation all;
            for (int thread = 0; thread < scan.threads(); ++thread) {
                const Observation& one = this->of_thread(thread, observations)[i];
                all.raw.include(one.raw, 2);
                all.compared.include(one.compared, 1);
                all.changed += one.changed;
            }
            scan.acted[place] += all.changed > 0;
            if (time == (scan.reverse ? scan.steps - 1 : 0)) scan.compared[place] = all.compared.largest;
            if (!scan.trace) continue;
            scan.trace[2 * i] = all.raw.value(2);
            scan.trace[2 * i + 1] = double(all.changed) / std::max<Index>(1, this->live_rows(time) * widths[place]);
        }
    }
};

}  // namespace
