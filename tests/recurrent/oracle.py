"""Backpropagation through time written out by hand, in float64 on the CPU, with no autograd and no gradvalve."""

import torch


def wide(tensor):
    return tensor.detach().cpu().double()


def unchanged(*tensors):
    return tensors


def clip_value(low, high):
    return lambda *tensors: [tensor.clamp(low, high) for tensor in tensors]


def clip_norm(limit, ord=2, dim=None, per_tensor=False):
    def jointly(tensors):
        norm = torch.linalg.vector_norm(torch.cat(tensors, -1), ord, dim, keepdim=True)
        factor = torch.where((norm > limit) & norm.isfinite(), limit / norm, 1.0)
        return [tensor * factor for tensor in tensors]

    return lambda *tensors: [jointly([t])[0] for t in tensors] if per_tensor else jointly(tensors)


class Direction:
    """One direction of one layer. Sequences are padded, and `live[t]` lists those that run at step t."""

    def __init__(self, layer, suffix):
        self.mode, self.suffix = layer.mode, suffix
        found = {name: wide(value) for name, value in layer.named_parameters()}
        self.w = {name.removesuffix(suffix): value for name, value in found.items() if name.endswith(suffix)}
        self.grads = {name: torch.zeros_like(value) for name, value in self.w.items()}
        self.seen = {}

    def forward(self, x, state, live, reset):
        w, state = self.w, [part.clone() for part in state]
        # The reverse direction restarts at the step before a flagged one.
        self.restarts = (
            torch.cat([reset[1:], reset[:1] & False]) if self.suffix.endswith("reverse") else reset
        )
        self.x, self.live, self.tape = x, live, []
        output = x.new_zeros(len(x), *state[0].shape)
        for t in range(len(x))[:: -1 if self.suffix.endswith("reverse") else 1]:
            before = [part[live[t]].masked_fill(self.restarts[t, live[t], None], 0) for part in state]
            from_input = x[t, live[t]] @ w["weight_ih"].T + w.get("bias_ih", 0)
            from_state = before[0] @ w["weight_hh"].T + w.get("bias_hh", 0)
            if self.mode == "LSTM":
                p = w.get("weight_peephole", (0, 0, 0))
                i, f, z, o = (from_input + from_state).chunk(4, 1)
                i, f, z = (i + p[0] * before[1]).sigmoid(), (f + p[1] * before[1]).sigmoid(), z.tanh()
                c = f * before[1] + i * z
                o = (o + p[2] * c).sigmoid()
                h = o * c.tanh()
                after, kept = [h @ w["weight_hr"].T if "weight_hr" in w else h, c], (i, f, z, o, c)
            elif self.mode == "GRU":
                r, z, _ = (from_input + from_state).sigmoid().chunk(3, 1)
                state_n = from_state.chunk(3, 1)[2]
                n = (from_input.chunk(3, 1)[2] + r * state_n).tanh()
                after, kept = [(1 - z) * n + z * before[0]], (r, z, n, state_n)
            else:
                total = from_input + from_state
                kept = after = [total.tanh() if self.mode == "RNN_TANH" else total.relu()]
            self.tape.append((t, before, kept))
            output[t, live[t]] = after[0]
            for part, new in zip(state, after, strict=True):
                part[live[t]] = new
        return output, state

    def backward(self, above, carried, gate_rule, state_rule):
        w, carried, dx = self.w, [part.clone() for part in carried], torch.zeros_like(self.x)
        for t, before, kept in reversed(self.tape):
            rows = self.live[t]
            e = above[t, rows] + carried[0][rows]
            if self.mode == "LSTM":
                (i, f, z, o, c), p = kept, w.get("weight_peephole", (0, 0, 0))
                if "weight_hr" in w:
                    self.grads["weight_hr"] += e.T @ (o * c.tanh())
                    e = e @ w["weight_hr"]
                d_o = o * (1 - o) * c.tanh() * e
                e_c = o * (1 - c.tanh() ** 2) * e + carried[1][rows]
                e_c = e_c + p[2] * d_o if "weight_peephole" in w else e_c
                raw = [i * (1 - i) * z * e_c, f * (1 - f) * before[1] * e_c, i * (1 - z * z) * e_c, d_o]
            elif self.mode == "GRU":
                r, z, n, state_n = kept
                d_n = e * (1 - z) * (1 - n * n)
                raw = [d_n * state_n * r * (1 - r), e * (before[0] - n) * z * (1 - z), d_n]
            else:
                raw = [e * (1 - kept[0] ** 2) if self.mode == "RNN_TANH" else torch.where(kept[0] <= 0, 0, e)]
            raw = torch.cat(raw, 1)
            (delta,) = (to_state,) = gate_rule(raw)
            if self.mode == "GRU":
                to_state = delta * torch.cat([torch.ones_like(r), torch.ones_like(r), r], 1)
            back = [to_state @ w["weight_hh"] + (e * z if self.mode == "GRU" else 0)]
            terms = {"weight_ih": delta.T @ self.x[t, rows], "weight_hh": to_state.T @ before[0]}
            terms |= {"bias_ih": delta.sum(0), "bias_hh": to_state.sum(0)}
            if self.mode == "LSTM":
                d_i, d_f, _, d_o = delta.chunk(4, 1)
                back.append(f * e_c + p[0] * d_i + p[1] * d_f if "weight_peephole" in w else f * e_c)
                terms["weight_peephole"] = torch.stack([d_i * before[1], d_f * before[1], d_o * c]).sum(1)
            for name in terms.keys() & w.keys():
                self.grads[name] += terms[name]
            dx[t, rows] = delta @ w["weight_ih"]
            sent = state_rule(*back)
            self.seen[t] = [(raw, delta), (torch.cat(back, 1), torch.cat(list(sent), 1))]
            for part, new in zip(carried, sent, strict=True):
                part[rows] = new.masked_fill(self.restarts[t, rows, None], 0)
        return dx, carried


def run(layer, case, gate_rule=unchanged, state_rule=unchanged):
    """What `Case.run` should return, and every `Direction`, in the order of h_n."""
    lengths = torch.tensor(case.lengths or [len(case.x)] * case.x.shape[1], device="cpu")
    live = [(lengths > t).nonzero()[:, 0] for t in range(len(case.x))]
    exists = torch.arange(len(case.x), device="cpu")[:, None] < lengths
    reset = exists & (False if case.reset is None else case.reset.cpu())
    ways = ["", "_reverse"][: 1 + layer.bidirectional]
    stack = [[Direction(layer, f"_l{k}{way}") for way in ways] for k in range(layer.num_layers)]
    flat = [direction for pair in stack for direction in pair]

    def row(state, direction):
        return [wide(part[flat.index(direction)]) for part in state]

    x, lasts, firsts = wide(case.x), [], []
    for pair in stack:
        results = [direction.forward(x, row(case.state, direction), live, reset) for direction in pair]
        x, lasts = torch.cat([output for output, _ in results], 2), lasts + [last for _, last in results]
    dx = wide(case.grad_output)
    for pair in reversed(stack):
        results = [
            direction.backward(above, row(case.grad_state, direction), gate_rule, state_rule)
            for direction, above in zip(pair, dx.chunk(len(pair), 2), strict=True)
        ]
        dx, firsts = sum(grad for grad, _ in results), [first for _, first in results] + firsts
    found = {"output": x, "grad x": dx}
    for index, name in enumerate("hc"[: len(case.state)]):
        found[name] = torch.stack([last[index] for last in lasts])
        found[f"grad {name}"] = torch.stack([first[index] for first in firsts])
    return found | {name + d.suffix: grad for d in flat for name, grad in d.grads.items()}, flat
