// The time loop, backward, with the rules inside it.
//
// A thread keeps the derivatives of its own gates to itself. It multiplies them by its own rows of the
// weights, and the unit groups add up those partial gradients of the state and of the input.
#pragma once

#include "recurrent_cells.h"
#include "recurrent_worker.h"

namespace {

template <class T>
class Backward : public Worker<T> {
    using Base = Worker<T>;
    using Base::scan, Base::units, Base::outputs, Base::batch, Base::capacity, Base::gate_columns;
    using Base::state_column, Base::take_matrix, Base::take_packed, Base::rows_of, Base::state_of, Base::whole;

    const bool projected = scan.weight_hr, has_c = scan.cell == Cell::LSTM;
    const Index rule_count = scan.gate_rules + scan.state_rules;
    const bool keeps_raw = scan.trace || (scan.keep_nonfinite && rule_count);
    const Index most_rows = this->largest_share(scan.batch);
    const Index work_columns = gate_columns + state_column + (scan.peephole ? 3 * units.count : 0);

    enum Weight { ih, hh, bias_ih, bias_hh, hr, peepholes, weight_count };
    const Index height = scan.gates * scan.hidden;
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
    // What this thread saw: for each step and rule, for each rule in the latest step, and for each step and place.
    bool* const acted = this->template take<bool>(scan.steps * rule_count);
    double* const compared = this->template take<double>(rule_count);
    struct Traced {
        Norm raw;
        Index changed;
    };
    Traced* const traced = this->template take<Traced>(scan.trace ? 2 * scan.steps : 0);
    const std::array<T*, weight_count> copies = take_copies();

    const Packed<T> weight_ih = take_packed(scan.grad_input ? gate_columns : 0, scan.inputs);
    const Packed<T> weight_hh = take_packed(gate_columns, scan.outputs);
    const Packed<T> weight_hr = take_packed(projected ? scan.outputs : 0, units.count);
    const Matrix<T> work = take_matrix(capacity, work_columns);
    const Matrix<T> sums = take_matrix(2, work_columns);
    // dh and dc side by side.
    const Matrix<T> carried = take_matrix(batch, outputs.count + (has_c ? units.count : 0));
    // The gates' or the state's gradient as it was before the rules.
    const Matrix<T> raw = take_matrix(keeps_raw ? batch : 0, std::max(gate_columns, carried.columns));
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
        this->barrier();
        if (scan.row_groups > 1) add_row_groups();
        if (this->rank == 0) report();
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

        for_each_row(cell_function<T>(scan.cell, true));
        apply_rules(gates.column_range(0, gate_columns), step, false);
        if (peephole) for_each_row(peephole_backward<T>);
        if (scan.cell == Cell::GRU) for_each_row(gru_reset_backward<T>);

        const Matrix<T> partial = partial_dh.row_range(step.time % 2 * most_rows, step.rows);
        multiply(partial, gates.column_range(state_column, gate_columns), weight_hh, {}, step.time % 2);
        this->unit_group_barrier();
        for (Index i = 0; i < step.rows; ++i)
            add_partials(carried[i], partial, i, outputs, scan.cell == Cell::GRU);

        apply_rules(carried.row_range(0, step.rows), step, true);
        this->clear_restarting(carried, step);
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
        this->unit_group_barrier();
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

    void apply_rules(Matrix<T> block, const Step& step, bool on_state) {
        const Index first = on_state ? scan.gate_rules : 0, end = on_state ? rule_count : scan.gate_rules;
        const bool compares = keeps_raw && first < end;
        const Matrix<T> before = raw.row_range(0, block.rows).column_range(0, block.columns);
        Traced seen{scan.trace ? measure(block, 2) : Norm{}, 0};
        if (compares) copy(before, block);
        for (Index k = first; k < end; ++k) {
            const Rule& rule = scan.rules[k];
            acted[step.time * rule_count + k] = rule.code == Code::clip_norm
                                                    ? clip_by_norm(block, rule, on_state && has_c, compared[k])
                                                    : apply_elementwise(block, rule, compared[k] = 0);
        }
        if (compares) seen.changed = compare(block, before, scan.keep_nonfinite);
        if (scan.trace) traced[2 * step.time + on_state] = seen;
    }

    // Each thread measures its own block, and reads the others' measurements after a barrier.
    bool clip_by_norm(Matrix<T> block, const Rule& rule, bool is_h_and_c, double& largest_norm) {
        const auto [limit, order, per_sample, per_tensor] = rule.scalars;
        const Index tensors = per_tensor && is_h_and_c ? 2 : 1, count = (per_sample ? block.rows : 1) * tensors;
        const bool by_row = per_sample;
        const auto part = [&](Index index) {
            const Matrix<T> tensor = tensors == 1 ? block : index % 2 ? dc(block.rows) : dh(block.rows);
            return by_row ? tensor.row_range(index / tensors, 1) : tensor;
        };
        // Others can only be reading the half that was written before the last barrier.
        Norm* const own = partial_norms + this->barriers % 2 * 2 * (most_rows + 1);
        for (Index i = 0; i < count; ++i) own[i] = measure(part(i), order);
        by_row ? this->unit_group_barrier() : this->barrier();
        const Range threads =
            by_row ? Range{this->rank - this->unit_group, scan.unit_groups} : Range{0, scan.threads()};
        Norm largest;
        bool has_acted = false;
        for (Index i = 0; i < count; ++i) {
            Norm norm;
            for (Index j = 0; j < threads.count; ++j) norm.include(this->of_thread(threads.first + j, own)[i], order);
            largest.include({norm.value(order), 0}, 1);
            has_acted |= clip_norm(part(i), norm, limit, order);
        }
        largest_norm = largest.largest;
        return has_acted;
    }

    void input_gradient() {
        multiply(partial_dx, work.row_range(0, chunk.rows), weight_ih);
        this->unit_group_barrier();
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
            h.pack_rows([&](Index k) { return saved[chunk.source_rows[k]] + scan.saved_slots * scan.hidden; });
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

    // Puts together what all the threads saw.
    void report() {
        for (Index k = 0; k < rule_count; ++k) {
            Norm largest;
            for (int thread = 0; thread < scan.threads(); ++thread)
                largest.include({this->of_thread(thread, compared)[k], 0}, 1);
            scan.rules[k].compared = largest.largest;
        }
        for (Index i = 0; i < scan.steps * rule_count; ++i) {
            bool any = false;
            for (int thread = 0; thread < scan.threads(); ++thread) any |= this->of_thread(thread, acted)[i];
            scan.rules[i % rule_count].acted += any;
        }
        const Index widths[] = {scan.gates * scan.hidden, scan.outputs + (has_c ? scan.hidden : 0)};
        for (Index i = 0; scan.trace && i < 2 * scan.steps; ++i) {
            Traced all{};
            for (int thread = 0; thread < scan.threads(); ++thread) {
                all.raw.include(this->of_thread(thread, traced)[i].raw, 2);
                all.changed += this->of_thread(thread, traced)[i].changed;
            }
            scan.trace[2 * i] = all.raw.value(2);
            scan.trace[2 * i + 1] = double(all.changed) / std::max<Index>(1, this->live_rows(i / 2) * widths[i % 2]);
        }
    }
};

}  // namespace
