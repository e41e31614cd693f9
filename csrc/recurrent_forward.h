// The time loop, forward.
#pragma once

#include "recurrent_cells.h"
#include "recurrent_worker.h"

namespace {

template <class T>
class Forward : public Worker<T> {
    using Base = Worker<T>;
    using Base::scan, Base::units, Base::outputs, Base::batch, Base::capacity, Base::gate_columns;
    using Base::state_column, Base::take_matrix, Base::take_packed, Base::rows_of, Base::state_of, Base::whole;

    const bool projected = scan.weight_hr;
    // The first unit group's copy collects every group's cell outputs.
    const Matrix<T> unprojected = take_matrix(projected ? this->largest_share(scan.batch) : 0, scan.hidden);
    const Packed<T> weight_ih = take_packed(scan.inputs, gate_columns);
    const Packed<T> weight_hh = take_packed(scan.outputs, gate_columns);
    const Packed<T> weight_hr = take_packed(projected ? scan.hidden : 0, outputs.count);
    const Matrix<T> bias = take_matrix(1, gate_columns + state_column);
    const Matrix<T> input = take_matrix(capacity, scan.inputs);
    const Matrix<T> work = take_matrix(capacity, gate_columns + state_column);
    const Matrix<T> h = take_matrix(batch, scan.outputs), c = take_matrix(batch, units.count);
    Chunk chunk = this->take_chunk();

  public:
    Forward(Scan& call, Shared& shared, int rank) : Base(call, shared, rank) {}

    void run() {
        pack_weights();
        copy(h, state_of(scan.h_in, scan.outputs, {0, scan.outputs}));
        copy(c, state_of(scan.c_in, scan.hidden, units));
        while (this->advance(chunk)) {
            project_input();
            for (Index i = 0; i < chunk.step_count; ++i) run_step(chunk.steps[i]);
        }
        copy(state_of(scan.h_out, scan.outputs, outputs), h.column_range(outputs.first, outputs.count));
        copy(state_of(scan.c_out, scan.hidden, units), c);
    }

  private:
    void pack_weights() {
        const T *ih = (T*)scan.weight_ih, *hh = (T*)scan.weight_hh, *hr = (T*)scan.weight_hr;
        weight_ih.pack_columns([&](Index j) { return ih + this->input_weight_row(j) * scan.inputs; });
        weight_hh.pack_columns([&](Index j) { return hh + this->state_weight_row(j) * scan.outputs; });
        if (projected) weight_hr.pack_columns([&](Index j) { return hr + (outputs.first + j) * scan.hidden; });
        std::fill_n(bias.data, bias.columns, T(0));
        for (Index j = 0; j < gate_columns; j += units.count) {
            T *for_input = bias.data + j, *for_state = for_input + state_column;
            if (scan.bias_ih) add(for_input, for_input, (T*)scan.bias_ih + this->input_weight_row(j), units.count);
            if (scan.bias_hh) add(for_state, for_state, (T*)scan.bias_hh + this->state_weight_row(j), units.count);
        }
    }

    void project_input() {
        const Matrix<T> source = whole(scan.input, scan.rows, scan.inputs);
        for (Index i = 0; i < chunk.rows; ++i) {
            prefetch(source[chunk.source_rows[std::min(i + rows_ahead, chunk.rows - 1)]], scan.inputs);
            copy(input[i], source[chunk.source_rows[i]], scan.inputs);
            copy(work[i] + gate_columns, bias.data + gate_columns, state_column);
        }
        multiply(work, input.row_range(0, chunk.rows), weight_ih, {bias.data, 1, gate_columns, 0});
    }

    void run_step(const Step& step) {
        const auto cell = cell_function<T>(scan.cell, false);
        const Matrix<T> gates = work.row_range(step.offset, step.rows);
        const Matrix<T> from_state = gates.column_range(state_column, gate_columns);
        const Matrix<T> output = rows_of(scan.output, scan.outputs, scan.outputs, step);
        const Matrix<T> saved = rows_of(scan.saved, scan.saved_width(), scan.saved_width(), step);
        const Matrix<T> cell_output = projected ? this->of_unit_group(0, unprojected) : output;
        T* const peephole = scan.peephole ? (T*)scan.peephole + units.first : nullptr;

        this->clear_restarting(h, step);
        this->clear_restarting(c, step);
        multiply(from_state, h.row_range(0, step.rows), weight_hh, from_state, step.time % 2);
        for (Index turn = 0; turn < step.rows; ++turn) {
            const Index i = this->row_at(turn, step);
            prefetch(output[i] + outputs.first, outputs.count, this->bytes_ahead(output));
            T* const own_h = h[i] + outputs.first;
            if (saved.data) copy(saved[i] + scan.saved_slots * scan.hidden + outputs.first, own_h, outputs.count);
            cell({units.count, scan.hidden, gates[i], saved.data ? saved[i] + units.first : nullptr,
                  peephole, own_h, c[i], cell_output[i] + units.first, this->bytes_ahead(saved)});
        }
        this->unit_group_barrier();
        if (projected) {
            if (step.rows)
                multiply(output.column_range(outputs.first, outputs.count), cell_output.row_range(0, step.rows),
                         weight_hr);
            this->unit_group_barrier();
        }
        copy(h, output);
    }
};

}  // namespace
